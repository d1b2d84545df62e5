//! The DNS Service: which addresses to serve, and which backends stand behind them.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use dns_common::wire::PORT;

use crate::{
    model::{Hints, Key, Object, Port, Service, Slice, Store, WatchKind},
    upstream::{Transport, Upstream},
};

pub const USUAL_NAMESPACE: &str = "kube-system";

/// The DNS Service of most distributions, of RKE2, of OpenShift and of Kubespray.
pub fn usual_names() -> Vec<Key> {
    vec![
        Key::new("kube-system", "kube-dns"),
        Key::new("kube-system", "rke2-coredns-rke2-coredns"),
        Key::new("openshift-dns", "dns-default"),
        Key::new("kube-system", "coredns"),
    ]
}

/// The ConfigMap that usually holds the Corefile of the pods behind a Service.
pub fn usual_corefile(service: &Key) -> Key {
    Key::new(&service.namespace, if service.name == "kube-dns" { "coredns" } else { &service.name })
}

pub fn api_service() -> Key {
    Key::new("default", "kubernetes")
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DnsService {
    /// `None` if there is no such Service.
    pub key: Option<Key>,
    /// The addresses that clients in the cluster use.
    pub addresses: Vec<IpAddr>,
    pub external_addresses: Vec<IpAddr>,
    /// Those that are ready.
    pub endpoints: Vec<Upstream>,
    /// For those that kube-proxy would not use from this node, how far down the order they come.
    pub distances: BTreeMap<Upstream, u8>,
    pub selector: Option<String>,
}

impl DnsService {
    /// The first of `candidates` that exists, as seen from `node`.
    pub fn find(store: &Store, candidates: &[Key], node: &str) -> Self {
        let found = candidates.iter().find_map(|key| store.get(WatchKind::Services, key));
        let Some(Object::Service(service)) = found else { return Self::default() };
        let mut endpoints = BTreeMap::new();
        for slice in slices_of(store, &service.key) {
            let Some(udp_port) = target_port(service, slice, "udp") else { continue };
            let tcp_port = target_port(service, slice, "tcp").unwrap_or(udp_port);
            for endpoint in &slice.endpoints {
                if !service.is_node_local || endpoint.node.as_deref() == Some(node) {
                    let address = SocketAddr::new(endpoint.address, udp_port);
                    let hints = endpoint.hints.as_deref().filter(|_| !service.is_node_local);
                    endpoints.insert(
                        Upstream { address, transport: Transport::Udp { tcp_port } },
                        hints,
                    );
                }
            }
        }
        let zone = match store.get(WatchKind::Node, &Key::new("", node)) {
            Some(Object::Node(own)) => own.zone.as_deref(),
            _ => None,
        };
        Self {
            key: Some(service.key.clone()),
            addresses: service.cluster_ips().to_vec(),
            external_addresses: service.external_addresses.clone(),
            distances: distances(&endpoints, node, zone),
            endpoints: endpoints.into_keys().collect(),
            selector: service.selector.as_deref().map(str::to_owned),
        }
    }
}

/// In each family, kube-proxy uses the endpoints that are hinted for this node, or else those for its
/// zone. It follows a kind of hint only if every endpoint has one.
fn distances(
    endpoints: &BTreeMap<Upstream, Option<&Hints>>,
    node: &str,
    zone: Option<&str>,
) -> BTreeMap<Upstream, u8> {
    let mut distances = BTreeMap::new();
    for is_ipv6 in [false, true] {
        let family = || endpoints.iter().filter(move |(it, _)| it.address.is_ipv6() == is_ipv6);
        let all_have = |list: fn(&Hints) -> &[String]| {
            family().all(|(_, hints)| hints.is_some_and(|hints| !list(hints).is_empty()))
        };
        let (by_node, by_zone) = (all_have(|hints| &hints.nodes), all_have(|hints| &hints.zones));
        let distance = |hints: &Option<&Hints>| match hints {
            Some(hints) if by_node && hints.nodes.iter().any(|own| own == node) => 0,
            Some(hints) if by_zone && hints.zones.iter().any(|own| Some(&**own) == zone) => 1,
            _ => 2,
        };
        let nearest = family().map(|(_, hints)| distance(hints)).min().unwrap_or(0);
        let farther = family().map(|(server, hints)| (*server, distance(hints) - nearest));
        distances.extend(farther.filter(|(_, distance)| *distance > 0));
    }
    distances
}

/// The endpoints of the API server's own Service.
pub fn api_endpoints(store: &Store) -> Vec<SocketAddr> {
    let mut sockets = Vec::new();
    for slice in slices_of(store, &api_service()) {
        if let Some(port) = slice.ports.first() {
            let addresses = slice.endpoints.iter().map(|endpoint| endpoint.address);
            sockets.extend(addresses.map(|address| SocketAddr::new(address, port.number)));
        }
    }
    sockets.sort();
    sockets
}

fn slices_of<'a>(store: &'a Store, service: &'a Key) -> impl Iterator<Item = &'a Slice> {
    store.objects_in(WatchKind::ServerSlices, &service.namespace).filter_map(move |object| {
        match object {
            Object::Slice(slice) if slice.service == service.name => Some(&**slice),
            _ => None,
        }
    })
}

/// The port to which the Service's port 53 leads. For UDP, the slice's first port is the fallback.
fn target_port(service: &Service, slice: &Slice, protocol: &str) -> Option<u16> {
    let has_protocol = |port: &&Port| port.protocol == protocol;
    let targets = || slice.ports.iter().filter(has_protocol);
    let service_port = service.ports.iter().filter(has_protocol).find(|port| port.number == PORT);
    let named = service_port.and_then(|port| targets().find(|target| target.name == port.name));
    named.or_else(|| targets().next().filter(|_| protocol == "udp")).map(|port| port.number)
}
