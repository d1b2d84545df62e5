//! The ways in which the configuration of cluster DNS makes its zone differ from a plain one.

use std::collections::BTreeSet;

/// The default is the zone as the agent serves it when it knows of no Corefile.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ZoneOptions {
    pub exposure: Exposure,
    pub order: Order,
    pub flags: FlagChanges,
    /// Whether a plugin may change the answer for an ExternalName.
    pub changes_aliases: bool,
    /// `None` if they all follow from the records' TTL.
    pub other_ttls: Option<OtherTtls>,
}

/// Which objects have records. Each option only removes or renames names below a Service or a
/// namespace that exists, so the kernel's denials stay right.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Exposure {
    /// If set, only these namespaces have records.
    pub namespaces: Option<BTreeSet<String>>,
    /// A selector that the agent does not evaluate picks the objects.
    pub selects_objects: bool,
    pub hides_empty_services: bool,
    pub hides_endpoints: bool,
    /// An endpoint without a hostname is not named after its address.
    pub renames_endpoints: bool,
}

impl Exposure {
    pub(super) fn may_hide(&self, namespace: &str) -> bool {
        self.selects_objects || self.namespaces.as_ref().is_some_and(|it| !it.contains(namespace))
    }
}

/// The order of the addresses in an answer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Order {
    /// Each is first equally often.
    #[default]
    Shuffled,
    /// That of their source.
    Fixed,
    /// Only cluster DNS knows, and it may differ for each query.
    ByServer,
}

/// What the `header` plugin does to the flags of replies.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FlagChanges {
    set: u16,
    cleared: u16,
}

impl FlagChanges {
    pub fn set(&mut self, bit: u16) {
        self.set |= bit;
    }

    pub fn clear(&mut self, bit: u16) {
        self.set &= !bit;
        self.cleared |= bit;
    }

    pub fn apply(self, flags: u16) -> u16 {
        flags & !self.cleared | self.set
    }
}

/// The `cache` plugin changes the TTLs of all that passes through it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OtherTtls {
    /// The field of the SOA, which no cache changes.
    pub soa_minimum: u32,
    /// The TTL of the SOA in a denial.
    pub denial: u32,
    /// The TTL of a reverse name, which a cache of the cluster's domain does not see.
    pub pointer: u32,
    /// The most for any record.
    pub max: u32,
}
