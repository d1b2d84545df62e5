//! Whether the agent is healthy, and whether it is ready.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use crate::kernel::monotonic_ns;

const STALL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Status {
    beat_ns: AtomicU64,
    is_ready: AtomicBool,
}

impl Status {
    /// Called by the task that answers queries.
    pub fn beat(&self) {
        self.beat_ns.store(monotonic_ns(), Relaxed);
    }

    pub fn is_healthy(&self) -> bool {
        Duration::from_nanos(monotonic_ns().saturating_sub(self.beat_ns.load(Relaxed))) < STALL
    }

    pub fn set_ready(&self, is_ready: bool) {
        self.is_ready.store(is_ready, Relaxed);
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Relaxed)
    }
}
