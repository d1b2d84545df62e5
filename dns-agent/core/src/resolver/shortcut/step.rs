//! One name of a search, and what is known of its addresses.

use std::{sync::Arc, time::Instant};

use dns_common::wire::flag;
use hickory_proto::{op::ResponseCode, rr::RecordType};

use crate::{
    resolver::{
        effect::{Reply, ReplySource},
        serving::Resolver,
    },
    routes::{Action, Arrival, Decision, Forward, Reason},
    wire::{Answer, Name, Question},
    zone::Scope,
};

/// Arrays with an entry for each type are in this order.
pub const TYPES: [RecordType; 2] = [RecordType::A, RecordType::AAAA];
pub const A: usize = 0;
pub const AAAA: usize = 1;

pub fn type_of(question: &Question) -> usize {
    if question.qtype == RecordType::A { A } else { AAAA }
}

pub struct Step {
    pub name: Name,
    pub lookups: [Lookup; 2],
}

/// How far one question has come.
#[derive(Default)]
pub struct Lookup {
    /// Set if a server has to answer it.
    pub forward: Option<Forward>,
    /// Whether it is likely to exist, or in a zone whose names should reach no other server.
    pub may_end_search: bool,
    pub was_sent: bool,
    pub state: State,
}

#[derive(Default)]
pub enum State {
    #[default]
    Unknown,
    Failed,
    Known(Known),
}

pub struct Known {
    pub answer: Arc<Answer>,
    pub ttl: u32,
    pub source: ReplySource,
    /// A change to one of these may change the answer.
    pub scopes: Vec<Scope>,
    /// When the cache will drop it, if it is from there.
    pub expires_at: Option<Instant>,
}

impl Known {
    pub fn exists(&self) -> bool {
        self.answer.rcode() == ResponseCode::NoError
    }
}

impl State {
    pub fn of_reply(Reply { answer, ttl, source, .. }: Reply) -> Self {
        if !answer.is_conclusive() || answer.flags() & flag::TRUNCATED != 0 {
            return Self::Failed;
        }
        let ttl = ttl.or(answer.ttl()).unwrap_or(0);
        Self::Known(Known { answer, ttl, source, scopes: Vec::new(), expires_at: None })
    }

    fn of_zone(answer: Arc<Answer>, scopes: Vec<Scope>) -> Self {
        let ttl = answer.least_ttl();
        Self::Known(Known { answer, ttl, source: ReplySource::Zone, scopes, expires_at: None })
    }
}

impl Step {
    pub fn new<C>(name: Name, resolver: &Resolver<C>, arrival: Arrival, now: Instant) -> Self {
        let lookup =
            |qtype| Lookup::new(&Question::new(name.clone(), qtype), resolver, arrival, now);
        Self { lookups: TYPES.map(lookup), name }
    }

    /// Whether no later step can matter.
    pub fn is_last(&self) -> bool {
        match &self.lookups[A].state {
            State::Unknown => false,
            State::Failed => true,
            State::Known(known) => known.exists(),
        }
    }

    pub fn known(&self, qtype: usize) -> Option<&Known> {
        if let State::Known(known) = &self.lookups[qtype].state { Some(known) } else { None }
    }
}

impl Lookup {
    /// With what the zone or the cache has for the question.
    fn new<C>(question: &Question, resolver: &Resolver<C>, arrival: Arrival, now: Instant) -> Self {
        let routes = resolver.routes();
        let Decision { action, reason } = routes.decide(question, arrival);
        let state = match action {
            Action::Answer(local) => State::of_zone(local.answer, local.scopes),
            Action::Deny(denial) => State::of_zone(denial, Vec::new()),
            // Nothing would tell when the answer for a cluster name changes that only a server has.
            Action::Forward(forward) if !routes.is_in_cluster_domain(&question.name) => {
                return Self::of_forward(forward, &reason, resolver, now);
            }
            _ => State::Failed,
        };
        Self { state, ..Self::default() }
    }

    fn of_forward<C>(
        forward: Forward,
        reason: &Reason,
        resolver: &Resolver<C>,
        now: Instant,
    ) -> Self {
        let last = resolver.last_reply(&forward);
        let has_existed =
            last.as_ref().is_some_and(|it| it.answer.rcode() == ResponseCode::NoError);
        let known = last.and_then(|cached| {
            let (ttl, expires_at) = (cached.ttl(now)?, Some(cached.expires_at));
            let source = ReplySource::Cache;
            Some(Known { answer: cached.answer, ttl, source, scopes: Vec::new(), expires_at })
        });
        Self {
            forward: Some(forward),
            may_end_search: has_existed || *reason != Reason::OutsideZone,
            was_sent: false,
            state: known.map_or(State::Unknown, State::Known),
        }
    }
}
