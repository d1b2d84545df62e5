//! The state that the threads share for metrics, health checks and `status`.

use std::sync::Arc;

use reflex_core::{desired::DesiredState, hooks::HookStatus, resolver::ReplySource};
use reflex_kernel::Counters;
use tokio::sync::watch;

use super::{metrics::Metrics, tracer::Tracer, vitals::Vitals};

pub struct Telemetry {
    /// The agent's counts.
    pub metrics: Metrics,
    /// The kernel's counts.
    pub counters: Counters,
    pub vitals: Vitals,
    pub tracer: Tracer,
    pub hooks: watch::Receiver<HookStatus>,
    pub desired: watch::Receiver<Arc<DesiredState>>,
}

impl Telemetry {
    pub fn new(
        counters: Counters,
        hooks: watch::Receiver<HookStatus>,
        desired: watch::Receiver<Arc<DesiredState>>,
    ) -> Self {
        let vitals = Vitals::default();
        vitals.note_progress();
        Self {
            metrics: Metrics::default(),
            counters,
            vitals,
            tracer: Tracer::default(),
            hooks,
            desired,
        }
    }

    /// How many queries the zone has answered, in the kernel and in the agent.
    pub fn zone_answers(&self) -> u64 {
        self.counters.zone_answers() + self.metrics.replies_from(ReplySource::Zone)
    }
}
