//! Finds the cluster's zone in a Corefile, and everything there that might change an answer.

use std::sync::Arc;

use hickory_proto::rr::RecordType;

use super::{
    block::{BlockRules, Rule},
    dns_rules::{Deferral, DnsRules, RuleSummary},
};
use crate::{
    corefile::{
        CacheConfig, Corefile, Effect, KubernetesConfig, Matcher, Mounts, Plugin, PluginConfig,
        PluginRule, ServerBlock, SourceLine, Stage, Unsupported,
    },
    wire::Name,
    zone::{MAX_SOA_TTL, Order, OtherTtls, ZoneSettings},
};

/// A summary names no more of a rule's matchers than this.
const SUMMARISED_MATCHERS: usize = 6;
const MAX_QUERY_LOGS: usize = 64;

impl DnsRules {
    /// `given_domain` is `--cluster-domain`, and `port` the one on which the backends get queries.
    pub fn from_corefile(mounts: &Mounts, given_domain: Option<&Name>, port: Option<u16>) -> Self {
        let Some(text) = mounts.corefile() else {
            return Self::unreadable("its ConfigMap has no key for the Corefile");
        };
        let mut rules = match Corefile::parse(text, mounts, given_domain) {
            Ok(corefile) => derive(&corefile, given_domain, port),
            Err(error) => Self::unreadable(&error.to_string()),
        };
        rules.checksum = Some(mounts.checksum());
        rules
    }

    /// Defers every name. Of several problems, the first is the one that is reported.
    fn defer_all(&mut self, Unsupported(why): Unsupported) {
        self.deferral.get_or_insert(Deferral::Unsupported(why.into()));
    }

    fn summarise(&mut self, line: &SourceLine, covers: String, needs_client: bool) {
        self.summaries.push(RuleSummary { source: line.to_string().into(), covers, needs_client });
    }

    fn add_rule(&mut self, block: &mut BlockRules, line: &SourceLine, rule: PluginRule) {
        let PluginRule { stage, effect, matchers } = rule;
        if matchers.is_empty() {
            return;
        }
        let shown = matchers.iter().take(SUMMARISED_MATCHERS).map(Matcher::to_string);
        let more = (matchers.len() > SUMMARISED_MATCHERS).then(|| "more".to_owned());
        let mut covers = Vec::from_iter(shown.chain(more)).join("; ");
        if stage == Stage::AfterZone {
            covers += ", outside the cluster's zone";
        }
        if effect == Effect::RewritesAliases {
            covers += "; ExternalNames";
        }
        self.summarise(line, covers, effect.needs_client());
        let rule = Rule { source: line.to_string().into(), stage, effect };
        matchers.into_iter().for_each(|matcher| block.add(matcher, &rule));
    }
}

/// A server block, with those of its zones that get the pods' queries.
struct Served<'a> {
    block: &'a ServerBlock,
    zones: Vec<Name>,
}

fn derive(corefile: &Corefile, given_domain: Option<&Name>, port: Option<u16>) -> DnsRules {
    let mut rules = DnsRules::default();
    let blocks = served_blocks(corefile, port, &mut rules);
    let cluster = find_cluster_zone(&blocks, given_domain);
    if let Err(problem) = &cluster {
        rules.defer_all(problem.clone());
    }
    let all_plugins = || blocks.iter().flat_map(|served| &served.block.plugins);
    let has_client_rule = all_plugins().any(|plugin| match &plugin.config {
        PluginConfig::Rule(rule) => rule.effect == Effect::ReadsClient && !rule.matchers.is_empty(),
        other => *other == PluginConfig::PodSearchList,
    });
    rules.allows_transfers = all_plugins().any(|plugin| plugin.line.name == "transfer");
    let lines = all_plugins().map(|plugin| &plugin.line);
    for line in lines.filter(|line| ["log", "dnstap"].contains(&line.name.as_str())) {
        // A snippet has the same line in every block that imports it.
        if rules.query_logs.len() < MAX_QUERY_LOGS && !rules.query_logs.contains(line) {
            rules.query_logs.push(line.clone());
        }
    }
    let of_root = blocks.iter().filter(|served| served.zones.iter().any(Name::is_root));
    rules.forwards_over_tls =
        of_root.flat_map(|served| &served.block.plugins).any(|plugin| plugin.forwards_over_tls);
    for served in &blocks {
        let cluster = cluster.as_ref().ok().filter(|it| std::ptr::eq(it.served, served));
        let block = Arc::new(read_block(served, cluster, has_client_rule, &mut rules));
        for zone in &served.zones {
            add_block(zone, &block, &served.block.line, &mut rules);
        }
    }
    if let Some(import) = corefile.unread_imports.first() {
        let why = format!("{import}: this import cannot be read");
        rules.deferral = Some(Deferral::ReadsClient(why.into()));
    } else if let Some(source) = rule_for_every_client(&rules) {
        let why = format!("{source}: this depends on the client");
        rules.deferral = Some(Deferral::ReadsClient(why.into()));
    }
    rules
}

/// Blocks on other ports get no query from a pod. If none is on `port`, that is not to be trusted.
fn served_blocks<'a>(
    corefile: &'a Corefile,
    port: Option<u16>,
    rules: &mut DnsRules,
) -> Vec<Served<'a>> {
    let plain = || corefile.blocks.iter().filter(|block| block.is_plain_dns);
    let mut keys = plain().flat_map(|block| block.zones.iter().flatten());
    let port = port.filter(|&port| keys.any(|key| key.port.is_none_or(|own| own == port)));
    let to_served = |block: &'a ServerBlock| {
        let zones = match &block.zones {
            Ok(keys) => {
                let on_port =
                    keys.iter().filter(|key| key.port.zip(port).is_none_or(|(a, b)| a == b));
                on_port.map(|key| key.name.clone()).collect()
            }
            // It may receive any name.
            Err(problem) => {
                rules.defer_all(problem.clone());
                vec![Name::default()]
            }
        };
        Served { block, zones }
    };
    plain().map(to_served).filter(|served| !served.zones.is_empty()).collect()
}

/// The `kubernetes` plugin that serves this cluster's zone.
struct ClusterZone<'a> {
    domain: &'a Name,
    served: &'a Served<'a>,
    plugin: &'a Plugin,
    config: &'a KubernetesConfig,
}

fn find_cluster_zone<'a>(
    blocks: &'a [Served<'a>],
    given_domain: Option<&Name>,
) -> Result<ClusterZone<'a>, Unsupported> {
    let receives = |served: &Served, domain: &Name| {
        let length = |served: &Served| {
            let holding = served.zones.iter().filter(|zone| domain.within(zone).is_some());
            holding.map(|zone| zone.as_str().len()).max()
        };
        length(served).is_some_and(|own| blocks.iter().all(|other| length(other) <= Some(own)))
    };
    let read = |served: &'a Served, plugin: &'a Plugin| {
        let config = match &plugin.config {
            PluginConfig::Kubernetes(config) => config,
            PluginConfig::Unsupported(problem) => return Err(problem.clone()),
            _ => return Err(plugin.line.unsupported("cannot be read")),
        };
        let is_usable = |zone: &&Name| {
            !zone.is_root()
                && zone.under("kubernetes.default.svc").is_some()
                && receives(served, zone)
        };
        match config.domain().filter(is_usable) {
            None => Err(plugin.line.unsupported("has no zone that its block receives")),
            Some(domain) if given_domain.is_some_and(|given| given != domain) => {
                let mismatch = format!("has the zone {domain}, which is not --cluster-domain");
                Err(plugin.line.unsupported(&mismatch))
            }
            Some(domain) => Ok(ClusterZone { domain, served, plugin, config }),
        }
    };
    const MAX_CANDIDATES: usize = 64;
    let plugins = blocks.iter().flat_map(|it| it.block.plugins.iter().map(move |own| (it, own)));
    let found = plugins.filter(|(_, plugin)| plugin.line.name == "kubernetes").take(MAX_CANDIDATES);
    // Of several, this cluster's is the one that needs no word on where its API server is.
    let usual_domain = ZoneSettings::default().domain;
    let rank = |zone: &ClusterZone| (zone.config.names_server, *zone.domain != usual_domain);
    found
        .map(|(served, plugin)| read(served, plugin))
        .min_by_key(|result| result.as_ref().map(rank).map_err(drop))
        .unwrap_or_else(|| Err(Unsupported("the Corefile has no `kubernetes` plugin".to_owned())))
}

fn whole_zones<'a>(zones: impl IntoIterator<Item = &'a Name>, stage: Stage) -> PluginRule {
    let matchers = zones.into_iter().cloned().map(Matcher::of_zone).collect();
    PluginRule { stage, effect: Effect::Answers, matchers }
}

/// `cluster` is set for the block that serves the cluster's zone.
fn read_block(
    served: &Served,
    cluster: Option<&ClusterZone>,
    has_client_rule: bool,
    rules: &mut DnsRules,
) -> BlockRules {
    let mut block = BlockRules::without_plugins();
    // `--upstream` replaces only what the root's block would forward.
    let is_own =
        |zone: &Name| cluster.is_some_and(|it| zone == it.domain || zone.is_reverse_zone());
    let (inner, outer): (Vec<_>, Vec<_>) = (served.zones.iter())
        .filter(|zone| !zone.is_root() && !is_own(zone))
        .partition(|zone| cluster.is_none_or(|it| zone.within(it.domain).is_some()));
    rules.add_rule(&mut block, &served.block.line, whole_zones(inner, Stage::BeforeZone));
    rules.add_rule(&mut block, &served.block.line, whole_zones(outer, Stage::AfterZone));
    for Plugin { line, config, .. } in &served.block.plugins {
        match config {
            PluginConfig::Passive | PluginConfig::Header(_) => {}
            PluginConfig::Cache(cache) => block.cache = Some(cache.clone()),
            PluginConfig::BufSize(size) => block.max_reply = Some(*size),
            PluginConfig::LoadBalance(Order::ByServer) => {
                block.order = Order::ByServer;
                let matchers = vec![Matcher::of_types(&[RecordType::A, RecordType::AAAA])];
                let rule =
                    PluginRule { stage: Stage::AfterZone, effect: Effect::Answers, matchers };
                rules.add_rule(&mut block, line, rule);
                if cluster.is_some() {
                    rules.summarise(line, "cluster names with several addresses".into(), false);
                }
            }
            PluginConfig::LoadBalance(order) => block.order = *order,
            PluginConfig::Kubernetes(config)
                if cluster.is_some_and(|it| it.plugin.line == *line) =>
            {
                let domain = config.domain();
                let others = config.zones.iter().filter(|it| !is_own(it));
                let (inner, outer): (Vec<_>, Vec<_>) =
                    others.partition(|zone| domain.is_some_and(|own| zone.within(own).is_some()));
                rules.add_rule(&mut block, line, whole_zones(inner, Stage::BeforeZone));
                rules.add_rule(&mut block, line, whole_zones(outer, Stage::AfterZone));
            }
            PluginConfig::Kubernetes(config) => {
                rules.add_rule(&mut block, line, whole_zones(&config.zones, Stage::BeforeZone));
            }
            PluginConfig::PodSearchList => {
                let services = cluster.and_then(|it| it.domain.under("svc")).unwrap_or_default();
                let rule = whole_zones([&services], Stage::BeforeZone);
                rules.add_rule(
                    &mut block,
                    line,
                    PluginRule { effect: Effect::ReadsClient, ..rule },
                );
            }
            // The new name may be one that a rule about clients covers.
            PluginConfig::Rule(rule) if rule.effect == Effect::Rewrites && has_client_rule => {
                let rule = PluginRule { effect: Effect::ReadsClient, ..rule.clone() };
                rules.add_rule(&mut block, line, rule);
            }
            PluginConfig::Rule(rule) => rules.add_rule(&mut block, line, rule.clone()),
            PluginConfig::Unsupported(problem) if cluster.is_some() => {
                rules.defer_all(problem.clone());
            }
            PluginConfig::Unsupported(_) => {
                rules.add_rule(&mut block, line, whole_zones(&served.zones, Stage::BeforeZone));
            }
        }
    }
    if let Some(cluster) = cluster {
        cluster.describe(&mut block, rules);
    }
    block
}

/// Blocks that share a zone are told apart by a view or by the address that was asked.
fn add_block(zone: &Name, block: &Arc<BlockRules>, line: &SourceLine, rules: &mut DnsRules) {
    let known = rules.blocks.entry(zone.clone()).or_insert_with(|| block.clone()).clone();
    if Arc::ptr_eq(&known, block) || client_rule_for_all(&known, zone).is_some() {
        return;
    }
    let mut either = BlockRules::without_plugins();
    let rule = PluginRule { effect: Effect::ReadsClient, ..whole_zones([zone], Stage::BeforeZone) };
    rules.add_rule(&mut either, line, rule);
    rules.blocks.insert(zone.clone(), either.into());
}

fn client_rule_for_all<'a>(block: &'a BlockRules, zone: &Name) -> Option<&'a Rule> {
    let is_for_all = |(matcher, rule): &&(Matcher, Rule)| {
        rule.effect.needs_client() && rule.stage == Stage::BeforeZone && matcher.covers_all_of(zone)
    };
    block.matchers.iter().find(is_for_all).map(|(_, rule)| rule)
}

/// Where the rule is written by which both cluster names and outside names depend on the client.
fn rule_for_every_client(rules: &DnsRules) -> Option<Arc<str>> {
    let rule_for = |zone: &Name| client_rule_for_all(rules.block_of(zone), zone);
    let root = Name::default();
    let of_cluster = rule_for(rules.domain.as_ref().unwrap_or(&root));
    rule_for(&root).and(of_cluster).map(|rule| rule.source.clone())
}

impl ClusterZone<'_> {
    /// Sets what shapes the zone's own answers.
    fn describe(&self, block: &mut BlockRules, rules: &mut DnsRules) {
        let Self { domain, config, .. } = *self;
        let reverse_zones = config.zones.iter().filter(|zone| zone.is_reverse_zone());
        block.reverse_zones = Some(reverse_zones.cloned().collect());
        rules.domain = Some(domain.clone());
        rules.pod_names = config.pod_names;
        rules.fallthrough.clone_from(&config.fallthrough);
        config.unsupported.iter().for_each(|problem| rules.defer_all(problem.clone()));
        for (line, covers) in &config.deferring {
            rules.summarise(line, covers.clone(), false);
        }
        let (ttl, other_ttls) = self.ttls(block.cache.as_ref());
        rules.ttl = Some(ttl);
        let options = &mut rules.zone_options;
        options.other_ttls = Some(other_ttls);
        options.exposure = config.exposure.clone();
        options.order = block.order;
        options.changes_aliases = block.order == Order::ByServer;
        for plugin in &self.served.block.plugins {
            match &plugin.config {
                PluginConfig::Header(flags) => {
                    options.flags = *flags;
                    options.changes_aliases = true;
                }
                PluginConfig::Rule(rule) if rule.effect == Effect::RewritesAliases => {
                    options.changes_aliases = true;
                }
                _ => {}
            }
        }
    }

    /// The cache sets the TTLs of all that it sees, even where `disable` keeps it from storing that.
    fn ttls(&self, cache: Option<&CacheConfig>) -> (u32, OtherTtls) {
        let ttl = self.config.ttl;
        let soa_minimum = ttl.min(MAX_SOA_TTL);
        let pointer = cache.map_or(ttl, |cache| pointer_ttl(ttl, cache));
        let services = self.domain.under("svc").unwrap_or_default();
        let sees_services = |zone| services.within(zone).is_some();
        let Some(cache) = cache.filter(|cache| cache.zones.iter().any(sees_services)) else {
            return (ttl, OtherTtls { soa_minimum, denial: soa_minimum, pointer, max: u32::MAX });
        };
        let denial = cache.denial.map_or(soa_minimum, |limits| limits.apply(soa_minimum));
        (
            cache.success.apply(ttl),
            OtherTtls { soa_minimum, denial, pointer, max: cache.success.max },
        )
    }
}

/// Where the cache sees only some reverse names, all get the lower of the two TTLs.
fn pointer_ttl(own: u32, cache: &CacheConfig) -> u32 {
    let cached = cache.success.apply(own);
    let has_zone = |is_it: fn(&Name) -> bool| cache.zones.iter().any(is_it);
    if has_zone(|zone| zone.is_root() || zone.as_str() == "arpa.") {
        cached
    } else if has_zone(Name::is_reverse_zone) {
        cached.min(own)
    } else {
        own
    }
}
