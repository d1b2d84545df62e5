//! The backends as policies see them, and which rules match a query to one.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use dns_common::wire::PORT;
use ipnet::IpNet;

use crate::{
    dns_service::{DnsService, USUAL_NAMESPACE},
    ip_set::IpSet,
    model::{
        ForeignPolicy, Key, Labels, Pod, Store, WatchKind,
        network_policy::{IpBlock, NumberOrName, PolicyPeer, PolicyPort, PolicyRule},
    },
    upstream::Transport,
};

/// The client or the backend of a query.
#[derive(Clone, Copy)]
pub struct Party<'a> {
    pub address: Option<IpAddr>,
    /// `None` for a backend that is not a known pod.
    pub pod: Option<&'a Pod>,
    pub namespace_labels: Option<&'a Labels>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub address: Option<IpAddr>,
    pub pod: Option<Arc<Pod>>,
    namespace_labels: Option<Arc<Labels>>,
    port: u16,
    pub is_tcp: bool,
}

/// All that decides what a policy means for a client, besides the two themselves.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Backends {
    pub namespace: String,
    /// Each backend over UDP, and then each over TCP.
    pub destinations: Vec<Destination>,
    /// Cilium never matches a pod by an `ipBlock`.
    pub blocks_match_pods: bool,
}

impl Backends {
    /// The ready endpoints. With none, the DNS pods that are not ready. With none of those either,
    /// one unknown backend, so that an isolating policy still keeps a pod from being served.
    pub fn of(store: &Store, dns: &DnsService) -> Self {
        let pods = || store.pods(WatchKind::DnsPods);
        let owners = pods().flat_map(|pod| pod.addresses.iter().map(move |own| (*own, pod)));
        let owners = HashMap::<IpAddr, _>::from_iter(owners);
        let mut labels = HashMap::new();
        let mut at = |address: Option<IpAddr>, port| {
            let pod = address.and_then(|address| owners.get(&address)).copied();
            let namespace_labels = pod.and_then(|pod| {
                let copy = || store.namespace_labels(&pod.key.namespace).cloned().map(Arc::new);
                labels.entry(&pod.key.namespace).or_insert_with(copy).clone()
            });
            Destination { address, pod: pod.cloned(), namespace_labels, port, is_tcp: false }
        };
        let sockets = dns.endpoints.iter().map(|endpoint| endpoint.address);
        let mut destinations = Vec::from_iter(sockets.map(|own| at(Some(own.ip()), own.port())));
        if destinations.is_empty() {
            let unready = pods().flat_map(|pod| &pod.addresses);
            destinations.extend(unready.map(|&address| at(Some(address), PORT)));
        }
        if destinations.is_empty() {
            destinations.push(at(None, PORT));
        }
        let tcp_ports = dns.endpoints.iter().map(|endpoint| match endpoint.transport {
            Transport::Udp { tcp_port } => tcp_port,
            _ => endpoint.address.port(),
        });
        let pairs = destinations.iter().zip(tcp_ports.chain(std::iter::repeat(PORT)));
        let over_tcp = pairs.map(|(to, port)| Destination { port, is_tcp: true, ..to.clone() });
        destinations.extend(Vec::from_iter(over_tcp));
        let cilium = Key::new("", &ForeignPolicy::Cilium.api_service());
        Self {
            namespace: dns.key.as_ref().map_or(USUAL_NAMESPACE, |key| &key.namespace).to_owned(),
            destinations,
            blocks_match_pods: store.get(WatchKind::ApiGroups, &cilium).is_none(),
        }
    }

    pub fn has_peer(&self, rule: &PolicyRule, policy_namespace: &str, party: Party) -> bool {
        let is_match = |peer: &PolicyPeer| match &peer.ip_block {
            Some(block) => {
                self.blocks_match_pods && party.address.is_some_and(|own| contains(block, own))
            }
            None => party.is_selected(peer, policy_namespace),
        };
        rule.peers().is_empty() || rule.peers().iter().any(is_match)
    }
}

impl Party<'_> {
    fn is_selected(self, peer: &PolicyPeer, policy_namespace: &str) -> bool {
        let Some(pod) = self.pod else { return false };
        let is_in_namespace = match &peer.namespace_selector {
            Some(selector) => self.namespace_labels.is_some_and(|labels| selector.matches(labels)),
            None => peer.pod_selector.is_some() && pod.key.namespace == policy_namespace,
        };
        is_in_namespace
            && peer.pod_selector.as_ref().is_none_or(|selector| selector.matches(&pod.labels))
    }
}

impl Destination {
    pub fn backend(&self) -> Party<'_> {
        let namespace_labels = self.namespace_labels.as_deref();
        Party { address: self.address, pod: self.pod.as_deref(), namespace_labels }
    }

    /// The pod's address of this backend's family.
    pub fn source_in(&self, pod: &Pod) -> Option<IpAddr> {
        let has_family = |own: &IpAddr| self.address.is_none_or(|to| to.is_ipv4() == own.is_ipv4());
        pod.addresses.iter().copied().find(has_family)
    }

    pub fn has_port(&self, rule: &PolicyRule) -> bool {
        let is_match = |allowed: &PolicyPort| match &allowed.port {
            _ if self.is_tcp => allowed.is_tcp() && allowed.has_number(self.port),
            _ if !allowed.is_udp() => false,
            None | Some(NumberOrName::Number(_)) => allowed.has_number(self.port),
            Some(NumberOrName::Name(name)) => self.pod.as_ref().is_some_and(|pod| {
                pod.udp_ports.iter().any(|named| named.name == *name && named.number == self.port)
            }),
        };
        rule.ports().is_empty() || rule.ports().iter().any(is_match)
    }
}

/// The network and its exceptions. `None` if any part of the block cannot be parsed.
fn parse(block: &IpBlock) -> Option<(IpNet, Vec<IpNet>)> {
    let except = block.except.iter().flatten().map(|text| text.parse().ok());
    Some((block.cidr.parse().ok()?, except.collect::<Option<_>>()?))
}

fn contains(block: &IpBlock, address: IpAddr) -> bool {
    parse(block).is_some_and(|(network, except)| {
        network.contains(&address) && !except.iter().any(|network| network.contains(&address))
    })
}

pub fn addresses(block: &IpBlock) -> IpSet {
    let set = |(network, except): (_, Vec<_>)| IpSet::of(&[network]).without(&IpSet::of(&except));
    parse(block).map(set).unwrap_or_default()
}
