//! Estimates the memory that parsing some JSON would take, without taking any.
//!
//! `{},` is three bytes of text, and may be 150 once it is parsed. So the length alone is no bound.

use std::fmt;

use serde::{
    Deserializer,
    de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};

const MAX_BYTES: usize = 3 << 20;
const PER_ITEM: usize = 160;
const PER_FIELD: usize = 96;
/// Fields that may be long, and that the parser passes over.
const SKIPPED: [&str; 4] = ["annotations", "env", "managedFields", "targetRef"];

/// Whether parsing this might take too much memory. `also_skipped` names more fields that the parser
/// passes over.
pub fn is_too_large(json: &[u8], also_skipped: &[&str]) -> bool {
    if json.len() * PER_ITEM / "{},".len() <= MAX_BYTES {
        return false;
    }
    let mut bytes = 0;
    let estimate = Estimate { bytes: &mut bytes, also_skipped };
    // A mistake stops the parser where it stops this.
    let _ = serde_json::Deserializer::from_slice(json).deserialize_any(estimate);
    bytes > MAX_BYTES
}

struct Estimate<'a> {
    bytes: &'a mut usize,
    also_skipped: &'a [&'a str],
}

impl Estimate<'_> {
    fn nested(&mut self) -> Estimate<'_> {
        Estimate { bytes: self.bytes, also_skipped: self.also_skipped }
    }
}

impl<'de> DeserializeSeed<'de> for Estimate<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($method:ident($($value:ty)?)),*) => {
        $(fn $method<E: Error>(self $(, _: $value)?) -> Result<(), E> {
            Ok(())
        })*
    };
}

impl<'de> Visitor<'de> for Estimate<'_> {
    type Value = ();

    scalars!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("anything")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self.nested())?.is_some() {
            *self.bytes += PER_ITEM;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<(), A::Error> {
        while let Some(name) = fields.next_key::<String>()? {
            if SKIPPED.iter().chain(self.also_skipped).any(|skipped| *skipped == name) {
                fields.next_value::<IgnoredAny>()?;
            } else {
                *self.bytes += PER_FIELD;
                fields.next_value_seed(self.nested())?;
            }
        }
        Ok(())
    }
}
