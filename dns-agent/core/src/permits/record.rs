//! What is known of one address, and when it is checked next.

use std::time::{Duration, Instant};

use super::{basis::Basis, check::CheckResult};
use crate::{hooks::NoCheck, policy::PodVerdict};

/// How long a check's result holds, from the check's start.
const LIFETIME: Duration = Duration::from_secs(35);
/// The CNI may be late with a policy, so checks follow a change by 1, 2, 4, 8 and 16 s.
const EARLY_GAPS: [u64; 5] = [1, 1, 2, 4, 8];
/// The usual time between checks is this, less up to `USUAL_JITTER`.
const USUAL_GAP: Duration = Duration::from_secs(30);
pub const USUAL_JITTER: Duration = Duration::from_secs(3);
/// How often the datapath is asked whether a pod that is due for a check has sent a query.
const LOOK_AGAIN: Duration = Duration::from_secs(2);
/// A backend may be dead, so a pod loses its way to the backends only after this many tries in a row.
const BACKEND_TRIES: u8 = 3;

pub struct Record {
    pub basis: Basis,
    pub verdict: PodVerdict,
    /// The result of the last check that could tell. A denial outlasts idleness and outages.
    pub was_answered: Option<bool>,
    /// The `denial_revision` of its permit, until that expires. An outage renews such a permit.
    permitted_under: Option<u64>,
    /// Whether the basis has been kept or given only because of an outage.
    rests_on_outage: bool,
    expires_at: Instant,
    pub due_at: Instant,
    /// After a check that could not be sent, no query starts another before this.
    pub retry_at: Instant,
    /// Whether the next check is made even if the pod does not ask.
    pub is_owed: bool,
    /// If so, it is checked only while it asks, and its next query waits for that.
    is_lazy: bool,
    checks_since_change: usize,
    /// The checks that have tried a backend since one last answered it. `None` if none has yet.
    backend_tries: Option<u8>,
}

impl Record {
    pub fn new(verdict: PodVerdict, is_lazy: bool, now: Instant) -> Self {
        Self {
            basis: Basis::Idle,
            verdict,
            was_answered: None,
            permitted_under: None,
            rests_on_outage: false,
            expires_at: now,
            due_at: now,
            retry_at: now,
            is_owed: !is_lazy,
            is_lazy,
            checks_since_change: 0,
            backend_tries: None,
        }
    }

    /// Such checks repeat a recent one, so they are the first to wait when there are too many.
    pub fn is_early_repeat(&self) -> bool {
        self.basis != Basis::Idle && (1..=EARLY_GAPS.len()).contains(&self.checks_since_change)
    }

    /// Whether backends can be asked under its address. A permit shows only that the Service can.
    pub fn may_ask_backends(&self) -> bool {
        self.basis == Basis::Permit && self.backend_tries.is_some_and(|it| it < BACKEND_TRIES)
    }

    /// Whether the next check is to try a backend. If so, it counts as tried.
    pub fn take_backend_try(&mut self, is_needed: bool) -> bool {
        let is_tried = is_needed || self.checks_since_change == 0;
        self.backend_tries = self.backend_tries.map(|it| it.saturating_add(is_tried.into()));
        is_tried
    }

    pub fn note_backend_reply(&mut self) {
        self.backend_tries = Some(0);
    }

    /// Takes a verdict with another revision. The first check after it is made at `check_at`.
    pub fn revise(&mut self, verdict: PodVerdict, is_outage: bool, check_at: Instant) {
        let could_deny = verdict.denial_revision != self.verdict.denial_revision;
        self.verdict = verdict;
        self.checks_since_change = 0;
        // A stream of changes must not put the check off for ever.
        self.due_at = self.due_at.min(check_at);
        if self.basis == Basis::Permit && (could_deny || !is_outage) {
            (self.basis, self.due_at, self.is_owed) = match self.is_lazy {
                true => (Basis::Idle, check_at, false),
                false => (Basis::Pending, check_at, true),
            };
        }
    }

    pub fn wakes_at(&self) -> Instant {
        if self.basis == Basis::Idle { self.due_at } else { self.due_at.min(self.expires_at) }
    }

    pub fn expire_if_due(&mut self, is_outage: bool, now: Instant) {
        if now < self.expires_at {
            return;
        }
        if is_outage && self.basis == Basis::Permit {
            (self.expires_at, self.rests_on_outage) = (now + LIFETIME, true);
        } else {
            (self.basis, self.permitted_under) = (Basis::Idle, None);
        }
    }

    /// It was due for a check, but has not asked.
    pub fn put_off(&mut self, now: Instant) {
        self.due_at = now + LOOK_AGAIN;
    }

    /// Cluster DNS answers again.
    pub fn end_outage(&mut self, check_at: Instant) {
        if std::mem::take(&mut self.rests_on_outage) {
            self.due_at = self.due_at.min(check_at);
        }
    }

    /// Takes the result of a check that began at `started_at`.
    pub fn conclude(&mut self, result: CheckResult, started_at: Instant, jitter: Duration) {
        let revision = self.verdict.denial_revision;
        let basis = match result {
            CheckResult::NotSent => {
                self.put_off(started_at);
                self.retry_at = self.due_at;
                return;
            }
            CheckResult::Permit => Basis::Permit,
            CheckResult::Denied => Basis::Denied,
            CheckResult::Captured => Basis::Fallback(NoCheck::Captured),
            CheckResult::Outage if self.permitted_under == Some(revision) => Basis::Permit,
            CheckResult::Outage if self.was_answered == Some(false) => Basis::Denied,
            CheckResult::Outage => Basis::Fallback(NoCheck::Outage),
        };
        // Heavy loss can look like a denial, so a lost permit is soon asked for again.
        if basis == Basis::Denied && self.was_answered == Some(true) {
            self.checks_since_change = 0;
        }
        match result {
            CheckResult::Permit | CheckResult::Denied => {
                self.was_answered = Some(result == CheckResult::Permit);
            }
            CheckResult::Captured => self.was_answered = None,
            _ => {}
        }
        self.rests_on_outage = result == CheckResult::Outage;
        self.permitted_under = (basis == Basis::Permit).then_some(revision);
        self.hold(basis, started_at, jitter);
    }

    pub fn hold(&mut self, basis: Basis, since: Instant, jitter: Duration) {
        let early = EARLY_GAPS.get(self.checks_since_change).copied().map(Duration::from_secs);
        self.checks_since_change += 1;
        self.basis = basis;
        self.expires_at = since + LIFETIME;
        self.due_at = since + early.unwrap_or(USUAL_GAP - jitter);
        self.is_owed =
            early.is_some() && basis == Basis::Permit && !self.rests_on_outage && !self.is_lazy;
    }
}
