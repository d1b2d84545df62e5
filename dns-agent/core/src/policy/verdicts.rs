//! The verdict on each of the node's pods, brought up to date at the cost of what has changed.
//!
//! A new or edited policy is matched against the pods of its namespace, and a new or edited pod
//! against the policies that could apply to it. Only a change to the backends repeats everything.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    backends::Backends,
    evaluation::{Client, Policies, PolicyObstacle},
};
use crate::{
    ip_set::IpSet,
    model::{Key, Object, Pod, WatchKind},
};

type Verdict = Result<(), PolicyObstacle>;

/// A namespace with pods on this node. Its lists are in the order of their keys.
#[derive(Debug)]
struct NamespaceVerdicts {
    object: Option<Object>,
    egress: Vec<Object>,
    clients: Vec<Client>,
    verdicts: Vec<Verdict>,
}

/// It keeps what it was computed from, and finds the changes by comparing that with the store.
#[derive(Debug, Default)]
pub struct Verdicts {
    backends: Backends,
    ingress: Vec<Object>,
    namespaces: BTreeMap<String, NamespaceVerdicts>,
    can_admit_sources: bool,
    admitted_sources: IpSet,
    /// How often the last update matched a policy against a pod.
    pub matches: usize,
}

impl Verdicts {
    /// In the order of their keys.
    pub fn pods(&self) -> impl Iterator<Item = (&Arc<Pod>, Verdict)> {
        let pairs = self.namespaces.values().flat_map(|own| own.clients.iter().zip(&own.verdicts));
        pairs.map(|(client, verdict)| (&client.pod, *verdict))
    }

    /// As `Policies::admitted_sources`.
    pub fn admitted_sources(&self) -> &IpSet {
        &self.admitted_sources
    }

    pub fn updated(&self, policies: &Policies) -> Self {
        let has_same_backends = self.backends == policies.backends;
        let ingress_edits = edits(&self.ingress, &policies.ingress);
        let can_admit_sources = policies.can_admit_sources();
        let admits_the_same = has_same_backends
            && ingress_edits.is_empty()
            && can_admit_sources == self.can_admit_sources;
        let mut new = Self {
            backends: policies.backends.clone(),
            ingress: policies.ingress.clone(),
            namespaces: BTreeMap::new(),
            can_admit_sources,
            admitted_sources: match admits_the_same {
                true => self.admitted_sources.clone(),
                false => policies.admitted_sources(),
            },
            matches: 0,
        };
        let pods = Vec::from_iter(policies.store.pods(WatchKind::Pods));
        for pods in pods.chunk_by(|one, other| one.key.namespace == other.key.namespace) {
            let old = self.namespaces.get(&pods[0].key.namespace).filter(|_| has_same_backends);
            new.add_namespace(policies, pods, old, &ingress_edits);
        }
        new
    }

    fn add_namespace(
        &mut self,
        policies: &Policies,
        pods: &[&Arc<Pod>],
        old: Option<&NamespaceVerdicts>,
        ingress_edits: &[(&Object, i32)],
    ) {
        let name = &pods[0].key.namespace;
        let object = policies.store.get(WatchKind::Namespaces, &Key::new("", name)).cloned();
        let egress = policies.egress(name);
        let old = old.filter(|old| old.object == object);
        let mut clients = Vec::from_iter(pods.iter().map(|&pod| Client::new(pod.clone())));
        let [mut counted, mut fresh] = [Vec::new(), Vec::new()];
        for client in &mut clients {
            match old.and_then(|old| old.client(&client.pod)) {
                Some(known) => {
                    client.clone_from(known);
                    counted.push(client);
                }
                None => fresh.push(client),
            }
        }
        let egress_edits = old.map(|old| edits(&old.egress, &egress)).unwrap_or_default();
        for (clients, egress, ingress) in [
            (&mut counted, &egress_edits[..], ingress_edits),
            (&mut fresh, &edits(&[], &egress), &edits(&[], &policies.ingress)),
        ] {
            egress.iter().for_each(|&(policy, step)| policies.count_egress(policy, step, clients));
            ingress
                .iter()
                .for_each(|&(policy, step)| policies.count_ingress(policy, step, clients));
            self.matches += clients.len() * (egress.len() + ingress.len());
        }
        let evaluable = policies.check_evaluable(name);
        let verdicts =
            clients.iter().map(|own| evaluable.and_then(|()| policies.verdict(own))).collect();
        self.namespaces
            .insert(name.clone(), NamespaceVerdicts { object, egress, clients, verdicts });
    }
}

impl NamespaceVerdicts {
    /// `None` if the pod is new, or has been edited.
    fn client(&self, pod: &Arc<Pod>) -> Option<&Client> {
        let at = self.clients.binary_search_by(|client| client.pod.key.cmp(&pod.key)).ok()?;
        Some(&self.clients[at]).filter(|client| client.pod == *pod)
    }
}

/// The policies to take out, with -1, and to count, with 1.
fn edits<'a>(old: &'a [Object], new: &'a [Object]) -> Vec<(&'a Object, i32)> {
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
