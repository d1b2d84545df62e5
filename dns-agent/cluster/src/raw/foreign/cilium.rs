//! CiliumNetworkPolicy and CiliumClusterwideNetworkPolicy.

use reflex_core::model::{Effect, Field, LabelSelector, Predicate, Scope, Test};
use serde::{Deserialize, de::IgnoredAny};

use super::common::{effect, has_any, strongest};

/// By default Cilium leaves labels that start like this out of a pod's identity.
const IGNORED_LABELS: [&str; 7] = [
    "annotation",
    "controller-",
    "etcd_node",
    "io.kubernetes",
    "k8s.io",
    "kubernetes.io",
    "pod-template-",
];

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rule {
    endpoint_selector: Option<LabelSelector>,
    node_selector: Option<IgnoredAny>,
    egress: Option<Vec<EgressRule>>,
    egress_deny: Option<Vec<IgnoredAny>>,
    ingress: Option<Vec<IgnoredAny>>,
    ingress_deny: Option<Vec<IgnoredAny>>,
    enable_default_deny: Option<DefaultDeny>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct DefaultDeny {
    egress: Option<bool>,
    ingress: Option<bool>,
}

#[derive(Deserialize)]
struct EgressRule {
    #[serde(rename = "toFQDNs")]
    names: Option<Vec<IgnoredAny>>,
    #[serde(rename = "toPorts")]
    ports: Option<Vec<PortRule>>,
}

#[derive(Deserialize)]
struct PortRule {
    rules: Option<ProxyRules>,
}

#[derive(Deserialize)]
struct ProxyRules {
    dns: Option<IgnoredAny>,
}

impl EgressRule {
    fn reads_names(&self) -> bool {
        let mut proxied = self.ports.iter().flatten().filter_map(|port| port.rules.as_ref());
        has_any(&self.names) || proxied.any(|rules| rules.dns.is_some())
    }
}

impl Rule {
    /// `None` for a rule that selects nodes, unless it reads their names.
    pub fn scope(&self, is_namespaced: bool) -> Option<Scope> {
        let pods = match &self.endpoint_selector {
            Some(selector) => selector.to_predicate(|key, test| has(key, test, is_namespaced)),
            None if self.node_selector.is_some() => self
                .egress
                .iter()
                .flatten()
                .any(EgressRule::reads_names)
                .then_some(Predicate::NEVER)?,
            None => Predicate::Unknown,
        };
        let isolates = self.enable_default_deny.unwrap_or_default();
        let effect_of = |allow: Effect, deny, isolates: Option<bool>| {
            let is_isolating = isolates.unwrap_or(allow != Effect::None);
            if has_any(deny) || is_isolating { allow.max(Effect::MayDeny) } else { allow }
        };
        let egress = strongest(&self.egress, |rule| effect(rule.reads_names(), false));
        let ingress = strongest(&self.ingress, |_| Effect::Allows);
        Some(Scope::new(
            pods,
            effect_of(egress, &self.egress_deny, isolates.egress),
            effect_of(ingress, &self.ingress_deny, isolates.ingress),
        ))
    }
}

/// A key may name the source of its label, and Cilium adds labels of its own.
fn has(key: &str, test: Test, is_namespaced: bool) -> Predicate {
    let key = match key.split_once(':') {
        None => key,
        Some(("k8s" | "any", key)) => key,
        // These are for nodes, Cilium's own endpoints, and pods whose labels it has yet to learn.
        Some(("reserved", _)) => return Predicate::NEVER,
        Some(_) => return Predicate::Unknown,
    };
    if let Some(key) = key.strip_prefix("io.cilium.k8s.namespace.labels.") {
        return Predicate::Has(Field::NamespaceLabel(key.into()), test);
    }
    let is_ignored = IGNORED_LABELS.iter().any(|start| key.starts_with(start))
        || key.contains(".kubernetes.io") && !key.starts_with("app.kubernetes.io");
    match key {
        // Cilium puts the policy's own namespace in the place of any other.
        "io.kubernetes.pod.namespace" if is_namespaced => Predicate::Unknown,
        "io.kubernetes.pod.namespace" => Predicate::Has(Field::Namespace, test),
        "io.cilium.k8s.policy.serviceaccount" => Predicate::Has(Field::ServiceAccount, test),
        _ if key.starts_with("io.cilium.") => Predicate::Unknown,
        _ => {
            let on_pod = Predicate::Has(Field::Label(key.into()), test);
            if is_ignored { Predicate::all([on_pod, Predicate::Unknown]) } else { on_pod }
        }
    }
}
