//! One question's attempts: where it goes first, and when it goes elsewhere too.

use std::time::{Duration, Instant};

use hickory_proto::op::ResponseCode;

use super::{Attempt, Failure, Health, Outcome, Server, pool::Pool};
use crate::wire::Sections;

/// Just short of the 5 s after which glibc and musl give up on an attempt.
pub const DEADLINE: Duration = Duration::from_millis(4500);
/// For a question to a pool that is known to be down.
const LONG_SHOT: Duration = Duration::from_millis(400);
/// A packet may simply be lost. It is sent again after this long, then after twice as long.
const FIRST_RETRY: Duration = Duration::from_millis(400);
const MAX_HEDGES: u8 = 2;
const MAX_ATTEMPTS: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    First,
    /// Raced against an attempt that is overdue.
    Hedge,
    /// The earlier attempts went to servers that have failed since.
    Failover,
    Retry,
}

pub enum Step {
    Send { server: Server, at: Instant, reason: Reason },
    Wait(Instant),
    Fail(Failure),
}

struct Pending {
    server: Server,
    sent_at: Instant,
    overdue_at: Option<Instant>,
}

pub struct Flight {
    query_key: u64,
    pub deadline: Instant,
    worst: Health,
    tried: Vec<Server>,
    pending: Vec<Pending>,
    /// Servers that turned it down, and what is to be said if all do.
    declined: Vec<Server>,
    failure: Failure,
    errors: u8,
    has_servfail: bool,
    hedges: u8,
    retry_at: Instant,
    retry_gap: Duration,
}

impl Flight {
    pub fn new(query_key: u64, pool: &Pool, now: Instant) -> Self {
        let (worst, time) =
            if pool.is_down() { (Health::Down, LONG_SHOT) } else { (Health::Degraded, DEADLINE) };
        Self {
            query_key,
            deadline: now + time,
            worst,
            tried: Vec::new(),
            pending: Vec::new(),
            declined: Vec::new(),
            failure: Failure::Unreachable,
            errors: 0,
            has_servfail: false,
            hedges: 0,
            retry_at: now + time,
            retry_gap: FIRST_RETRY,
        }
    }

    /// Returns the reply if it settles the question.
    pub fn take(&mut self, attempt: &Attempt, outcome: Outcome) -> Option<Sections> {
        let failure = match outcome {
            Outcome::Reply(reply)
                if matches!(reply.rcode(), ResponseCode::Refused | ResponseCode::ServFail) =>
            {
                self.errors += 1;
                self.has_servfail |= reply.rcode() == ResponseCode::ServFail;
                Failure::Error(reply)
            }
            Outcome::Reply(reply) => return Some(reply),
            Outcome::Garbled => Failure::Garbled,
            Outcome::Unreachable => Failure::Unreachable,
            Outcome::NotSent => Failure::Overload,
        };
        self.pending.retain(|it| (it.server, it.sent_at) != (attempt.server, attempt.sent_at));
        // A server that turns a repeat down may still be working on the first.
        if !self.pending.iter().any(|pending| pending.server == attempt.server) {
            self.declined.push(attempt.server);
        }
        if failure != Failure::Unreachable {
            self.failure = failure;
        }
        None
    }

    pub fn step(&mut self, pool: &mut Pool, now: Instant) -> Step {
        if now >= self.deadline {
            return Step::Fail(Failure::Timeout);
        }
        let mut is_overdue = false;
        for pending in &mut self.pending {
            if pending.overdue_at.take_if(|at| *at <= now).is_some() {
                pool.suspect(pending.server, pending.sent_at, now);
                is_overdue = true;
            }
        }
        let rotation = pool.rotation(self.worst, &self.declined);
        let is_covered = self.pending.iter().any(|pending| rotation.contains(&pending.server));
        let next = pool
            .choose(&rotation, self.query_key, &self.tried)
            .filter(|_| self.tried.len() < MAX_ATTEMPTS);
        let reason = match next {
            None => None,
            Some(_) if self.tried.is_empty() => Some(Reason::First),
            Some(_) if !is_covered => {
                // Errors are often about the name or about load: no reason to ask everyone.
                let is_free = !self.has_servfail && (self.errors < 2 || !pool.races());
                let is_allowed = is_free || (pool.races() && pool.budget.spend(now));
                is_allowed.then_some(Reason::Failover)
            }
            Some(_) if now >= self.retry_at => Some(Reason::Retry),
            Some(next) => {
                let is_useful =
                    pool.races() && !self.tried.contains(&next) && self.hedges < MAX_HEDGES;
                (is_overdue && is_useful && pool.budget.spend(now)).then_some(Reason::Hedge)
            }
        };
        if let Some((server, reason)) = next.zip(reason) {
            match pool.pace(server, now) {
                Some(at) => return self.send(server, at, reason, pool),
                None if is_covered => {}
                None => return Step::Fail(Failure::Overload),
            }
        }
        if !is_covered {
            return Step::Fail(std::mem::replace(&mut self.failure, Failure::Unreachable));
        }
        let timers =
            self.pending.iter().filter_map(|pending| pending.overdue_at).chain([self.retry_at]);
        Step::Wait(timers.filter(|&at| at > now).fold(self.deadline, Instant::min))
    }

    fn send(&mut self, server: Server, at: Instant, reason: Reason, pool: &Pool) -> Step {
        match reason {
            Reason::Hedge => self.hedges += 1,
            Reason::Retry => self.retry_gap *= 2,
            Reason::First | Reason::Failover => {}
        }
        self.retry_at = at + self.retry_gap;
        self.tried.push(server);
        self.pending.push(Pending {
            server,
            sent_at: at,
            overdue_at: Some(at + pool.hedge_delay(server)),
        });
        Step::Send { server, at, reason }
    }
}
