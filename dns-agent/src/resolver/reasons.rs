//! Says in words why a question is planned as it is.

use std::time::Instant;

use hickory_proto::rr::Record;

use super::{
    Authority, CLUSTER, Health, Kind, Pool, Resolver, Server, aliased,
    authority::{Plan, Rule},
};
use crate::{
    cluster::{
        rules::Reach,
        zone::{Certainty, State},
    },
    wire::{Question, Sections},
};

pub enum Course {
    /// The agent has the answer. One from its cache has this TTL left.
    Known(Sections, Option<u32>),
    /// A server of this kind is asked, about the target of an ExternalName if there is a chain.
    Ask { kind: Kind, server: Option<Server>, question: Question, chain: Vec<Record> },
}

pub struct Reasoning {
    pub course: Course,
    pub why: String,
    pub behind: Vec<String>,
    /// A stub zone's names must never reach other servers.
    pub is_private: bool,
}

impl<C> Resolver<C> {
    /// What `ask` would do now. It changes nothing.
    pub fn reason(&self, question: &Question, now: Instant) -> Reasoning {
        let (authority, mut is_private) = (&self.authority, false);
        let mut behind = authority.sources_of(question);
        let (course, why) = match authority.plan(question) {
            Plan::Own(own) => {
                let why = "the cluster's zone has the answer".to_owned();
                (Course::Known(own.answer.unpack(question).unwrap_or_default(), None), why)
            }
            Plan::Deny(denial) => {
                (Course::Known(denial, None), "a flag denies its zone".to_owned())
            }
            Plan::Forward(forward) => {
                let pool = &self.pools()[forward.pool];
                is_private = pool.kind == Kind::Stub;
                let why = if forward.chain.is_empty() {
                    authority.why_asked(question, pool)
                } else {
                    behind.extend(authority.sources_of(&forward.question));
                    format!(
                        "it is an alias of {}, which is outside the zone",
                        forward.question.name
                    )
                };
                let cached = self.cache.peek(&forward.question).and_then(|entry| {
                    Some((entry.answer.unpack(&forward.question)?, entry.ttl(now)?))
                });
                match cached {
                    Some((reply, ttl)) if forward.chain.is_empty() => {
                        (Course::Known(reply, Some(ttl)), format!("{why}; the reply is cached"))
                    }
                    Some((reply, ttl)) => {
                        let reply = aliased(forward.chain, Some(reply));
                        (Course::Known(reply, Some(ttl)), format!("{why}; its reply is cached"))
                    }
                    None => {
                        let (kind, server) = (pool.kind, self.best_server(forward.pool));
                        let (question, chain) = (forward.question, forward.chain);
                        (Course::Ask { kind, server, question, chain }, why)
                    }
                }
            }
        };
        Reasoning { course, why, behind, is_private }
    }

    /// The server that an answer would most likely come from.
    fn best_server(&self, pool: usize) -> Option<Server> {
        self.pools()[pool].rotation(Health::Down, &[]).first().copied()
    }

    pub fn cluster_dns(&self) -> Option<Server> {
        self.best_server(CLUSTER).filter(|_| self.authority.has_backends)
    }
}

impl Authority {
    /// Why the zone answers no name at all, if that is not for its state.
    pub fn deferral(&self) -> Option<String> {
        match &self.rules.reach {
            Reach::Ask(why) | Reach::Unread(why) | Reach::StepAside(why) => Some(why.clone()),
            Reach::Own => self
                .is_disputed
                .then(|| "the audit finds that cluster DNS disagrees with the zone".to_owned()),
        }
    }

    fn sources_of(&self, question: &Question) -> Vec<String> {
        let flag = self.rule(&question.name).map(|(zone, rule)| match rule {
            Rule::Stub(_) => format!("--stub-zone {zone}"),
            Rule::Nxdomain => format!("--nxdomain {zone}"),
        });
        let rule = self.rules.rule_for(question, self.zone.domain()).map(str::to_owned);
        let scopes = self.zone.lookup(question).map(|finding| finding.scopes).unwrap_or_default();
        let objects = scopes.iter().flat_map(|scope| self.zone.objects_behind(scope));
        flag.into_iter().chain(rule).chain(objects).collect()
    }

    fn why_asked(&self, question: &Question, pool: &Pool) -> String {
        let certainty = self.lookup(question).map(|finding| finding.certainty);
        let why = match (self.deferral(), certainty) {
            _ if pool.kind == Kind::Stub => "it is in a stub zone",
            (Some(why), _) if pool.kind == Kind::Cluster => return why,
            _ if self.rules.single_out(question, self.zone.domain()) => {
                "a rule of cluster DNS may apply to it"
            }
            (_, None) => "it is outside the cluster's zone",
            _ if self.state != State::Live => return format!("the zone is {}", self.state.label()),
            (_, Some(Certainty::Partial)) => "the agent may not see all of its records",
            _ => "the answer depends on the version or the settings of cluster DNS",
        };
        why.to_owned()
    }
}
