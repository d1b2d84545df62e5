//! Reads the datapath's count of each outcome.

use aya::maps::{MapData, PerCpuArray};
use dns_common::verdict::{Hook, Outcome, counter_index};

use super::{Error, Programs};

pub struct Counters(PerCpuArray<MapData, u64>);

impl Counters {
    pub(super) fn new(programs: &mut Programs) -> Result<Self, Error> {
        programs.map("reflex_counters").map(Self)
    }

    pub fn get(&self, hook: Hook, outcome: Outcome) -> Result<u64, Error> {
        Ok(self.0.get(&counter_index(hook, outcome), 0)?.iter().sum())
    }
}
