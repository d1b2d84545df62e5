//! Which addresses to serve, and which backends stand behind them.

use std::net::{IpAddr, SocketAddr};

use dns_common::wire::PORT;

use super::{
    objects::{Key, Object, Port, Service, Slice},
    store::{Feed, Store},
};
use crate::resolver::Server;

/// The DNS Service of most distributions, of RKE2, of OpenShift and of Kubespray.
pub fn usual_names() -> Vec<Key> {
    vec![
        Key::new("kube-system", "kube-dns"),
        Key::new("kube-system", "rke2-coredns-rke2-coredns"),
        Key::new("openshift-dns", "dns-default"),
        Key::new("kube-system", "coredns"),
    ]
}

/// Where the Corefile of the pods behind a Service is, as a rule.
pub fn corefile_of(service: &Key) -> Key {
    Key::new(&service.namespace, if service.name == "kube-dns" { "coredns" } else { &service.name })
}

pub fn api_service() -> Key {
    Key::new("default", "kubernetes")
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DnsService {
    pub key: Option<Key>,
    /// The addresses that clients in the cluster use.
    pub addresses: Vec<IpAddr>,
    pub external_addresses: Vec<IpAddr>,
    pub endpoints: Vec<Server>,
    pub selector: Option<String>,
}

impl DnsService {
    /// The first of `candidates` that exists, as seen from `node`.
    pub fn find(store: &Store, candidates: &[Key], node: &str) -> Self {
        let found = candidates.iter().find_map(|key| store.get(Feed::Services, key));
        let Some(Object::Service(service)) = found else { return Self::default() };
        let mut endpoints = Vec::new();
        for slice in slices_of(store, &service.key) {
            let Some(udp_port) = target_port(service, slice, "udp") else { continue };
            let tcp_port = target_port(service, slice, "tcp").unwrap_or(udp_port);
            let usable = slice.endpoints.iter();
            let usable =
                usable.filter(|it| !service.is_node_local || it.node.as_deref() == Some(node));
            endpoints.extend(
                usable.map(|it| Server { address: (it.address, udp_port).into(), tcp_port }),
            );
        }
        endpoints.sort();
        endpoints.dedup();
        Self {
            key: Some(service.key.clone()),
            addresses: service.cluster_ips().to_vec(),
            external_addresses: service.external_addresses.clone(),
            endpoints,
            selector: service.selector.as_deref().map(str::to_owned),
        }
    }
}

/// Where the API servers say that they listen.
pub fn api_endpoints(store: &Store) -> Vec<SocketAddr> {
    let mut endpoints = Vec::new();
    for slice in slices_of(store, &api_service()) {
        if let Some(port) = slice.ports.first() {
            endpoints
                .extend(slice.endpoints.iter().map(|it| SocketAddr::new(it.address, port.number)));
        }
    }
    endpoints.sort();
    endpoints
}

fn slices_of<'a>(store: &'a Store, service: &'a Key) -> impl Iterator<Item = &'a Slice> {
    store.objects(Feed::ServerSlices).filter_map(move |object| match object {
        Object::Slice(slice)
            if slice.key.namespace == service.namespace && slice.service == service.name =>
        {
            Some(&**slice)
        }
        _ => None,
    })
}

/// The port to which the Service's port 53 leads, or failing that the slice's only UDP port.
fn target_port(service: &Service, slice: &Slice, protocol: &str) -> Option<u16> {
    let speaks = |port: &&Port| port.protocol == protocol;
    let front = service.ports.iter().filter(speaks).find(|port| port.number == PORT);
    let named =
        front.and_then(|front| slice.ports.iter().filter(speaks).find(|it| it.name == front.name));
    let any = || slice.ports.iter().find(speaks).filter(|_| protocol == "udp");
    named.or_else(any).map(|port| port.number)
}
