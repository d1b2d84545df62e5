//! Tells the datapath which names must never be steered or passed while the agent lives.

use aya::maps::{
    MapData,
    lpm_trie::{Key, LpmTrie},
};
use dns_common::maps::{ZONE_KEY_LEN, ZONE_ORDINARY, ZONE_PRIVATE};
use reflex_core::wire::Name;

use crate::{error::Error, programs::Programs};

pub struct PrivateZones {
    map: LpmTrie<MapData, [u8; ZONE_KEY_LEN], u8>,
    zones: Vec<Name>,
}

impl PrivateZones {
    pub(crate) fn new(programs: &mut Programs) -> Result<Self, Error> {
        Ok(Self { map: programs.map("reflex_private")?, zones: Vec::new() })
    }

    /// The cluster's own `domain` is not private for being inside one of `zones`.
    pub fn set(&mut self, zones: &[Name], domain: &Name) -> Result<(), Error> {
        let private = zones.iter().map(|zone| (zone, ZONE_PRIVATE));
        let mut written = Vec::new();
        for (zone, value) in [(domain, ZONE_ORDINARY)].into_iter().chain(private) {
            self.map.insert(&key_of(zone), value, 0)?;
            written.push(zone.clone());
        }
        for old in self.zones.iter().filter(|old| !written.contains(old)) {
            self.map.remove(&key_of(old))?;
        }
        self.zones = written;
        Ok(())
    }
}

fn key_of(zone: &Name) -> Key<[u8; ZONE_KEY_LEN]> {
    let backwards = |label: &str| Vec::from_iter(label.bytes().rev().chain([label.len() as u8]));
    let bytes = Vec::from_iter(zone.labels().rev().flat_map(backwards));
    let data = std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0));
    Key::new(bytes.len() as u32 * 8, data)
}
