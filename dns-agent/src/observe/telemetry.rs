//! The state that the threads share for metrics, health checks and `status`.

use std::{collections::BTreeMap, sync::Arc};

use reflex_core::{
    desired::{DesiredState, PodStanding},
    hooks::HookStatus,
    model::Key,
    permits::{Basis, PodAddress},
    resolver::ReplySource,
    search_list::{NoShortcut, SearchList},
};
use reflex_kernel::Counters;
use tokio::sync::watch;

use super::{metrics::Metrics, tracer::Tracer, trial_metrics::TrialMetrics, vitals::Vitals};

/// By link, the pods for which the search shortcut is turned on.
pub type ShortcutStandings = BTreeMap<u32, Result<Arc<SearchList>, NoShortcut>>;

pub struct Telemetry {
    /// The agent's counts.
    pub metrics: Metrics,
    /// The kernel's counts.
    pub counters: Counters,
    pub vitals: Vitals,
    pub tracer: Tracer,
    pub trial: TrialMetrics,
    pub hooks: watch::Receiver<HookStatus>,
    pub desired: watch::Receiver<Arc<DesiredState>>,
    /// What the checks have shown.
    pub bases: watch::Sender<BTreeMap<PodAddress, Basis>>,
    pub shortcuts: watch::Sender<ShortcutStandings>,
}

impl Telemetry {
    pub fn new(
        counters: Counters,
        tracer: Tracer,
        hooks: watch::Receiver<HookStatus>,
        desired: watch::Receiver<Arc<DesiredState>>,
    ) -> Self {
        let vitals = Vitals::default();
        vitals.note_progress();
        Self {
            metrics: Metrics::default(),
            counters,
            vitals,
            tracer,
            trial: TrialMetrics::default(),
            hooks,
            desired,
            bases: watch::Sender::default(),
            shortcuts: watch::Sender::default(),
        }
    }

    pub fn standings(&self) -> BTreeMap<Key, PodStanding> {
        let (desired, bases) = (self.desired.borrow().clone(), self.bases.borrow().clone());
        desired.standings(&self.hooks.borrow(), &bases)
    }

    /// How many queries the zone has answered, in the kernel and in the agent.
    pub fn zone_answers(&self) -> u64 {
        self.counters.zone_answers() + self.metrics.replies_from(ReplySource::Zone)
    }
}
