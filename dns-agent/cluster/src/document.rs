//! Reads API objects out of one value of a manifest.

use reflex_core::model::Object;
use serde_json::{Map, Value};
use serde_path_to_error::Segment;

use crate::{
    raw::{self, Raw},
    spelling::{Checked, correction},
};

const SLICE_GROUP: &str = "discovery.k8s.io";
const KINDS: [&str; 9] = [
    "ConfigMap",
    "ConfigMapList",
    "EndpointSlice",
    "EndpointSliceList",
    "List",
    "Namespace",
    "NamespaceList",
    "Service",
    "ServiceList",
];

/// A mistake within a document, by the keys and indices that lead to it.
pub struct FieldError {
    pub path: Vec<String>,
    pub message: String,
}

impl FieldError {
    fn at(path: &[&str], message: impl ToString) -> Self {
        Self { path: path.iter().map(ToString::to_string).collect(), message: message.to_string() }
    }

    /// It is in an item of a list, which is the value of `field` or else the whole document.
    pub fn in_item(mut self, field: Option<&str>, index: usize) -> Self {
        self.path.splice(..0, field.map(str::to_owned).into_iter().chain([index.to_string()]));
        self
    }
}

fn group_of(value: &Value) -> Option<&str> {
    Some(value["apiVersion"].as_str()?.split_once('/')?.0)
}

/// If the value is a list whose items are read, the kind of those that name none.
pub fn kind_of_items(value: &Value) -> Option<Option<&str>> {
    let kind = value["kind"].as_str()?.strip_suffix("List")?;
    matches!(group_of(value), None | Some(SLICE_GROUP))
        .then(|| Some(kind).filter(|it| !it.is_empty()))
}

/// Checks the names that decide how an object is read.
fn check_spelling(value: &Value, group: Option<&str>) -> Result<(), FieldError> {
    let check = |path: &[&str], written: &str, known: &[&str]| {
        correction(written, known).map_or(Ok(()), |message| Err(FieldError::at(path, message)))
    };
    let check_value = |path: &[&str], known: &[&str]| {
        let written = path.iter().fold(value, |value, key| &value[key]);
        check(path, written.as_str().unwrap_or_default(), known)
    };
    check(&["apiVersion"], group.unwrap_or_default(), &[SLICE_GROUP])?;
    if group.is_some_and(|group| group != SLICE_GROUP) {
        return Ok(());
    }
    for field in
        ["apiVersion", "kind", "items"].into_iter().filter(|field| value.get(field).is_none())
    {
        let mut keys = value.as_object().into_iter().flat_map(Map::keys);
        keys.try_for_each(|key| check(&[key], key, &[field]))?;
    }
    check_value(&["kind"], &KINDS)?;
    let singular = value["kind"].as_str().and_then(|kind| kind.strip_suffix('s'));
    if let Some(kind) = singular.filter(|kind| KINDS.contains(kind)) {
        let message = format!("Kubernetes does not know `{kind}s`: write `{kind}`");
        return Err(FieldError::at(&["kind"], message));
    }
    check_value(&["spec", "type"], &["ExternalName"])?;
    check_value(&["spec", "internalTrafficPolicy"], &["Local"])?;
    check_value(&["addressType"], &["FQDN"])
}

/// The items of a typed list, as the API server returns one, do not repeat their kind.
pub fn collect(
    value: &Value,
    implied: Option<&str>,
    objects: &mut Vec<Object>,
) -> Result<(), FieldError> {
    let group = group_of(value);
    check_spelling(value, group)?;
    let mut each = |items: &[Value], kind: Option<&str>, field: Option<&str>| {
        items.iter().enumerate().try_for_each(|(index, item)| {
            collect(item, kind, objects).map_err(|error| error.in_item(field, index))
        })
    };
    if let Some(kind) = kind_of_items(value) {
        return each(value["items"].as_array().map_or(&[][..], Vec::as_slice), kind, Some("items"));
    }
    let object = match (value, group, value["kind"].as_str().or(implied)) {
        (Value::Null, ..) => return Ok(()),
        (Value::Array(items), ..) => return each(items, None, None),
        (_, None, Some("Service")) => with_dns_name::<raw::RawService>(value)?,
        (_, None, Some("ConfigMap")) => typed::<raw::RawConfigMap>(value)?.into_object(),
        (_, None, Some("Namespace")) => with_dns_name::<raw::RawNamespace>(value)?,
        (_, None | Some(SLICE_GROUP), Some("EndpointSlice")) => slice(value)?,
        (_, _, Some(_)) => return Ok(()),
        (_, _, None) => {
            return Err(FieldError::at(&[], "this is not an API object: give it a `kind`"));
        }
    };
    objects.push(object);
    Ok(())
}

fn typed<T: Raw>(value: &Value) -> Result<T, FieldError> {
    serde_path_to_error::deserialize(Checked::Value(value)).map_err(|error| {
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
