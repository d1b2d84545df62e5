//! Reads a snapshot as events for a store, one object at a time.

use std::{
    fmt,
    io::{BufRead, Seek},
};

use reflex_core::{
    model::{Key, Object, StoreEvent, WatchKind},
    zone::WatchedEndpoints,
};
use serde::{
    Deserializer,
    de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};

use super::pairs::{DecodeError, check_pair, read_body};

/// What a snapshot says besides its objects.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    /// When the zone was last live, in seconds since 1970.
    pub live_at: u64,
    /// Which slices it holds.
    pub endpoints: WatchedEndpoints,
}

/// A crash may cut an amendment short. That one counts as never written, as do any later ones.
/// After an error, the events that were taken must be discarded.
pub fn replay(
    mut from: impl BufRead + Seek,
    take: &mut dyn FnMut(WatchKind, StoreEvent),
) -> Result<Summary, DecodeError> {
    let mut reader = Reader { take, live_at: None, endpoints: None, has_objects: false };
    let len = check_pair(&mut from)?;
    read_body(&mut from, len, Part::Body.of(&mut reader))?;
    let (Some(_), Some(endpoints), true) = (reader.live_at, reader.endpoints, reader.has_objects)
    else {
        return Err(DecodeError::Damaged("a field is missing".to_owned()));
    };
    while let Ok(len) = check_pair(&mut from) {
        read_body(&mut from, len, Part::Body.of(&mut reader))?;
    }
    Ok(Summary { live_at: reader.live_at.unwrap_or_default(), endpoints })
}

struct Reader<'a> {
    take: &'a mut dyn FnMut(WatchKind, StoreEvent),
    live_at: Option<u64>,
    endpoints: Option<WatchedEndpoints>,
    has_objects: bool,
}

#[derive(Clone, Copy)]
enum Part {
    /// A `Snapshot` or an `Amendment`.
    Body,
    Kinds,
    List(WatchKind),
    Changes,
}

impl Part {
    fn of<'r, 'a>(self, reader: &'r mut Reader<'a>) -> PartReader<'r, 'a> {
        PartReader(self, reader)
    }
}

struct PartReader<'r, 'a>(Part, &'r mut Reader<'a>);

impl<'de> DeserializeSeed<'de> for PartReader<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for PartReader<'_, '_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a part of a snapshot")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        let Self(part, reader) = self;
        match part {
            Part::Body => {
                while let Some(field) = fields.next_key::<String>()? {
                    match field.as_str() {
                        "live_at" => reader.live_at = Some(fields.next_value()?),
                        "endpoints" => reader.endpoints = Some(fields.next_value()?),
                        "feeds" => fields.next_value_seed(Part::Kinds.of(reader))?,
                        "changes" => fields.next_value_seed(Part::Changes.of(reader))?,
                        _ => _ = fields.next_value::<IgnoredAny>()?,
                    }
                }
            }
            Part::Kinds => {
                reader.has_objects = true;
                while let Some(kind) = fields.next_key()? {
                    fields.next_value_seed(Part::List(kind).of(reader))?;
                }
            }
            Part::List(_) | Part::Changes => return Err(Error::custom("expected a list")),
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let take = &mut self.1.take;
        match self.0 {
            Part::List(kind) => {
                take(kind, StoreEvent::ListBegan);
                while let Some(object) = items.next_element()? {
                    take(kind, StoreEvent::ListItem(object));
                }
                take(kind, StoreEvent::ListEnded);
            }
            Part::Changes => {
                while let Some((kind, object, key)) = items.next_element::<(_, Option<_>, Key)>()? {
                    let deleted = || StoreEvent::Deleted(Object::Other(key.into()));
                    take(kind, object.map_or_else(deleted, StoreEvent::Put));
                }
            }
            Part::Body | Part::Kinds => return Err(Error::custom("expected a map")),
        }
        Ok(())
    }
}
