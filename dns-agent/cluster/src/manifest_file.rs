//! Reads the API objects of one manifest, holding the text of only one at a time.

use std::{cell::RefCell, fmt, io};

use reflex_core::model::Object;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error as SerdeError, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};
use serde_saphyr::DuplicateKeyPolicy;

use crate::{
    document::{FieldError, collect, kind_of_items},
    files::TextFile,
    outline::{self, find_joined_objects, line_of},
};

thread_local! {
    /// The objects of the last reading, by key. The YAML parser has no way to pass them down.
    static KNOWN: RefCell<Vec<Object>> = const { RefCell::new(Vec::new()) };
}

pub enum Error {
    Read(io::Error),
    Mistake { line: u64, message: String },
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Read(error)
    }
}

/// The Services, EndpointSlices, Namespaces and ConfigMaps in YAML or JSON. Those that are among
/// `known` are shared with it, so that an edit does not double the memory that the file takes.
pub fn read(file: &mut TextFile, known: &[Object]) -> Result<Vec<Object>, Error> {
    let mut sorted = known.to_vec();
    sorted.sort_unstable_by(|one, other| one.key().cmp(other.key()));
    KNOWN.set(sorted);
    let documents = documents(file);
    KNOWN.take();
    let mut objects = Vec::new();
    for (index, Document(result)) in documents?.into_iter().enumerate() {
        let FieldError { path, message } = match result {
            Ok(own) => {
                objects.extend(own);
                continue;
            }
            Err(error) => *error,
        };
        let line = line_of(&file.text()?, index, &path);
        let message =
            if path.is_empty() { message } else { format!("{}: {message}", path.join(".")) };
        return Err(Error::Mistake { line, message });
    }
    Ok(objects)
}

fn documents(file: &mut TextFile) -> Result<Vec<Document>, Error> {
    let json = serde_json::Deserializer::from_reader(file.reader()?).into_iter().collect();
    let json_error: serde_json::Error = match json {
        Ok(documents) => return Ok(documents),
        Err(error) => error,
    };
    // A YAML file may begin with a brace too, so an error of the JSON parser is reported only if the
    // YAML parser fails as well.
    let options = outline::options(DuplicateKeyPolicy::Error);
    if let Ok(documents) = serde_saphyr::read_with_options(&mut file.reader()?, options).collect() {
        return Ok(documents);
    }
    let text = file.text()?;
    if let Some((line, is_in_list)) = find_joined_objects(&text) {
        let fix = if is_in_list { "begin it with `- `" } else { "put a line `---` before it" };
        let message = format!("this `kind` belongs to a second object: {fix}");
        return Err(Error::Mistake { line, message });
    }
    // Templates repeat other keys, such as labels, and kubectl accepts that.
    let options = outline::options(DuplicateKeyPolicy::LastWins);
    serde_saphyr::from_str_multiple_with_options(&text, options).map_err(|error| {
        if text.trim_start().starts_with(['{', '[']) && !text.contains("\n---") {
            Error::Mistake { line: json_error.line() as u64, message: json_error.to_string() }
        } else {
            let line = error.location().map_or(1, |at| at.line());
            Error::Mistake { line, message: error.to_string() }
        }
    })
}

/// As `collect`, but an object that has not changed is replaced by the known one.
fn objects_in(value: &Value, implied: Option<&str>) -> Result<Vec<Object>, FieldError> {
    let mut objects = Vec::with_capacity(1);
    collect(value, implied, &mut objects)?;
    KNOWN.with_borrow(|known| {
        for object in &mut objects {
            let from = known.partition_point(|other| other.key() < object.key());
            let mut namesakes =
                known[from..].iter().take_while(|other| other.key() == object.key());
            if let Some(same) = namesakes.find(|other| *other == object) {
                *object = same.clone();
            }
        }
    });
    Ok(objects)
}

struct Document(Result<Vec<Object>, Box<FieldError>>);

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(DocumentVisitor).map(|result| Self(result.map_err(Box::new)))
    }
}

macro_rules! scalars {
    (|$this:ident, $value:ident| $result:expr) => {
        scalars!($this, $value, $result, visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("anything")
        }
    };
    ($this:ident, $value:ident, $result:expr, $($method:ident: $type:ty),*) => {
        $(fn $method<E: SerdeError>($this, $value: $type) -> Result<Self::Value, E> {
            Ok($result)
        })*
    };
}

struct DocumentVisitor;

impl<'de> Visitor<'de> for DocumentVisitor {
    type Value = Result<Vec<Object>, FieldError>;

    scalars!(|self, value| objects_in(&value.into(), None));

    fn visit_unit<E: SerdeError>(self) -> Result<Self::Value, E> {
        Ok(Ok(Vec::new()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        Ok(ItemsVisitor { kind: Some(None) }.visit_seq(items)?.finish(None, None))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let (mut envelope, mut items) = (Value::Object(Map::new()), Items::default());
        while let Some(field) = fields.next_key::<String>()? {
            envelope[&field] = if field == "items" {
                items = fields.next_value_seed(ItemsVisitor { kind: kind_of_items(&envelope) })?;
                Value::Null
            } else {
                fields.next_value()?
            };
        }
        let own = objects_in(&envelope, None);
        Ok(match kind_of_items(&envelope) {
            Some(kind) if own.is_ok() => items.finish(kind, Some("items")),
            _ => own,
        })
    }
}

/// A list's items. kubectl writes them before the list's kind, so they may yet turn out not to count.
#[derive(Default)]
struct Items {
    objects: Vec<Object>,
    /// Those that need the list's kind, each with its index and its place among `objects`.
    untyped: Vec<(usize, usize, Value)>,
    /// No item after this one has been looked at.
    mistake: Option<(usize, FieldError)>,
}

impl Items {
    fn finish(self, kind: Option<&str>, field: Option<&str>) -> Result<Vec<Object>, FieldError> {
        let (mut all, mut typed, mut taken) = (Vec::new(), self.objects.into_iter(), 0);
        for (index, place, item) in self.untyped {
            all.extend(typed.by_ref().take(place - std::mem::replace(&mut taken, place)));
            all.extend(objects_in(&item, kind).map_err(|error| error.in_item(field, index))?);
        }
        all.extend(typed);
        self.mistake.map_or(Ok(all), |(index, error)| Err(error.in_item(field, index)))
    }
}

struct ItemsVisitor<'a> {
    /// As `kind_of_items`, from what has been read so far.
    kind: Option<Option<&'a str>>,
}

impl<'de> DeserializeSeed<'de> for ItemsVisitor<'_> {
    type Value = Items;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Items, D::Error> {
        from.deserialize_any(self)
    }
}

/// Anything but a sequence has no items.
impl<'de> Visitor<'de> for ItemsVisitor<'_> {
    type Value = Items;

    scalars!(|self, _value| Items::default());

    fn visit_unit<E: SerdeError>(self) -> Result<Items, E> {
        Ok(Items::default())
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Items, A::Error> {
        IgnoredAny.visit_map(fields).map(|_| Items::default())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut values: A) -> Result<Items, A::Error> {
        let mut items = Items::default();
        for index in 0.. {
            let Some(item) = values.next_element::<Value>()? else { break };
            if items.mistake.is_some() {
                continue;
            }
            if self.kind.is_none() && !item["kind"].is_string() {
                items.untyped.push((index, items.objects.len(), item));
                continue;
            }
            match objects_in(&item, self.kind.flatten()) {
                Ok(objects) => items.objects.extend(objects),
                Err(error) => items.mistake = Some((index, error)),
            }
        }
        Ok(items)
    }
}
