//! Finds the cluster's zone in a Corefile, and everything there that might change an answer.

use std::sync::Arc;

use super::dns_rules::{Deferral, DnsRules};
use crate::{
    corefile::{
        CacheConfig, Corefile, KubernetesConfig, Matcher, Mounts, Plugin, PluginConfig,
        ServerBlock, Unsupported, ZoneKey,
    },
    wire::Name,
};

impl DnsRules {
    /// `given_domain` is `--cluster-domain`.
    pub fn from_corefile(mounts: &Mounts, given_domain: Option<&Name>) -> Self {
        let Some(text) = mounts.main.get("Corefile") else {
            return Self::unreadable("its ConfigMap has no key `Corefile`");
        };
        let mut rules = match Corefile::parse(text, mounts, given_domain) {
            Ok(corefile) => derive(&corefile, given_domain),
            Err(error) => Self::unreadable(&error.to_string()),
        };
        rules.checksum = mounts.checksum();
        rules
    }

    /// Defers every name. Of several problems, the first is the one that is reported.
    fn defer_all(&mut self, Unsupported(why): Unsupported) {
        self.deferral.get_or_insert(Deferral::Unsupported(why.into()));
    }
}

fn derive(corefile: &Corefile, given_domain: Option<&Name>) -> DnsRules {
    let mut rules = DnsRules::default();
    let blocks = Vec::from_iter(corefile.blocks.iter().filter(|block| block.is_plain_dns));
    match find_cluster_zone(&blocks, given_domain, &mut rules) {
        Ok(cluster) => blocks.iter().for_each(|block| cluster.add_block(block, &mut rules)),
        Err(problem) => rules.defer_all(problem),
    }
    let mut plugins = blocks.iter().flat_map(|block| &block.plugins);
    if let Some(import) = corefile.unread_imports.first() {
        let why = format!("{import}: this import cannot be read");
        rules.deferral = Some(Deferral::ReadsClient(why.into()));
    } else if let Some(plugin) = plugins.find(|plugin| plugin.reads_client()) {
        let Unsupported(why) = plugin.line.unsupported("reads the client's address");
        rules.deferral = Some(Deferral::ReadsClient(why.into()));
    }
    rules
}

/// The cluster's zone, and the server block with the `kubernetes` plugin that serves it.
struct ClusterZone<'a> {
    domain: Name,
    block: &'a ServerBlock,
    block_zones: &'a [ZoneKey],
}

fn find_cluster_zone<'a>(
    blocks: &[&'a ServerBlock],
    given_domain: Option<&Name>,
    rules: &mut DnsRules,
) -> Result<ClusterZone<'a>, Unsupported> {
    let mut found = blocks
        .iter()
        .flat_map(|&block| block.plugins.iter().map(move |plugin| (block, plugin)))
        .filter(|(_, plugin)| plugin.line.name == "kubernetes");
    let missing = || Unsupported("the Corefile has no `kubernetes` plugin".to_owned());
    let (block, plugin) = found.next().ok_or_else(missing)?;
    if let Some((_, second)) = found.next() {
        rules.defer_all(second.line.unsupported("appears a second time"));
    }
    let block_zones = block.zones.as_deref().map_err(Clone::clone)?;
    let domain = match &plugin.config {
        PluginConfig::Kubernetes(config) => {
            add_kubernetes(plugin, config, block_zones, given_domain, rules)?
        }
        PluginConfig::Unsupported(problem) => return Err(problem.clone()),
        _ => return Err(missing()),
    };
    Ok(ClusterZone { domain, block, block_zones })
}

/// Returns the cluster's domain, which is the plugin's first zone that is not a reverse zone.
fn add_kubernetes(
    plugin: &Plugin,
    config: &KubernetesConfig,
    block_zones: &[ZoneKey],
    given_domain: Option<&Name>,
    rules: &mut DnsRules,
) -> Result<Name, Unsupported> {
    let is_received = |zone: &ZoneKey| {
        block_zones.iter().any(|outer| outer.is_exact && zone.name.within(&outer.name).is_some())
    };
    let (reverse, forward): (Vec<_>, Vec<_>) =
        config.zones.iter().partition(|zone| zone.is_reverse());
    let reverse = reverse.into_iter().filter(|zone| zone.is_exact && is_received(zone));
    rules.reverse_zones = Some(reverse.map(|zone| zone.name.clone()).collect());

    let is_usable = |zone: &&&ZoneKey| {
        !zone.is_root() && is_received(zone) && zone.name.under("kubernetes.default.svc").is_some()
    };
    let Some(ZoneKey { name: domain, .. }) = forward.first().filter(is_usable) else {
        return Err(plugin.line.unsupported("has no zone that its block receives"));
    };
    if given_domain.is_some_and(|given| given != domain) {
        let mismatch = format!("has the zone {domain}, which is not --cluster-domain");
        return Err(plugin.line.unsupported(&mismatch));
    }
    let source = plugin.line.to_string().into();
    for other in forward.iter().filter(|zone| zone.name != *domain) {
        rules.defer(Matcher::of_zone(other.name.clone()), &source);
    }
    rules.domain = Some(domain.clone());
    rules.ttl = Some(config.ttl);
    rules.pod_names = config.pod_names;
    rules.falls_through = config.fallthrough.iter().any(|zone| zone.overlaps(domain));
    config.unsupported.iter().for_each(|problem| rules.defer_all(problem.clone()));
    Ok(domain.clone())
}

impl ClusterZone<'_> {
    fn is_within(&self, zone: &Name) -> bool {
        self.domain.within(zone).is_some()
    }

    /// CoreDNS gives a query to the block with the longest zone that holds the name. This is the
    /// length, in labels, of the longest of `zones` that holds the cluster's domain.
    fn match_length(&self, zones: &[ZoneKey]) -> Option<usize> {
        let holding = zones.iter().filter(|zone| self.is_within(&zone.name));
        holding.map(|zone| zone.name.labels().count()).max()
    }

    fn add_block(&self, block: &ServerBlock, rules: &mut DnsRules) {
        let zones = match &block.zones {
            Ok(zones) => zones,
            Err(problem) => return rules.defer_all(problem.clone()),
        };
        let is_cluster_block = std::ptr::eq(block, self.block);
        if !is_cluster_block && self.match_length(zones) >= self.match_length(self.block_zones) {
            let takes_over = "takes the cluster's zone from the block that has `kubernetes`";
            rules.defer_all(block.line.unsupported(takes_over));
        }
        let source = block.line.to_string().into();
        for zone in zones {
            let is_served_by_kubernetes =
                is_cluster_block && (zone.is_reverse() || zone.name == self.domain);
            if zone.is_root() || is_served_by_kubernetes {
                continue;
            } else if self.is_within(&zone.name) {
                rules.defer_outside_names(zone.name.clone(), &source);
            } else {
                rules.defer(Matcher::of_zone(zone.name.clone()), &source);
            }
        }
        // All names of any other block are deferred above, whatever its plugins are.
        if is_cluster_block || zones.iter().any(ZoneKey::is_root) {
            for plugin in &block.plugins {
                self.add_plugin(plugin, is_cluster_block, rules);
            }
        }
    }

    fn add_plugin(&self, plugin: &Plugin, is_cluster_block: bool, rules: &mut DnsRules) {
        let source = Arc::from(plugin.line.to_string());
        match &plugin.config {
            PluginConfig::Passive | PluginConfig::Kubernetes(_) => {}
            PluginConfig::Cache(cache) if is_cluster_block => self.add_cache(cache, rules),
            PluginConfig::Cache(_) => {}
            PluginConfig::BufSize(size) => rules.max_reply = Some(*size),
            PluginConfig::Forward { from, except } => {
                // Forwarding a zone that holds the cluster's own, as a rule the root, is the usual
                // way to resolve outside names. `--upstream` may replace it.
                for zone in from.iter().filter(|zone| !self.is_within(zone)).chain(except) {
                    rules.defer(Matcher::of_zone(zone.clone()), &source);
                }
            }
            // `derive` defers every name for such a rule while cluster DNS is ready. A template also
            // makes up names, which no other server may be asked for even while it is not.
            PluginConfig::Rule(_) if plugin.reads_client() && plugin.line.name != "template" => {}
            PluginConfig::Rule(matchers) => {
                matchers.iter().for_each(|matcher| rules.defer(matcher.clone(), &source));
            }
            PluginConfig::Unsupported(problem) => rules.defer_all(problem.clone()),
        }
    }

    fn add_cache(&self, cache: &CacheConfig, rules: &mut DnsRules) {
        let is_in = |zones: &[Name]| zones.iter().any(|zone| self.is_within(zone));
        rules.forbids_caching |= is_in(&cache.no_success_in) || is_in(&cache.no_denial_in);
        if is_in(&cache.zones) && !is_in(&cache.no_success_in) {
            rules.ttl = rules.ttl.map(|ttl| cache.success.apply(ttl));
        }
    }
}
