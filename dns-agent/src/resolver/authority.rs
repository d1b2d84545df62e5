//! Decides who answers a question: the agent's own zone, or which servers.

use std::sync::Arc;

use dns_common::wire::flag;
use hickory_proto::{
    op::ResponseCode,
    rr::{RData, Record, rdata},
};

use super::{CLUSTER, LISTED_UPSTREAM, PoolId, UPSTREAM};
use crate::{
    cluster::{
        rules::{Reach, Rules},
        zone::{Certainty, Finding, Found, Scope, State, Zone},
    },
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
    /// From the flags.
    zone_rules: Vec<(Name, Rule)>,
    /// From the cluster.
    pub rules: Rules,
    /// Set while the audit finds that cluster DNS disagrees with the zone.
    pub is_disputed: bool,
    pub has_upstreams: bool,
    /// Whether the DNS Service has ready endpoints other than Reflex itself.
    pub has_backends: bool,
}

impl Authority {
    pub fn new(zone: Zone, zone_rules: Vec<(Name, Rule)>) -> Self {
        let (state, rules) = (State::Empty, Rules::default());
        Self {
            zone,
            state,
            zone_rules,
            rules,
            is_disputed: false,
            has_upstreams: false,
            has_backends: false,
        }
    }

    /// Whether the kernel may answer from the zone's records.
    pub fn is_trusted(&self) -> bool {
        self.state == State::Live && self.rules.reach == Reach::Own && !self.is_disputed
    }

    /// Whether a name that the zone lacks is certain not to exist anywhere else.
    pub fn may_prove(&self) -> bool {
        let domain = self.zone.domain();
        let carves_out =
            |(zone, rule): &(Name, Rule)| *rule != Rule::Nxdomain && zone.within(domain).is_some();
        self.rules.allow_proof(domain) && !self.zone_rules.iter().any(carves_out)
    }

    /// The pools of the stub zones that the cluster lists come after those of the flags.
    pub fn first_listed_stub(&self) -> PoolId {
        LISTED_UPSTREAM
            + 1
            + self.zone_rules.iter().filter(|(_, rule)| *rule != Rule::Nxdomain).count()
    }

    /// The longest zone wins, the cluster's own included.
    pub(super) fn rule(&self, name: &Name) -> Option<&(Name, Rule)> {
        let length = |zone: &Name| name.within(zone).map(|_| zone.as_str().len());
        let longest = self.zone_rules.iter().max_by_key(|(zone, _)| length(zone))?;
        (length(&longest.0)? >= length(self.zone.domain()).unwrap_or(0)).then_some(longest)
    }

    pub(super) fn lookup(&self, question: &Question) -> Option<Finding> {
        let is_own = self.rules.reach == Reach::Own
            && self.rule(&question.name).is_none()
            && !self.rules.single_out(question, self.zone.domain());
        let mut finding = is_own.then(|| self.zone.lookup(question))??;
        if self.rules.falls_through
            && matches!(&finding.found, Found::Reply(it) if it.answers.is_empty())
        {
            finding.certainty = Certainty::Guess;
        }
        Some(finding)
    }

    /// What the kernel may say for as long as the zone is live.
    pub fn own(&self, question: &Question) -> Option<Own> {
        let Finding { found: Found::Reply(reply), certainty: Certainty::Sure, scopes } =
            self.lookup(question)?
        else {
            return None;
        };
        Some(Own { answer: self.zone.pack(question, reply), scopes })
    }

    pub fn plan(&self, question: &Question) -> Plan {
        let forward = |pool, scopes| {
            Plan::Forward(Forward { question: question.clone(), pool, chain: Vec::new(), scopes })
        };
        if let Some((zone, Rule::Nxdomain)) = self.rule(&question.name) {
            return Plan::Deny(denial(zone));
        }
        let Some(Finding { found, certainty, scopes }) = self.lookup(question) else {
            return forward(self.pool_for(question), Vec::new());
        };
        let is_trusted = match self.state {
            _ if self.is_disputed => false,
            State::Live => certainty == Certainty::Sure,
            State::Stale => !self.has_backends && matches!(found, Found::Alias { .. }),
            State::Empty => false,
        };
        match found {
            _ if !is_trusted => forward(CLUSTER, scopes),
            Found::Reply(reply) => {
                Plan::Own(Own { answer: self.zone.pack(question, reply), scopes })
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
                let question = Question { name: target, ..question.clone() };
                Plan::Forward(Forward { pool: self.pool_for(&question), question, chain, scopes })
            }
        }
    }

    fn pool_for(&self, question: &Question) -> PoolId {
        let (name, domain) = (&question.name, self.zone.domain());
        let listed = self
            .rules
            .stub_zones
            .iter()
            .enumerate()
            .filter(|(_, (zone, _))| name.within(zone).is_some());
        match (self.rule(name), listed.max_by_key(|(_, (zone, _))| zone.as_str().len())) {
            (Some((_, Rule::Stub(pool))), _) => *pool,
            (_, Some((at, _))) if !self.has_backends => self.first_listed_stub() + at,
            _ if name.within(domain).is_some() || self.rules.single_out(question, domain) => {
                CLUSTER
            }
            // A reverse name may be that of an endpoint that only cluster DNS knows.
            _ if name.is_reverse() && (self.has_backends || self.state == State::Empty) => CLUSTER,
            _ if self.has_backends && self.rules.reach != Reach::Own => CLUSTER,
            _ if self.has_upstreams => UPSTREAM,
            _ if !self.has_backends && !self.rules.upstreams.is_empty() => LISTED_UPSTREAM,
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
        let finding =
            self.lookup(question).filter(|_| self.state != State::Empty && !self.is_disputed)?;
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
