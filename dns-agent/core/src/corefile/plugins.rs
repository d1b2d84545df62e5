//! What each of CoreDNS's plugins can do to an answer.

use std::{collections::BTreeSet, net::IpAddr};

use hickory_proto::rr::RecordType;
use regex::Regex;

use super::{
    cache::CacheConfig,
    clients,
    kubernetes::KubernetesConfig,
    matcher::{Clients, Matcher, NamePattern, Names},
    mounts::Mounts,
    syntax::Directive,
    values::{SourceLine, Unsupported, ZoneKey, number, unreadable, unsupported, zones_or},
};
use crate::wire::{Name, text::parse_qtype};

const PASSIVE: &[&str] = &[
    "bind",
    "cancel",
    "chaos",
    "debug",
    "dnstap",
    "errors",
    "health",
    "loadbalance",
    "log",
    "loop",
    "metadata",
    "multisocket",
    "nsid",
    "pprof",
    "prometheus",
    "ready",
    "reload",
    "root",
    "timeouts",
    "tls",
    "trace",
];
const DEFAULT_BUFSIZE: u16 = 1232;

#[derive(Clone, Debug, PartialEq)]
pub struct Plugin {
    pub line: SourceLine,
    pub config: PluginConfig,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PluginConfig {
    /// It changes no record of any answer, as `log` and `health` do not.
    Passive,
    Kubernetes(KubernetesConfig),
    Cache(CacheConfig),
    /// The largest reply over UDP.
    BufSize(u16),
    /// `forward` or `grpc`.
    Forward {
        from: Vec<Name>,
        except: Vec<Name>,
    },
    /// It may answer, change or refuse the queries that any of these match.
    Rule(Vec<Matcher>),
    /// It is unknown, or its arguments cannot be read. It may do anything.
    Unsupported(Unsupported),
}

impl Plugin {
    /// Whether what it does depends on who asks.
    pub fn reads_client(&self) -> bool {
        let PluginConfig::Rule(matchers) = &self.config else { return false };
        matchers.iter().any(|matcher| matcher.clients != Clients::Ignored)
    }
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
        let config = if clients::reads_client(plugin) {
            PluginConfig::Rule(self.client_rule(plugin))
        } else {
            self.config(plugin).unwrap_or_else(PluginConfig::Unsupported)
        };
        Plugin { line: plugin.into(), config }
    }

    fn client_rule(&self, plugin: &Directive) -> Vec<Matcher> {
        let template = (plugin.name == "template").then(|| self.template(plugin).ok()).flatten();
        let for_some_clients = |matcher| Matcher { clients: Clients::Unknown, ..matcher };
        match template {
            Some(matchers) => matchers.into_iter().map(for_some_clients).collect(),
            None => clients::matchers(plugin, self.block_zones),
        }
    }

    fn config(&self, plugin: &Directive) -> Result<PluginConfig, Unsupported> {
        use PluginConfig::{BufSize, Cache, Kubernetes, Passive, Rule};
        let Self { block_zones, domain, .. } = *self;
        Ok(match plugin.name.as_str() {
            name if PASSIVE.contains(&name) => Passive,
            "kubernetes" => Kubernetes(KubernetesConfig::read(plugin, block_zones, domain)?),
            "cache" => Cache(CacheConfig::read(plugin, block_zones)?),
            "bufsize" => {
                BufSize(number(plugin, plugin.arguments.first())?.unwrap_or(DEFAULT_BUFSIZE))
            }
            "forward" | "grpc" => self.forward(plugin)?,
            "any" => Rule(vec![Matcher::of_type(RecordType::ANY)]),
            // It drops the additional section, which only SRV answers of the zone have.
            "minimal" => Rule(vec![Matcher::of_type(RecordType::SRV)]),
            "file" => Rule(self.whole_zones(plugin, 1)?),
            "auto" | "etcd" | "k8s_external" | "secondary" => Rule(self.whole_zones(plugin, 0)?),
            "hosts" => Rule(self.hosts(plugin)?),
            "rewrite" => Rule(vec![rewrite(plugin)?]),
            "template" => Rule(self.template(plugin)?),
            _ => return Err(unsupported(plugin, "is a plugin that Reflex does not know")),
        })
    }

    /// Every name in the zones that the plugin lists after its first `skipped` arguments.
    fn whole_zones(&self, plugin: &Directive, skipped: usize) -> Result<Vec<Matcher>, Unsupported> {
        let zones = zones_or(self.block_zones, plugin, plugin.arguments_after(skipped))?;
        Ok(zones.into_iter().map(Matcher::of_zone).collect())
    }

    fn forward(&self, plugin: &Directive) -> Result<PluginConfig, Unsupported> {
        let from = zones_or(self.block_zones, plugin, plugin.arguments.get(..1).unwrap_or(&[]))?;
        let mut except = Vec::new();
        for option in plugin.options("except") {
            except.extend(zones_or(self.block_zones, option, &option.arguments)?);
        }
        Ok(PluginConfig::Forward { from, except })
    }

    fn hosts(&self, plugin: &Directive) -> Result<Vec<Matcher>, Unsupported> {
        let file = match plugin.arguments.first().map(String::as_str) {
            // This is the pod's own file, which the kubelet writes.
            None | Some("/etc/hosts") => Some("127.0.0.1 localhost"),
            Some(path) => self.mounts.files(path).and_then(|files| Some(files.first()?.1)),
        };
        let Some(file) = file.filter(|_| always_falls_through(plugin)) else {
            return self.whole_zones(plugin, 1);
        };
        let in_file = file.lines().map(|line| {
            Vec::from_iter(line.split('#').next().unwrap_or_default().split_whitespace())
        });
        let mut names = BTreeSet::new();
        for words in in_file.chain(plugin.block.iter().map(|line| line.words().collect())) {
            if words.iter().any(|word| word.contains('{')) {
                return Err(unsupported(plugin, "has an entry that depends on a variable"));
            }
            let address = words.first().and_then(|word| word.split('%').next());
            if let Some(address) = address.and_then(|text| text.parse::<IpAddr>().ok()) {
                names.extend(words[1..].iter().filter_map(|word| word.parse().ok()));
                names.insert(Name::reverse_of(address));
            }
        }
        Ok(vec![Matcher::of_names(Names::Exact(names))])
    }

    fn template(&self, plugin: &Directive) -> Result<Vec<Matcher>, Unsupported> {
        let [_class, qtype, zones @ ..] = &plugin.arguments[..] else {
            return Err(unreadable(plugin));
        };
        let types = Vec::from_iter(parse_qtype(qtype).filter(|&qtype| qtype != RecordType::ANY));
        let sources = plugin.options("match").flat_map(|option| &option.arguments);
        let either = Vec::from_iter(sources.map(|source| format!("(?:{source})"))).join("|");
        let is_selective = always_falls_through(plugin) && !either.is_empty();
        let pattern = is_selective.then(|| name_pattern(plugin, &either)).transpose()?;
        let in_zone = |zone| {
            let names = match &pattern {
                Some(pattern) => Names::Pattern(zone, pattern.clone()),
                None => Names::Zone(zone),
            };
            Matcher { names, types: types.clone(), clients: Clients::Ignored }
        };
        Ok(zones_or(self.block_zones, plugin, zones)?.into_iter().map(in_zone).collect())
    }
}

/// Without a bare `fallthrough`, `hosts` and `template` fail the names that they do not match. So
/// they then decide every name in their zones.
fn always_falls_through(plugin: &Directive) -> bool {
    plugin.option("fallthrough").is_some_and(|option| option.arguments.is_empty())
}

fn rewrite(plugin: &Directive) -> Result<Matcher, Unsupported> {
    let words = Vec::from_iter(plugin.inner_words());
    let words =
        words.strip_prefix(&["stop"]).or(words.strip_prefix(&["continue"])).unwrap_or(&words);
    let (how, from) = match *words {
        ["type", from, _] => {
            return parse_qtype(from).map(Matcher::of_type).ok_or_else(|| unreadable(plugin));
        }
        [
            "name" | "ttl" | "rcode",
            how @ ("exact" | "prefix" | "suffix" | "substring" | "regex"),
            from,
            _,
            ..,
        ] => (how, from),
        ["name" | "ttl" | "rcode", from, _, ..] => ("exact", from),
        _ => return Err(unsupported(plugin, "may change any answer")),
    };
    if from.contains("{$") || from.contains("{%") {
        return Err(unreadable(plugin));
    }
    let literal = regex::escape(from.to_lowercase().trim_end_matches('.'));
    let anywhere =
        |source: &str| Ok(Names::Pattern(Name::default(), name_pattern(plugin, source)?));
    let names = match how {
        "exact" => Names::Exact([from.parse().map_err(|_| unreadable(plugin))?].into()),
        "suffix" => {
            // A suffix may begin in the middle of a label, so the zone starts at its first dot.
            let zone = from.split_once('.').and_then(|(_, zone)| zone.parse().ok());
            let pattern = name_pattern(plugin, &format!(r"{literal}\.$"))?;
            Names::Pattern(zone.unwrap_or_default(), pattern)
        }
        "prefix" => anywhere(&format!("^{literal}"))?,
        "substring" => anywhere(&literal)?,
        _ => anywhere(from)?,
    };
    Ok(Matcher::of_names(names))
}

fn name_pattern(plugin: &Directive, source: &str) -> Result<NamePattern, Unsupported> {
    Regex::new(source)
        .map(NamePattern)
        .map_err(|_| unsupported(plugin, "has a regular expression that Reflex cannot read"))
}
