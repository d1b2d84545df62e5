//! One server's health.
//!
//! An unanswered query may only be a slow name, so it starts probes and changes nothing else. Only
//! the probes' results take a server out of use, or put it back.

use std::time::{Duration, Instant};

use strum::IntoStaticStr;

use super::budget::Budget;
use crate::upstream::Upstream;

const LOST_PROBES_UNTIL_DOWN: u8 = 3;
const MIN_PROBE_GAP: Duration = Duration::from_millis(150);
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// A server that fails again sooner than this is flapping, and stays out for longer each time.
const FLAP_WINDOW: Duration = Duration::from_secs(10);
const BUDGET_RETRY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Health {
    Up,
    /// Slow, refusing or recently silent. It is asked only if no other server is up.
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
    /// Follows the quickest replies, which measure the network and not a slow name.
    least: Duration,
}

pub struct Member {
    pub server: Upstream,
    pub health: Health,
    /// The health that the last event has announced.
    pub(super) reported_health: Health,
    rtt: Option<Rtt>,
    /// When the latest packet that it answered was sent.
    answered_through: Option<Instant>,
    probe_at: Option<Instant>,
    /// When an unanswered probe makes it `Degraded`.
    late_at: Option<Instant>,
    unanswered_probes: u8,
    backoff: Duration,
    failed_at: Option<Instant>,
    /// When its packet rate allows the next packet.
    pub(super) free_at: Option<Instant>,
}

impl Member {
    pub fn new(server: Upstream) -> Self {
        Self {
            server,
            health: Health::Up,
            reported_health: Health::Up,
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

    /// The longest that a reply usually takes.
    pub fn usual_max_rtt(&self) -> Option<Duration> {
        self.rtt.map(|rtt| rtt.smoothed + 4 * rtt.deviation)
    }

    pub fn wakes_at(&self) -> Option<Instant> {
        self.probe_at.into_iter().chain(self.late_at).min()
    }

    /// A packet sent at `sent_at` is overdue or was refused. Unless the server has answered a later
    /// one, probes begin.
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

    /// Ends the current series of probes. An unhealthy server is probed again after a backoff.
    pub fn set_health(&mut self, health: Health, now: Instant) {
        self.health = health;
        self.late_at = None;
        self.unanswered_probes = 0;
        let needs_probes = matches!(health, Health::Degraded | Health::Down);
        self.probe_at = needs_probes.then(|| now + self.back_off(now));
    }

    fn back_off(&mut self, now: Instant) -> Duration {
        let is_flapping = self.failed_at.replace(now).is_some_and(|at| now < at + FLAP_WINDOW);
        self.backoff = if is_flapping { (self.backoff * 2).min(MAX_BACKOFF) } else { MIN_BACKOFF };
        self.backoff
    }

    /// Returns whether to send a probe. One that takes longer than `slow_after` degrades the server.
    ///
    /// Each step is timed from the one before, so a pause of the agent marks no server as down.
    pub fn poll(
        &mut self,
        slow_after: Option<Duration>,
        budget: &mut Budget,
        now: Instant,
    ) -> bool {
        if self.late_at.take_if(|at| *at <= now).is_some() {
            self.health = self.health.max(Health::Degraded);
        }
        if self.probe_at.is_none_or(|at| now < at) {
            return false;
        }
        if self.unanswered_probes == LOST_PROBES_UNTIL_DOWN {
            self.set_health(Health::Down, now);
            return false;
        }
        if !budget.spend_on_probe(now) {
            self.probe_at = Some(now + BUDGET_RETRY);
            return false;
        }
        if self.health == Health::Down {
            self.set_health(Health::Down, now);
            return true;
        }
        self.unanswered_probes += 1;
        self.late_at = self.late_at.or(slow_after.map(|slow_after| now + slow_after));
        let gap = self.least_rtt().map_or(MIN_PROBE_GAP, |rtt| MIN_PROBE_GAP.max(2 * rtt));
        let is_last = self.unanswered_probes == LOST_PROBES_UNTIL_DOWN;
        self.probe_at = Some(now + if is_last { 2 * gap } else { gap });
        true
    }
}
