//! One question's attempts: which server is asked first, and when another is asked too.
//!
//! Each query that a client sends pays for one packet, and moving off a server that is down is
//! free. Every other packet is charged to the pool's budget.

use std::time::{Duration, Instant};

use hickory_proto::op::ResponseCode;

use super::{
    attempt::{Attempt, AttemptKind, AttemptResult, DEADLINE, Failure},
    budget::Priority,
    history::DomainHistory,
    member::{Health, Member},
    pool::Pool,
};
use crate::{upstream::Upstream, wire::Sections};

/// A packet may simply be lost. It is sent again no sooner than this, and then ever more slowly.
const MIN_RETRY_GAP: Duration = Duration::from_millis(400);
const MIN_HEDGE_DELAY: Duration = Duration::from_millis(3);
/// A firewall rejects at once, and a slower error is not worth waiting for twice.
const MAX_REJECTION_TIME: Duration = Duration::from_millis(50);
const MAX_ATTEMPTS: usize = 12;

pub enum NextStep {
    Send {
        server: Upstream,
        at: Instant,
        kind: AttemptKind,
    },
    /// Until a result or a change of health comes, or this time if there is one.
    Wait(Option<Instant>),
    Fail(Failure),
}

struct Pending {
    server: Upstream,
    sent_at: Instant,
    overdue_at: Option<Instant>,
}

pub struct Schedule {
    query_key: u64,
    /// Servers in worse health than this are not asked.
    worst_health: Health,
    tried: Vec<Upstream>,
    pending: Vec<Pending>,
    /// Servers that have failed this question.
    failed: Vec<Upstream>,
    /// What to report if they all do.
    failure: Failure,
    /// The server whose error has not led to another attempt yet, and when that came.
    last_error: Option<(Upstream, Instant)>,
    /// Queries of clients for which no packet has been sent.
    credit: u32,
    hedge_at: Option<Instant>,
    retry_at: Option<Instant>,
    retries: u32,
    is_for_tcp: bool,
    /// A client has asked over TCP, and no hedge or retry has been sent since.
    owes_tcp_attempt: bool,
    /// The last error may be a firewall's rejection of UDP, and TCP could be used instead.
    may_be_rejected: bool,
    /// A server's error has come so late that no other server could reply in time.
    has_final_error: bool,
    /// If set, nothing more is sent, as if every server were down.
    pub is_stopped: bool,
}

impl Schedule {
    pub fn new(query_key: u64, is_pool_down: bool, is_for_tcp: bool) -> Self {
        Self {
            query_key,
            worst_health: if is_pool_down { Health::Down } else { Health::Degraded },
            tried: Vec::new(),
            pending: Vec::new(),
            failed: Vec::new(),
            failure: Failure::Unreachable,
            last_error: None,
            credit: 0,
            hedge_at: None,
            retry_at: None,
            retries: 0,
            is_for_tcp,
            owes_tcp_attempt: false,
            may_be_rejected: false,
            has_final_error: false,
            is_stopped: false,
        }
    }

    /// A client has sent this question, for the first time or again. Without the agent it would
    /// have had a packet of its own, so it does not wait out a long backoff.
    pub fn add_query(&mut self) {
        self.owes_tcp_attempt = self.is_for_tcp;
        self.credit = self.credit.saturating_add(1);
        if let Some(last) = self.pending.last() {
            self.retry_at = Some(last.sent_at + MIN_RETRY_GAP);
        }
    }

    /// Takes note of an attempt's result. Returns the reply if it answers the question.
    pub fn record(
        &mut self,
        attempt: &Attempt,
        result: AttemptResult,
        now: Instant,
    ) -> Option<Sections> {
        let failure = match result {
            AttemptResult::Reply(reply)
                if matches!(reply.rcode(), ResponseCode::Refused | ResponseCode::ServFail) =>
            {
                self.has_final_error = now >= attempt.sent_at + DEADLINE;
                Failure::ErrorReply(attempt.server, reply.into())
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
        if matches!(failure, Failure::ErrorReply(..) | Failure::Garbled) {
            self.last_error = Some((attempt.server, now));
            let could_use_tcp = !attempt.delivery.prefers_tcp && attempt.as_pod.is_none();
            self.may_be_rejected = could_use_tcp && now <= attempt.sent_at + MAX_REJECTION_TIME;
        }
        if failure != Failure::Unreachable {
            self.failure = failure;
        }
        None
    }

    /// Once two servers have failed a question, the fault is more likely its own.
    pub fn has_alternative_to(&self, server: Upstream, pool: &Pool) -> bool {
        let except = [&self.failed[..], &[server]].concat();
        self.failed.len() < 2 && !pool.healthiest(self.worst_health, &except).is_empty()
    }

    /// The servers that were asked before `winner`, each with whether it has replied with an error.
    pub fn losers(&self, winner: Upstream) -> impl Iterator<Item = (Upstream, bool)> {
        let earlier = self.tried.iter().take_while(move |&&server| server != winner);
        earlier.map(|server| (*server, self.failed.contains(server)))
    }

    /// Until when a reply to the last attempt would come in its domain's usual time.
    pub fn reply_due_at(&self, domain: DomainHistory) -> Option<Instant> {
        Some(self.pending.last()?.sent_at + domain.usual_max_rtt()? * 5 / 4)
    }

    pub fn next_step(&mut self, pool: &mut Pool, domain: DomainHistory, now: Instant) -> NextStep {
        if self.is_stopped {
            return NextStep::Fail(Failure::Unreachable);
        }
        if self.has_final_error {
            return NextStep::Fail(self.take_failure());
        }
        for pending in &mut self.pending {
            if pending.overdue_at.take_if(|at| *at <= now).is_some() {
                pool.suspect(pending.server.address, pending.sent_at, now);
            }
        }
        let candidates = pool.healthiest(self.worst_health, &self.failed);
        let next = pool
            .choose(&candidates, self.query_key, &self.tried)
            .filter(|_| self.tried.len() < MAX_ATTEMPTS);
        let is_awaited = self.is_awaited(pool, next, now);
        let attempt = self.retry_over_tcp(pool, next, now).or_else(|| {
            let next = next?;
            let kind = match (self.tried.is_empty(), is_awaited) {
                (true, _) => AttemptKind::First,
                (false, true) => self.extra_attempt(pool, next, domain, now)?,
                (false, false) => {
                    self.may_fail_over(pool, next, now).then_some(AttemptKind::Failover)?
                }
            };
            Some((next, kind))
        });
        if let Some((server, kind)) = attempt {
            match pool.pace(server, now) {
                Some(at) => return self.send(server, at, kind, pool, domain),
                None if is_awaited => {}
                None => return NextStep::Fail(Failure::Overload),
            }
        }
        if is_awaited {
            let overdue = self.pending.iter().map(|pending| pending.overdue_at);
            let timers = overdue.chain([self.hedge_at, self.retry_at]).flatten();
            return NextStep::Wait(timers.filter(|&at| at > now).min());
        }
        // If the probe shows that the error was the server's fault, failing over will be free.
        let is_in_doubt = |server| pool.member(server).is_some_and(Member::is_in_doubt);
        let error = self.last_error.filter(|&(server, _)| next.is_some() && is_in_doubt(server));
        match error.map(|(_, at)| at + pool.slow_after()).filter(|&at| now < at) {
            Some(at) => NextStep::Wait(Some(at)),
            None => NextStep::Fail(self.take_failure()),
        }
    }

    fn take_failure(&mut self) -> Failure {
        std::mem::replace(&mut self.failure, Failure::Unreachable)
    }

    /// Whether an attempt is out that is worth waiting for, rather than asking the `next` server.
    fn is_awaited(&self, pool: &mut Pool, next: Option<Upstream>, now: Instant) -> bool {
        let next = next.and_then(|next| pool.member(next));
        let mut is_early_move = false;
        for pending in &self.pending {
            let Some(member) = pool.member(pending.server) else { continue };
            let is_lost = match next {
                _ if member.health == Health::Looping => true,
                None => member.health > self.worst_health,
                Some(next) if member.health == Health::Down => !next.is_failing(),
                // What has stalled one server may have stalled the next, which has to show first
                // that it has not.
                Some(next) => {
                    let is_proven =
                        !(next.is_failing() || next.is_being_probed() || next.is_standby);
                    is_early_move = true;
                    is_proven && member.seems_to_have_lost(pending.sent_at)
                }
            };
            if !is_lost {
                return true;
            }
        }
        is_early_move && !pool.budget.spend_on_early_move(now)
    }

    /// A firewall beyond the servers may reject UDP and admit the TCP that the client chose. So if
    /// there is no other server, the one that gave the error is asked again.
    fn retry_over_tcp(
        &mut self,
        pool: &mut Pool,
        next: Option<Upstream>,
        now: Instant,
    ) -> Option<(Upstream, AttemptKind)> {
        let (server, _) = self.last_error?;
        let is_owed = self.owes_tcp_attempt && self.may_be_rejected;
        (is_owed && (self.spend_credit() || pool.budget.spend_on_tcp_retry(now)))
            .then_some((next.unwrap_or(server), AttemptKind::Retry))
    }

    fn may_fail_over(&mut self, pool: &mut Pool, next: Upstream, now: Instant) -> bool {
        if self.failure == Failure::Overload {
            return false;
        }
        let Some((server, _)) = self.last_error else { return true };
        if !pool.route().has_equal_servers() {
            let code = ResponseCode::ServFail;
            return !matches!(&self.failure, Failure::ErrorReply(_, reply) if reply.rcode() == code);
        }
        // An error is often about the name or about load, and then the next server says the same.
        let is_failing = |server| pool.member(server).is_some_and(Member::is_failing);
        is_failing(server) && !is_failing(next)
            || self.spend_credit()
            || pool.budget.spend(Priority::Optional, now)
    }

    fn extra_attempt(
        &mut self,
        pool: &mut Pool,
        next: Upstream,
        domain: DomainHistory,
        now: Instant,
    ) -> Option<AttemptKind> {
        let is_due = |at: &mut Option<Instant>| at.take_if(|at| *at <= now).is_some();
        let waited = now.duration_since(self.pending.last()?.sent_at);
        // The domain may have turned out to be slow since the timer was set.
        let is_overdue = domain.usual_max_rtt().is_none_or(|usual| waited >= usual);
        let has_short_queue = |member: &Member| member.recent_rtt() <= waited;
        let is_idle =
            pool.member(next).is_some_and(|it| it.health == Health::Up && has_short_queue(it));
        let (kind, is_useful) = if is_due(&mut self.retry_at) {
            self.retries += 1;
            if self.spend_credit() {
                return Some(AttemptKind::Retry);
            }
            self.retry_at = Some(now + self.retry_gap(pool, next, domain));
            // A server that has answered nothing sent later may only have a queue.
            let was_passed_over = |pending: &Pending| {
                pool.member(pending.server).is_some_and(|at| at.has_answered_since(pending.sent_at))
            };
            (AttemptKind::Retry, self.pending.last().is_some_and(was_passed_over))
        } else if is_due(&mut self.hedge_at) {
            (AttemptKind::Hedge, pool.route().has_equal_servers() && !self.tried.contains(&next))
        } else {
            return None;
        };
        // Without the agent this client could not have lost a datagram, so it waits for no evidence.
        let is_owed = kind == AttemptKind::Retry
            && self.owes_tcp_attempt
            && waited >= domain.max_wait_for_tcp_client();
        let is_wanted = (is_owed || is_useful && is_overdue && is_idle)
            && domain.allows_extra(self.is_for_tcp, now);
        (is_wanted && pool.budget.spend(Priority::Optional, now)).then_some(kind)
    }

    fn spend_credit(&mut self) -> bool {
        let has_credit = self.credit > 0;
        self.credit -= u32::from(has_credit);
        has_credit
    }

    fn retry_gap(&self, pool: &Pool, server: Upstream, domain: DomainHistory) -> Duration {
        let usual = match self.owes_tcp_attempt {
            true => domain.max_wait_for_tcp_client(),
            false => usual_max_rtt(pool, server, domain),
        };
        MIN_RETRY_GAP.max(usual) * (1 << self.retries.min(5))
    }

    fn send(
        &mut self,
        server: Upstream,
        at: Instant,
        kind: AttemptKind,
        pool: &Pool,
        domain: DomainHistory,
    ) -> NextStep {
        if kind == AttemptKind::First {
            self.spend_credit();
        }
        self.owes_tcp_attempt &= !kind.is_extra();
        let may_hedge = matches!(kind, AttemptKind::First | AttemptKind::Failover);
        self.hedge_at =
            may_hedge.then(|| at + MIN_HEDGE_DELAY.max(usual_max_rtt(pool, server, domain)));
        self.retry_at = Some(at + self.retry_gap(pool, server, domain));
        self.last_error = None;
        self.tried.push(server);
        let overdue_at = Some(at + pool.overdue_after(server));
        self.pending.push(Pending { server, sent_at: at, overdue_at });
        NextStep::Send { server, at, kind }
    }
}

/// The longer of the domain's time and the server's, so that neither is asked twice for being slow.
fn usual_max_rtt(pool: &Pool, server: Upstream, domain: DomainHistory) -> Duration {
    let of_server = pool.member(server).and_then(Member::usual_max_rtt);
    of_server.max(domain.usual_max_rtt()).unwrap_or_else(|| pool.overdue_after(server))
}
