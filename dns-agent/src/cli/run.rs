//! The flags of `run`, and the settings that they make.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
    path::PathBuf,
    time::Duration,
};

use clap::{Args, ValueEnum};
use glob::Pattern;
use http::Uri;
use ipnet::IpNet;

use super::{STATE_DIR, values};
use crate::{
    cluster::{api, dns_service, objects::Key, rules::Rules, zone, zone::Endpoints},
    kernel::{
        Capacity,
        hooks::{self, TcMode, XdpMode},
    },
    resolver::{self, Server},
    wire::Name,
};

const PRIVATE: &[&str] =
    &["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"];
const LOOPBACK: &[&str] = &["127.0.0.0/8", "::1/128"];
const USUAL_TTL: u32 = 5;
/// The kernel's maps need room for more than the flags.
const MAX_CLUSTER_DNS: usize = 32;
const MAX_ALLOWED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Misses {
    Punt,
    Steer,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Mode {
    #[default]
    Serve,
    Observe,
    Off,
}

impl Mode {
    pub fn label(self) -> &'static str {
        ["serve", "observe", "off"][self as usize]
    }
}

#[derive(Clone, Debug, Args)]
#[command(after_help = "Flags that may repeat also take a list with commas. In REFLEX_STUB_ZONE, \
                        put spaces between zones.")]
pub struct Run {
    /// The cluster to watch [default: in-cluster, then KUBECONFIG]
    #[arg(long, value_name = "FILE", help_heading = "Cluster")]
    pub kubeconfig: Option<PathBuf>,
    /// API servers to fail over between; may repeat [default: the kubeconfig's]
    #[arg(
        long,
        value_name = "URL",
        value_delimiter = ',',
        value_parser = values::url,
        help_heading = "Cluster"
    )]
    pub api_server: Vec<Uri>,
    /// A YAML or JSON file or folder, in place of an API server; followed as it changes
    #[arg(
        long,
        value_name = "PATH",
        conflicts_with_all = ["kubeconfig", "api_server"],
        help_heading = "Cluster"
    )]
    pub manifests: Option<PathBuf>,
    /// This node [default: the host name]
    #[arg(long, value_name = "NAME", help_heading = "Cluster")]
    pub node_name: Option<String>,
    /// Its addresses are served, and its ready endpoints are the backends [default:
    /// kube-system/kube-dns, then RKE2's, OpenShift's and Kubespray's]
    #[arg(long, value_name = "NS/NAME", value_parser = values::object, help_heading = "Cluster")]
    pub dns_service: Option<Key>,
    /// Further addresses to serve; may repeat
    #[arg(
        long,
        value_name = "IP",
        value_delimiter = ',',
        value_parser = values::address,
        help_heading = "Cluster"
    )]
    pub cluster_dns: Vec<IpAddr>,
    /// The ConfigMap with its Corefile [default: coredns beside kube-dns, else the Service's own
    /// name]
    #[arg(long, value_name = "NS/NAME", value_parser = values::object, help_heading = "Cluster")]
    pub corefile: Option<Key>,
    /// The cluster's zone [default: the Corefile's, else cluster.local]
    #[arg(
        long,
        value_name = "NAME",
        value_parser = values::cluster_domain,
        help_heading = "Cluster"
    )]
    pub cluster_domain: Option<Name>,
    /// The TTL of the zone's records [default: the Corefile's, else 5]
    #[arg(
        long,
        value_name = "SECONDS",
        value_parser = clap::value_parser!(u32).range(0..=3600),
        help_heading = "Cluster"
    )]
    pub cluster_ttl: Option<u32>,
    /// Which EndpointSlices to watch; names from the others are asked for [default: headless; all
    /// with --listen and upstreams]
    #[arg(long, help_heading = "Cluster")]
    pub endpoints: Option<Endpoints>,
    /// The longest random wait before listing, so that nodes do not all ask at once
    #[arg(
        long,
        value_name = "SECONDS",
        default_value = "2",
        value_parser = values::seconds,
        help_heading = "Cluster"
    )]
    pub list_jitter: Duration,

    /// `observe` counts and audits but passes every query; `off` detaches
    #[arg(long, default_value = "serve", help_heading = "Hooks")]
    pub mode: Mode,
    /// The ConfigMap whose key `mode` overrides --mode on every node
    #[arg(
        long,
        value_name = "NS/NAME",
        default_value = "kube-system/reflex",
        value_parser = values::object,
        help_heading = "Hooks"
    )]
    pub config_map: Key,
    /// Serve pods that a policy which Reflex cannot evaluate or read might select
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new(), help_heading = "Hooks")]
    pub assume_dns_allowed: bool,
    /// Also answer hits that are addressed to a backend
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new(), help_heading = "Hooks")]
    pub serve_backends: bool,
    /// Whether the agent resolves a pod's misses, or the kernel sends them on under the pod's
    /// address
    #[arg(long, default_value = "punt", help_heading = "Hooks")]
    pub misses: Misses,
    /// Pod interfaces; may repeat [default: every veth into another namespace]
    #[arg(long, value_name = "GLOB", value_delimiter = ',', help_heading = "Hooks")]
    pub interface: Vec<Pattern>,
    /// NICs on which to serve other hosts; may repeat. `auto` means those with a default route
    #[arg(
        long,
        value_name = "NAME|auto|none",
        value_delimiter = ',',
        default_value = "auto",
        help_heading = "Hooks"
    )]
    pub nic: Vec<String>,
    /// How to hook NICs. Wherever XDP is refused, tc is used
    #[arg(long, default_value = "auto", help_heading = "Hooks")]
    pub xdp_mode: XdpMode,
    /// How to attach at tc. `auto` is tcx from Linux 6.6 on
    #[arg(long, default_value = "auto", help_heading = "Hooks")]
    pub tc_mode: TcMode,
    /// The most queries a second that the NIC hook takes from one /24 or /56; the rest pass. 0 is
    /// no limit
    #[arg(long, value_name = "QUERIES", default_value_t = 20_000, help_heading = "Hooks")]
    pub nic_rate: u32,
    /// Sources that the NIC hook and --listen serve; may repeat [default: private ranges; loopback
    /// for --listen]
    #[arg(
        long,
        value_name = "CIDR",
        value_delimiter = ',',
        value_parser = values::network,
        help_heading = "Hooks"
    )]
    pub allow_from: Vec<IpNet>,

    /// Resolve outside names with these servers, tried in order; may repeat [default: ask cluster
    /// DNS]
    #[arg(long, value_name = "IP[:PORT]", value_delimiter = ',', help_heading = "Resolver")]
    pub upstream: Vec<Server>,
    /// Take those servers from this file; followed as it changes
    #[arg(long, value_name = "FILE", conflicts_with = "upstream", help_heading = "Resolver")]
    pub resolv_conf: Option<PathBuf>,
    /// A zone's own servers; may repeat
    #[arg(
        long,
        value_name = "ZONE=IP[:PORT],…",
        value_delimiter = ' ',
        value_parser = values::stub_zone,
        help_heading = "Resolver"
    )]
    pub stub_zone: Vec<(Name, Vec<Server>)>,
    /// A zone whose names never exist; may repeat
    #[arg(
        long,
        value_name = "ZONE",
        value_delimiter = ',',
        value_parser = values::zone,
        help_heading = "Resolver"
    )]
    pub nxdomain: Vec<Name>,
    /// The most packets a second to each upstream and stub server, such as 1000 on AWS [default: no
    /// limit]
    #[arg(long, value_name = "PACKETS", help_heading = "Resolver")]
    pub upstream_rate: Option<NonZeroU32>,
    /// Also serve on UDP and TCP sockets; may repeat
    #[arg(
        long,
        value_name = "ADDR:PORT",
        value_delimiter = ',',
        value_parser = values::socket,
        help_heading = "Resolver"
    )]
    pub listen: Vec<SocketAddr>,

    /// Where to serve /healthz, /readyz and /metrics
    #[arg(
        long,
        value_name = "ADDR:PORT",
        default_value = "127.0.0.1:9453",
        value_parser = values::socket,
        help_heading = "Process"
    )]
    pub http: SocketAddr,
    /// Where to keep the lock, the snapshot and the control socket
    #[arg(long, value_name = "DIR", default_value = STATE_DIR, help_heading = "Process")]
    pub state_dir: PathBuf,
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
    #[arg(long, default_value = "text", help_heading = "Process")]
    pub log_format: LogFormat,
    /// The most records that the kernel holds; a Service has about four. The agent answers the rest
    #[arg(long, value_name = "RECORDS", default_value_t = Capacity::default().0, value_parser = clap::value_parser!(u32).range(1024..=1 << 24), help_heading = "Process")]
    pub max_records: u32,
}

impl Run {
    pub(super) fn conflict(&self) -> Option<String> {
        let zones = Vec::from_iter(self.stub_zone.iter().map(|stub| &stub.0).chain(&self.nxdomain));
        let domain = self.zone(&Rules::default()).domain;
        let mut servers =
            self.upstream.iter().chain(self.stub_zone.iter().flat_map(|stub| &stub.1));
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

    /// The kubelet names its node the same way.
    pub fn node(&self) -> String {
        let host =
            || nix::sys::utsname::uname().map(|it| it.nodename().to_string_lossy().to_lowercase());
        self.node_name.clone().unwrap_or_else(|| host().unwrap_or_default())
    }

    pub fn dns_services(&self) -> Vec<Key> {
        self.dns_service.clone().map_or_else(dns_service::usual_names, |key| vec![key])
    }

    pub fn endpoints(&self) -> Endpoints {
        let may_be_the_only_dns =
            !self.listen.is_empty() && (!self.upstream.is_empty() || self.resolv_conf.is_some());
        self.endpoints.unwrap_or(if may_be_the_only_dns {
            Endpoints::All
        } else {
            Endpoints::Headless
        })
    }

    /// Flags outrank what the cluster says.
    pub fn zone(&self, rules: &Rules) -> zone::Settings {
        let usual = || "cluster.local".parse().expect("it is a name");
        zone::Settings {
            domain: self.cluster_domain.clone().or(rules.domain.clone()).unwrap_or_else(usual),
            ttl: self.cluster_ttl.or(rules.ttl).unwrap_or(USUAL_TTL),
            pod_names: rules.pod_names,
            endpoints: self.endpoints(),
            sees_unlabelled: self.manifests.is_some(),
        }
    }

    pub fn api(&self) -> api::Settings {
        api::Settings {
            kubeconfig: self.kubeconfig.clone(),
            servers: self.api_server.clone(),
            node: self.node(),
            dns_services: self.dns_services(),
            endpoints: self.endpoints(),
            switch: self.config_map.clone(),
            jitter: self.list_jitter,
        }
    }

    pub fn resolver(&self) -> resolver::Settings {
        let (stub_zones, nxdomains) = (self.stub_zone.clone(), self.nxdomain.clone());
        resolver::Settings { stub_zones, nxdomains, packet_rate: self.upstream_rate }
    }

    pub fn hooks(&self) -> hooks::Settings {
        hooks::Settings {
            pod_interfaces: self.interface.clone(),
            named_nics: self
                .nic
                .iter()
                .filter(|nic| *nic != "auto" && *nic != "none")
                .cloned()
                .collect(),
            finds_nics: self.nic.iter().any(|nic| nic == "auto"),
            xdp_mode: self.xdp_mode,
            tc_mode: self.tc_mode,
            listen: self.listen.clone(),
        }
    }

    pub fn allowed_on_nics(&self) -> Vec<IpNet> {
        self.allowed_or(PRIVATE)
    }

    pub fn allowed_on_sockets(&self) -> Vec<IpNet> {
        self.allowed_or(LOOPBACK)
    }

    fn allowed_or(&self, usual: &[&str]) -> Vec<IpNet> {
        if self.allow_from.is_empty() {
            usual.iter().filter_map(|it| it.parse().ok()).collect()
        } else {
            self.allow_from.clone()
        }
    }
}
