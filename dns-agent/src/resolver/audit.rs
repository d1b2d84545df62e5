//! Compares a sample of the zone's answers with a backend's, for rules that no Corefile shows.

use std::time::{Duration, Instant};

use dns_common::wire::flag;
use hickory_proto::{
    op::ResponseCode,
    rr::{RData, Record},
};

use super::{Attempt, Authority, CLUSTER, Health, Outcome, Purpose, Resolver};
use crate::{
    cluster::zone::State,
    wire::{Question, Sections},
};

/// Backends need a moment to learn what the agent has just learnt.
const FIRST_AFTER: Duration = Duration::from_secs(10);
const QUICK: Duration = Duration::from_secs(2);
/// The first samples come quickly. After that, 5,000 nodes send under 200 a second.
const QUICK_SAMPLES: usize = 30;
const SLOW: Duration = Duration::from_secs(30);
/// Beyond the TTL, for which CoreDNS may cache an answer.
const GRACE: Duration = Duration::from_secs(15);
/// In a row, each from another backend if there are enough.
const WITNESSES: u32 = 3;

#[derive(Debug, PartialEq)]
pub enum Finding {
    Dispute { question: Question, ours: String, theirs: String },
    Agreement,
}

struct Case {
    question: Question,
    ours: String,
    since: Instant,
    witnesses: u32,
}

pub struct Audit {
    due_at: Instant,
    lasting: Duration,
    place: usize,
    quick_samples: usize,
    sent: usize,
    answers: u64,
    case: Option<Case>,
    /// How many comparisons have agreed, and how many have not.
    pub results: [u64; 2],
}

/// What a client would act on. TTLs, order, and SRV priorities and weights are each server's own.
pub fn gist(reply: &Sections) -> String {
    let text = |record: &Record| match &record.data {
        RData::SRV(srv) => format!("{} {}", srv.port, srv.target),
        other => other.to_string(),
    };
    let mut data = Vec::from_iter(reply.answers.iter().map(|record| text(record).to_lowercase()));
    data.sort();
    if data.is_empty() { reply.rcode().to_string() } else { data.join(", ") }
}

impl Audit {
    /// Each node starts at its own `place`, so that together they cover a large cluster.
    pub fn new(place: usize, now: Instant) -> Self {
        Self {
            due_at: now + FIRST_AFTER,
            lasting: GRACE,
            place,
            quick_samples: QUICK_SAMPLES,
            sent: 0,
            answers: 0,
            case: None,
            results: [0; 2],
        }
    }

    pub fn restart(&mut self, ttl: u32, now: Instant) {
        (self.due_at, self.quick_samples) = (now + FIRST_AFTER, QUICK_SAMPLES);
        self.lasting = GRACE + Duration::from_secs(ttl.into());
    }

    /// `answers` counts what the zone has answered: while that stands still, nothing is sampled.
    pub fn poll<C>(
        &mut self,
        resolver: &Resolver<C>,
        answers: impl FnOnce() -> u64,
        now: Instant,
    ) -> Option<Attempt> {
        let authority = resolver.authority();
        if now < self.due_at || authority.state != State::Live || !authority.has_backends {
            return None;
        }
        self.due_at = now + QUICK;
        let question = if let Some(case) = &self.case {
            case.question.clone()
        } else {
            let answers = answers();
            if std::mem::replace(&mut self.answers, answers) == answers {
                return None;
            }
            self.quick_samples = self.quick_samples.saturating_sub(1);
            self.due_at = now + if self.quick_samples == 0 { SLOW } else { QUICK };
            self.place += 1;
            authority
                .zone
                .sample(self.place)
                .filter(|question| authority.own(question).is_some())?
        };
        self.sent += 1;
        let backends = resolver.pools()[CLUSTER].rotation(Health::Degraded, &[]);
        let server = *backends.get(self.sent.checked_rem(backends.len())?)?;
        Some(Attempt {
            pool: CLUSTER,
            server,
            question,
            purpose: Purpose::Audit,
            sent_at: now,
            expires_at: now + QUICK,
        })
    }

    pub fn report(
        &mut self,
        attempt: &Attempt,
        outcome: &Outcome,
        authority: &Authority,
        now: Instant,
    ) -> Option<Finding> {
        let Outcome::Reply(reply) = outcome else { return None };
        if reply.rcode() == ResponseCode::ServFail
            || reply.flags & flag::TRUNCATED != 0
            || authority.state != State::Live
        {
            return None;
        }
        let (question, theirs) = (attempt.question.clone(), gist(reply));
        // If the zone no longer answers it, there is nothing to disagree about.
        let ours = authority
            .own(&question)
            .and_then(|own| own.answer.unpack(&question))
            .map_or(theirs.clone(), |own| gist(&own));
        let agrees = ours == theirs;
        self.results[usize::from(!agrees)] += 1;
        if authority.is_disputed {
            let case = self.case.as_mut()?;
            case.witnesses = if agrees { case.witnesses + 1 } else { 0 };
            return self
                .case
                .take_if(|case| case.witnesses == WITNESSES)
                .map(|_| Finding::Agreement);
        }
        // An answer that has changed since is churn, which a backend may be behind on.
        if self.case.take_if(|case| agrees || case.ours != ours).is_some() || agrees {
            return None;
        }
        self.due_at = self.due_at.min(now + QUICK);
        let case = self.case.get_or_insert(Case {
            question: question.clone(),
            ours: ours.clone(),
            since: now,
            witnesses: 0,
        });
        case.witnesses += 1;
        (case.witnesses >= WITNESSES && now >= case.since + self.lasting).then(|| {
            case.witnesses = 0;
            Finding::Dispute { question, ours, theirs }
        })
    }
}
