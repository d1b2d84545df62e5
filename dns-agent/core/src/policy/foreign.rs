//! Which pods the policies of other kinds than NetworkPolicy could select, and to what effect.

use std::sync::{Arc, LazyLock};

use super::{
    evaluation::{Client, Policies},
    tally::{Tally, fingerprint},
};
use crate::model::{
    Candidate, Effect, ForeignPolicy, Labels, Object, Pod, Predicate, Scope, WatchKind,
};

/// What a policy may be if only its name is known.
static UNKNOWN_POLICY: [Scope; 1] = [Scope {
    pods: Predicate::Unknown,
    egress: Effect::ReadsNames,
    ingress: Effect::MayDeny,
    network_sets: None,
}];
static NO_LABELS: LazyLock<Labels> = LazyLock::new(Labels::default);

/// For each kind, its policies in one namespace, in the order of their keys.
pub type ForeignLists = Vec<Vec<Object>>;

impl Policies<'_> {
    /// The empty namespace has those that are cluster-wide.
    pub(super) fn foreign(&self, namespace: &str) -> ForeignLists {
        let list = |kind| self.store.objects_in(kind, namespace).cloned().collect();
        WatchKind::foreign_policies().map(list).collect()
    }

    /// The network sets that list domains, and the stand-ins for sets that might.
    pub(super) fn domain_sets(&self) -> impl Iterator<Item = &Object> {
        let kinds = ForeignPolicy::NETWORK_SETS.into_iter().map(WatchKind::Foreign);
        kinds.flat_map(|kind| self.store.objects(kind))
    }

    /// Counts a policy for clients that share a namespace, or with a `step` of -1 takes it out again.
    /// `sets` are the same both times.
    pub(super) fn count_foreign(
        &self,
        policy: &Object,
        step: i32,
        clients: &mut [&mut Client],
        sets: &[DomainSetView],
    ) {
        let Some(first) = clients.first() else { return };
        let namespace_labels = self.store.namespace_labels(&first.pod.key.namespace);
        let scopes = scopes_of(policy);
        let mut effects = vec![None; scopes.len()];
        for client in clients {
            let pod = candidate(&client.pod, namespace_labels);
            let selecting = scopes
                .iter()
                .zip(&mut effects)
                .filter(|(scope, _)| scope.egress != Effect::None && scope.pods.could_match(pod));
            let effect = selecting
                .map(|(scope, known)| *known.get_or_insert_with(|| egress_effect(scope, sets)))
                .max();
            client.tally.add(tally_of(policy, effect.unwrap_or_default()), step);
        }
    }

    pub(super) fn view_of(&self, set: &Object) -> DomainSetView {
        let namespace_labels = self.store.namespace_labels(&set.key().namespace).cloned();
        DomainSetView { set: set.clone(), namespace_labels }
    }

    /// Those that could select one of these pods for ingress. With no pods, their labels are unknown.
    pub(super) fn foreign_ingress_tally(&self, dns_pods: &[Arc<Pod>]) -> Tally {
        let namespace = self.backends.namespace.as_str();
        let namespace_labels = self.store.namespace_labels(namespace);
        let mut pods = Vec::from_iter(dns_pods.iter().map(|pod| candidate(pod, namespace_labels)));
        if pods.is_empty() {
            let namespace = Some(namespace);
            pods.push(Candidate { namespace, namespace_labels, ..Candidate::default() });
        }
        let mut tally = Tally::default();
        for policy in ["", namespace].iter().flat_map(|own| self.foreign(own)).flatten() {
            let selecting = scopes_of(&policy).iter().filter(|scope| {
                scope.ingress != Effect::None && pods.iter().any(|pod| scope.pods.could_match(*pod))
            });
            // No engine reads names at the server's end.
            let effect = selecting.map(|scope| scope.ingress.min(Effect::MayDeny)).max();
            tally.add(tally_of(&policy, effect.unwrap_or_default()), 1);
        }
        tally
    }
}

/// A network set, with all that a selector can read of it.
#[derive(Debug, PartialEq)]
pub struct DomainSetView {
    set: Object,
    namespace_labels: Option<Labels>,
}

impl DomainSetView {
    fn candidate(&self) -> Candidate<'_> {
        let namespace = self.set.key().namespace.as_str();
        let (labels, is_anywhere) = match &self.set {
            Object::DomainSet(set) => (Some(&set.labels), false),
            other => (None, namespace.is_empty() && other.key().name.is_empty()),
        };
        let is_global = namespace.is_empty() && !is_anywhere;
        Candidate {
            namespace: (!is_anywhere).then_some(namespace),
            labels,
            namespace_labels: self.namespace_labels.as_ref().or(is_global.then(|| &*NO_LABELS)),
            service_account: None,
        }
    }
}

/// Counts every policy for egress, whomever it selects.
pub fn tally_of_all(policies: &ForeignLists, sets: &[DomainSetView]) -> Tally {
    let mut tally = Tally::default();
    for policy in policies.iter().flatten() {
        let effect = scopes_of(policy).iter().map(|scope| egress_effect(scope, sets)).max();
        tally.add(tally_of(policy, effect.unwrap_or_default()), 1);
    }
    tally
}

fn candidate<'a>(pod: &'a Pod, namespace_labels: Option<&'a Labels>) -> Candidate<'a> {
    Candidate {
        namespace: Some(&pod.key.namespace),
        labels: Some(&pod.labels),
        namespace_labels,
        service_account: pod.service_account.as_deref(),
    }
}

fn scopes_of(policy: &Object) -> &[Scope] {
    if let Object::Foreign(outline) = policy { &outline.scopes } else { &UNKNOWN_POLICY }
}

fn egress_effect(scope: &Scope, sets: &[DomainSetView]) -> Effect {
    let lists_names =
        |wanted: &Predicate| sets.iter().any(|set| wanted.could_match(set.candidate()));
    if scope.network_sets.as_deref().is_some_and(lists_names) {
        Effect::ReadsNames
    } else {
        scope.egress
    }
}

fn tally_of(policy: &Object, effect: Effect) -> Tally {
    if effect == Effect::None {
        return Tally::default();
    }
    let checksum = if let Object::Foreign(outline) = policy { outline.checksum } else { 0 };
    let revision = fingerprint((policy.key(), checksum));
    Tally {
        revision,
        denial_revision: if effect >= Effect::MayDeny { revision } else { 0 },
        name_readers: (effect == Effect::ReadsNames).into(),
    }
}
