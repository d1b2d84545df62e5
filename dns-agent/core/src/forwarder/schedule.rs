//! One question's attempts: which server is asked first, and when another is asked too.

use std::time::{Duration, Instant};

use hickory_proto::op::ResponseCode;

use super::{
    attempt::{Attempt, AttemptKind, AttemptResult, Failure},
    member::Health,
    pool::Pool,
};
use crate::{upstream::Upstream, wire::Sections};

/// Just short of the 5 s after which glibc and musl give up on an attempt.
pub const DEADLINE: Duration = Duration::from_millis(4500);
/// The deadline for a question to a pool that is known to be down.
const DEADLINE_WHEN_DOWN: Duration = Duration::from_millis(400);
/// A packet may simply be lost. It is sent again after this long, then after twice as long.
const FIRST_RETRY: Duration = Duration::from_millis(400);
const MAX_HEDGES: u8 = 2;
const MAX_ATTEMPTS: usize = 12;

pub enum NextStep {
    Send { server: Upstream, at: Instant, kind: AttemptKind },
    WaitUntil(Instant),
    Fail(Failure),
}

struct Pending {
    server: Upstream,
    sent_at: Instant,
    overdue_at: Option<Instant>,
}

pub struct Schedule {
    query_key: u64,
    deadline: Instant,
    /// Servers in worse health than this are not asked.
    worst_health: Health,
    tried: Vec<Upstream>,
    pending: Vec<Pending>,
    /// Servers that have failed this question.
    failed: Vec<Upstream>,
    /// What to report if they all do.
    failure: Failure,
    errors: u8,
    has_servfail: bool,
    hedges: u8,
    retry_at: Instant,
    retry_gap: Duration,
}

impl Schedule {
    pub fn new(query_key: u64, is_pool_down: bool, now: Instant) -> Self {
        let time = if is_pool_down { DEADLINE_WHEN_DOWN } else { DEADLINE };
        Self {
            query_key,
            deadline: now + time,
            worst_health: if is_pool_down { Health::Down } else { Health::Degraded },
            tried: Vec::new(),
            pending: Vec::new(),
            failed: Vec::new(),
            failure: Failure::Unreachable,
            errors: 0,
            has_servfail: false,
            hedges: 0,
            retry_at: now + time,
            retry_gap: FIRST_RETRY,
        }
    }

    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Takes note of an attempt's result. Returns the reply if it answers the question.
    pub fn record(&mut self, attempt: &Attempt, result: AttemptResult) -> Option<Sections> {
        let failure = match result {
            AttemptResult::Reply(reply)
                if matches!(reply.rcode(), ResponseCode::Refused | ResponseCode::ServFail) =>
            {
                self.errors += 1;
                self.has_servfail |= reply.rcode() == ResponseCode::ServFail;
                Failure::ErrorReply(attempt.server, reply)
            }
            AttemptResult::Reply(reply) => return Some(reply),
            AttemptResult::Garbled => Failure::Garbled,
            AttemptResult::Unreachable => Failure::Unreachable,
            AttemptResult::NotSent => Failure::Overload,
        };
        self.pending.retain(|pending| {
            (pending.server, pending.sent_at) != (attempt.server, attempt.sent_at)
        });
        // A server that rejects a retry may still be working on the first attempt.
        if !self.pending.iter().any(|pending| pending.server == attempt.server) {
            self.failed.push(attempt.server);
        }
        if failure != Failure::Unreachable {
            self.failure = failure;
        }
        None
    }

    pub fn next_step(&mut self, pool: &mut Pool, now: Instant) -> NextStep {
        if now >= self.deadline {
            return NextStep::Fail(Failure::Timeout);
        }
        let mut is_overdue = false;
        for pending in &mut self.pending {
            if pending.overdue_at.take_if(|at| *at <= now).is_some() {
                pool.suspect(pending.server.address, pending.sent_at, now);
                is_overdue = true;
            }
        }
        let candidates = pool.healthiest(self.worst_health, &self.failed);
        // Whether an attempt is out at a server that may still answer it.
        let is_awaited = self.pending.iter().any(|pending| candidates.contains(&pending.server));
        let is_raced = pool.route().has_equal_servers();
        let next = pool
            .choose(&candidates, self.query_key, &self.tried)
            .filter(|_| self.tried.len() < MAX_ATTEMPTS);
        let kind = match next {
            None => None,
            Some(_) if self.tried.is_empty() => Some(AttemptKind::First),
            Some(_) if !is_awaited => {
                // An error is often about the name or about load, so asking further servers
                // after one is charged to the budget.
                let is_free = !self.has_servfail && (self.errors < 2 || !is_raced);
                let is_allowed = is_free || (is_raced && pool.budget.spend(now));
                is_allowed.then_some(AttemptKind::Failover)
            }
            Some(_) if now >= self.retry_at => Some(AttemptKind::Retry),
            Some(next) => {
                let is_useful = is_raced && !self.tried.contains(&next) && self.hedges < MAX_HEDGES;
                (is_overdue && is_useful && pool.budget.spend(now)).then_some(AttemptKind::Hedge)
            }
        };
        if let Some((server, kind)) = next.zip(kind) {
            match pool.pace(server, now) {
                Some(at) => return self.send(server, at, kind, pool),
                None if is_awaited => {}
                None => return NextStep::Fail(Failure::Overload),
            }
        }
        if !is_awaited {
            return NextStep::Fail(std::mem::replace(&mut self.failure, Failure::Unreachable));
        }
        let timers =
            self.pending.iter().filter_map(|pending| pending.overdue_at).chain([self.retry_at]);
        NextStep::WaitUntil(timers.filter(|&at| at > now).fold(self.deadline, Instant::min))
    }

    fn send(&mut self, server: Upstream, at: Instant, kind: AttemptKind, pool: &Pool) -> NextStep {
        match kind {
            AttemptKind::Hedge => self.hedges += 1,
            AttemptKind::Retry => self.retry_gap *= 2,
            AttemptKind::First | AttemptKind::Failover => {}
        }
        self.retry_at = at + self.retry_gap;
        self.tried.push(server);
        self.pending.push(Pending {
            server,
            sent_at: at,
            overdue_at: Some(at + pool.hedge_delay(server)),
        });
        NextStep::Send { server, at, kind }
    }
}
