//! What the cluster's own DNS is configured to do, as far as that limits what Reflex may answer.
//!
//! Asking for more names than needed is only slower. So any doubt here ends in asking.

mod caddyfile;
mod corefile;
mod kube_dns;
mod pattern;
mod plugins;

use std::collections::BTreeMap;

pub use self::{
    corefile::{Data, Mounts},
    pattern::Pattern,
};
use super::zone::PodNames;
use crate::{
    resolver::Server,
    wire::{Name, Question},
};

/// How much the agent may do on its own. The text says why it is not more.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Reach {
    #[default]
    Own,
    /// Cluster DNS is asked for every name.
    Ask(String),
    /// The same, because its configuration cannot be read.
    Unread(String),
    /// Cluster DNS must see each query, from the pod's own address.
    StepAside(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    pub reach: Reach,
    pub domain: Option<Name>,
    pub ttl: Option<u32>,
    pub pod_names: PodNames,
    /// Where cluster IPs have PTR records. `None` for everywhere.
    pub reverse_zones: Option<Vec<Name>>,
    /// A name that the zone lacks may exist elsewhere.
    pub falls_through: bool,
    pub asked: Vec<Pattern>,
    /// Each with the rule that names it.
    pub asked_names: BTreeMap<Name, String>,
    /// Like `asked`, but never for a name in the cluster's zone.
    pub asked_outside: Vec<Pattern>,
    /// Replies about cluster names are not to be cached.
    pub forbids_caching: bool,
    pub max_reply: Option<u16>,
    /// The servers that kube-dns would use, for when there is no cluster DNS to ask.
    pub stub_zones: Vec<(Name, Vec<Server>)>,
    pub upstreams: Vec<Server>,
    /// Of the files behind these rules. Any edit may change what cluster DNS answers.
    pub digest: u32,
}

impl Rules {
    pub fn from_corefile(mounts: &Mounts, domain: Option<&Name>) -> Self {
        let Some(text) = mounts.own.get("Corefile") else {
            return Self::unread("its ConfigMap has no key `Corefile`");
        };
        let mut digest = crc32fast::Hasher::new();
        mounts
            .own
            .values()
            .chain(mounts.custom.into_iter().flat_map(Data::values))
            .for_each(|text| digest.update(text.as_bytes()));
        Self { digest: digest.finalize(), ..corefile::read(text, mounts, domain) }
    }

    /// After a mistake, kube-dns goes on with its last good settings. `last` holds those, if known.
    pub fn from_kube_dns(data: &Data, last: Option<&Self>) -> (Self, Option<String>) {
        let unknown = || Self {
            ttl: Some(kube_dns::TTL),
            asked_outside: vec![Pattern {
                origin: "the unreadable settings of kube-dns".to_owned(),
                ..Pattern::default()
            }],
            ..Self::default()
        };
        match kube_dns::read(data) {
            Ok(rules) => (rules, None),
            Err(mistake) => (last.cloned().unwrap_or_else(unknown), Some(mistake)),
        }
    }

    pub fn unread(why: &str) -> Self {
        Self { reach: Reach::Unread(why.to_owned()), ..Self::default() }
    }

    /// CoreDNS keeps its last good Corefile, so what that forbade still holds, as does its zone.
    pub fn succeeding(self, old: &Self) -> Self {
        match (&self.reach, &old.reach) {
            (Reach::Unread(why), Reach::StepAside(_)) => {
                Self { reach: Reach::StepAside(why.clone()), ..old.clone() }
            }
            (Reach::Unread(_), _) => Self { reach: self.reach, ..old.clone() },
            _ => self,
        }
    }

    pub fn steps_aside(&self) -> bool {
        matches!(self.reach, Reach::StepAside(_))
    }

    /// Marks the patterns that were just added as coming from `rule`.
    fn credit(&mut self, rule: &caddyfile::Directive) {
        for list in [&mut self.asked, &mut self.asked_outside] {
            let new = list.iter_mut().rev().take_while(|pattern| pattern.origin.is_empty());
            new.for_each(|pattern| pattern.origin = rule.to_string());
        }
    }

    /// The rule that names this question, whatever the reach.
    pub fn rule_for(&self, question: &Question, domain: &Name) -> Option<&str> {
        let name = &question.name;
        let is_elsewhere = |zones: &&Vec<Name>| {
            name.is_reverse() && zones.iter().all(|zone| name.within(zone).is_none())
        };
        let outside = self.asked_outside.iter().filter(|_| name.within(domain).is_none());
        let pattern = || self.asked.iter().chain(outside).find(|it| it.covers(question));
        let origin = self.asked_names.get(name).or_else(|| pattern().map(|it| &it.origin));
        origin.map(String::as_str).or_else(|| {
            self.reverse_zones.as_ref().filter(is_elsewhere).map(|_| "the zones of `kubernetes`")
        })
    }

    pub fn single_out(&self, question: &Question, domain: &Name) -> bool {
        self.rule_for(question, domain).is_some()
    }

    /// Whether every name that the zone lacks is sure to be denied.
    pub fn allow_proof(&self, domain: &Name) -> bool {
        self.reach == Reach::Own
            && !self.falls_through
            && !self.asked.iter().any(|pattern| pattern.may_touch(domain))
            && !self.asked_names.keys().any(|name| name.within(domain).is_some())
    }
}
