//! What the zone holds, as the kernel's table, the audit and `explain` need to know it.

use hickory_proto::rr::RecordType;

use super::index::{Scope, Zone};
use crate::{
    model::ServiceKind,
    wire::{Name, Question},
};

/// The labels directly under the zone that CoreDNS knows.
const TOP_LABELS: [&str; 4] = ["svc", "pod", "dns", "dns-version"];

impl Zone {
    /// A question for the audit. Successive values of `position` visit every Service, and one name
    /// that does not exist.
    pub fn sample(&self, position: usize) -> Option<Question> {
        let Some(scope) = self.services.keys().nth(position % (self.services.len() + 1)) else {
            let absent = self.domain().under("reflex-audit.default.svc")?;
            return Some(Question::new(absent, RecordType::A));
        };
        let mut questions = self.preloaded_questions(scope);
        Some(questions.swap_remove(position / (self.services.len() + 1) % questions.len()))
    }

    pub fn service_count(&self) -> usize {
        self.services.len()
    }

    /// The API objects that decide a scope's answers, or the one that is missing.
    pub fn objects_behind(&self, scope: &Scope) -> Vec<String> {
        let scope = self.cluster_ips.get(scope).unwrap_or(scope);
        let front = scope.within(self.domain()).unwrap_or_default();
        match (self.services.get(scope), &Vec::from_iter(front.split_terminator('.'))[..]) {
            (Some(service), _) => {
                let kind = match service.kind {
                    ServiceKind::ClusterIp(_) => "",
                    ServiceKind::Headless { .. } => ", headless",
                    ServiceKind::ExternalName(_) => ", an ExternalName",
                };
                let slices = self.slices.get(scope).into_iter().flatten().map(|slice| {
                    format!("EndpointSlice {}, {} ready", slice.key, slice.endpoints.len())
                });
                [format!("Service {}{kind}", service.key)].into_iter().chain(slices).collect()
            }
            (_, [name, namespace, _]) => vec![format!("no Service {namespace}/{name}")],
            (_, [name, _]) if self.is_present(scope) => vec![format!("Namespace {name}")],
            (_, [name, _]) => vec![format!("no Namespace {name}")],
            _ => Vec::new(),
        }
    }

    /// The names that exist whatever the cluster holds.
    pub fn fixed_names(&self) -> impl Iterator<Item = Name> {
        TOP_LABELS.into_iter().filter_map(|label| self.domain().under(label))
    }

    /// Whether this Service or namespace exists, so that the kernel must not deny names under it.
    pub fn is_present(&self, scope: &Scope) -> bool {
        self.services.contains_key(scope) || self.namespaces.contains_key(scope)
    }

    /// The questions of a scope that are loaded into the kernel ahead of any query.
    pub fn preloaded_questions(&self, scope: &Scope) -> Vec<Question> {
        let ask = |qtype| Question::new(scope.clone(), qtype);
        if self.cluster_ips.contains_key(scope) {
            return vec![ask(RecordType::PTR)];
        }
        if !self.is_present(scope) {
            return Vec::new();
        }
        let mut questions = vec![ask(RecordType::A), ask(RecordType::AAAA)];
        let service = self.services.get(scope);
        let service =
            service.filter(|service| !matches!(service.kind, ServiceKind::ExternalName(_)));
        for port in
            service.iter().flat_map(|service| &service.ports).filter(|port| !port.name.is_empty())
        {
            let name = scope.under(&format!("_{}._{}", port.name, port.protocol));
            questions.extend(name.map(|name| Question::new(name, RecordType::SRV)));
        }
        questions
    }
}
