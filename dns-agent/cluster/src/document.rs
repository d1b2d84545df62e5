//! Reads API objects out of the text of one manifest.

use std::fmt;

use reflex_core::model::Object;
use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;
use serde_path_to_error::Segment;
use serde_saphyr::Spanned;

use crate::raw::{self, Raw};

#[derive(Debug, PartialEq)]
pub struct Mistake {
    pub line: u64,
    pub message: String,
}

/// A mistake within a document, by the keys and indices that lead to it.
struct FieldError {
    path: Vec<String>,
    message: String,
}

impl FieldError {
    fn at(path: &[&str], message: impl ToString) -> Self {
        Self { path: path.iter().map(ToString::to_string).collect(), message: message.to_string() }
    }
}

/// The Services, EndpointSlices, Namespaces and ConfigMaps in YAML or JSON text.
pub fn parse(text: &str) -> Result<Vec<Object>, Mistake> {
    let mut objects = Vec::new();
    for (index, document) in documents(text)?.iter().enumerate() {
        collect(document, None, &mut objects).map_err(|error| Mistake {
            line: line_of(text, index, &error.path),
            message: match error.path.join(".") {
                path if path.is_empty() => error.message,
                path => format!("{path}: {}", error.message),
            },
        })?;
    }
    Ok(objects)
}

fn documents(text: &str) -> Result<Vec<Value>, Mistake> {
    let json = serde_json::Deserializer::from_str(text).into_iter().collect::<Result<_, _>>();
    // A YAML file may begin with a brace too, so an error of the JSON parser is reported only if the
    // YAML parser fails as well.
    json.or_else(|json_error| {
        yaml(text).map_err(|error| {
            if text.trim_start().starts_with(['{', '[']) && !text.contains("\n---") {
                Mistake { line: json_error.line() as u64, message: json_error.to_string() }
            } else {
                Mistake {
                    line: error.location().map_or(1, |at| at.line()),
                    message: error.to_string(),
                }
            }
        })
    })
}

fn yaml<T: for<'de> Deserialize<'de>>(text: &str) -> Result<Vec<T>, serde_saphyr::Error> {
    // The default budget stops at about a thousand documents. Alias expansion stays limited.
    let options = serde_saphyr::options! {
        budget: None,
        with_snippet: false,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
    };
    serde_saphyr::from_str_multiple_with_options(text, options)
}

/// The items of a typed list, as the API server returns one, do not repeat their kind.
fn collect(
    value: &Value,
    implied: Option<&str>,
    objects: &mut Vec<Object>,
) -> Result<(), FieldError> {
    let group = value["apiVersion"]
        .as_str()
        .and_then(|version| version.split_once('/'))
        .map(|(group, _)| group);
    let mut each = |items: &[Value], kind: Option<&str>, field: Option<&str>| {
        items.iter().enumerate().try_for_each(|(index, item)| {
            collect(item, kind, objects).map_err(|mut error| {
                error
                    .path
                    .splice(..0, field.map(str::to_owned).into_iter().chain([index.to_string()]));
                error
            })
        })
    };
    let object = match (value, group, value["kind"].as_str().or(implied)) {
        (Value::Null, ..) => return Ok(()),
        (Value::Array(items), ..) => return each(items, None, None),
        (_, None | Some("discovery.k8s.io"), Some(kind)) if kind.ends_with("List") => {
            let items = value["items"].as_array().map_or(&[][..], Vec::as_slice);
            return each(
                items,
                kind.strip_suffix("List").filter(|kind| !kind.is_empty()),
                Some("items"),
            );
        }
        (_, None, Some("Service")) => with_dns_name::<raw::RawService>(value)?,
        (_, None, Some("ConfigMap")) => typed::<raw::RawConfigMap>(value)?.into_object(),
        (_, None, Some("Namespace")) => with_dns_name::<raw::RawNamespace>(value)?,
        (_, None | Some("discovery.k8s.io"), Some("EndpointSlice")) => slice(value)?,
        (_, _, Some(_)) => return Ok(()),
        (_, _, None) => {
            return Err(FieldError::at(&[], "this is not an API object: give it a `kind`"));
        }
    };
    objects.push(object);
    Ok(())
}

fn typed<T: Raw>(value: &Value) -> Result<T, FieldError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let step = |segment: &Segment| match segment {
            Segment::Seq { index } => index.to_string(),
            other => other.to_string(),
        };
        FieldError {
            path: error.path().iter().map(step).collect(),
            message: error.inner().to_string(),
        }
    })
}

fn with_dns_name<T: Raw>(value: &Value) -> Result<Object, FieldError> {
    let object = typed::<T>(value)?;
    if !object.metadata().has_dns_name() {
        let rule = "name and namespace must each be 1 to 63 lower-case letters, digits or `-`";
        return Err(FieldError::at(&["metadata"], rule));
    }
    Ok(object.into_object())
}

fn slice(value: &Value) -> Result<Object, FieldError> {
    let slice = typed::<raw::RawSlice>(value)?;
    if let Some((endpoint, at, text)) = slice.bad_address() {
        let path = ["endpoints", &endpoint.to_string(), "addresses", &at.to_string()];
        return Err(FieldError::at(&path, format!("{text:?} is not an IP address")));
    }
    Ok(slice.into_object())
}

/// Positions are costly to keep, so the text is read again for them, and only after a mistake.
fn line_of(text: &str, document: usize, path: &[String]) -> u64 {
    let outlines = yaml::<Spanned<Outline>>(text).unwrap_or_default();
    let Some(mut node) = outlines.get(document) else { return 1 };
    for step in path {
        match node.value.0.iter().rfind(|(key, _)| key == step) {
            Some((_, child)) => node = child,
            None => break,
        }
    }
    node.referenced.line()
}

/// Where each part of a document lies, by key or index.
#[derive(Default)]
struct Outline(Vec<(String, Spanned<Outline>)>);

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
