//! Whether NetworkPolicy clearly lets a client reach cluster DNS, at both ends.
//!
//! The hooks run ahead of whatever enforces policy. So a client that might be denied is not served,
//! and its queries go on to meet the policy engine.

use std::{collections::HashMap, net::IpAddr};

use dns_common::wire::PORT;
use ipnet::IpNet;

use crate::{
    dns_service::DnsService,
    ip_set::IpSet,
    model::{
        ForeignPolicy, Object, Pod, Policy, Store, WatchKind,
        network_policy::{IpBlock, NumberOrName, PolicyPeer, PolicyPort, PolicyRule},
    },
};

/// Why policy might deny a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum PolicyObstacle {
    /// Some policies have not been read, or the agent may not read them.
    Unread,
    /// A policy of a kind that Reflex does not evaluate could apply.
    ForeignKind,
    Egress,
    Ingress,
}

/// The client or the backend of a query.
#[derive(Clone, Copy)]
struct Party<'a> {
    address: Option<IpAddr>,
    /// `None` for a backend that is not a known pod.
    pod: Option<&'a Pod>,
}

struct Destination<'a> {
    backend: Party<'a>,
    port: u16,
}

pub struct Policies<'a> {
    store: &'a Store,
    by_namespace: HashMap<&'a str, Vec<&'a Policy>>,
    dns_namespace: &'a str,
    destinations: Vec<Destination<'a>>,
    assumes_allowed: bool,
}

impl<'a> Policies<'a> {
    /// With `assumes_allowed`, policies that cannot be evaluated are taken to allow DNS.
    pub fn new(store: &'a Store, dns: &'a DnsService, assumes_allowed: bool) -> Self {
        let mut by_namespace = HashMap::<_, Vec<_>>::new();
        for object in store.objects(WatchKind::Policies) {
            if let Object::Policy(policy) = object {
                by_namespace.entry(policy.key.namespace.as_str()).or_default().push(&**policy);
            }
        }
        let dns_namespace = dns.key.as_ref().map_or("kube-system", |key| &key.namespace);
        let destinations = destinations(store, dns);
        Self { store, by_namespace, dns_namespace, destinations, assumes_allowed }
    }

    /// Succeeds if the pod may reach every backend, since the agent may ask any of them.
    pub fn check(&self, pod: &Pod) -> Result<(), PolicyObstacle> {
        let namespace = pod.key.namespace.as_str();
        self.check_evaluable(Some(namespace))?;
        for destination in &self.destinations {
            let Some(client) = self.client_for(pod, destination.backend) else { continue };
            let allows = |rules: Option<Vec<&PolicyRule>>, policy_namespace, peer: Party| {
                let is_match = |rule: &&PolicyRule| {
                    has_port(rule, destination) && self.has_peer(rule, policy_namespace, peer)
                };
                rules.is_none_or(|rules| rules.iter().any(is_match))
            };
            if !allows(self.egress_rules(pod), namespace, destination.backend) {
                return Err(PolicyObstacle::Egress);
            }
            if !allows(self.ingress_rules(destination.backend), self.dns_namespace, client) {
                return Err(PolicyObstacle::Ingress);
            }
        }
        Ok(())
    }

    /// The addresses beyond this node that every backend admits. Only rules that name addresses
    /// count, because the agent does not watch other nodes' pods.
    pub fn admitted_sources(&self) -> IpSet {
        let mut admitted =
            if self.check_evaluable(None).is_ok() { IpSet::all() } else { IpSet::default() };
        for destination in &self.destinations {
            let Some(rules) = self.ingress_rules(destination.backend) else { continue };
            let mut by_backend = IpSet::default();
            for rule in rules.into_iter().filter(|rule| has_port(rule, destination)) {
                if rule.peers().is_empty() {
                    by_backend = IpSet::all();
                } else if self.blocks_match_pods() {
                    let blocks = rule.peers().iter().filter_map(|peer| peer.ip_block.as_ref());
                    by_backend = blocks.fold(by_backend, |sum, block| sum.union(&addresses(block)));
                }
            }
            admitted = admitted.intersection(&by_backend);
        }
        admitted
    }

    /// Fails if a policy that cannot be evaluated could apply to a client in this namespace.
    fn check_evaluable(&self, namespace: Option<&str>) -> Result<(), PolicyObstacle> {
        if self.assumes_allowed {
            return Ok(());
        }
        let mut needed =
            WatchKind::foreign_policies().chain([WatchKind::Policies, WatchKind::Namespaces]);
        if !needed.all(|kind| self.store.has_listed(kind)) {
            return Err(PolicyObstacle::Unread);
        }
        let could_apply = |policy: &Object| {
            [Some(""), Some(self.dns_namespace), namespace].contains(&Some(&policy.key().namespace))
        };
        if WatchKind::foreign_policies().flat_map(|kind| self.store.objects(kind)).any(could_apply)
        {
            return Err(PolicyObstacle::ForeignKind);
        }
        Ok(())
    }

    /// The pod, with the address from which it would ask this backend.
    ///
    /// A backend of another family is skipped if the pod has one of its own family. Otherwise it
    /// counts, because the agent would ask it on the pod's behalf.
    fn client_for<'p>(&self, pod: &'p Pod, backend: Party) -> Option<Party<'p>> {
        let address_for = |backend: Party| {
            pod.addresses.iter().copied().find(|own| {
                backend.address.is_none_or(|address| address.is_ipv4() == own.is_ipv4())
            })
        };
        let address = address_for(backend);
        let has_other_backend =
            || self.destinations.iter().any(|other| address_for(other.backend).is_some());
        (address.is_some() || !has_other_backend())
            .then(|| Party { address: address.or(pod.addresses.first().copied()), pod: Some(pod) })
    }

    fn in_namespace(&self, namespace: &str, direction: &str) -> impl Iterator<Item = &'a Policy> {
        let has_direction = move |policy: &&Policy| {
            policy.spec.policy_types.iter().flatten().any(|listed| listed == direction)
        };
        self.by_namespace.get(namespace).into_iter().flatten().copied().filter(has_direction)
    }

    /// `None` if no policy isolates the pod.
    fn egress_rules(&self, pod: &Pod) -> Option<Vec<&'a PolicyRule>> {
        let policies = self.in_namespace(&pod.key.namespace, "Egress");
        let mut isolating = policies.filter(|policy| selects(policy, pod)).peekable();
        isolating.peek()?;
        Some(isolating.flat_map(|policy| policy.spec.egress.iter().flatten()).collect())
    }

    /// `None` if no policy isolates the backend. If it is not a known pod, its labels are unknown:
    /// any policy might isolate it, and no rule is sure to apply to it.
    fn ingress_rules(&self, backend: Party) -> Option<Vec<&'a PolicyRule>> {
        let may_select = |policy: &&Policy| backend.pod.is_none_or(|pod| selects(policy, pod));
        let mut isolating =
            self.in_namespace(self.dns_namespace, "Ingress").filter(may_select).peekable();
        isolating.peek()?;
        let applying = isolating.filter(|_| backend.pod.is_some());
        Some(applying.flat_map(|policy| policy.spec.ingress.iter().flatten()).collect())
    }

    /// Cilium never matches a pod by an `ipBlock`.
    fn blocks_match_pods(&self) -> bool {
        let cilium = ForeignPolicy::Cilium.api_service();
        !self.store.objects(WatchKind::ApiGroups).any(|group| group.key().name == cilium)
    }

    fn has_peer(&self, rule: &PolicyRule, policy_namespace: &str, party: Party) -> bool {
        let is_match = |peer: &PolicyPeer| match &peer.ip_block {
            Some(block) => {
                self.blocks_match_pods()
                    && party.address.is_some_and(|address| addresses(block).contains(address))
            }
            None => party.pod.is_some_and(|pod| self.is_selected(pod, peer, policy_namespace)),
        };
        rule.peers().is_empty() || rule.peers().iter().any(is_match)
    }

    fn is_selected(&self, pod: &Pod, peer: &PolicyPeer, policy_namespace: &str) -> bool {
        let is_in_namespace = match &peer.namespace_selector {
            Some(selector) => {
                let labels = self.store.namespace_labels(&pod.key.namespace);
                labels.is_some_and(|labels| selector.matches(labels))
            }
            None => peer.pod_selector.is_some() && pod.key.namespace == policy_namespace,
        };
        is_in_namespace
            && peer.pod_selector.as_ref().is_none_or(|selector| selector.matches(&pod.labels))
    }
}

/// The ready endpoints. With none, the DNS pods that are not ready. With none of those either, one
/// unknown backend, so that an isolating policy still keeps a pod from being served.
fn destinations<'a>(store: &'a Store, dns: &DnsService) -> Vec<Destination<'a>> {
    let at = |address: IpAddr, port| {
        let pod = store.pods(WatchKind::DnsPods).find(|pod| pod.addresses.contains(&address));
        Destination { backend: Party { address: Some(address), pod: pod.map(|pod| &**pod) }, port }
    };
    let sockets = dns.endpoints.iter().map(|endpoint| endpoint.address);
    let mut destinations = Vec::from_iter(sockets.map(|socket| at(socket.ip(), socket.port())));
    if destinations.is_empty() {
        let unready = store.pods(WatchKind::DnsPods).flat_map(|pod| &pod.addresses);
        destinations.extend(unready.map(|&address| at(address, PORT)));
    }
    if destinations.is_empty() {
        destinations.push(Destination { backend: Party { address: None, pod: None }, port: PORT });
    }
    destinations
}

fn selects(policy: &Policy, pod: &Pod) -> bool {
    policy.spec.pod_selector.as_ref().is_none_or(|selector| selector.matches(&pod.labels))
}

fn has_port(rule: &PolicyRule, &Destination { backend, port }: &Destination) -> bool {
    let is_match = |allowed: &PolicyPort| match &allowed.port {
        _ if allowed.protocol.as_deref() != Some("UDP") => false,
        None => true,
        Some(NumberOrName::Number(first)) => {
            (*first..=allowed.end_port.unwrap_or(*first)).contains(&port.into())
        }
        Some(NumberOrName::Name(name)) => backend.pod.is_some_and(|pod| {
            pod.udp_ports.iter().any(|named| named.name == *name && named.number == port)
        }),
    };
    rule.ports().is_empty() || rule.ports().iter().any(is_match)
}

/// Empty if any part of the block cannot be parsed.
fn addresses(block: &IpBlock) -> IpSet {
    let except = block.except.iter().flatten().map(|text| text.parse::<IpNet>());
    match (block.cidr.parse(), except.collect::<Result<Vec<_>, _>>()) {
        (Ok(network), Ok(except)) => IpSet::of(&[network]).without(&IpSet::of(&except)),
        _ => IpSet::default(),
    }
}
