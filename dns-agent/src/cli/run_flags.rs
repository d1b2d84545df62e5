//! The flags of `run`, and the configuration that they make.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
    path::PathBuf,
    time::Duration,
};

use clap::Args;
use glob::Pattern;
use http::Uri;
use ipnet::IpNet;
use reflex_cluster::{SourceSettings, api::ApiSettings};
use reflex_core::{
    desired::{ClusterSettings, Mode},
    hooks::{HookSettings, XdpMode},
    model::Key,
    records::Capacity,
    routes::{CacheSettings, Misses, RouteSettings},
    upstream::Upstream,
    wire::Name,
    zone::{WatchedEndpoints, ZoneSettings},
};
use reflex_kernel::hooks::TcMode;

use super::values;
use crate::{
    config::{Config, DatapathSettings, SocketSettings, UpstreamSettings},
    logging::LogFormat,
    query_log::{LogTarget, QueryLogSettings},
};

pub const STATE_DIR: &str = "/var/lib/reflex";
const PRIVATE: &[&str] =
    &["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"];
const LOOPBACK: &[&str] = &["127.0.0.0/8", "::1/128"];
/// These are below the sizes of the kernel's maps, which also hold what the cluster's objects add.
const MAX_CLUSTER_DNS: usize = 32;
const MAX_ALLOWED: usize = 1024;

#[derive(Clone, Debug, Args)]
#[command(after_help = "Flags that may repeat also take a list with commas. In REFLEX_STUB_ZONE, \
                        put spaces between zones.")]
pub struct RunFlags {
    /// The cluster to watch [default: in-cluster, then KUBECONFIG]
    #[arg(long, value_name = "FILE", help_heading = "Cluster")]
    kubeconfig: Option<PathBuf>,
    /// API servers to fail over between; may repeat [default: the kubeconfig's]
    #[arg(
        long,
        value_name = "URL",
        value_delimiter = ',',
        value_parser = values::url,
        help_heading = "Cluster"
    )]
    api_server: Vec<Uri>,
    /// A YAML or JSON file or folder, in place of an API server; followed as it changes
    #[arg(
        long,
        value_name = "PATH",
        conflicts_with_all = ["kubeconfig", "api_server"],
        help_heading = "Cluster"
    )]
    manifests: Option<PathBuf>,
    /// This node [default: the host name]
    #[arg(long, value_name = "NAME", help_heading = "Cluster")]
    node_name: Option<String>,
    /// Its addresses are served, and its ready endpoints are the backends [default:
    /// kube-system/kube-dns, then RKE2's, OpenShift's and Kubespray's]
    #[arg(long, value_name = "NS/NAME", value_parser = values::object, help_heading = "Cluster")]
    dns_service: Option<Key>,
    /// Further addresses to serve; may repeat
    #[arg(
        long,
        value_name = "IP",
        value_delimiter = ',',
        value_parser = values::address,
        help_heading = "Cluster"
    )]
    cluster_dns: Vec<IpAddr>,
    /// The ConfigMap with its Corefile [default: the one that its pods mount]
    #[arg(long, value_name = "NS/NAME", value_parser = values::object, help_heading = "Cluster")]
    corefile: Option<Key>,
    /// The cluster's zone [default: the Corefile's, else cluster.local]
    #[arg(
        long,
        value_name = "NAME",
        value_parser = values::cluster_domain,
        help_heading = "Cluster"
    )]
    cluster_domain: Option<Name>,
    /// The TTL of the zone's records [default: the Corefile's, else 5]
    #[arg(
        long,
        value_name = "SECONDS",
        value_parser = clap::value_parser!(u32).range(0..=3600),
        help_heading = "Cluster"
    )]
    cluster_ttl: Option<u32>,
    /// Which EndpointSlices to watch; names from the others are asked for [default: headless; all
    /// with --listen and upstreams]
    #[arg(long, value_parser = values::one_of::<WatchedEndpoints>(), help_heading = "Cluster")]
    endpoints: Option<WatchedEndpoints>,
    /// The longest random wait before listing, so that nodes do not all ask at once
    #[arg(
        long,
        value_name = "SECONDS",
        default_value = "2",
        value_parser = values::seconds,
        help_heading = "Cluster"
    )]
    list_jitter: Duration,

    /// `observe` passes every query, and reports what serving would change; `off` detaches
    #[arg(long, value_parser = values::one_of::<Mode>(), default_value = "serve", help_heading = "Hooks")]
    mode: Mode,
    /// The ConfigMap whose key `mode` overrides --mode on every node
    #[arg(
        long,
        value_name = "NS/NAME",
        default_value = "kube-system/reflex",
        value_parser = values::object,
        help_heading = "Hooks"
    )]
    config_map: Key,
    /// Make no checks, and serve pods that a policy which Reflex cannot evaluate or read might select
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new(), help_heading = "Hooks")]
    assume_dns_allowed: bool,
    /// Also answer hits that are addressed to a backend
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new(), help_heading = "Hooks")]
    serve_backends: bool,
    /// Leave the queries of the node and of its host-network pods to the ordinary path
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new(), help_heading = "Hooks")]
    skip_node: bool,
    /// Whether the agent resolves a pod's misses, or the kernel sends them on under the pod's
    /// address
    #[arg(long, value_parser = values::one_of::<Misses>(), default_value = "punt", help_heading = "Hooks")]
    misses: Misses,
    /// The node's interfaces that lead to pods; may repeat [default: all]
    #[arg(long, value_name = "GLOB", value_delimiter = ',', help_heading = "Hooks")]
    interface: Vec<Pattern>,
    /// Where the container runtime names pods' network namespaces
    #[arg(long, value_name = "DIR", default_value = "/var/run/netns", help_heading = "Hooks")]
    netns_dir: PathBuf,
    /// The node's /proc, which shows whose each namespace is
    #[arg(long, value_name = "DIR", default_value = "/proc", help_heading = "Hooks")]
    proc_dir: PathBuf,
    /// NICs on which to serve other hosts; may repeat. `auto` means those with a default route
    #[arg(
        long,
        value_name = "NAME|auto|none",
        value_delimiter = ',',
        default_value = "auto",
        help_heading = "Hooks"
    )]
    nic: Vec<String>,
    /// How to hook NICs. Wherever XDP is refused, tc is used
    #[arg(long, value_parser = values::one_of::<XdpMode>(), default_value = "auto", help_heading = "Hooks")]
    xdp_mode: XdpMode,
    /// How to attach at tc. `auto` is tcx wherever the kernel has it
    #[arg(long, value_parser = values::one_of::<TcMode>(), default_value = "auto", help_heading = "Hooks")]
    tc_mode: TcMode,
    /// The most queries a second that the NIC hook takes from one /24 or /56; the rest pass. 0 is
    /// no limit
    #[arg(long, value_name = "QUERIES", default_value_t = 20_000, help_heading = "Hooks")]
    nic_rate: u32,
    /// Sources that the NIC hook and --listen serve; may repeat [default: private ranges; loopback
    /// for --listen]
    #[arg(
        long,
        value_name = "CIDR",
        value_delimiter = ',',
        value_parser = values::network,
        help_heading = "Hooks"
    )]
    allow_from: Vec<IpNet>,

    /// Resolve outside names with these servers, tried in order; may repeat. Each is IP[:PORT],
    /// tcp://IP[:PORT] or tls://IP[:PORT]#NAME [default: ask cluster DNS]
    #[arg(
        long,
        value_name = "SERVER",
        value_delimiter = ',',
        value_parser = values::server,
        help_heading = "Resolver"
    )]
    upstream: Vec<Upstream>,
    /// The certificates, in PEM, that tls:// servers are verified by [default: the public roots]
    #[arg(long, value_name = "FILE", help_heading = "Resolver")]
    upstream_ca: Option<PathBuf>,
    /// Take those servers from this file; followed as it changes
    #[arg(long, value_name = "FILE", conflicts_with = "upstream", help_heading = "Resolver")]
    resolv_conf: Option<PathBuf>,
    /// A zone's own servers, written as for --upstream; may repeat
    #[arg(
        long,
        value_name = "ZONE=SERVER,…",
        value_delimiter = ' ',
        value_parser = values::stub_zone,
        help_heading = "Resolver"
    )]
    stub_zone: Vec<(Name, Vec<Upstream>)>,
    /// A zone whose names never exist; may repeat
    #[arg(
        long,
        value_name = "ZONE",
        value_delimiter = ',',
        value_parser = values::zone,
        help_heading = "Resolver"
    )]
    nxdomain: Vec<Name>,
    /// The most packets a second to each upstream and stub server, such as 1000 on AWS [default: no
    /// limit]
    #[arg(long, value_name = "PACKETS", help_heading = "Resolver")]
    upstream_rate: Option<NonZeroU32>,
    /// Answer the first query of a pod's search with the addresses at which the search would end
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new(), help_heading = "Resolver")]
    search_shortcut: bool,
    /// How long after its expiry a reply may stand in for a failed lookup. 0 is never
    #[arg(
        long,
        value_name = "SECONDS",
        default_value_t = CacheSettings::default().serve_stale.as_secs() as u32,
        help_heading = "Resolver"
    )]
    serve_stale: u32,
    /// A cap on how long any reply is kept. 0 keeps none [default: the Corefile's]
    #[arg(long, value_name = "SECONDS", help_heading = "Resolver")]
    max_cache_ttl: Option<u32>,
    /// Also serve on UDP and TCP sockets; may repeat
    #[arg(
        long,
        value_name = "ADDR:PORT",
        value_delimiter = ',',
        value_parser = values::socket,
        help_heading = "Resolver"
    )]
    listen: Vec<SocketAddr>,

    /// Where to serve /healthz, /readyz and /metrics
    #[arg(
        long,
        value_name = "ADDR:PORT",
        default_value = "127.0.0.1:9453",
        value_parser = values::socket,
        help_heading = "Process"
    )]
    http: SocketAddr,
    /// Where to keep the lock, the snapshot and the control socket
    #[arg(long, value_name = "DIR", default_value = STATE_DIR, help_heading = "Process")]
    state_dir: PathBuf,
    /// What to log: error, warn, info, debug, or a filter such as info,dns_agent=debug
    #[arg(
        long,
        value_name = "LEVEL",
        default_value = "info",
        value_parser = values::log_filter,
        help_heading = "Process"
    )]
    pub log: String,
    /// How to write the log
    #[arg(long, value_parser = values::one_of::<LogFormat>(), default_value = "text", help_heading = "Process")]
    pub log_format: LogFormat,
    /// Record every query: as JSON lines to `-` or a file, or to dnstap+unix://PATH or
    /// dnstap+tcp://IP:PORT
    #[arg(long, value_name = "TARGET", help_heading = "Process")]
    query_log: Option<LogTarget>,
    /// The size at which that file is rotated
    #[arg(
        long,
        value_name = "MIB",
        default_value_t = 100,
        value_parser = clap::value_parser!(u32).range(1..),
        help_heading = "Process"
    )]
    query_log_size: u32,
    /// How many rotated files are kept
    #[arg(
        long,
        value_name = "FILES",
        default_value_t = 5,
        value_parser = clap::value_parser!(u32).range(1..=1000),
        help_heading = "Process"
    )]
    query_log_files: u32,
    /// The most records that the kernel holds; a Service has about four. The agent answers the rest
    #[arg(
        long,
        value_name = "RECORDS",
        default_value_t = Capacity::default().0,
        value_parser = clap::value_parser!(u32).range(1024..=1 << 24),
        help_heading = "Process"
    )]
    max_records: u32,
}

impl RunFlags {
    /// What is wrong with the flags together, although each is valid.
    pub(super) fn conflict(&self) -> Option<String> {
        let zones = Vec::from_iter(self.stub_zone.iter().map(|stub| &stub.0).chain(&self.nxdomain));
        let domain = self.cluster_domain.clone().unwrap_or_else(|| ZoneSettings::default().domain);
        let mut servers =
            self.upstream.iter().chain(self.stub_zone.iter().flat_map(|stub| &stub.1));
        let mut lists = self.stub_zone.iter().map(|stub| &stub.1).chain([&self.upstream]);
        let plain_among_tls = lists.find_map(|list| {
            list.iter().find(|it| !it.is_encrypted() && list.iter().any(Upstream::is_encrypted))
        });
        if let Some(at) = (0..zones.len()).find(|&at| zones[..at].contains(&zones[at])) {
            Some(format!(
                "{} is given twice: name it in one --stub-zone or --nxdomain, with all its servers",
                zones[at]
            ))
        } else if zones.contains(&&domain) {
            Some(format!(
                "{} is the cluster's own zone: leave it out of --stub-zone and --nxdomain",
                domain
            ))
        } else if let Some(server) = servers.find(|server| self.listen.contains(&server.address)) {
            Some(format!(
                "{server} is the agent's own --listen address, so queries would loop: name a real \
                 server"
            ))
        } else if let Some(server) = plain_among_tls {
            Some(format!(
                "{server} is listed with a tls:// server, whose queries would fall back to plain \
                 text: use tls:// for all servers of that --upstream or --stub-zone, or for none"
            ))
        } else if self.misses == Misses::Steer && self.upstream.iter().any(Upstream::is_encrypted) {
            Some("--misses steer would send outside names past the tls:// upstream, in plain text: leave it out".to_owned())
        } else if self.nic.len() > 1 && self.nic.iter().any(|nic| nic == "none") {
            Some("--nic none excludes other --nic values: give one or the other".to_owned())
        } else if self.cluster_dns.len() > MAX_CLUSTER_DNS {
            Some(format!("too many --cluster-dns addresses: give at most {MAX_CLUSTER_DNS}"))
        } else if self.allow_from.len() > MAX_ALLOWED {
            Some(format!("too many --allow-from networks: merge them into at most {MAX_ALLOWED}"))
        } else {
            None
        }
    }

    pub fn into_config(self) -> Config {
        Config {
            cluster: self.cluster_settings(),
            hooks: self.hook_settings(),
            sockets: SocketSettings {
                allowed_clients: self.allowed_or(LOOPBACK),
                listen: self.listen,
                http: self.http,
            },
            source: match self.manifests {
                Some(path) => SourceSettings::Manifests(path),
                None => SourceSettings::ApiServer(ApiSettings {
                    kubeconfig: self.kubeconfig,
                    servers: self.api_server,
                    list_jitter: self.list_jitter,
                }),
            },
            routes: RouteSettings {
                stub_zones: self.stub_zone,
                denied_zones: self.nxdomain,
                packet_rate: self.upstream_rate,
                misses: self.misses,
                cache: CacheSettings {
                    serve_stale: Duration::from_secs(self.serve_stale.into()),
                    max_ttl: self.max_cache_ttl,
                },
            },
            upstreams: match self.resolv_conf {
                Some(path) => UpstreamSettings::ResolvConf(path),
                None => UpstreamSettings::Listed(self.upstream),
            },
            upstream_roots: self.upstream_ca,
            datapath: DatapathSettings {
                capacity: Capacity(self.max_records),
                tc_mode: self.tc_mode,
                nic_rate: self.nic_rate,
            },
            search_shortcut: self.search_shortcut,
            query_log: self.query_log.map(|target| QueryLogSettings {
                target,
                max_file_bytes: u64::from(self.query_log_size) << 20,
                rotated_files: self.query_log_files,
            }),
            state_dir: self.state_dir,
        }
    }

    fn cluster_settings(&self) -> ClusterSettings {
        // The kubelet derives its node's name in the same way.
        let host_name = || {
            let system = nix::sys::utsname::uname();
            system.map(|system| system.nodename().to_string_lossy().to_lowercase())
        };
        let may_be_the_only_dns =
            !self.listen.is_empty() && (!self.upstream.is_empty() || self.resolv_conf.is_some());
        let usual_endpoints =
            if may_be_the_only_dns { WatchedEndpoints::All } else { WatchedEndpoints::Headless };
        ClusterSettings {
            node: self.node_name.clone().unwrap_or_else(|| host_name().unwrap_or_default()),
            watches_pods: self.manifests.is_none(),
            max_services: Capacity(self.max_records).services(),
            dns_service: self.dns_service.clone(),
            extra_addresses: self.cluster_dns.clone(),
            corefile: self.corefile.clone(),
            domain: self.cluster_domain.clone(),
            ttl: self.cluster_ttl,
            endpoints: self.endpoints.unwrap_or(usual_endpoints),
            mode: self.mode,
            mode_config_map: self.config_map.clone(),
            assumes_dns_allowed: self.assume_dns_allowed,
            serves_backends: self.serve_backends,
            skips_node: self.skip_node,
            allowed_hosts: self.allowed_or(PRIVATE),
        }
    }

    fn hook_settings(&self) -> HookSettings {
        let is_name = |nic: &&String| *nic != "auto" && *nic != "none";
        HookSettings {
            pod_interfaces: self.interface.clone(),
            named_nics: self.nic.iter().filter(is_name).cloned().collect(),
            hooks_uplinks: self.nic.iter().any(|nic| nic == "auto"),
            xdp_mode: self.xdp_mode,
            listen: self.listen.clone(),
            netns_dir: self.netns_dir.clone(),
            proc_dir: self.proc_dir.clone(),
        }
    }

    fn allowed_or(&self, usual: &[&str]) -> Vec<IpNet> {
        if self.allow_from.is_empty() {
            usual.iter().filter_map(|network| network.parse().ok()).collect()
        } else {
            self.allow_from.clone()
        }
    }
}
