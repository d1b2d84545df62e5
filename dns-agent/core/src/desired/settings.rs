//! The operator's choices that the desired state depends on.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use strum::{EnumString, IntoStaticStr, VariantArray, VariantNames};

use crate::{
    dns_service,
    model::{Key, StoreLimits},
    rules::DnsRules,
    wire::Name,
    zone::{WatchedEndpoints, ZoneOptions, ZoneSettings},
};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, EnumString, IntoStaticStr, VariantArray, VariantNames,
)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Mode {
    #[default]
    Serve,
    /// The hooks count every query, and pass it.
    Observe,
    /// Nothing is hooked.
    Off,
}

impl Mode {
    pub fn label(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug)]
pub struct ClusterSettings {
    pub node: String,
    /// False with manifests.
    pub watches_pods: bool,
    /// `None` to look for the usual ones.
    pub dns_service: Option<Key>,
    /// Addresses to serve besides the DNS Service's.
    pub extra_addresses: Vec<IpAddr>,
    pub corefile: Option<Key>,
    pub domain: Option<Name>,
    pub ttl: Option<u32>,
    pub endpoints: WatchedEndpoints,
    pub mode: Mode,
    /// The ConfigMap whose key `mode` overrides `mode`.
    pub mode_config_map: Key,
    pub assumes_dns_allowed: bool,
    pub serves_backends: bool,
    /// Whether the node's own queries are left to the ordinary path.
    pub skips_node: bool,
    /// Whom the NIC hook may serve, if policy allows it.
    pub allowed_hosts: Vec<IpNet>,
    /// The number of Services up to which the store's memory grows with the cluster.
    pub max_services: usize,
}

impl ClusterSettings {
    /// The first of these that exists is the DNS Service. There is at least one.
    pub fn dns_services(&self) -> Vec<Key> {
        self.dns_service.clone().map_or_else(dns_service::usual_names, |key| vec![key])
    }

    pub fn store_limits(&self) -> StoreLimits {
        let namespaces = self.dns_services().into_iter().map(|service| service.namespace.into());
        let dns_namespaces = namespaces.chain([dns_service::USUAL_NAMESPACE.to_owned()]).collect();
        let has_all_slices = self.endpoints == WatchedEndpoints::All;
        StoreLimits { max_services: self.max_services, dns_namespaces, has_all_slices }
    }

    /// Flags override what the cluster says.
    pub fn zone(&self, rules: &DnsRules) -> ZoneSettings {
        let usual = ZoneSettings::default();
        let other_ttls = rules.zone_options.other_ttls.filter(|_| self.ttl.is_none());
        ZoneSettings {
            domain: self.domain.clone().or(rules.domain.clone()).unwrap_or(usual.domain),
            ttl: self.ttl.or(rules.ttl).unwrap_or(usual.ttl),
            pod_names: rules.pod_names,
            options: ZoneOptions { other_ttls, ..rules.zone_options.clone() },
            endpoints: self.endpoints,
            sees_unlabelled: !self.watches_pods,
        }
    }
}

/// Where the agent itself listens.
#[derive(Clone, Debug, Default)]
pub struct OwnSockets {
    pub listen: Vec<SocketAddr>,
    /// The node's addresses. They matter only for a socket that listens on all of them.
    pub local_addresses: Vec<IpAddr>,
}

impl OwnSockets {
    /// Whether a query to `server` would arrive at the agent itself.
    pub fn contains(&self, server: SocketAddr) -> bool {
        let is_local = server.ip().is_loopback() || self.local_addresses.contains(&server.ip());
        self.listen.iter().any(|own| {
            let takes_any = own.ip().is_unspecified() && (own.is_ipv6() || server.is_ipv4());
            own.port() == server.port() && (own.ip() == server.ip() || takes_any && is_local)
        })
    }
}
