//! One server's health: suspicion, probes and recovery.
//!
//! An unanswered query only raises suspicion, since the name may be a slow one. Probes decide.

use std::time::{Duration, Instant};

use super::{Server, budget::Budget};

const PROBES_TO_CONDEMN: u8 = 3;
const MIN_PROBE_GAP: Duration = Duration::from_millis(150);
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// A server that fails again sooner than this is flapping, and stays out for longer each time.
const PROBATION: Duration = Duration::from_secs(10);
const BUDGET_RETRY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Up,
    /// Slow, refusing or lately silent: asked only if no equal is up.
    Degraded,
    Down,
    /// It forwards to this agent.
    Looping,
}

/// Round-trip times, smoothed as in RFC 6298.
#[derive(Clone, Copy)]
struct Rtt {
    smoothed: Duration,
    deviation: Duration,
    /// Follows the quickest replies, which show the path and not the name.
    least: Duration,
}

pub struct Member {
    pub server: Server,
    pub health: Health,
    rtt: Option<Rtt>,
    /// When the latest packet that it answered was sent.
    answered_through: Option<Instant>,
    probe_at: Option<Instant>,
    late_at: Option<Instant>,
    unanswered_probes: u8,
    backoff: Duration,
    failed_at: Option<Instant>,
    /// When its packet budget next has room.
    pub free_at: Option<Instant>,
}

impl Member {
    pub fn new(server: Server) -> Self {
        Self {
            server,
            health: Health::Up,
            rtt: None,
            answered_through: None,
            probe_at: None,
            late_at: None,
            unanswered_probes: 0,
            backoff: MIN_BACKOFF,
            failed_at: None,
            free_at: None,
        }
    }

    pub fn smoothed_rtt(&self) -> Option<Duration> {
        self.rtt.map(|rtt| rtt.smoothed)
    }

    pub fn least_rtt(&self) -> Option<Duration> {
        self.rtt.map(|rtt| rtt.least)
    }

    /// How long a reply takes at most, as a rule.
    pub fn usual_limit(&self) -> Option<Duration> {
        self.rtt.map(|rtt| rtt.smoothed + 4 * rtt.deviation)
    }

    pub fn wakes_at(&self) -> Option<Instant> {
        self.probe_at.into_iter().chain(self.late_at).min()
    }

    /// A packet sent at `sent_at` is overdue or was refused.
    pub fn suspect(&mut self, sent_at: Instant, now: Instant) {
        let is_cleared = self.answered_through.is_some_and(|through| through > sent_at);
        if !is_cleared && self.health == Health::Up {
            self.probe_at.get_or_insert(now);
        }
    }

    pub fn measure(&mut self, sent_at: Instant, now: Instant) {
        let took = now.duration_since(sent_at);
        self.answered_through = self.answered_through.max(Some(sent_at));
        self.rtt = Some(match self.rtt {
            None => Rtt { smoothed: took, deviation: took / 2, least: took },
            Some(old) => Rtt {
                smoothed: (old.smoothed * 7 + took) / 8,
                deviation: (old.deviation * 3 + old.smoothed.abs_diff(took)) / 4,
                least: took.min((old.least * 63 + took) / 64),
            },
        });
    }

    /// Ends any run of probes with this finding.
    pub fn settle(&mut self, health: Health, now: Instant) {
        (self.health, self.late_at, self.unanswered_probes) = (health, None, 0);
        let needs_probes = matches!(health, Health::Degraded | Health::Down);
        self.probe_at = needs_probes.then(|| now + self.back_off(now));
    }

    fn back_off(&mut self, now: Instant) -> Duration {
        let is_relapse = self.failed_at.replace(now).is_some_and(|at| now < at + PROBATION);
        self.backoff = if is_relapse { (self.backoff * 2).min(MAX_BACKOFF) } else { MIN_BACKOFF };
        self.backoff
    }

    /// Returns whether to send a probe. With `patience`, one that takes longer degrades it.
    ///
    /// Each step is timed from the one before, so a pause of the agent's own condemns nobody.
    pub fn poll(&mut self, patience: Option<Duration>, budget: &mut Budget, now: Instant) -> bool {
        if self.late_at.take_if(|at| *at <= now).is_some() {
            self.health = self.health.max(Health::Degraded);
        }
        if self.probe_at.is_none_or(|at| now < at) {
            return false;
        }
        if self.unanswered_probes == PROBES_TO_CONDEMN {
            self.settle(Health::Down, now);
            return false;
        }
        if !budget.spend_on_probe(now) {
            self.probe_at = Some(now + BUDGET_RETRY);
            return false;
        }
        if self.health == Health::Down {
            self.settle(Health::Down, now);
            return true;
        }
        self.unanswered_probes += 1;
        self.late_at = self.late_at.or(patience.map(|patience| now + patience));
        let gap = self.least_rtt().map_or(MIN_PROBE_GAP, |rtt| MIN_PROBE_GAP.max(2 * rtt));
        let is_last = self.unanswered_probes == PROBES_TO_CONDEMN;
        self.probe_at = Some(now + if is_last { 2 * gap } else { gap });
        true
    }
}
