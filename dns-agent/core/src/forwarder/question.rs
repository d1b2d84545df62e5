//! An open question: who waits for it, and for how long.

use std::time::{Duration, Instant};

use super::{
    attempt::{Attempt, AttemptResult, DEADLINE, Delivery, RoutedQuestion},
    floods::Domains,
    pool::Pool,
    schedule::Schedule,
    shares::Origin,
};

/// RFC 8767's client response timer: after this long, an old answer is better than none.
const LATE: Duration = Duration::from_millis(1800);
/// The deadline for a question to a pool that is known to be down.
const DEADLINE_WHEN_DOWN: Duration = Duration::from_millis(400);
/// For this long a reply is still passed on. It is the time that glibc waits in all.
const LIFETIME: Duration = Duration::from_secs(10);

/// `W` is whatever the caller keeps for a client.
pub struct Waiter<W> {
    pub origin: Origin,
    /// Whether it goes on waiting after the deadline.
    pub is_patient: bool,
    /// Whether it can get a large reply without the agent.
    pub has_other_path: bool,
    pub client: W,
}

pub struct OpenQuestion<W> {
    pub key: RoutedQuestion,
    pub schedule: Schedule,
    pub waiters: Vec<Waiter<W>>,
    /// Whose share of the open questions it counts against.
    pub origin: Origin,
    pub domains: Domains,
    /// The key of its domain's history.
    pub parent: u64,
    pub timers: Timers,
    pub wakes_at: Instant,
}

impl<W> OpenQuestion<W> {
    pub fn needs_whole_reply(&self) -> bool {
        self.waiters.iter().any(|waiter| !waiter.has_other_path)
    }

    /// `distrusts_udp` is set if this question's datagram, or a recent one, may have been lost.
    pub fn delivery(&self, distrusts_udp: bool) -> Delivery {
        Delivery {
            // One that joins a question must not depend on the share of whoever opened it.
            origin: self.waiters.last().map_or(self.origin, |waiter| waiter.origin),
            needs_whole_reply: self.needs_whole_reply(),
            prefers_tcp: self.key.is_for_tcp && distrusts_udp,
        }
    }

    /// A reply that is still truncated shows that the server's TCP has failed, and another's may work.
    pub fn screen(
        &self,
        attempt: &Attempt,
        result: AttemptResult,
        pool: Option<&Pool>,
    ) -> AttemptResult {
        let has_better_chance = matches!(&result, AttemptResult::Reply(reply) if reply.is_truncated())
            && attempt.as_pod.is_none()
            && self.needs_whole_reply()
            && pool.is_some_and(|pool| self.schedule.has_alternative_to(attempt.server, pool));
        if has_better_chance { AttemptResult::Unreachable } else { result }
    }
}

pub struct Timers {
    opened_at: Instant,
    late_at: Option<Instant>,
    /// `None` once it has passed.
    deadline: Option<Instant>,
    has_patient_waiter: bool,
}

pub enum Timeout {
    Late,
    /// Only the patient waiters stay, and whoever asks from now on opens a new question.
    Deadline,
    End,
}

impl Timers {
    pub fn new(is_pool_down: bool, now: Instant) -> Self {
        let deadline = Some(now + if is_pool_down { DEADLINE_WHEN_DOWN } else { DEADLINE });
        Self { opened_at: now, late_at: None, deadline, has_patient_waiter: false }
    }

    pub fn add_waiter(&mut self, is_patient: bool, now: Instant) {
        self.late_at.get_or_insert(now + LATE);
        self.has_patient_waiter |= is_patient;
    }

    pub fn age(&self, now: Instant) -> Duration {
        now.duration_since(self.opened_at)
    }

    /// After this, no reply is of use.
    pub fn ends_at(&self) -> Instant {
        self.deadline.filter(|_| !self.has_patient_waiter).unwrap_or(self.opened_at + LIFETIME)
    }

    pub fn wakes_at(&self) -> Instant {
        self.late_at.into_iter().chain(self.deadline).fold(self.ends_at(), Instant::min)
    }

    pub fn take_due(&mut self, now: Instant) -> Option<Timeout> {
        if now >= self.ends_at() {
            Some(Timeout::End)
        } else if self.deadline.take_if(|at| *at <= now).is_some() {
            self.late_at = None;
            Some(Timeout::Deadline)
        } else {
            self.late_at.take_if(|at| *at <= now).map(|_| Timeout::Late)
        }
    }
}
