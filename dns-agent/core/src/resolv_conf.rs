//! The servers and search domains in a `resolv.conf`: the node's, and the one that a pod is given.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

use dns_common::wire::PORT;

use crate::{
    model::{DnsPolicy, Pod, PodDnsConfig},
    wire::Name,
};

pub const PATH: &str = "/etc/resolv.conf";
/// The `ndots` that the kubelet gives a pod.
const CLUSTER_NDOTS: usize = 5;
/// The default and the limit in glibc and musl.
const DEFAULT_NDOTS: usize = 1;
const MAX_NDOTS: usize = 15;
/// The kubelet cuts a search list down to this many domains and characters.
const MAX_SEARCH: usize = 32;
const MAX_SEARCH_CHARS: usize = 2048;
/// As in glibc and musl.
const MAX_SERVERS: usize = 3;
const SYSTEMD_STUBS: [Ipv4Addr; 2] = [Ipv4Addr::new(127, 0, 0, 53), Ipv4Addr::new(127, 0, 0, 54)];

#[derive(Debug, Default, PartialEq)]
pub struct ResolvConf {
    pub servers: Vec<SocketAddr>,
    pub search: Vec<Name>,
    pub ndots: Option<usize>,
    /// One for each server that was skipped.
    pub warnings: Vec<String>,
}

impl ResolvConf {
    pub fn parse(text: &str, interface_index: impl Fn(&str) -> Option<u32>) -> Self {
        let mut conf = Self::default();
        for (number, line) in (1..).zip(text.lines()) {
            let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace();
            let keyword = words.next();
            if matches!(keyword, Some("search" | "domain")) {
                let domains = words.by_ref().filter_map(|word| word.parse().ok());
                conf.search = domains.filter(|domain| *domain != Name::default()).collect();
            }
            if keyword == Some("options") {
                conf.ndots = last_ndots(words.by_ref()).or(conf.ndots);
            }
            let (Some("nameserver"), Some(word)) = (keyword, words.next()) else { continue };
            let problem = match parse_server(word, &interface_index) {
                Ok(server) if conf.servers.contains(&server) => continue,
                Ok(server) if conf.servers.len() < MAX_SERVERS => {
                    conf.servers.push(server);
                    continue;
                }
                Ok(_) => "only the first three servers count, as in libc",
                Err(problem) => problem,
            };
            conf.warnings.push(format!("line {number}: skipping {word:?}: {problem}"));
        }
        conf
    }

    /// Puts systemd-resolved's own servers in place of its stub, which may forward to this agent.
    pub fn bypass_stub(&mut self, real: impl FnOnce() -> Option<Self>) {
        let is_stub = |server: &SocketAddr| SYSTEMD_STUBS.iter().any(|&stub| server.ip() == stub);
        let Some(at) = self.servers.iter().position(is_stub) else { return };
        let Some(mut real) = real() else { return };
        real.servers.retain(|server| !is_stub(server) && !self.servers[..at].contains(server));
        if !real.servers.is_empty() {
            self.servers.retain(|server| !is_stub(server) && !real.servers.contains(server));
            self.servers.splice(at..at, real.servers);
        }
    }
}

/// What the kubelet writes into a pod's `resolv.conf`.
#[derive(Debug, PartialEq)]
pub struct PodResolver {
    pub policy: DnsPolicy,
    /// Whether the kubelet's `clusterDNS` comes before `servers`.
    pub asks_cluster_dns_first: bool,
    pub servers: Vec<IpAddr>,
    pub search: Vec<Name>,
    pub ndots: usize,
    /// Whether the option `no-tld-query` keeps a name without dots from being tried as it is.
    skips_single_labels: bool,
    /// Set if the node's file is unknown, and the policy takes something from it.
    pub lacks_node_settings: bool,
}

impl PodResolver {
    /// `node` is the kubelet's `resolvConf`, if that is known. `None` if the pod's policy is not.
    pub fn of(pod: &Pod, domain: &Name, node: Option<&ResolvConf>) -> Option<Self> {
        let policy = pod.dns_policy?;
        let base = match policy {
            DnsPolicy::None => Self::as_on(&ResolvConf::default()),
            DnsPolicy::ClusterFirstWithHostNet => Self::usual(&pod.key.namespace, domain, node),
            DnsPolicy::ClusterFirst if !pod.is_on_host_network => {
                Self::usual(&pod.key.namespace, domain, node)
            }
            DnsPolicy::ClusterFirst | DnsPolicy::Default => Self {
                lacks_node_settings: node.is_none(),
                ..Self::as_on(node.unwrap_or(&ResolvConf::default()))
            },
        };
        let mut resolver = Self { policy, ..base };
        pod.dns_config.iter().for_each(|config| resolver.add(config));
        Some(resolver)
    }

    /// For a pod that sets nothing.
    pub fn usual(namespace: &str, domain: &Name, node: Option<&ResolvConf>) -> Self {
        let mut resolver = Self {
            policy: DnsPolicy::ClusterFirst,
            asks_cluster_dns_first: true,
            ndots: CLUSTER_NDOTS,
            lacks_node_settings: node.is_none(),
            ..Self::as_on(&ResolvConf::default())
        };
        let below = [&format!("{namespace}.svc"), "svc"].map(|labels| domain.under(labels));
        resolver.add_search(below.into_iter().flatten().chain([domain.clone()]));
        resolver.add_search(node.iter().flat_map(|conf| conf.search.clone()));
        resolver
    }

    fn as_on(node: &ResolvConf) -> Self {
        let mut resolver = Self {
            policy: DnsPolicy::Default,
            asks_cluster_dns_first: false,
            servers: node.servers.iter().map(SocketAddr::ip).collect(),
            search: Vec::new(),
            ndots: node.ndots.unwrap_or(DEFAULT_NDOTS),
            skips_single_labels: false,
            lacks_node_settings: false,
        };
        resolver.add_search(node.search.iter().cloned());
        resolver
    }

    fn add(&mut self, PodDnsConfig { nameservers, searches, options }: &PodDnsConfig) {
        // These would come after the node's, so none of them is known to be asked.
        if self.asks_cluster_dns_first || !self.lacks_node_settings {
            for &server in nameservers {
                self.servers.extend((!self.servers.contains(&server)).then_some(server));
            }
        }
        self.servers.truncate(MAX_SERVERS - usize::from(self.asks_cluster_dns_first));
        self.add_search(searches.iter().filter_map(|domain| domain.parse().ok()));
        self.ndots = last_ndots(options.iter().map(String::as_str)).unwrap_or(self.ndots);
        self.skips_single_labels = options.iter().any(|option| option == "no-tld-query");
    }

    fn add_search(&mut self, domains: impl Iterator<Item = Name>) {
        for domain in domains {
            self.search.extend((!self.search.contains(&domain)).then_some(domain));
        }
        // A name's final dot stands for the space after it.
        let mut chars = 0;
        self.search.retain(|domain| {
            chars += domain.as_str().len();
            chars <= MAX_SEARCH_CHARS + 1
        });
        self.search.truncate(MAX_SEARCH);
    }

    pub fn tries_as_is_first(&self, name: &Name) -> bool {
        name.labels().count() > self.ndots
    }

    /// The names that glibc tries for one that has no final dot, in order.
    pub fn search_order(&self, name: &Name) -> Vec<Name> {
        let relative = name.as_str().trim_end_matches('.');
        let is_skipped =
            self.skips_single_labels && !relative.contains('.') && !self.search.is_empty();
        let first = self.tries_as_is_first(name).then(|| name.clone());
        let searched = self.search.iter().filter_map(|domain| domain.under(relative));
        let mut names = Vec::new();
        for name in first.into_iter().chain(searched).chain((!is_skipped).then(|| name.clone())) {
            names.extend((!names.contains(&name)).then_some(name));
        }
        names
    }
}

/// As in glibc, a value that is no number counts as zero.
fn last_ndots<'a>(options: impl Iterator<Item = &'a str>) -> Option<usize> {
    let value = options.filter_map(|option| option.strip_prefix("ndots:")).last()?;
    let digits = value.chars().map_while(|character| character.to_digit(10));
    Some(digits.fold(0, |sum, digit| MAX_NDOTS.min(10 * sum + digit as usize)))
}

fn parse_server(
    word: &str,
    interface_index: impl Fn(&str) -> Option<u32>,
) -> Result<SocketAddr, &'static str> {
    let (address, scope) =
        word.split_once('%').map_or((word, None), |(address, scope)| (address, Some(scope)));
    match (address.parse(), scope) {
        (Ok(IpAddr::V6(address)), Some(scope)) => {
            let index = interface_index(scope).ok_or("this node has no such interface")?;
            Ok(SocketAddrV6::new(address, PORT, 0, index).into())
        }
        (Ok(address), None) => Ok(SocketAddr::new(address, PORT)),
        _ => Err("it is not an IP address"),
    }
}
