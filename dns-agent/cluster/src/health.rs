//! Judges when to look for a better API server than the present one.

use std::time::{Duration, Instant};

use crate::update::LIVE_FOR;

/// Moving reopens every watch, which adds to the load on a control plane that is already busy.
const PATIENCE_WHEN_BUSY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct ServerHealth {
    pub services_current_until: Instant,
    /// When to look for another server, if nothing happens before.
    pub search_at: Instant,
    /// Whether it has answered 429 since it last showed Services to be current.
    pub is_busy: bool,
}

impl ServerHealth {
    pub fn new(now: Instant) -> Self {
        Self { services_current_until: now, search_at: now, is_busy: false }
    }

    pub fn note_connection(&mut self, now: Instant) {
        self.search_at = now + LIVE_FOR;
        self.is_busy = false;
    }

    pub fn note_current(&mut self, until: Instant) {
        *self = Self { services_current_until: until, search_at: until, is_busy: false };
    }

    /// A list is on its way, or the agent lacks a permission. Another server would do no better.
    pub fn note_activity(&mut self, now: Instant) {
        self.search_at = self.search_at.max(now + LIVE_FOR);
    }

    pub fn note_busy(&mut self, now: Instant) {
        if !std::mem::replace(&mut self.is_busy, true) {
            self.search_at = self.search_at.max(now + PATIENCE_WHEN_BUSY);
        }
    }
}
