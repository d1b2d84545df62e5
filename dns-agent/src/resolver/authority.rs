//! Decides who answers a question: the agent's own zone, or which servers.

use std::sync::Arc;

use dns_common::wire::flag;
use hickory_proto::{
    op::ResponseCode,
    rr::{RData, Record, rdata},
};

use super::{CLUSTER, PoolId, UPSTREAM};
use crate::{
    cluster::zone::{Certainty, Finding, Found, Scope, State, Zone},
    wire::{Answer, Name, Question, Sections},
};

const DENIAL_TTL: u32 = 30;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Stub(PoolId),
    Nxdomain,
}

/// An answer from the zone, with what it depends on.
#[derive(Clone)]
pub struct Own {
    pub answer: Arc<Answer>,
    pub scopes: Vec<Scope>,
}

#[derive(Clone)]
pub struct Forward {
    /// For an ExternalName, this is about its target.
    pub question: Question,
    pub pool: PoolId,
    /// The CNAMEs that lead to the question's name.
    pub chain: Vec<Record>,
    pub scopes: Vec<Scope>,
}

pub enum Plan {
    Own(Own),
    /// Under `--nxdomain`.
    Deny(Sections),
    Forward(Forward),
}

pub struct Authority {
    pub zone: Zone,
    pub state: State,
    pub rules: Vec<(Name, Rule)>,
    pub has_upstreams: bool,
    /// Whether the DNS Service has ready endpoints other than Reflex itself.
    pub has_backends: bool,
}

impl Authority {
    pub fn new(zone: Zone, rules: Vec<(Name, Rule)>) -> Self {
        Self { zone, state: State::Empty, rules, has_upstreams: false, has_backends: false }
    }

    /// Whether a name that the zone lacks is certain not to exist anywhere else.
    pub fn may_prove(&self) -> bool {
        let carves_out = |(zone, rule): &(Name, Rule)| {
            *rule != Rule::Nxdomain && zone.within(self.zone.domain()).is_some()
        };
        !self.rules.iter().any(carves_out)
    }

    /// The longest zone wins, the cluster's own included.
    fn rule(&self, name: &Name) -> Option<&(Name, Rule)> {
        let length = |zone: &Name| name.within(zone).map(|_| zone.as_str().len());
        let longest = self.rules.iter().max_by_key(|(zone, _)| length(zone))?;
        (length(&longest.0)? >= length(self.zone.domain()).unwrap_or(0)).then_some(longest)
    }

    fn lookup(&self, question: &Question) -> Option<Finding> {
        self.rule(&question.name).is_none().then(|| self.zone.lookup(question))?
    }

    /// What the kernel may say for as long as the zone is live.
    pub fn own(&self, question: &Question) -> Option<Own> {
        let Finding { found: Found::Reply(reply), certainty: Certainty::Sure, scopes } =
            self.lookup(question)?
        else {
            return None;
        };
        Some(Own { answer: Answer::pack(question, reply).into(), scopes })
    }

    pub fn plan(&self, question: &Question) -> Plan {
        let forward = |pool, scopes| {
            Plan::Forward(Forward { question: question.clone(), pool, chain: Vec::new(), scopes })
        };
        if let Some((zone, Rule::Nxdomain)) = self.rule(&question.name) {
            return Plan::Deny(denial(zone));
        }
        let Some(Finding { found, certainty, scopes }) = self.lookup(question) else {
            return forward(self.pool_for(&question.name), Vec::new());
        };
        let is_trusted = match self.state {
            State::Live => certainty == Certainty::Sure,
            State::Stale => !self.has_backends && matches!(found, Found::Alias { .. }),
            State::Empty => false,
        };
        match found {
            _ if !is_trusted => forward(CLUSTER, scopes),
            Found::Reply(reply) => {
                Plan::Own(Own { answer: Answer::pack(question, reply).into(), scopes })
            }
            Found::Alias { chain, target }
                if matches!(self.rule(&target), Some((_, Rule::Nxdomain))) =>
            {
                Plan::Own(Own {
                    answer: Answer::pack(question, aliased(chain, None)).into(),
                    scopes,
                })
            }
            Found::Alias { chain, target } => {
                let pool = self.pool_for(&target);
                Plan::Forward(Forward {
                    question: Question { name: target, ..question.clone() },
                    pool,
                    chain,
                    scopes,
                })
            }
        }
    }

    fn pool_for(&self, name: &Name) -> PoolId {
        match self.rule(name) {
            Some((_, Rule::Stub(pool))) => *pool,
            // It may be the address of an endpoint that only cluster DNS knows.
            _ if name.is_reverse() && (self.has_backends || self.state == State::Empty) => CLUSTER,
            _ if self.has_upstreams => UPSTREAM,
            _ => CLUSTER,
        }
    }

    /// Whether the answer may change with the cluster, unannounced.
    pub fn is_cluster_name(&self, question: &Question, pool: PoolId) -> bool {
        pool == CLUSTER
            && (question.name.is_reverse() || question.name.within(self.zone.domain()).is_some())
    }

    /// What the zone can say when cluster DNS says nothing.
    pub fn last_resort(&self, question: &Question) -> Option<Sections> {
        let finding = self.lookup(question).filter(|_| self.state != State::Empty)?;
        let reply = match finding.found {
            Found::Reply(reply) => reply,
            Found::Alias { chain, .. } => aliased(chain, None),
        };
        let is_good_enough = match finding.certainty {
            Certainty::Sure => true,
            Certainty::Partial if !reply.answers.is_empty() => true,
            Certainty::Partial | Certainty::Guess => {
                !self.has_backends && self.zone.sees_all_endpoints()
            }
        };
        is_good_enough.then_some(reply)
    }
}

/// As CoreDNS has it: the CNAMEs and whatever their target has, with no error if that is nothing.
pub fn aliased(mut chain: Vec<Record>, target: Option<Sections>) -> Sections {
    let target = target.unwrap_or_default();
    chain.extend(target.answers);
    Sections {
        flags: flag::AUTHORITATIVE | (target.flags & flag::TRUNCATED),
        answers: chain,
        ..Sections::default()
    }
}

fn denial(zone: &Name) -> Sections {
    let soa = rdata::SOA::new(zone.to_wire(), zone.to_wire(), 1, 7200, 1800, 86400, DENIAL_TTL);
    Sections {
        flags: flag::AUTHORITATIVE | flag::RECURSION_AVAILABLE | u16::from(ResponseCode::NXDomain),
        authorities: vec![Record::from_rdata(zone.to_wire(), DENIAL_TTL, RData::SOA(soa))],
        ..Sections::default()
    }
}
