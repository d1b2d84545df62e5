//! The rules themselves, and which questions they cover.

use std::{collections::BTreeMap, fmt, sync::Arc};

use super::block::{BlockRules, Rule};
use crate::{
    corefile::{Effect, Matcher, Names, SourceLine, Stage},
    upstream::Upstream,
    wire::{Name, Question},
    zone::{Order, PodNames, ZoneOptions},
};

/// The kernel punts the queries of further rules, and the agent hands them back.
const MAX_CLIENT_ZONES: usize = 512;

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

/// A line of the configuration that leaves some questions to cluster DNS, in words.
#[derive(Clone, Debug, PartialEq)]
pub struct RuleSummary {
    pub source: Arc<str>,
    pub covers: String,
    /// Whether those queries keep the client's own address.
    pub needs_client: bool,
}

/// The default is for a cluster with no known configuration.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DnsRules {
    pub deferral: Option<Deferral>,
    pub domain: Option<Name>,
    pub ttl: Option<u32>,
    pub pod_names: PodNames,
    pub zone_options: ZoneOptions,
    /// The zones in which a name that the cluster's zone lacks may exist elsewhere.
    pub fallthrough: Vec<Name>,
    /// The servers that kube-dns would use, for when it cannot be asked.
    pub stub_zones: BTreeMap<Name, Vec<Upstream>>,
    pub upstreams: Vec<Upstream>,
    pub forwards_over_tls: bool,
    /// Whether some clients may get a whole zone.
    pub allows_transfers: bool,
    pub summaries: Vec<RuleSummary>,
    /// The `log` and `dnstap` lines of the blocks that get the pods' queries.
    pub query_logs: Vec<SourceLine>,
    /// Of the files behind these rules. Any edit may change what cluster DNS answers.
    pub(super) checksum: Option<u32>,
    /// A name belongs to the block with the longest zone that holds it.
    pub(super) blocks: BTreeMap<Name, Arc<BlockRules>>,
    /// For the names that belong to none.
    pub(super) elsewhere: BlockRules,
}

impl DnsRules {
    /// Nothing is known of what cluster DNS does, so nothing is cached.
    pub fn unreadable(why: &str) -> Self {
        Self {
            deferral: Some(Deferral::Unreadable(why.into())),
            elsewhere: BlockRules { order: Order::ByServer, ..BlockRules::without_plugins() },
            ..Self::default()
        }
    }

    /// The rules that are in force if these come after `previous`.
    ///
    /// CoreDNS keeps its last good Corefile when a new one is broken. So that file's zone and rules
    /// still hold, and so does a rule that reads the client.
    pub fn following(self, previous: &Self) -> Self {
        let deferral = match (&self.deferral, &previous.deferral) {
            (Some(Deferral::Unreadable(why)), Some(Deferral::ReadsClient(_))) => {
                Deferral::ReadsClient(why.clone())
            }
            (Some(deferral @ Deferral::Unreadable(_)), _) if !previous.blocks.is_empty() => {
                deferral.clone()
            }
            _ => return self,
        };
        Self { deferral: Some(deferral), ..previous.clone() }
    }

    /// Whether a Corefile has changed, so that CoreDNS has yet to load it.
    pub fn is_edit_of(&self, previous: &Self) -> bool {
        previous.checksum.zip(self.checksum).is_some_and(|(old, new)| old != new)
    }

    /// Whether cluster DNS has to get every query from the client itself.
    pub fn all_need_client(&self) -> bool {
        match self.deferral {
            Some(Deferral::ReadsClient(_)) => true,
            // With no last good file, nothing shows that there is no rule about clients.
            Some(Deferral::Unreadable(_)) => self.blocks.is_empty(),
            _ => false,
        }
    }

    /// Whether any message may get another reply from the node's address than from its client's.
    pub fn may_read_client(&self) -> bool {
        self.allows_transfers
            || self.all_need_client()
            || self.summaries.iter().any(|summary| summary.needs_client)
    }

    pub fn block_of(&self, name: &Name) -> &BlockRules {
        name.suffixes().find_map(|zone| self.blocks.get(zone)).map_or(&self.elsewhere, |it| it)
    }

    /// The least that any block allows for a reply over UDP.
    pub fn least_max_reply(&self) -> Option<u16> {
        self.blocks.values().filter_map(|block| block.max_reply).min()
    }

    pub fn falls_through(&self, name: &Name) -> bool {
        self.fallthrough.iter().any(|zone| name.within(zone).is_some())
    }

    /// Where the rule of this stage is written that may apply to the question, if any may.
    pub fn rule_at(&self, stage: Stage, question: &Question) -> Option<&str> {
        let name = &question.name;
        let block = self.block_of(name);
        if let Some(rule) = block.find(question, |rule| rule.stage == stage) {
            return Some(&rule.source);
        }
        let reverse_zones = block.reverse_zones.as_ref().filter(|_| name.is_reverse())?;
        let is_elsewhere = reverse_zones.iter().all(|zone| name.within(zone).is_none());
        is_elsewhere.then_some("the zones of `kubernetes`")
    }

    /// Whether cluster DNS has to get this question from the client itself.
    pub fn needs_client(&self, question: &Question, domain: &Name) -> bool {
        let name = &question.name;
        let is_wanted =
            |rule: &Rule| rule.effect.needs_client() && self.reaches(rule, name, domain);
        self.all_need_client() || self.block_of(name).find(question, is_wanted).is_some()
    }

    fn reaches(&self, rule: &Rule, name: &Name, domain: &Name) -> bool {
        rule.stage == Stage::BeforeZone || name.within(domain).is_none() || self.falls_through(name)
    }

    /// Zones that hold questions which need the client, each with the matcher of those questions. A
    /// zone above the cluster's does not stand for that, which is listed for itself.
    pub fn client_zones<'a>(&'a self, domain: &'a Name) -> Vec<(&'a Name, &'a Matcher)> {
        let mut found = Vec::new();
        for (own, block) in &self.blocks {
            for (matcher, rule) in block.matchers.iter().filter(|(_, it)| it.effect.needs_client())
            {
                let zone = match &matcher.names {
                    Names::Zone(zone) => zone,
                    // A pattern above the domain may match only a few of very many names.
                    Names::Pattern(zone, _) if domain.within(zone).is_none() => zone,
                    _ => continue,
                };
                let is_covered = |place: &&Name| {
                    place.within(zone).is_some()
                        && self.reaches(rule, place, domain)
                        && std::ptr::eq(self.block_of(place), &**block)
                };
                let places = [zone, own, domain].into_iter().filter(is_covered);
                found.extend(places.map(|place| (place, matcher)));
            }
            if found.len() > MAX_CLIENT_ZONES {
                break;
            }
        }
        found.truncate(MAX_CLIENT_ZONES);
        found
    }

    /// Adds a rule that leaves names to cluster DNS, where there are no server blocks.
    pub(super) fn defer_zone(&mut self, zone: Name, stage: Stage, source: Arc<str>) {
        let matcher = Matcher::of_zone(zone);
        let covers = matcher.to_string();
        self.summaries.push(RuleSummary { source: source.clone(), covers, needs_client: false });
        self.elsewhere.add(matcher, &Rule { source, stage, effect: Effect::Answers });
    }
}
