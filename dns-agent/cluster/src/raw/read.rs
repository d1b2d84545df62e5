//! Reads the JSON of one object from an API server. One that cannot be read yields a stand-in, and
//! the informer logs its name when it stores that.

use std::{fmt, sync::Arc};

use reflex_core::model::{Key, Object, Omission, StandIn, WatchKind};
use serde::{
    Deserializer,
    de::{DeserializeSeed, IgnoredAny, MapAccess, Visitor},
};

use super::{
    dns_server::with_dns_server,
    estimate::is_too_large,
    foreign,
    objects::{self as raw, Raw},
    pod::RawPod,
};

/// The object and its resource version. `None` if the text does not even name an object.
pub fn read(kind: WatchKind, json: &[u8]) -> Option<(Object, String)> {
    let skipped =
        if let WatchKind::Foreign(kind) = kind { foreign::skipped_fields(kind) } else { &[] };
    if is_too_large(json, skipped) {
        let outline = (kind == WatchKind::Policies).then(|| policy_outline(json)).flatten();
        return outline.or_else(|| stand_in(kind, json, Omission::TooLarge));
    }
    let parsed = match kind {
        WatchKind::Namespaces => parse::<raw::RawNamespace>(json),
        WatchKind::Services => parse::<raw::RawService>(json),
        WatchKind::Slices | WatchKind::ServerSlices => parse::<raw::RawSlice>(json),
        WatchKind::Pods => parse::<RawPod>(json),
        WatchKind::DnsPods => {
            parse::<RawPod>(json).map(|(pod, version)| (with_dns_server(pod, json), version))
        }
        WatchKind::Node => parse::<raw::RawNode>(json),
        WatchKind::Policies => parse::<raw::RawPolicy>(json),
        WatchKind::Corefile
        | WatchKind::CorefileImports
        | WatchKind::SecondImports
        | WatchKind::ThirdImports
        | WatchKind::KubeDns
        | WatchKind::ModeOverride => parse::<raw::RawConfigMap>(json),
        WatchKind::ApiGroups => parse::<raw::RawApiService>(json),
        WatchKind::Foreign(kind) => foreign::parse(kind, json),
    };
    let reduced = parsed.map(|(object, version)| (object.reduced(kind), version));
    reduced.or_else(|| stand_in(kind, json, Omission::Unreadable))
}

/// As `read`, from the first bytes of an object that is too large to hold. The API server writes the
/// name, the namespace and the resource version first.
pub fn read_start(kind: WatchKind, start: &[u8]) -> Option<(Object, String)> {
    stand_in(kind, start, Omission::TooLarge)
}

fn parse<R: Raw>(json: &[u8]) -> Option<(Object, String)> {
    let raw: R = serde_json::from_slice(json).ok()?;
    let version = raw.metadata().resource_version.clone();
    Some((raw.into_object(), version))
}

/// A stand-in that says which pods a policy isolates, so that no others need be left out.
fn policy_outline(json: &[u8]) -> Option<(Object, String)> {
    if is_too_large(json, &["egress", "ingress"]) {
        return None;
    }
    let (policy, version) = parse::<raw::RawPolicyOutline>(json)?;
    Some((policy.stand_in(WatchKind::Policies, Omission::TooLarge), version))
}

fn stand_in(kind: WatchKind, json: &[u8], cause: Omission) -> Option<(Object, String)> {
    let mut found = Identity::default();
    // What was found before an error, or before the text broke off, still holds.
    let _ = Search { found: &mut found, within: Part::Object }
        .deserialize(&mut serde_json::Deserializer::from_slice(json));
    let key = Key::new(&found.namespace, &found.name.filter(|name| !name.is_empty())?);
    let service =
        found.service.filter(|_| matches!(kind, WatchKind::Slices | WatchKind::ServerSlices));
    let object = match kind {
        WatchKind::ApiGroups => Object::Other(Arc::new(key)),
        _ => Object::StandIn(Arc::new(StandIn { service, ..StandIn::new(kind, key, cause) })),
    };
    Some((object, found.version))
}

#[derive(Default)]
struct Identity {
    name: Option<String>,
    namespace: String,
    version: String,
    service: Option<String>,
}

#[derive(Clone, Copy)]
enum Part {
    Object,
    Metadata,
    Labels,
}

/// Notes each field of an `Identity` as soon as it is met.
struct Search<'a> {
    found: &'a mut Identity,
    within: Part,
}

impl<'de> DeserializeSeed<'de> for Search<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Search<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        let Self { found, within } = self;
        while let Some(field) = fields.next_key::<String>()? {
            match (within, field.as_str()) {
                (Part::Object, "metadata") => {
                    fields.next_value_seed(Search { found, within: Part::Metadata })?;
                    // All the labels have been seen, so a slice without this one has no Service.
                    found.service.get_or_insert_default();
                }
                (Part::Metadata, "labels") => {
                    fields.next_value_seed(Search { found, within: Part::Labels })?;
                }
                (Part::Metadata, "name") => found.name = fields.next_value()?,
                (Part::Metadata, "namespace") => found.namespace = fields.next_value()?,
                (Part::Metadata, "resourceVersion") => found.version = fields.next_value()?,
                (Part::Labels, raw::SERVICE_LABEL) => found.service = fields.next_value()?,
                _ => drop(fields.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}
