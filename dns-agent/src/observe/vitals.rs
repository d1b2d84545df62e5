//! Whether the agent is healthy, whether it is ready, and how fresh its zone is.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use reflex_kernel::monotonic_ns;

/// The agent is unhealthy once the engine has made no progress for this long.
const STALL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Vitals {
    progress_at_ns: AtomicU64,
    is_ready: AtomicBool,
    /// In milliseconds since 1970, or zero.
    confirmed_at: AtomicU64,
}

impl Vitals {
    /// The engine calls this at each tick.
    pub fn note_progress(&self) {
        self.progress_at_ns.store(monotonic_ns(), Relaxed);
    }

    pub fn is_healthy(&self) -> bool {
        Duration::from_nanos(monotonic_ns().saturating_sub(self.progress_at_ns.load(Relaxed)))
            < STALL
    }

    /// Records the time at which an API server last showed that the zone was current.
    pub fn confirm_zone(&self, at: SystemTime) {
        let since = at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        self.confirmed_at.store(since.as_millis() as u64, Relaxed);
    }

    pub fn zone_age(&self) -> Option<Duration> {
        let millis = Some(self.confirmed_at.load(Relaxed)).filter(|&millis| millis != 0)?;
        Some((SystemTime::UNIX_EPOCH + Duration::from_millis(millis)).elapsed().unwrap_or_default())
    }

    pub fn set_ready(&self, is_ready: bool) {
        self.is_ready.store(is_ready, Relaxed);
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Relaxed)
    }
}
