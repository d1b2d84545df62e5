//! The rules themselves, and which questions they cover.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use crate::{
    corefile::{Matcher, Names},
    upstream::Upstream,
    wire::{Name, Question},
    zone::PodNames,
};

/// Why every name is left to cluster DNS. The text names the file and the line.
#[derive(Clone, Debug, PartialEq)]
pub enum Deferral {
    /// The configuration has something whose effect the agent cannot work out.
    Unsupported(Arc<str>),
    /// The configuration cannot be read or parsed.
    Unreadable(Arc<str>),
    /// A rule may depend on who asks, so cluster DNS must get each query from the pod itself.
    ReadsClient(Arc<str>),
}

impl fmt::Display for Deferral {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Unsupported(why) | Self::Unreadable(why) | Self::ReadsClient(why)) = self;
        formatter.write_str(why)
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Rule {
    matcher: Matcher,
    /// Where it is written.
    source: Arc<str>,
    /// Set if it applies only to names outside the cluster's zone.
    spares_cluster_zone: bool,
}

/// The default is for a cluster with no known configuration.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DnsRules {
    pub deferral: Option<Deferral>,
    pub domain: Option<Name>,
    pub ttl: Option<u32>,
    pub pod_names: PodNames,
    /// The zones in which cluster IPs have PTR records. `None` for every reverse zone.
    pub reverse_zones: Option<Vec<Name>>,
    /// A name that the zone lacks may exist elsewhere.
    pub falls_through: bool,
    /// Replies about cluster names must not be cached.
    pub forbids_caching: bool,
    /// The largest reply over UDP.
    pub max_reply: Option<u16>,
    /// The servers that kube-dns would use, for when it cannot be asked.
    pub stub_zones: BTreeMap<Name, Vec<Upstream>>,
    pub upstreams: Vec<Upstream>,
    /// Of the files behind these rules. Any edit may change what cluster DNS answers.
    pub(super) checksum: u32,
    rules: Vec<Rule>,
    /// Rules about single names, with their source. A Corefile may have thousands.
    exact_names: BTreeMap<Name, Arc<str>>,
}

impl DnsRules {
    pub fn unreadable(why: &str) -> Self {
        Self { deferral: Some(Deferral::Unreadable(why.into())), ..Self::default() }
    }

    /// The rules that are in force if these come after `previous`.
    ///
    /// CoreDNS keeps its last good Corefile when a new one is broken. So that file's zone and rules
    /// still hold, and so does a rule that reads the client.
    pub fn following(self, previous: &Self) -> Self {
        let Some(Deferral::Unreadable(why)) = self.deferral else { return self };
        let deferral =
            if previous.reads_client() { Deferral::ReadsClient } else { Deferral::Unreadable };
        Self { deferral: Some(deferral(why)), ..previous.clone() }
    }

    pub fn reads_client(&self) -> bool {
        matches!(self.deferral, Some(Deferral::ReadsClient(_)))
    }

    /// Leaves the questions that `matcher` covers to cluster DNS.
    pub(super) fn defer(&mut self, matcher: Matcher, source: &Arc<str>) {
        if let Names::Exact(names) = matcher.names {
            self.exact_names.extend(names.into_iter().map(|name| (name, source.clone())));
        } else {
            self.rules.push(Rule { matcher, source: source.clone(), spares_cluster_zone: false });
        }
    }

    /// Leaves the names in `zone` to cluster DNS, except those in the cluster's own zone.
    pub(super) fn defer_outside_names(&mut self, zone: Name, source: &Arc<str>) {
        let matcher = Matcher::of_zone(zone);
        self.rules.push(Rule { matcher, source: source.clone(), spares_cluster_zone: true });
    }

    /// Where the rule is written that may apply to this question, if any may.
    pub fn rule_for(&self, question: &Question, domain: &Name) -> Option<&str> {
        let name = &question.name;
        let applies = |rule: &&Rule| {
            rule.matcher.covers(question)
                && !(rule.spares_cluster_zone && name.within(domain).is_some())
        };
        let by_matcher = || self.rules.iter().find(applies).map(|rule| &rule.source);
        if let Some(source) = self.exact_names.get(name).or_else(by_matcher) {
            return Some(source);
        }
        let reverse_zones = self.reverse_zones.as_ref().filter(|_| name.is_reverse())?;
        let is_elsewhere = reverse_zones.iter().all(|zone| name.within(zone).is_none());
        is_elsewhere.then_some("the zones of `kubernetes`")
    }

    /// Where each rule is written that leaves some names to cluster DNS.
    pub fn sources(&self) -> BTreeSet<&str> {
        let sources = self.rules.iter().map(|rule| &rule.source).chain(self.exact_names.values());
        sources.map(|source| &**source).collect()
    }

    /// Whether cluster DNS is sure to deny every name that the zone lacks.
    pub fn allows_denial(&self, domain: &Name) -> bool {
        let adds_names =
            |rule: &Rule| !rule.spares_cluster_zone && rule.matcher.names.overlaps(domain);
        self.deferral.is_none()
            && !self.falls_through
            && !self.rules.iter().any(adds_names)
            && !self.exact_names.keys().any(|name| name.within(domain).is_some())
    }
}
