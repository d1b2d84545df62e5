//! Finds names in a manifest that are wrong only in their case or punctuation, such as `clusterIp`.
//!
//! Unknown kinds and fields are skipped, so these would otherwise change the zone without a word.

use serde::{
    Deserializer,
    de::{
        Error as _, IntoDeserializer, Visitor,
        value::{MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};
use serde_json::{Error, Value};

/// What to say if `written` is none of the `known` names, but is meant to be one.
pub fn correction(written: &str, known: &[&str]) -> Option<String> {
    let meant = meant(written, known)?;
    Some(format!("Kubernetes does not know `{written}`: write `{meant}`"))
}

fn meant<'a>(written: &str, known: &[&'a str]) -> Option<&'a str> {
    fn letters(text: &str) -> impl Iterator<Item = u8> {
        text.bytes().filter(|byte| !b"-_ .".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    let is_meant = |name: &&str| letters(name).eq(letters(written));
    known.iter().copied().find(is_meant).filter(|_| !known.contains(&written))
}

/// Deserializes a value, and fails at a misspelt field. It learns the fields from the type that is
/// being read, so the keys of labels and other maps are left alone.
pub enum Checked<'a> {
    Value(&'a Value),
    Misspelt(String),
}

impl<'de> IntoDeserializer<'de, Error> for Checked<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Checked<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self {
            Self::Misspelt(message) => Err(Error::custom(message)),
            Self::Value(Value::Array(items)) => {
                SeqDeserializer::new(items.iter().map(Self::Value)).deserialize_any(visitor)
            }
            Self::Value(value) => value.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self {
            Self::Value(Value::Null) => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let Self::Value(Value::Object(map)) = self else { return self.deserialize_any(visitor) };
        let entries = map.iter().map(|(key, value)| {
            // A key with a prefix is an annotation's, which may be anything.
            let is_missed = meant(key, fields).is_some_and(|meant| !map.contains_key(meant));
            let mistake = correction(key, fields).filter(|_| is_missed && !key.contains('/'));
            (key.as_str(), mistake.map_or(Self::Value(value), Self::Misspelt))
        });
        MapDeserializer::new(entries).deserialize_any(visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map enum identifier ignored_any
    }
}
