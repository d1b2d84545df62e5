//! What shapes the zone besides its objects.

use hickory_proto::rr::{RData, Record, rdata};
use serde::{Deserialize, Serialize};
use strum::{EnumString, VariantNames};

use super::options::{OtherTtls, ZoneOptions};
use crate::wire::Name;

/// Nothing transfers this zone. A serial that changed would mean rewriting every stored denial.
const SERIAL: u32 = 1;
pub const MAX_SOA_TTL: u32 = 300;

/// Which EndpointSlices the agent watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumString, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum WatchedEndpoints {
    None,
    Headless,
    All,
}

/// Whether `<dashed address>.<namespace>.pod` resolves.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PodNames {
    /// That depends on pods that the agent does not watch, or on a Corefile that it has not read.
    #[default]
    Unknown,
    Disabled,
    /// It resolves to the address in the name, in any namespace that exists.
    Insecure,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ZoneSettings {
    pub domain: Name,
    pub ttl: u32,
    pub pod_names: PodNames,
    pub options: ZoneOptions,
    pub endpoints: WatchedEndpoints,
    /// Whether a slice is seen even if it lacks the headless label, as it is in manifests.
    pub sees_unlabelled: bool,
}

/// What most clusters have.
impl Default for ZoneSettings {
    fn default() -> Self {
        Self {
            domain: "cluster.local".parse().expect("it is a name"),
            ttl: 5,
            pod_names: PodNames::Unknown,
            options: ZoneOptions::default(),
            endpoints: WatchedEndpoints::Headless,
            sees_unlabelled: false,
        }
    }
}

impl ZoneSettings {
    pub fn other_ttls(&self) -> OtherTtls {
        let ttl = self.ttl.min(MAX_SOA_TTL);
        self.options.other_ttls.unwrap_or(OtherTtls {
            soa_minimum: ttl,
            denial: ttl,
            pointer: self.ttl,
            max: u32::MAX,
        })
    }

    pub(super) fn soa(&self) -> Record {
        let name = |labels| self.domain.under(labels).unwrap_or_default().to_wire();
        let OtherTtls { soa_minimum, denial, .. } = self.other_ttls();
        let soa = rdata::SOA::new(
            name("ns.dns"),
            name("hostmaster"),
            SERIAL,
            7200,
            1800,
            86400,
            soa_minimum,
        );
        Record::from_rdata(self.domain.to_wire(), denial, RData::SOA(soa))
    }
}
