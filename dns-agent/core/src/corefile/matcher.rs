//! The names, types and clients that a rule of cluster DNS can match.
//!
//! A matcher may cover more than its rule does, and never less.

use std::collections::BTreeSet;

use hickory_proto::rr::RecordType;
use ipnet::IpNet;
use regex::Regex;

use crate::wire::{Name, Question};

/// The default matches every query.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Matcher {
    pub names: Names,
    /// Empty for every type.
    pub types: Vec<RecordType>,
    pub clients: Clients,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Names {
    /// This name, and every name below it.
    Zone(Name),
    /// The names in a zone that match a regular expression.
    Pattern(Name, NamePattern),
    Exact(BTreeSet<Name>),
}

#[derive(Clone, Debug)]
pub struct NamePattern(pub Regex);

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Clients {
    /// The rule does not look at who asks.
    #[default]
    Ignored,
    /// The rule compares the client's address with these networks.
    Networks(Vec<IpNet>),
    /// The rule reads the client's address, in a way that the agent does not evaluate.
    Unknown,
}

impl Default for Names {
    fn default() -> Self {
        Self::Zone(Name::default())
    }
}

impl PartialEq for NamePattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl Matcher {
    pub fn of_names(names: Names) -> Self {
        Self { names, ..Self::default() }
    }

    pub fn of_zone(zone: Name) -> Self {
        Self::of_names(Names::Zone(zone))
    }

    pub fn of_type(qtype: RecordType) -> Self {
        Self { types: vec![qtype], ..Self::default() }
    }

    /// Whether the rule can match this question from some client.
    pub fn covers(&self, question: &Question) -> bool {
        let has_type = self.types.is_empty()
            || question.qtype == RecordType::ANY
            || self.types.contains(&question.qtype);
        has_type && self.names.contains(&question.name)
    }
}

impl Names {
    pub fn contains(&self, name: &Name) -> bool {
        match self {
            Self::Zone(zone) => name.within(zone).is_some(),
            // CoreDNS escapes unusual bytes differently, so a name with any might match there.
            Self::Pattern(zone, NamePattern(regex)) => {
                name.within(zone).is_some()
                    && (!name.is_plain() || regex.is_match(&name.to_string()))
            }
            Self::Exact(names) => names.contains(name),
        }
    }

    /// Whether any of these names can be in `zone`.
    pub fn overlaps(&self, zone: &Name) -> bool {
        match self {
            Self::Zone(own) | Self::Pattern(own, _) => own.overlaps(zone),
            Self::Exact(names) => names.iter().any(|name| name.within(zone).is_some()),
        }
    }
}
