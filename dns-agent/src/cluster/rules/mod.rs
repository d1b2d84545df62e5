//! What the cluster's own DNS is configured to do, as far as that limits what Reflex may answer.
//!
//! Asking for more names than needed is only slower. So any doubt here ends in asking.

mod caddyfile;
mod corefile;
mod kube_dns;
mod pattern;
mod plugins;

use std::collections::BTreeSet;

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
    pub asked_names: BTreeSet<Name>,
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
            asked_outside: vec![Pattern::default()],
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

    /// Whether a rule names this question, whatever the reach.
    pub fn single_out(&self, question: &Question, domain: &Name) -> bool {
        let name = &question.name;
        let is_elsewhere = |zones: &Vec<Name>| {
            name.is_reverse() && zones.iter().all(|zone| name.within(zone).is_none())
        };
        self.asked_names.contains(name)
            || self.asked.iter().any(|pattern| pattern.covers(question))
            || self
                .asked_outside
                .iter()
                .any(|pattern| pattern.covers(question) && name.within(domain).is_none())
            || self.reverse_zones.as_ref().is_some_and(is_elsewhere)
    }

    /// Whether every name that the zone lacks is sure to be denied.
    pub fn allow_proof(&self, domain: &Name) -> bool {
        self.reach == Reach::Own
            && !self.falls_through
            && !self.asked.iter().any(|pattern| pattern.may_touch(domain))
            && !self.asked_names.iter().any(|name| name.within(domain).is_some())
    }
}
