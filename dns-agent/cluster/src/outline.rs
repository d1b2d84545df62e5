//! Where each part of a YAML text lies. Positions are costly to keep, so the text is read again for
//! them, and only when something is amiss.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::{DuplicateKeyPolicy, Options, Spanned};

/// The default budget stops at about a thousand documents. Alias expansion stays limited.
pub fn options(duplicate_keys: DuplicateKeyPolicy) -> Options {
    serde_saphyr::options! {
        budget: None,
        with_snippet: false,
        duplicate_keys: duplicate_keys,
    }
}

fn outlines(text: &str) -> Vec<Spanned<Outline>> {
    let options = options(DuplicateKeyPolicy::LastWins);
    serde_saphyr::from_str_multiple_with_options(text, options).unwrap_or_default()
}

/// The line of the value that these keys and indices lead to.
pub fn line_of(text: &str, document: usize, path: &[String]) -> u64 {
    let outlines = outlines(text);
    let Some(mut node) = outlines.get(document) else { return 1 };
    for step in path {
        match node.value.0.iter().rfind(|(key, _)| key == step) {
            Some((_, child)) => node = child,
            None => break,
        }
    }
    node.referenced.line()
}

/// Where an object runs on into the next: the line of the second `kind`, and whether it is in a list.
pub fn find_joined_objects(text: &str) -> Option<(u64, bool)> {
    outlines(text).iter().find_map(|document| {
        let lists = document.value.named("items").chain([document]);
        let mut items =
            lists.flat_map(|list| &list.value.0).filter(|(key, _)| key.parse::<usize>().is_ok());
        let at_top = document.value.second_kind().map(|line| (line, false));
        at_top.or_else(|| items.find_map(|(_, item)| Some((item.value.second_kind()?, true))))
    })
}

/// The parts of a value, by key or index. A key that is repeated is there each time.
#[derive(Default)]
struct Outline(Vec<(String, Spanned<Outline>)>);

impl Outline {
    fn named(&self, name: &str) -> impl Iterator<Item = &Spanned<Self>> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value)
    }

    fn second_kind(&self) -> Option<u64> {
        self.named("metadata").nth(1).or(self.named("items").nth(1))?;
        Some(self.named("kind").nth(1)?.referenced.line())
    }
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self::default())
    }
}

macro_rules! scalars {
    ($($method:ident($($value:ty)?)),*) => {
        $(fn $method<E: Error>(self $(, _: $value)?) -> Result<Self, E> {
            Ok(self)
        })*
    };
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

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

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            self.0.push((self.0.len().to_string(), item));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(entry) = entries.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}
