//! Reads the datapath's count of each outcome.

use aya::maps::{MapData, PerCpuArray};
use dns_common::verdict::{AnyHook, Outcome, Tally, Verdict};

use crate::{error::Error, programs::Programs};

#[derive(Clone)]
pub struct Counters(std::sync::Arc<PerCpuArray<MapData, u64>>);

impl Counters {
    pub(crate) fn new(programs: &mut Programs) -> Result<Self, Error> {
        programs.map("reflex_counters").map(|map: PerCpuArray<_, _>| Self(map.into()))
    }

    /// How many queries have been answered from the zone, or would have been.
    pub fn zone_answers(&self) -> u64 {
        self.sum([Outcome::AnswerRecord, Outcome::AnswerProof, Outcome::PassObservedHit])
    }

    /// The queries to served addresses, of clients that are hooked to be served. One that has waited
    /// for a check is counted only when it is put back.
    pub fn client_queries(&self) -> u64 {
        use Outcome::{PassFromAgent, PassNotServed, PassSource, PuntAwaitsCheck};
        let is_counted = |it: &Outcome| {
            !matches!(it, PassNotServed | PassFromAgent | PassSource | PuntAwaitsCheck)
        };
        self.sum(Outcome::ALL.iter().copied().filter(is_counted))
    }

    /// The sum over all hooks.
    pub fn sum(&self, outcomes: impl IntoIterator<Item = Outcome>) -> u64 {
        let at_each_hook =
            |outcome| AnyHook::ALL.iter().map(move |&hook| self.get(hook, outcome).unwrap_or(0));
        outcomes.into_iter().flat_map(at_each_hook).sum()
    }

    pub fn get(&self, hook: impl Into<AnyHook>, outcome: Outcome) -> Result<u64, Error> {
        self.at(hook.into().counter_index(outcome))
    }

    pub fn of_verdict(&self, verdict: Verdict) -> u64 {
        self.sum(Outcome::ALL.iter().copied().filter(|outcome| outcome.verdict() == verdict))
    }

    pub fn tally(&self, tally: Tally) -> u64 {
        self.at(tally.index()).unwrap_or(0)
    }

    fn at(&self, index: u32) -> Result<u64, Error> {
        Ok(self.0.get(&index, 0)?.iter().sum())
    }
}
