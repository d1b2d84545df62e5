//! What each of CoreDNS's plugins can do to an answer. The list is that of CoreDNS 1.14.

use dns_common::wire::flag;
use hickory_proto::rr::RecordType;

use super::{
    acl,
    cache::CacheConfig,
    hosts,
    kubernetes::KubernetesConfig,
    matcher::{Effect, Matcher, Names, PluginRule, Stage},
    mounts::Mounts,
    rewrite,
    syntax::Directive,
    template,
    values::{SourceLine, Unsupported, ZoneKey, number, unsupported, zones_or_all},
};
use crate::{
    wire::{Name, text::parse_qtype},
    zone::{FlagChanges, Order},
};

/// `geoip` only sets metadata, and a plugin that reads metadata counts as reading the client.
const PASSIVE: &str = "bind cancel chaos debug dnstap errors geoip grpc_server health https https3 \
                       log loop metadata multisocket nsid on pprof prometheus proxyproto quic \
                       ready reload root shed sign timeouts tls trace transfer";
const LOCAL_ZONES: [&str; 4] =
    ["localhost", "0.in-addr.arpa", "127.in-addr.arpa", "255.in-addr.arpa"];
const DEFAULT_BUFSIZE: u16 = 1232;

#[derive(Clone, Debug, PartialEq)]
pub struct Plugin {
    pub line: SourceLine,
    pub config: PluginConfig,
    /// Whether it forwards every name to a server over TLS.
    pub forwards_over_tls: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PluginConfig {
    /// It changes no record of any answer, as `log` and `health` do not.
    Passive,
    Kubernetes(KubernetesConfig),
    Cache(CacheConfig),
    /// The largest reply over UDP.
    BufSize(u16),
    LoadBalance(Order),
    Header(FlagChanges),
    /// `autopath @kubernetes`. It acts on the names under `svc`, where a pod's search list begins.
    PodSearchList,
    Rule(PluginRule),
    /// It is unknown, or its arguments cannot be read. It may do anything in its block.
    Unsupported(Unsupported),
}

/// Reads the plugins of one server block.
pub struct PluginReader<'a> {
    pub block_zones: &'a [ZoneKey],
    pub mounts: &'a Mounts<'a>,
    /// `--cluster-domain`.
    pub domain: Option<&'a Name>,
}

impl PluginReader<'_> {
    pub fn read(&self, plugin: &Directive) -> Plugin {
        let config = self.config(plugin).unwrap_or_else(PluginConfig::Unsupported);
        let forwards_over_tls = plugin.name == "forward"
            && plugin.arguments.first().is_some_and(|zone| zone == ".")
            && plugin.arguments.iter().any(|server| server.starts_with("tls://"));
        Plugin { line: plugin.into(), config, forwards_over_tls }
    }

    fn config(&self, plugin: &Directive) -> Result<PluginConfig, Unsupported> {
        use PluginConfig::*;
        let first = plugin.arguments.first();
        Ok(match plugin.name.as_str() {
            name if PASSIVE.split(' ').any(|passive| passive == name) => Passive,
            "kubernetes" => {
                Kubernetes(KubernetesConfig::read(plugin, self.block_zones, self.domain)?)
            }
            "cache" => Cache(CacheConfig::read(plugin)?),
            "bufsize" => BufSize(number(plugin, first)?.unwrap_or(DEFAULT_BUFSIZE)),
            "loadbalance" => {
                let is_plain = first.is_none_or(|policy| policy == "round_robin")
                    && plugin.option("prefer").is_none();
                LoadBalance(if is_plain { Order::Shuffled } else { Order::ByServer })
            }
            "header" => Header(header(plugin)?),
            "autopath" if plugin.arguments == ["@kubernetes"] => PodSearchList,
            "rewrite" => Rule(rewrite::rule(plugin)),
            _ => Rule(self.rule(plugin)?),
        })
    }

    fn rule(&self, plugin: &Directive) -> Result<PluginRule, Unsupported> {
        use Effect::{Answers, ReadsClient};
        use RecordType::{A, AAAA, ANY, SRV};
        use Stage::{AfterZone, BeforeZone};
        let all = |types: &[RecordType]| Ok(vec![Matcher::of_types(types)]);
        let listed = |skipped| in_zones(plugin, plugin.arguments_after(skipped));
        let parts = |at| plugin.arguments.iter().filter_map(move |word| word.split(':').nth(at));
        let (stage, effect, matchers) = match plugin.name.as_str() {
            "acl" => (BeforeZone, ReadsClient, acl::matchers(plugin)),
            "autopath" => (BeforeZone, ReadsClient, autopath(plugin)),
            // It goes by the family of the client's address.
            "dns64" if plugin.option("allow_ipv4").is_none() => {
                (BeforeZone, ReadsClient, all(&[AAAA]))
            }
            // The last three are not in a stock build.
            "view" | "firewall" | "ratelimit" | "rrl" => (BeforeZone, ReadsClient, all(&[])),
            "template" => (BeforeZone, template::effect(plugin), template::matchers(plugin)),
            "any" => (BeforeZone, Answers, all(&[ANY])),
            "dns64" => (BeforeZone, Answers, all(&[AAAA])),
            "dnssec" => (BeforeZone, Answers, listed(0).map(dnssec)),
            "hosts" => (BeforeZone, Answers, hosts::matchers(plugin, self.mounts)),
            "local" => (BeforeZone, Answers, local(plugin)),
            // It drops the additional section, which only SRV answers of the zone have.
            "minimal" => (BeforeZone, Answers, all(&[SRV])),
            "tsig" => (BeforeZone, Answers, listed(0).map(|zones| tsig(plugin, zones))),
            "k8s_external" => (BeforeZone, Answers, listed(0)),
            "clouddns" | "route53" => (BeforeZone, Answers, in_zones(plugin, parts(0))),
            "azure" => (BeforeZone, Answers, in_zones(plugin, parts(1))),
            "file" => (AfterZone, Answers, listed(1)),
            "auto" | "etcd" | "secondary" => (AfterZone, Answers, listed(0)),
            "nomad" if plugin.arguments.is_empty() => {
                (AfterZone, Answers, in_zones(plugin, ["service.nomad"]))
            }
            "nomad" => (AfterZone, Answers, listed(0)),
            "forward" | "grpc" => (AfterZone, Answers, forward(plugin)),
            "erratic" => (AfterZone, Answers, all(&[])),
            // OpenShift's egress firewall learns addresses from the lookups that this one sees.
            "ocp_dnsnameresolver" => (AfterZone, Answers, all(&[A, AAAA])),
            "whoami" => (AfterZone, ReadsClient, all(&[])),
            _ => return Err(unsupported(plugin, "is a plugin that Reflex does not know")),
        };
        Ok(PluginRule { stage, effect, matchers: matchers.or_else(|_| all(&[]))? })
    }
}

fn in_zones(
    plugin: &Directive,
    words: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Vec<Matcher>, Unsupported> {
    Ok(zones_or_all(plugin, words)?.into_iter().map(Matcher::of_zone).collect())
}

/// Forwarding the root is the usual way to resolve outside names, and `--upstream` may replace it.
fn forward(plugin: &Directive) -> Result<Vec<Matcher>, Unsupported> {
    let mut matchers = in_zones(plugin, plugin.arguments.first())?;
    matchers.retain(|matcher| *matcher != Matcher::default());
    for option in plugin.options("except") {
        matchers.extend(in_zones(option, &option.arguments)?);
    }
    Ok(matchers)
}

/// The arguments are `[ZONE...] SEARCH-LIST`.
fn autopath(plugin: &Directive) -> Result<Vec<Matcher>, Unsupported> {
    in_zones(plugin, plugin.arguments.split_last().map_or(&[][..], |(_, zones)| zones))
}

fn dnssec(zones: Vec<Matcher>) -> Vec<Matcher> {
    let keys_and_signatures = |zone: Matcher| {
        let keys = Matcher { types: vec![RecordType::DNSKEY], ..zone.clone() };
        [keys, Matcher { needs_dnssec_ok: true, ..zone }]
    };
    zones.into_iter().flat_map(keys_and_signatures).collect()
}

fn local(plugin: &Directive) -> Result<Vec<Matcher>, Unsupported> {
    let mut matchers = in_zones(plugin, LOCAL_ZONES)?;
    if plugin.option("localhost_prefix").is_none_or(|option| option.arguments != ["off"]) {
        matchers.push(Names::matching(Name::default(), r"^localhost\.").into());
    }
    Ok(matchers)
}

/// Signed queries always take the ordinary path. `require` makes it refuse unsigned ones.
fn tsig(plugin: &Directive, zones: Vec<Matcher>) -> Vec<Matcher> {
    let words = plugin.options("require").flat_map(|option| &option.arguments);
    let lookups = words.filter(|word| !["none", "AXFR", "IXFR"].contains(&word.as_str()));
    let types = lookups.map(|word| parse_qtype(word)).collect::<Option<Vec<_>>>();
    let mut opcodes = plugin.options("require_opcode").flat_map(|option| &option.arguments);
    let takes_all = opcodes.any(|word| !["none", "NOTIFY", "UPDATE"].contains(&word.as_str()));
    match types.filter(|_| !takes_all) {
        Some(types) if types.is_empty() => Vec::new(),
        Some(types) => {
            zones.into_iter().map(|zone| Matcher { types: types.clone(), ..zone }).collect()
        }
        None => zones,
    }
}

/// Each line is `[query|response] set|clear FLAG...`. Old versions have only responses.
fn header(plugin: &Directive) -> Result<FlagChanges, Unsupported> {
    let mut changes = FlagChanges::default();
    for line in &plugin.block {
        let text = Vec::from_iter(line.words()).join(" ").to_ascii_lowercase();
        let mut words = text.split(' ').filter(|&word| word != "response");
        let action = words.next();
        for word in words {
            let bit = match word {
                "aa" => flag::AUTHORITATIVE,
                "ra" => flag::RECURSION_AVAILABLE,
                _ => 0,
            };
            match action {
                Some("set") if bit != 0 => changes.set(bit),
                Some("clear") if bit != 0 => changes.clear(bit),
                _ => return Err(unsupported(plugin, "changes queries, or the flag RD")),
            }
        }
    }
    Ok(changes)
}
