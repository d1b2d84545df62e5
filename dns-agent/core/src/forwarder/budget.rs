//! Bounds the packets that no client asked for: hedges, retries, probes, refreshes and audits.

use std::time::Instant;

const CAPACITY: f64 = 30.0;
const PER_SECOND: f64 = 8.0;
/// Only answers earn more, so a pool that stops answering is not sent more.
const PER_ANSWER: f64 = 0.1;

/// Each leaves a part of the budget to the next, so that hedges cannot keep a dead server from
/// being found, nor a recovered one from coming back.
#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    Optional,
    RoutineProbe,
    /// The first probe of a server that has stopped replying.
    UrgentProbe,
}

pub struct Budget {
    balance: f64,
    counted_at: Instant,
}

impl Budget {
    pub fn new(now: Instant) -> Self {
        Self { balance: CAPACITY, counted_at: now }
    }

    pub fn earn(&mut self) {
        self.balance = (self.balance + PER_ANSWER).min(CAPACITY);
    }

    pub fn spend(&mut self, priority: Priority, now: Instant) -> bool {
        let earned = now.duration_since(self.counted_at).as_secs_f64() * PER_SECOND;
        self.balance = (self.balance + earned).min(CAPACITY);
        self.counted_at = now;
        let reserve = match priority {
            Priority::Optional => 14.0,
            Priority::RoutineProbe => 4.0,
            Priority::UrgentProbe => 0.0,
        };
        let can_afford = self.balance >= reserve + 1.0;
        if can_afford {
            self.balance -= 1.0;
        }
        can_afford
    }
}
