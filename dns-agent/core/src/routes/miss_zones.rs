//! The zones in which the kernel treats a miss differently from the rest.

use std::collections::BTreeMap;

use dns_common::maps::{
    MISSES_AS_CLIENT, MISSES_BY_ZONE, MISSES_PUNT, MISSES_STEER, ZONE_ORDINARY, ZONE_PRIVATE,
    ZONE_STEERS_ALL, zone_steers,
};
use hickory_proto::rr::RecordType;

use super::{decision::Arrival, inputs::Misses, table::RouteTable};
use crate::{corefile::Matcher, wire::Name};

impl RouteTable {
    /// The kernel's `MISSES_*` for the zones of `miss_zones`. It never steers a private name.
    pub fn miss_handling(&self, zones: &BTreeMap<Name, u8>) -> u8 {
        match zones.values().any(|bits| bits & ZONE_STEERS_ALL != 0) {
            _ if self.steers_all_misses() => MISSES_STEER,
            _ if self.rules().all_need_client() => MISSES_AS_CLIENT,
            true => MISSES_BY_ZONE,
            false => MISSES_PUNT,
        }
    }

    /// Each zone with its `ZONE_*` bits. The longest zone that holds a name decides. The names of
    /// `--stub-zone` and `--nxdomain` are private, and those that need the client are steered
    /// unless the agent may ask as the pod.
    pub fn miss_zones(&self) -> BTreeMap<Name, u8> {
        let domain = self.zone().domain();
        let steered = self.rules().client_zones(domain).into_iter();
        let steered = Vec::from_iter(steered.map(|(zone, matcher)| (zone, steered_types(matcher))));
        let private = self.settings().private_zones().map(|zone| (zone.clone(), ZONE_PRIVATE));
        let mut zones = BTreeMap::from_iter(private);
        zones.entry(domain.clone()).or_insert(ZONE_ORDINARY);
        let mut own = Vec::new();
        for zone in steered.iter().map(|(zone, _)| *zone).chain([domain]) {
            let outer = zone.suffixes().find_map(|suffix| zones.get(suffix));
            let applies = |outer: &Name| {
                zone.within(outer).is_some()
                    && zone.within(domain).is_some() == outer.within(domain).is_some()
            };
            let bits = steered.iter().filter(|(outer, _)| applies(outer));
            if outer != Some(&ZONE_PRIVATE) {
                own.push((zone.clone(), bits.fold(ZONE_ORDINARY, |all, (_, bits)| all | bits)));
            }
        }
        zones.extend(own);
        zones
    }

    pub fn has_private_zones(&self) -> bool {
        self.settings().private_zones().next().is_some()
    }

    pub fn steers_all_misses(&self) -> bool {
        self.settings().misses == Misses::Steer
    }

    /// Whether the kernel steers this question if it has no record for it.
    pub fn steers(&self, name: &Name, qtype: RecordType, arrival: Arrival) -> bool {
        let zones = self.miss_zones();
        let bits = name.suffixes().find_map(|zone| zones.get(zone)).copied().unwrap_or_default();
        match self.miss_handling(&zones) {
            _ if bits == ZONE_PRIVATE => false,
            MISSES_STEER => true,
            _ if arrival == Arrival::PermittedPod => false,
            handling => handling == MISSES_AS_CLIENT || bits & zone_steers(qtype.into()) != 0,
        }
    }
}

/// The kernel tells only addresses from the rest. The agent hands other single types back.
fn steered_types(matcher: &Matcher) -> u8 {
    if matcher.types.is_empty() {
        return ZONE_STEERS_ALL;
    }
    let addresses = matcher.types.iter().filter(|qtype| qtype.is_ip_addr());
    addresses.fold(ZONE_ORDINARY, |bits, &qtype| bits | zone_steers(qtype.into()))
}
