//! The verdict on each of the node's pods, brought up to date at the cost of what has changed.
//!
//! A new or edited policy is matched against the pods of its namespace, and a new or edited pod
//! against the policies that could apply to it. Only a change to the backends, or to the network
//! sets that list domains, repeats everything.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    backends::Backends,
    evaluation::{Client, Policies, PolicyObstacle},
    foreign::{DomainSetView, ForeignLists, tally_of_all},
    tally::{Tally, fingerprint},
};
use crate::{
    ip_set::IpSet,
    model::{Key, Object, Pod, WatchKind},
};

/// What the cluster's policies say about one pod.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PodVerdict {
    /// Why it is neither checked nor served. This is never `ForeignKind`.
    pub obstacle: Option<PolicyObstacle>,
    /// A policy that Reflex does not evaluate could apply, so the fallback rule does not serve it.
    pub has_foreign_policy: bool,
    /// No NetworkPolicy plainly lets it use TCP, so only a permit serves it there.
    pub needs_tcp_permit: bool,
    /// Changes with any policy that could apply to its DNS, and with its labels and its namespace's.
    /// Backends that come and go do not change it.
    pub revision: u64,
    /// The same, over only the policies that Reflex does not evaluate and that could deny it DNS.
    /// Without any it is 0, whatever the labels.
    pub denial_revision: u64,
}

/// A policy to take out, with -1, or to count, with 1.
type Edit<'a> = (&'a Object, i32);

/// What one update finds once for all namespaces.
struct Common<'a> {
    ingress_edits: Vec<Edit<'a>>,
    cluster_wide_edits: Vec<Edit<'a>>,
    cluster_wide: Vec<Edit<'a>>,
    domain_sets: &'a [DomainSetView],
    backends_tally: Tally,
    has_unread: bool,
}

/// A namespace with pods on this node. Its lists are in the order of their keys.
#[derive(Debug)]
struct NamespaceVerdicts {
    object: Option<Object>,
    egress: Vec<Object>,
    foreign: ForeignLists,
    clients: Vec<Client>,
    verdicts: Vec<PodVerdict>,
}

/// It keeps what it was computed from, and finds the changes by comparing that with the store.
#[derive(Debug, Default)]
pub struct Verdicts {
    backends: Backends,
    ingress: Vec<Object>,
    cluster_wide: ForeignLists,
    domain_sets: Vec<DomainSetView>,
    /// A DNS pod for each set of labels. They are remembered while there is none, so that an outage
    /// changes no revision.
    dns_pods: Vec<Arc<Pod>>,
    namespaces: BTreeMap<String, NamespaceVerdicts>,
    can_admit_sources: bool,
    admitted_sources: IpSet,
    /// For the node's own queries.
    pub node: PodVerdict,
    /// How often the last update matched a policy against a pod.
    pub matches: usize,
}

impl Verdicts {
    /// In the order of their keys.
    pub fn pods(&self) -> impl Iterator<Item = (&Arc<Pod>, PodVerdict)> {
        let pairs = self.namespaces.values().flat_map(|own| own.clients.iter().zip(&own.verdicts));
        pairs.map(|(client, verdict)| (&client.pod, *verdict))
    }

    /// As `Policies::admitted_sources`.
    pub fn admitted_sources(&self) -> &IpSet {
        &self.admitted_sources
    }

    pub fn updated(&self, policies: &Policies) -> Self {
        let has_same_backends = self.backends == policies.backends;
        let cluster_wide = policies.foreign("");
        let domain_sets = Vec::from_iter(policies.domain_sets().map(|set| policies.view_of(set)));
        let may_reuse = has_same_backends && self.domain_sets == domain_sets;
        let mut dns_pods = Vec::from_iter(policies.store.pods(WatchKind::DnsPods).cloned());
        dns_pods.dedup_by(|one, other| {
            (&one.labels, &one.service_account) == (&other.labels, &other.service_account)
        });
        if dns_pods.is_empty() {
            dns_pods.clone_from(&self.dns_pods);
        }
        let common = Common {
            ingress_edits: edits(&self.ingress, &policies.ingress),
            cluster_wide_edits: foreign_edits(&self.cluster_wide, &cluster_wide),
            cluster_wide: foreign_edits(&[], &cluster_wide),
            domain_sets: &domain_sets,
            backends_tally: policies.backends_tally(&dns_pods),
            has_unread: policies.has_unread(),
        };
        let can_admit_sources = policies.can_admit_sources();
        let admits_the_same = has_same_backends
            && common.ingress_edits.is_empty()
            && can_admit_sources == self.can_admit_sources;
        let mut new = Self {
            backends: policies.backends.clone(),
            ingress: policies.ingress.clone(),
            cluster_wide: Vec::new(),
            domain_sets: Vec::new(),
            dns_pods,
            namespaces: BTreeMap::new(),
            can_admit_sources,
            admitted_sources: match admits_the_same {
                true => self.admitted_sources.clone(),
                false => policies.admitted_sources(),
            },
            node: node_verdict(policies, &cluster_wide, &common),
            matches: 0,
        };
        let pods = Vec::from_iter(policies.store.pods(WatchKind::Pods));
        for pods in pods.chunk_by(|one, other| one.key.namespace == other.key.namespace) {
            let old = self.namespaces.get(pods[0].key.namespace.as_str()).filter(|_| may_reuse);
            new.add_namespace(policies, pods, old, &common);
        }
        Self { cluster_wide, domain_sets, ..new }
    }

    fn add_namespace(
        &mut self,
        policies: &Policies,
        pods: &[&Arc<Pod>],
        old: Option<&NamespaceVerdicts>,
        common: &Common,
    ) {
        let name = &pods[0].key.namespace;
        let object = policies.store.get(WatchKind::Namespaces, &Key::new("", name)).cloned();
        let egress = policies.egress(name);
        let foreign = policies.foreign(name);
        let old = old.filter(|old| old.object == object);
        let mut clients = Vec::from_iter(pods.iter().map(|&pod| Client::new(pod.clone())));
        let [mut counted, mut fresh] = [Vec::new(), Vec::new()];
        for client in &mut clients {
            match old.and_then(|old| old.client(&client.pod)) {
                Some(known) => {
                    client.clone_from(known);
                    counted.push(client);
                }
                None => {
                    client.labels = fingerprint(&client.pod.labels);
                    fresh.push(client);
                }
            }
        }
        let mut count = |clients: &mut [&mut Client],
                         [egress, ingress, own, wide]: [&[Edit]; 4]| {
            egress.iter().for_each(|&(policy, step)| policies.count_egress(policy, step, clients));
            ingress
                .iter()
                .for_each(|&(policy, step)| policies.count_ingress(policy, step, clients));
            for &(policy, step) in own.iter().chain(wide) {
                policies.count_foreign(policy, step, clients, common.domain_sets);
            }
            self.matches += clients.len() * (egress.len() + ingress.len() + own.len() + wide.len());
        };
        if let Some(old) = old {
            let (egress, own) =
                (edits(&old.egress, &egress), foreign_edits(&old.foreign, &foreign));
            count(&mut counted, [&egress, &common.ingress_edits, &own, &common.cluster_wide_edits]);
        }
        if !fresh.is_empty() {
            let (egress, ingress) = (edits(&[], &egress), edits(&[], &policies.ingress));
            count(
                &mut fresh,
                [&egress, &ingress, &foreign_edits(&[], &foreign), &common.cluster_wide],
            );
        }
        let verdicts = verdicts_in(name, policies, &clients, common);
        self.namespaces.insert(
            name.to_string(),
            NamespaceVerdicts { object, egress, foreign, clients, verdicts },
        );
    }
}

/// Nothing says which policies select the node, so any that is cluster-wide may. The backends' own
/// policies may not know the node as a peer.
fn node_verdict(policies: &Policies, cluster_wide: &ForeignLists, common: &Common) -> PodVerdict {
    let mut tally = common.backends_tally;
    tally.add(tally_of_all(cluster_wide, common.domain_sets), 1);
    let reads_names = tally.name_readers > 0 && !policies.assumes_allowed;
    PodVerdict {
        obstacle: (common.has_unread.then_some(PolicyObstacle::Unread))
            .or(reads_names.then_some(PolicyObstacle::ReadsNames)),
        has_foreign_policy: policies.has_foreign_policy("")
            || policies.may_isolate_backends() && !policies.assumes_allowed,
        needs_tcp_permit: false,
        revision: tally.revision,
        denial_revision: tally.denial_revision,
    }
}

fn verdicts_in(
    namespace: &str,
    policies: &Policies,
    clients: &[Client],
    common: &Common,
) -> Vec<PodVerdict> {
    let has_foreign_policy = policies.has_foreign_policy(namespace);
    let namespace_labels = fingerprint(policies.store.namespace_labels(namespace));
    let verdict = |client: &Client| {
        let mut tally = client.tally;
        tally.add(common.backends_tally, 1);
        let reads_names = tally.name_readers > 0 && !policies.assumes_allowed;
        let with_labels = |sum: u64| fingerprint((sum, client.labels, namespace_labels));
        PodVerdict {
            obstacle: (common.has_unread.then_some(PolicyObstacle::Unread))
                .or_else(|| policies.verdict(client, false).err())
                .or(reads_names.then_some(PolicyObstacle::ReadsNames)),
            has_foreign_policy,
            needs_tcp_permit: policies.verdict(client, true).is_err(),
            revision: with_labels(tally.revision),
            denial_revision: match tally.denial_revision {
                0 => 0,
                sum => with_labels(sum),
            },
        }
    };
    clients.iter().map(verdict).collect()
}

impl NamespaceVerdicts {
    /// `None` if the pod is new, or has been edited.
    fn client(&self, pod: &Arc<Pod>) -> Option<&Client> {
        let at = self.clients.binary_search_by(|client| client.pod.key.cmp(&pod.key)).ok()?;
        Some(&self.clients[at]).filter(|client| client.pod == *pod)
    }
}

fn foreign_edits<'a>(old: &'a [Vec<Object>], new: &'a [Vec<Object>]) -> Vec<Edit<'a>> {
    let old = |kind| old.get(kind).map(Vec::as_slice).unwrap_or_default();
    new.iter().enumerate().flat_map(|(kind, new)| edits(old(kind), new)).collect()
}

fn edits<'a>(old: &'a [Object], new: &'a [Object]) -> Vec<Edit<'a>> {
    if old == new {
        return Vec::new();
    }
    let only_in = |own: &'a [Object], other: &'a [Object], step| {
        let is_shared = move |policy: &Object| {
            other
                .binary_search_by_key(&policy.key(), Object::key)
                .is_ok_and(|at| other[at] == *policy)
        };
        own.iter().filter(move |policy| !is_shared(policy)).map(move |policy| (policy, step))
    };
    only_in(old, new, -1).chain(only_in(new, old, 1)).collect()
}
