//! Whether NetworkPolicy plainly lets a client reach cluster DNS, at both ends.
//!
//! The hooks run ahead of whatever enforces policy. Where there is doubt they leave the query to it.

use std::{collections::HashMap, net::IpAddr};

use ipnet::IpNet;
use k8s_openapi::{
    api::networking::v1::{IPBlock, NetworkPolicyPeer, NetworkPolicyPort},
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::core::{Selector, SelectorExt};

use super::{
    dns_service::DnsService,
    feed::{Feed, Foreign},
    objects::{Labels, Object, Pod, Policy},
    store::Store,
};
use crate::sources::Sources;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Doubt {
    /// Some policies have not been read, or may not be.
    Unread,
    /// A policy of a kind that Reflex does not evaluate could apply.
    ForeignKind,
    Egress,
    Ingress,
}

/// One end of a query.
#[derive(Clone, Copy)]
struct End<'a> {
    address: Option<IpAddr>,
    /// `None` for a backend that is no known pod.
    pod: Option<&'a Pod>,
}

struct Backend<'a> {
    end: End<'a>,
    port: u16,
}

/// A rule's peers and ports. Either is open if it is empty.
type Rule<'a> = (&'a [NetworkPolicyPeer], &'a [NetworkPolicyPort]);

pub struct Policies<'a> {
    store: &'a Store,
    by_namespace: HashMap<&'a str, Vec<&'a Policy>>,
    dns_namespace: &'a str,
    backends: Vec<Backend<'a>>,
    assumes_allowed: bool,
}

impl<'a> Policies<'a> {
    /// With `assumes_allowed`, policies that cannot be evaluated are taken to allow DNS.
    pub fn new(store: &'a Store, dns: &'a DnsService, assumes_allowed: bool) -> Self {
        let mut by_namespace = HashMap::<_, Vec<_>>::new();
        for object in store.objects(Feed::Policies) {
            if let Object::Policy(policy) = object {
                by_namespace.entry(policy.key.namespace.as_str()).or_default().push(&**policy);
            }
        }
        let backend = |address: IpAddr, port| {
            let pod = store
                .pods(Feed::DnsPods)
                .find(|pod| pod.addresses.contains(&address))
                .map(|pod| &**pod);
            Backend { end: End { address: Some(address), pod }, port }
        };
        let mut backends = Vec::from_iter(
            dns.endpoints.iter().map(|it| backend(it.address.ip(), it.address.port())),
        );
        if backends.is_empty() {
            let unready = store.pods(Feed::DnsPods).flat_map(|pod| &pod.addresses);
            backends.extend(unready.map(|&address| backend(address, dns_common::wire::PORT)));
        }
        if backends.is_empty() {
            backends.push(Backend {
                end: End { address: None, pod: None },
                port: dns_common::wire::PORT,
            });
        }
        let dns_namespace = dns.key.as_ref().map_or("kube-system", |key| &key.namespace);
        Self { store, by_namespace, dns_namespace, backends, assumes_allowed }
    }

    /// What cannot be evaluated for a client in this namespace.
    fn blind_spot(&self, namespace: Option<&str>) -> Result<(), Doubt> {
        let foreign = || Foreign::ALL.into_iter().map(Feed::Foreign);
        let could_apply = |policy: &Object| {
            [Some(""), Some(self.dns_namespace), namespace].contains(&Some(&policy.key().namespace))
        };
        if self.assumes_allowed {
            Ok(())
        } else if !foreign()
            .chain([Feed::Policies, Feed::Namespaces])
            .all(|feed| self.store.has_listed(feed))
        {
            Err(Doubt::Unread)
        } else if foreign().flat_map(|feed| self.store.objects(feed)).any(could_apply) {
            Err(Doubt::ForeignKind)
        } else {
            Ok(())
        }
    }

    pub fn check(&self, pod: &Pod) -> Result<(), Doubt> {
        let namespace = pod.key.namespace.as_str();
        self.blind_spot(Some(namespace))?;
        for backend in &self.backends {
            let same_family = |own: &&IpAddr| {
                backend.end.address.is_none_or(|its| its.is_ipv4() == own.is_ipv4())
            };
            // The agent may ask a backend of another family on the pod's behalf.
            let address = pod.addresses.iter().find(same_family).or(pod.addresses.first()).copied();
            if address.is_some_and(|it| !same_family(&&it)) && self.has_backend_for(pod) {
                continue;
            }
            let client = End { address, pod: Some(pod) };
            let admits = |rules: Option<Vec<Rule>>, namespace, other: End| {
                let is_match = |(peers, ports): &Rule| {
                    has_port(ports, backend) && self.has_peer(peers, namespace, other)
                };
                rules.is_none_or(|rules| rules.iter().any(is_match))
            };
            if !admits(self.egress_rules(pod), namespace, backend.end) {
                return Err(Doubt::Egress);
            }
            if !admits(self.ingress_rules(backend), self.dns_namespace, client) {
                return Err(Doubt::Ingress);
            }
        }
        Ok(())
    }

    fn has_backend_for(&self, pod: &Pod) -> bool {
        let mut backends = self.backends.iter().filter_map(|backend| backend.end.address);
        backends.any(|its| pod.addresses.iter().any(|own| own.is_ipv4() == its.is_ipv4()))
    }

    /// The sources beyond this node that every backend admits. Their pods are unknown here.
    pub fn admitted_sources(&self) -> Sources {
        let mut admitted =
            if self.blind_spot(None).is_ok() { Sources::all() } else { Sources::default() };
        for backend in &self.backends {
            let Some(rules) = self.ingress_rules(backend) else { continue };
            let mut own = Sources::default();
            for (peers, _) in rules.into_iter().filter(|(_, ports)| has_port(ports, backend)) {
                let blocks = peers
                    .iter()
                    .filter_map(|peer| peer.ip_block.as_ref())
                    .filter(|_| self.blocks_match_pods());
                own = blocks
                    .map(sources)
                    .chain(peers.is_empty().then(Sources::all))
                    .fold(own, |sum, more| sum.or(&more));
            }
            admitted = admitted.and(&own);
        }
        admitted
    }

    fn in_namespace(&self, namespace: &str, direction: &str) -> impl Iterator<Item = &'a Policy> {
        let applies = move |policy: &&Policy| {
            policy.spec.policy_types.iter().flatten().any(|it| it == direction)
        };
        self.by_namespace.get(namespace).into_iter().flatten().copied().filter(applies)
    }

    /// `None` if no policy isolates the pod.
    fn egress_rules(&self, pod: &Pod) -> Option<Vec<Rule<'a>>> {
        let policies = Vec::from_iter(
            self.in_namespace(&pod.key.namespace, "Egress").filter(|it| selects(it, pod)),
        );
        let rules = policies.iter().flat_map(|policy| policy.spec.egress.iter().flatten());
        (!policies.is_empty()).then(|| {
            rules
                .map(|it| {
                    (it.to.as_deref().unwrap_or_default(), it.ports.as_deref().unwrap_or_default())
                })
                .collect()
        })
    }

    /// A backend that is no known pod may be isolated by any policy, and is sure of none.
    fn ingress_rules(&self, backend: &Backend) -> Option<Vec<Rule<'a>>> {
        let may_select = |policy: &&Policy| backend.end.pod.is_none_or(|pod| selects(policy, pod));
        let policies =
            Vec::from_iter(self.in_namespace(self.dns_namespace, "Ingress").filter(may_select));
        let rules = policies
            .iter()
            .filter(|_| backend.end.pod.is_some())
            .flat_map(|policy| policy.spec.ingress.iter().flatten());
        (!policies.is_empty()).then(|| {
            rules
                .map(|it| {
                    (
                        it.from.as_deref().unwrap_or_default(),
                        it.ports.as_deref().unwrap_or_default(),
                    )
                })
                .collect()
        })
    }

    /// Cilium never matches a pod by its address.
    fn blocks_match_pods(&self) -> bool {
        !self
            .store
            .objects(Feed::ApiGroups)
            .any(|group| group.key().name == Foreign::Cilium.api_service())
    }

    fn has_peer(&self, peers: &[NetworkPolicyPeer], policy_namespace: &str, end: End) -> bool {
        let is_match = |peer: &NetworkPolicyPeer| match (&peer.ip_block, end.pod) {
            (Some(block), _) => {
                self.blocks_match_pods()
                    && end.address.is_some_and(|it| sources(block).contains(it))
            }
            (None, Some(pod))
                if peer.pod_selector.is_some() || peer.namespace_selector.is_some() =>
            {
                let is_in_scope = match &peer.namespace_selector {
                    Some(selector) => self
                        .store
                        .namespace_labels(&pod.key.namespace)
                        .is_some_and(|it| matches(selector, it)),
                    None => pod.key.namespace == policy_namespace,
                };
                is_in_scope
                    && peer
                        .pod_selector
                        .as_ref()
                        .is_none_or(|selector| matches(selector, &pod.labels))
            }
            (None, _) => false,
        };
        peers.is_empty() || peers.iter().any(is_match)
    }
}

fn matches(selector: &LabelSelector, labels: &Labels) -> bool {
    Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(labels))
}

fn selects(policy: &Policy, pod: &Pod) -> bool {
    let selector: Option<&LabelSelector> = (&policy.spec.pod_selector).into();
    selector.is_none_or(|selector| matches(selector, &pod.labels))
}

fn has_port(ports: &[NetworkPolicyPort], backend: &Backend) -> bool {
    let is_match = |rule: &NetworkPolicyPort| match &rule.port {
        _ if rule.protocol.as_deref() != Some("UDP") => false,
        None => true,
        Some(IntOrString::Int(first)) => {
            (*first..=rule.end_port.unwrap_or(*first)).contains(&backend.port.into())
        }
        Some(IntOrString::String(name)) => backend.end.pod.is_some_and(|pod| {
            pod.udp_ports.iter().any(|it| it.name == *name && it.number == backend.port)
        }),
    };
    ports.is_empty() || ports.iter().any(is_match)
}

/// Nothing, if any part cannot be read.
fn sources(block: &IPBlock) -> Sources {
    let parse = |texts: &[String]| {
        texts.iter().map(|text| text.parse::<IpNet>().ok()).collect::<Option<Vec<_>>>()
    };
    let both = parse(std::slice::from_ref(&block.cidr))
        .zip(parse(block.except.as_deref().unwrap_or_default()));
    both.map(|(within, except)| Sources::of(&within).without(&Sources::of(&except)))
        .unwrap_or_default()
}
