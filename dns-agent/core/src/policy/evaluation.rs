//! Counts the policies that isolate a client and that allow it, and gives a verdict on those counts.
//!
//! Rules only ever allow, so each policy is counted on its own, and can be taken out again.

use std::sync::{Arc, LazyLock};

use super::{
    backends::{Backends, Destination, Party, addresses},
    tally::{Tally, fingerprint},
};
use crate::{
    dns_service::DnsService,
    ip_set::IpSet,
    model::{
        Key, Object, Pod, Store, WatchKind,
        network_policy::{PolicyRule, PolicySpec},
    },
};

/// What a policy may be if nothing is known of it: it isolates every pod, and allows nothing.
static UNKNOWN_POLICY: LazyLock<PolicySpec> = LazyLock::new(|| PolicySpec {
    policy_types: Some(vec!["Ingress".to_owned(), "Egress".to_owned()]),
    ..PolicySpec::default()
});

/// Why policy might deny a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum PolicyObstacle {
    /// Some policies have not been read, or the agent may not read them.
    Unread,
    /// A policy of a kind that Reflex does not evaluate could apply.
    ForeignKind,
    Egress,
    Ingress,
    /// A policy that has to see each query could select it.
    ReadsNames,
}

/// A pod, and the policies that have been counted for it.
#[derive(Clone, Debug)]
pub(super) struct Client {
    pub pod: Arc<Pod>,
    /// How many isolate it for egress.
    isolating: i32,
    /// For each destination, how many let its queries out, and how many let them in there. These
    /// are only as long as they need to be.
    egress: Vec<i32>,
    ingress: Vec<i32>,
    /// The policies of any kind that could select it for egress.
    pub tally: Tally,
    /// The fingerprint of its labels.
    pub labels: u64,
}

impl Client {
    pub fn new(pod: Arc<Pod>) -> Self {
        Self {
            pod,
            isolating: 0,
            egress: Vec::new(),
            ingress: Vec::new(),
            tally: Tally::default(),
            labels: 0,
        }
    }
}

pub struct Policies<'a> {
    pub(super) store: &'a Store,
    pub(super) backends: Backends,
    /// The policies that may isolate a backend.
    pub(super) ingress: Vec<Object>,
    /// For each destination, whether one of those may.
    is_isolated: Vec<bool>,
    pub(super) assumes_allowed: bool,
}

impl<'a> Policies<'a> {
    /// With `assumes_allowed`, kinds of policy that cannot be evaluated are taken to allow DNS.
    pub fn new(store: &'a Store, dns: &DnsService, assumes_allowed: bool) -> Self {
        let backends = Backends::of(store, dns);
        let destinations = || backends.destinations.iter();
        let mut ingress = policies_for(store, &backends.namespace, "Ingress");
        ingress.retain(|policy| destinations().any(|to| may_isolate(policy, to)));
        let is_isolated =
            destinations().map(|to| ingress.iter().any(|policy| may_isolate(policy, to))).collect();
        Self { store, backends, ingress, is_isolated, assumes_allowed }
    }

    /// The fallback rule, for one pod and from scratch. It succeeds if the pod may reach every
    /// backend, since the agent may ask any of them.
    pub fn check(&self, pod: &Pod) -> Result<(), PolicyObstacle> {
        let namespace = &pod.key.namespace;
        let mut client = Client::new(pod.clone().into());
        for policy in &self.egress(namespace) {
            self.count_egress(policy, 1, &mut [&mut client]);
        }
        self.ingress.iter().for_each(|policy| self.count_ingress(policy, 1, &mut [&mut client]));
        self.check_evaluable(namespace).and_then(|()| self.verdict(&client, false))
    }

    /// The policies that may isolate a namespace's pods for egress, in the order of their keys.
    pub(super) fn egress(&self, namespace: &str) -> Vec<Object> {
        policies_for(self.store, namespace, "Egress")
    }

    /// Counts a policy for clients in its namespace, or with a `step` of -1 takes it out again.
    pub(super) fn count_egress(&self, policy: &Object, step: i32, clients: &mut [&mut Client]) {
        let spec = spec_of(policy);
        let allows = |to: &Destination| {
            spec.egress.iter().flatten().any(|rule| {
                to.has_port(rule)
                    && self.backends.has_peer(rule, &policy.key().namespace, to.backend())
            })
        };
        let (mut allowed, mut tally) = (None, None);
        for client in clients.iter_mut().filter(|client| selects(spec, &client.pod)) {
            client.isolating += step;
            client.tally.add(*tally.get_or_insert_with(|| tally_of(policy)), step);
            let allowed = allowed.get_or_insert_with(|| {
                let destinations = self.backends.destinations.iter().enumerate();
                Vec::from_iter(destinations.filter(|(_, to)| allows(to)).map(|(at, _)| at))
            });
            allowed.iter().for_each(|&at| add(&mut client.egress, at, step));
        }
    }

    /// As `count_egress`, for a policy of the backends and clients that share a namespace.
    pub(super) fn count_ingress(&self, policy: &Object, step: i32, clients: &mut [&mut Client]) {
        let Some(first) = clients.first() else { return };
        let namespace_labels = self.store.namespace_labels(&first.pod.key.namespace);
        for (at, to) in self.backends.destinations.iter().enumerate() {
            let rules = Vec::from_iter(ingress_rules(policy, to));
            for client in clients.iter_mut() {
                let address = to.source_in(&client.pod).or(client.pod.addresses.first().copied());
                let from = Party { address, pod: Some(&client.pod), namespace_labels };
                if rules
                    .iter()
                    .any(|rule| self.backends.has_peer(rule, &self.backends.namespace, from))
                {
                    add(&mut client.ingress, at, step);
                }
            }
        }
    }

    /// A backend of another family is skipped if the pod has one of its own family. Otherwise it
    /// counts, because the agent would ask it on the pod's behalf.
    pub(super) fn verdict(&self, client: &Client, over_tcp: bool) -> Result<(), PolicyObstacle> {
        let destinations = &self.backends.destinations;
        let has_family = |to: &Destination| to.source_in(&client.pod).is_some();
        let has_own_family = destinations.iter().any(has_family);
        for (at, to) in destinations.iter().enumerate() {
            let is_denied_by = |allowing: &[i32]| allowing.get(at).is_none_or(|&count| count == 0);
            if to.is_tcp != over_tcp || has_own_family && !has_family(to) {
                continue;
            } else if client.isolating > 0 && is_denied_by(&client.egress) {
                return Err(PolicyObstacle::Egress);
            } else if self.is_isolated[at] && is_denied_by(&client.ingress) {
                return Err(PolicyObstacle::Ingress);
            }
        }
        Ok(())
    }

    /// The addresses beyond this node that every backend admits. Only rules that name addresses
    /// count, because the agent does not watch other nodes' pods.
    pub fn admitted_sources(&self) -> IpSet {
        let mut admitted = if self.can_admit_sources() { IpSet::all() } else { IpSet::default() };
        let destinations = self.backends.destinations.iter().zip(&self.is_isolated);
        for (to, _) in destinations.filter(|(to, is_isolated)| **is_isolated && !to.is_tcp) {
            let mut networks = Vec::new();
            for rule in self.ingress.iter().flat_map(|policy| ingress_rules(policy, to)) {
                if rule.peers().is_empty() {
                    networks.extend(IpSet::all().networks());
                } else if self.backends.blocks_match_pods {
                    for block in rule.peers().iter().filter_map(|peer| peer.ip_block.as_ref()) {
                        networks.extend(addresses(block).networks());
                    }
                }
            }
            admitted = admitted.intersection(&IpSet::of(&networks));
        }
        admitted
    }

    pub(super) fn can_admit_sources(&self) -> bool {
        self.check_evaluable("").is_ok()
    }

    pub(super) fn may_isolate_backends(&self) -> bool {
        self.is_isolated.contains(&true)
    }

    /// Fails if a policy that cannot be evaluated could apply to a client in this namespace.
    fn check_evaluable(&self, namespace: &str) -> Result<(), PolicyObstacle> {
        if self.has_unread() {
            Err(PolicyObstacle::Unread)
        } else if self.has_foreign_policy(namespace) {
            Err(PolicyObstacle::ForeignKind)
        } else {
            Ok(())
        }
    }

    pub(super) fn has_unread(&self) -> bool {
        let is_unread = |kind: WatchKind| match kind {
            WatchKind::Foreign(policy) if policy.is_later_addition() => {
                !self.store.is_settled(kind)
            }
            WatchKind::Policies | WatchKind::Namespaces | WatchKind::Foreign(_) => {
                !self.store.has_listed(kind)
            }
            _ => false,
        };
        let lacks_groups = self.store.get(WatchKind::ApiGroups, &Key::default()).is_some();
        !self.assumes_allowed && (lacks_groups || WatchKind::all().any(is_unread))
    }

    /// Whether one is cluster-wide, or is in this namespace or in that of the backends.
    pub(super) fn has_foreign_policy(&self, namespace: &str) -> bool {
        let could_apply = |kind| {
            let has_any = |namespace| self.store.objects_in(kind, namespace).next().is_some();
            ["", &self.backends.namespace, namespace].into_iter().any(has_any)
        };
        !self.assumes_allowed && WatchKind::foreign_policies().any(could_apply)
    }

    /// The policies of any kind that could select the DNS pods for ingress. With no pods, their
    /// labels are unknown.
    pub(super) fn backends_tally(&self, dns_pods: &[Arc<Pod>]) -> Tally {
        let mut tally = self.foreign_ingress_tally(dns_pods);
        for policy in &policies_for(self.store, &self.backends.namespace, "Ingress") {
            if dns_pods.is_empty() || dns_pods.iter().any(|pod| selects(spec_of(policy), pod)) {
                tally.add(tally_of(policy), 1);
            }
        }
        tally
    }
}

fn tally_of(policy: &Object) -> Tally {
    Tally { revision: fingerprint((policy.key(), spec_of(policy))), ..Tally::default() }
}

fn add(counts: &mut Vec<i32>, at: usize, step: i32) {
    counts.resize(counts.len().max(at + 1), 0);
    counts[at] += step;
}

/// A stand-in without a namespace may be for policies in any.
fn policies_for(store: &Store, namespace: &str, direction: &str) -> Vec<Object> {
    let all =
        ["", namespace].into_iter().flat_map(|own| store.objects_in(WatchKind::Policies, own));
    all.filter(|policy| spec_of(policy).isolates(direction)).cloned().collect()
}

fn spec_of(policy: &Object) -> &PolicySpec {
    match policy {
        Object::Policy(policy) => &policy.spec,
        Object::StandIn(stand_in) => stand_in.policy.as_deref().unwrap_or(&UNKNOWN_POLICY),
        _ => &UNKNOWN_POLICY,
    }
}

fn selects(spec: &PolicySpec, pod: &Pod) -> bool {
    spec.pod_selector.as_ref().is_none_or(|selector| selector.matches(&pod.labels))
}

/// The labels of a backend that is not a known pod are unknown, so any policy might isolate it.
fn may_isolate(policy: &Object, to: &Destination) -> bool {
    to.pod.as_ref().is_none_or(|pod| selects(spec_of(policy), pod))
}

/// The rules that are sure to apply to a backend's port. None is, unless the backend is a known pod.
fn ingress_rules<'a>(
    policy: &'a Object,
    to: &'a Destination,
) -> impl Iterator<Item = &'a PolicyRule> {
    let rules =
        spec_of(policy).ingress.as_ref().filter(|_| to.pod.is_some() && may_isolate(policy, to));
    rules.into_iter().flatten().filter(|rule| to.has_port(rule))
}
