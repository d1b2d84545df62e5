//! One server's health.
//!
//! An unanswered query may only be a slow name, so it starts probes and changes nothing else. A
//! server leaves the rotation when a probe fails, or when its equals keep answering what it does
//! not. A server that still replies to anything is never down.

use std::time::{Duration, Instant};

use strum::IntoStaticStr;

use super::{
    budget::{Budget, Priority},
    rtt::Rtt,
};
use crate::upstream::Upstream;

const LOST_PROBES_UNTIL_DOWN: u8 = 3;
const LOST_RACES_UNTIL_DEGRADED: u8 = 3;
const MIN_PROBE_GAP: Duration = Duration::from_millis(150);
/// A server that is behind but keeps replying is busy, and is probed no more often than this.
const BUSY_PROBE_GAP: Duration = Duration::from_secs(1);
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// A server that fails again sooner than this is flapping, and stays out for longer each time.
const FLAP_WINDOW: Duration = Duration::from_secs(10);
const BUDGET_RETRY: Duration = Duration::from_millis(20);
/// Servers that have paused together resume a moment apart, and the first must not get all the
/// queries of the others.
const SETTLING_TIME: Duration = Duration::from_millis(100);
/// After a pause of the agent, timers fire before replies are read. This is the time to read them.
const READING_TIME: Duration = Duration::from_millis(2);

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

/// The times by which a pool judges its members.
#[derive(Clone, Copy)]
pub struct Patience {
    /// A server with an overdue packet is probed once it has sent nothing for this long.
    pub quiet: Duration,
    /// A probe that takes longer than this degrades the server. `None` if servers are not raced.
    pub slow_after: Option<Duration>,
}

pub struct Member {
    pub server: Upstream,
    pub health: Health,
    /// It has sent nothing since a probe that is late.
    is_silent: bool,
    /// It refuses, or answers only probes. No probe puts it back before this time.
    fails_until: Option<Instant>,
    /// It has only just ended a silence, and counts as failing until this time.
    settles_at: Option<Instant>,
    /// When it last ended a silence.
    resumed_at: Option<Instant>,
    /// It is asked only while no server of the other address family works.
    pub(super) is_standby: bool,
    /// It is asked only while no nearer server works.
    pub(super) distance: u8,
    /// The rank that the pool has last acted on, and whether moves were waiting for its probe then.
    pub(super) reported: ((Health, bool), bool),
    rtt: Option<Rtt>,
    /// Follows probes and the quickest replies, which measure the server and not a slow name.
    least_rtt: Option<Duration>,
    /// The quickest of its last few replies, which shows how long its queue is.
    recent_rtt: Option<Duration>,
    heard_at: Option<Instant>,
    /// When the latest packet that it has answered was sent.
    answered_through: Option<Instant>,
    /// When the latest packet that is overdue or refused was sent, and when to act on that.
    suspicion: Option<(Instant, Instant)>,
    probe_at: Option<Instant>,
    probed_at: Option<Instant>,
    /// When a probe becomes late, and whether its `READING_TIME` has been added.
    late_at: Option<(Instant, bool)>,
    unanswered_probes: u8,
    /// How many queries in a row another server has answered instead, and since when.
    lost_races: Option<(u8, Instant)>,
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
            is_silent: false,
            fails_until: None,
            settles_at: None,
            resumed_at: None,
            is_standby: false,
            distance: 0,
            reported: ((Health::Up, false), false),
            rtt: None,
            least_rtt: None,
            recent_rtt: None,
            heard_at: None,
            answered_through: None,
            suspicion: None,
            probe_at: None,
            probed_at: None,
            late_at: None,
            unanswered_probes: 0,
            lost_races: None,
            backoff: MIN_BACKOFF,
            failed_at: None,
            free_at: None,
        }
    }

    /// Lower is better.
    pub(super) fn rank(&self) -> (Health, bool) {
        (self.health, self.is_failing())
    }

    /// Whether it is worse than slow.
    pub(super) fn is_failing(&self) -> bool {
        self.health >= Health::Down
            || self.is_silent
            || self.fails_until.or(self.settles_at).is_some()
    }

    /// A server with a full queue loses probes and falls silent again and again. If the others got
    /// its load each time, they would take turns at being overwhelmed.
    pub(super) fn seems_overloaded(&self, now: Instant) -> bool {
        self.health < Health::Down
            && self.fails_until.is_none()
            && self.resumed_at.is_some_and(|at| now < at + FLAP_WINDOW)
    }

    /// Whether it seems to have lost a query that was sent then. A name that it has passed over is
    /// slow in any case, and can wait until it is known to be down.
    pub(super) fn seems_to_have_lost(&self, sent_at: Instant) -> bool {
        self.fails_until.is_some() || self.is_silent && !self.has_answered_since(sent_at)
    }

    pub(super) fn is_being_probed(&self) -> bool {
        self.unanswered_probes > 0
    }

    pub(super) fn recent_rtt(&self) -> Duration {
        self.recent_rtt.unwrap_or_default()
    }

    pub fn smoothed_rtt(&self) -> Option<Duration> {
        self.rtt.map(|rtt| rtt.smoothed)
    }

    pub(super) fn least_rtt(&self) -> Option<Duration> {
        self.least_rtt
    }

    pub(super) fn usual_max_rtt(&self) -> Option<Duration> {
        self.rtt.map(Rtt::usual_max)
    }

    /// If so, a packet sent then is not just waiting in the server's queue.
    pub(super) fn has_answered_since(&self, sent_at: Instant) -> bool {
        self.answered_through >= Some(sent_at)
    }

    /// Whether a probe is about to show how it is.
    pub(super) fn is_in_doubt(&self) -> bool {
        self.suspicion.is_some() || self.is_being_probed()
    }

    pub(super) fn wakes_at(&self) -> Option<Instant> {
        let others = [self.late_at.map(|(at, _)| at), self.suspicion.map(|(_, at)| at)];
        others.into_iter().chain([self.probe_at, self.settles_at]).flatten().min()
    }

    /// A packet sent at `sent_at` is overdue or was refused.
    pub(super) fn suspect(&mut self, sent_at: Instant, now: Instant) {
        let latest = self.suspicion.map_or(sent_at, |(other, _)| other.max(sent_at));
        self.suspicion = Some((latest, now));
    }

    /// Takes note of a reply of any kind. `slow_after` is that of `Patience`.
    pub(super) fn hear(&mut self, slow_after: Option<Duration>, now: Instant) {
        self.heard_at = Some(now);
        self.unanswered_probes = self.unanswered_probes.min(1);
        let Some(slow_after) = slow_after else { return };
        if self.is_silent || self.health == Health::Down {
            self.settles_at = Some(now + SETTLING_TIME);
            self.resumed_at = Some(now);
        }
        if std::mem::take(&mut self.is_silent) {
            self.late_at = Some((now + slow_after, false));
        }
    }

    pub(super) fn was_heard_within(&self, time: Duration, now: Instant) -> bool {
        self.heard_at.is_some_and(|at| now < at + time)
    }

    pub(super) fn measure(&mut self, sent_at: Instant, is_probe: bool, now: Instant) {
        let took = now.duration_since(sent_at);
        self.answered_through = self.answered_through.max(Some(sent_at));
        self.rtt = Some(Rtt::updated(self.rtt, took));
        let follow = |old: Option<Duration>, replies: u32| {
            let old = old.filter(|_| !is_probe).unwrap_or(took);
            Some(took.min((old * (replies - 1) + took) / replies))
        };
        self.least_rtt = follow(self.least_rtt, 64);
        self.recent_rtt = follow(self.recent_rtt, 4);
        self.lost_races.take_if(|_| !is_probe);
    }

    /// Another server has answered a query that this one has not. That finds a backend which
    /// answers probes, but has lost its own upstream. It has `grace` to answer a query after all.
    pub(super) fn lose_race(&mut self, grace: Duration, now: Instant) {
        let (count, since) = self.lost_races.get_or_insert((0, now));
        *count = count.saturating_add(1);
        let has_failed = *count >= LOST_RACES_UNTIL_DEGRADED && now >= *since + grace;
        if has_failed && self.health == Health::Up {
            self.set_failing(now);
        }
    }

    pub(super) fn set_failing(&mut self, now: Instant) {
        self.set_health(Health::Degraded, now);
        self.fails_until = self.probe_at;
    }

    /// It has answered a probe, or has answered at all after being down.
    pub(super) fn set_working(&mut self, is_slow: bool, now: Instant) {
        match self.fails_until.filter(|&until| now < until) {
            None => self.set_health(if is_slow { Health::Degraded } else { Health::Up }, now),
            until => (self.probe_at, self.late_at, self.unanswered_probes) = (until, None, 0),
        }
    }

    /// Ends the current series of probes. An unhealthy server is probed again after a backoff.
    pub(super) fn set_health(&mut self, health: Health, now: Instant) {
        self.health = health;
        self.is_silent = false;
        self.fails_until = None;
        self.late_at = None;
        self.unanswered_probes = 0;
        let needs_probes = matches!(health, Health::Degraded | Health::Down);
        self.probe_at = needs_probes.then(|| now + self.back_off(now));
    }

    /// The agent could not send the last probe, so its loss says nothing about the server.
    pub(super) fn forget_probe(&mut self, now: Instant) {
        let failure = (self.is_silent, self.fails_until);
        self.set_health(self.health, now);
        (self.is_silent, self.fails_until) = failure;
    }

    fn back_off(&mut self, now: Instant) -> Duration {
        let is_flapping = self.failed_at.replace(now).is_some_and(|at| now < at + FLAP_WINDOW);
        self.backoff = if is_flapping { (self.backoff * 2).min(MAX_BACKOFF) } else { MIN_BACKOFF };
        self.backoff
    }

    /// Returns whether to send a probe.
    ///
    /// Each step is timed from the one before, so a pause of the agent marks no server as down.
    pub(super) fn poll(&mut self, patience: Patience, budget: &mut Budget, now: Instant) -> bool {
        self.settles_at.take_if(|at| *at <= now);
        if let Some(slow_after) = patience.slow_after {
            self.check_lateness(slow_after, now);
        }
        let is_suspect = self.is_suspicion_due(patience.quiet, now);
        if !is_suspect && self.probe_at.is_none_or(|at| now < at) {
            return false;
        }
        if self.unanswered_probes == LOST_PROBES_UNTIL_DOWN {
            self.set_health(Health::Down, now);
            return false;
        }
        let is_quiet = self.heard_at.is_none_or(|at| now >= at + patience.quiet);
        let is_urgent = is_suspect && is_quiet;
        if !budget
            .spend(if is_urgent { Priority::UrgentProbe } else { Priority::RoutineProbe }, now)
        {
            match &mut self.suspicion {
                Some((_, at)) if is_suspect => *at = now + BUDGET_RETRY,
                _ => self.probe_at = Some(now + BUDGET_RETRY),
            }
            self.probe_at = self.probe_at.map(|at| at.max(now + BUDGET_RETRY));
            return false;
        }
        self.suspicion = None;
        self.note_probe(patience, now);
        true
    }

    fn note_probe(&mut self, patience: Patience, now: Instant) {
        let is_busy = self.unanswered_probes > 0 && self.heard_at > self.probed_at;
        self.probed_at = Some(now);
        if self.health == Health::Down {
            return self.set_health(Health::Down, now);
        }
        self.unanswered_probes += 1;
        if self.late_at.is_none() && !self.is_silent {
            self.late_at = patience.slow_after.map(|slow_after| (now + slow_after, false));
        }
        let least_gap = if is_busy { BUSY_PROBE_GAP } else { MIN_PROBE_GAP };
        let gap = least_gap.max(2 * self.least_rtt.unwrap_or_default());
        let is_last = self.unanswered_probes == LOST_PROBES_UNTIL_DOWN;
        self.probe_at = Some(now + if is_last { 2 * gap } else { gap });
    }

    fn check_lateness(&mut self, slow_after: Duration, now: Instant) {
        let Some((_, has_read)) = self.late_at.take_if(|(at, _)| *at <= now) else { return };
        if !has_read {
            self.late_at = Some((now + READING_TIME, true));
            return;
        }
        self.health = self.health.max(Health::Degraded);
        // Moving the queries of a server with a long queue is worth it only after a long silence.
        let silence = slow_after.max(self.least_rtt.unwrap_or_default());
        match self.heard_at.map(|at| at + silence).filter(|&at| now < at) {
            Some(silent_at) => self.late_at = Some((silent_at, false)),
            None => {
                self.is_silent = true;
                self.probe_at = self.probe_at.min(Some(now + MIN_PROBE_GAP.max(slow_after)));
            }
        }
    }

    /// A suspicion ends when the server answers that packet or a later one. Until then it calls
    /// for a probe as soon as the server is quiet, and otherwise only now and then.
    fn is_suspicion_due(&mut self, quiet: Duration, now: Instant) -> bool {
        let Some((sent_at, _)) = self.suspicion.filter(|&(_, at)| at <= now) else { return false };
        if self.has_answered_since(sent_at)
            || self.unanswered_probes > 0
            || self.health >= Health::Down
        {
            self.suspicion = None;
            return false;
        }
        let after = |at: Option<Instant>, time| at.map_or(now, |at| at + time);
        let due_at = after(self.heard_at, quiet).min(after(self.probed_at, BUSY_PROBE_GAP));
        self.suspicion = Some((sent_at, due_at));
        due_at <= now
    }
}
