//! Compares a sample of the zone's answers with a backend's, to find rules that no Corefile shows.

use std::time::{Duration, Instant};

use dns_common::wire::flag;
use hickory_proto::op::ResponseCode;

use crate::{
    forwarder::{Attempt, AttemptResult, Delivery, Purpose},
    routes::{Freshness, Route, RouteTable},
    upstream::Upstream,
    wire::Question,
};

/// Backends need a moment to learn what the agent has just learnt.
const FIRST_AFTER: Duration = Duration::from_secs(10);
const QUICK_INTERVAL: Duration = Duration::from_secs(2);
/// The first samples come quickly. After them, 5,000 nodes send under 200 a second.
const QUICK_SAMPLES: usize = 30;
const SLOW_INTERVAL: Duration = Duration::from_secs(30);
/// CoreDNS may cache an answer for its TTL, so a difference must outlast that by this much.
const GRACE: Duration = Duration::from_secs(15);
/// This many results in a row begin or end a dispute. The backends take turns to give them.
const CONFIRMATIONS: u32 = 3;

#[derive(Debug, PartialEq)]
pub enum AuditNotice {
    DisputeBegan { question: Question, ours: String, theirs: String },
    DisputeEnded,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct AuditCounts {
    pub agreed: u64,
    pub differed: u64,
}

/// A question that cluster DNS has answered differently. It is asked again until that is settled.
struct Mismatch {
    question: Question,
    ours: String,
    since: Instant,
    confirmations: u32,
}

pub struct Audit {
    due_at: Instant,
    /// How long a mismatch must last to become a dispute.
    dispute_after: Duration,
    /// The argument of `Zone::sample`.
    position: usize,
    quick_samples_left: usize,
    sent: usize,
    zone_answers: u64,
    mismatch: Option<Mismatch>,
    pub counts: AuditCounts,
}

/// A backend may serve an old answer from its cache for as long as the zone's TTL.
fn dispute_after(ttl: u32) -> Duration {
    GRACE + Duration::from_secs(ttl.into())
}

impl Audit {
    /// Each node starts at its own `position`, so that together they cover a large cluster.
    pub fn new(position: usize, ttl: u32, now: Instant) -> Self {
        Self {
            due_at: now + FIRST_AFTER,
            dispute_after: dispute_after(ttl),
            position,
            quick_samples_left: QUICK_SAMPLES,
            sent: 0,
            zone_answers: 0,
            mismatch: None,
            counts: AuditCounts::default(),
        }
    }

    pub fn restart(&mut self, ttl: u32, now: Instant) {
        self.due_at = now + FIRST_AFTER;
        self.quick_samples_left = QUICK_SAMPLES;
        self.dispute_after = dispute_after(ttl);
    }

    /// `zone_answers` counts the queries that the zone has answered. While that number stays the
    /// same, nothing is sampled.
    pub fn next_attempt(
        &mut self,
        routes: &RouteTable,
        backends: impl FnOnce() -> Vec<Upstream>,
        zone_answers: impl FnOnce() -> u64,
        now: Instant,
    ) -> Option<Attempt> {
        let can_compare = routes.freshness() == Freshness::Live && routes.cluster_dns().is_ready();
        if now < self.due_at || !can_compare {
            return None;
        }
        self.due_at = now + QUICK_INTERVAL;
        let question = match &self.mismatch {
            Some(mismatch) => mismatch.question.clone(),
            None => self.next_sample(routes, zone_answers(), now)?,
        };
        self.sent += 1;
        let backends = backends();
        Some(Attempt {
            delivery: Delivery::OWN_WHOLE,
            route: Route::ClusterDns,
            server: *backends.get(self.sent.checked_rem(backends.len())?)?,
            question,
            purpose: Purpose::Audit,
            as_pod: None,
            sent_at: now,
            expires_at: now + QUICK_INTERVAL,
        })
    }

    fn next_sample(&mut self, routes: &RouteTable, answers: u64, now: Instant) -> Option<Question> {
        if std::mem::replace(&mut self.zone_answers, answers) == answers {
            return None;
        }
        self.quick_samples_left = self.quick_samples_left.saturating_sub(1);
        if self.quick_samples_left == 0 {
            self.due_at = now + SLOW_INTERVAL;
        }
        self.position += 1;
        routes.zone().sample(self.position).filter(|sample| routes.zone_answer(sample).is_some())
    }

    pub fn report(
        &mut self,
        attempt: &Attempt,
        result: &AttemptResult,
        routes: &RouteTable,
        now: Instant,
    ) -> Option<AuditNotice> {
        let AttemptResult::Reply(reply) = result else { return None };
        if reply.rcode() == ResponseCode::ServFail
            || reply.flags & flag::TRUNCATED != 0
            || routes.freshness() != Freshness::Live
        {
            return None;
        }
        let question = attempt.question.clone();
        let theirs = reply.summary();
        // If the zone no longer answers the question, there is nothing to disagree about.
        let local = routes.zone_answer(&question).and_then(|local| local.answer.unpack(&question));
        let ours = local.map_or(theirs.clone(), |local| local.summary());
        let agrees = ours == theirs;
        *(if agrees { &mut self.counts.agreed } else { &mut self.counts.differed }) += 1;
        if routes.is_disputed() {
            let mismatch = self.mismatch.as_mut()?;
            mismatch.confirmations = if agrees { mismatch.confirmations + 1 } else { 0 };
            let settled = self.mismatch.take_if(|mismatch| mismatch.confirmations == CONFIRMATIONS);
            return settled.map(|_| AuditNotice::DisputeEnded);
        }
        // If the zone's own answer has changed meanwhile, the backend may simply be behind.
        if agrees || self.mismatch.as_ref().is_some_and(|mismatch| mismatch.ours != ours) {
            self.mismatch = None;
            return None;
        }
        self.due_at = self.due_at.min(now + QUICK_INTERVAL);
        let mismatch = self.mismatch.get_or_insert_with(|| Mismatch {
            question: question.clone(),
            ours: ours.clone(),
            since: now,
            confirmations: 0,
        });
        mismatch.confirmations += 1;
        if mismatch.confirmations < CONFIRMATIONS || now < mismatch.since + self.dispute_after {
            return None;
        }
        mismatch.confirmations = 0;
        Some(AuditNotice::DisputeBegan { question, ours, theirs })
    }
}

#[test]
#[expect(clippy::disallowed_methods, reason = "an Instant can come only from the clock")]
fn a_mismatch_must_outlast_the_ttl_even_if_no_rules_ever_arrive() {
    let audit = Audit::new(0, 30, Instant::now());
    assert_eq!(audit.dispute_after, Duration::from_secs(45));
}
