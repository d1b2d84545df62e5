//! Bounds the packets that no client asked for: hedges, refreshes and probes.

use std::time::Instant;

const CAPACITY: f64 = 40.0;
/// Only probes may spend this part, so that hedges cannot keep a dead backend from being detected.
const RESERVE: f64 = 10.0;
const PER_SECOND: f64 = 10.0;
/// Only answers earn more, so a pool that stops answering is not sent more.
const PER_ANSWER: f64 = 0.1;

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

    pub fn spend(&mut self, now: Instant) -> bool {
        self.spend_down_to(RESERVE, now)
    }

    pub fn spend_on_probe(&mut self, now: Instant) -> bool {
        self.spend_down_to(0.0, now)
    }

    fn spend_down_to(&mut self, floor: f64, now: Instant) -> bool {
        let earned = now.duration_since(self.counted_at).as_secs_f64() * PER_SECOND;
        self.balance = (self.balance + earned).min(CAPACITY);
        self.counted_at = now;
        let can_afford = self.balance >= floor + 1.0;
        if can_afford {
            self.balance -= 1.0;
        }
        can_afford
    }
}
