//! What the route table is built from, and the servers of each route.

use std::{num::NonZeroU32, sync::Arc};

use strum::{EnumString, VariantNames};

use super::route::{Route, RouteServers};
use crate::{rules::DnsRules, upstream::Upstream, wire::Name};

/// What the kernel does with a query that it has no record for.
#[derive(Clone, Copy, Debug, Default, PartialEq, EnumString, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Misses {
    /// Hand it to the agent.
    #[default]
    Punt,
    /// Send it on to a healthy backend, under the pod's own address.
    Steer,
}

/// The part of the routes that flags fix for the life of the agent.
#[derive(Clone, Debug, Default)]
pub struct RouteSettings {
    pub stub_zones: Vec<(Name, Vec<Upstream>)>,
    pub denied_zones: Vec<Name>,
    /// The most packets a second to each server that is not cluster DNS.
    pub packet_rate: Option<NonZeroU32>,
    pub misses: Misses,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ClusterDns {
    /// The DNS Service has these ready endpoints.
    Ready(Vec<Upstream>),
    /// No ready endpoint is known: its pods are down, or the Service is missing or not read yet.
    /// The Service's addresses are asked in their place.
    NoReadyEndpoint { service: Vec<Upstream> },
    /// The DNS Service leads to this agent. Its other endpoints are agents too, and know no more.
    ReflexOnly,
}

impl Default for ClusterDns {
    fn default() -> Self {
        Self::NoReadyEndpoint { service: Vec::new() }
    }
}

impl ClusterDns {
    pub fn is_ready(&self) -> bool {
        matches!(self, Self::Ready(_))
    }

    fn servers(&self) -> &[Upstream] {
        match self {
            Self::Ready(servers) | Self::NoReadyEndpoint { service: servers } => servers,
            Self::ReflexOnly => &[],
        }
    }
}

#[derive(Default)]
pub struct RouteInputs {
    pub settings: RouteSettings,
    pub rules: Arc<DnsRules>,
    pub cluster_dns: ClusterDns,
    /// From `--upstream` or `--resolv-conf`.
    pub upstreams: Vec<Upstream>,
}

impl RouteInputs {
    /// Every route that a question may take. Cluster DNS is always among them.
    pub fn routes(&self, domain: &Name) -> Vec<RouteServers> {
        let mut routes = vec![RouteServers {
            route: Route::ClusterDns,
            zone: domain.clone(),
            servers: self.cluster_dns.servers().to_vec(),
            packet_rate: None,
        }];
        let mut add = |route: Route, servers: &[Upstream]| {
            let zone = route.stub_zone().cloned().unwrap_or_default();
            let packet_rate = self.settings.packet_rate;
            routes.push(RouteServers { route, zone, servers: servers.to_vec(), packet_rate });
        };
        if !self.upstreams.is_empty() {
            add(Route::Outside, &self.upstreams);
        }
        if !self.rules.upstreams.is_empty() {
            add(Route::KubeDnsOutside, &self.rules.upstreams);
        }
        for (zone, servers) in &self.settings.stub_zones {
            add(Route::Stub(zone.clone()), servers);
        }
        for (zone, servers) in &self.rules.stub_zones {
            add(Route::KubeDnsStub(zone.clone()), servers);
        }
        routes
    }
}
