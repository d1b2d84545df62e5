//! What the zone holds, as the kernel's table, the audit and `explain` need to know it.

use std::{collections::BTreeSet, net::IpAddr};

use hickory_proto::rr::RecordType;

use super::index::{ALL_ENDPOINTS, Scope, Zone};
use crate::{
    model::{Object, ServiceKind, WatchKind},
    wire::{Name, Question},
};

/// The labels directly under the zone that CoreDNS knows.
const TOP_LABELS: [&str; 4] = ["svc", "pod", "dns", "dns-version"];
/// The SRV records of later ports reach the kernel when they are first asked for.
const PRELOADED_PORTS: usize = 8;
const DESCRIBED_SLICES: usize = 16;

/// A place in a walk through the zone's scopes.
pub struct ScopeCursor {
    services: usize,
    namespaces: usize,
    cluster_ips: usize,
}

impl Zone {
    /// A question for the audit. Successive values of `position` visit every Service, and one name
    /// that does not exist.
    pub fn sample(&self, position: usize) -> Option<Question> {
        let places = self.services.len() + 1;
        let Some((name, _)) = self.services.get_index(position % places) else {
            let absent = self.domain().under("reflex-audit.default.svc")?;
            return Some(Question::new(absent, RecordType::A));
        };
        let mut questions = self.preloaded_questions(&self.scope(name)?);
        Some(questions.swap_remove(position / places % questions.len()))
    }

    pub fn service_count(&self) -> usize {
        self.services.len()
    }

    pub fn scope_cursor(&self) -> ScopeCursor {
        ScopeCursor {
            services: self.services.len(),
            namespaces: self.namespaces.len(),
            cluster_ips: self.cluster_ips.len(),
        }
    }

    /// Visits every scope that has existed since the cursor was made, with reverse names last. The
    /// zone may change meanwhile: the walk goes backwards, and a removal moves only the last entry.
    pub fn next_scope(&self, cursor: &mut ScopeCursor) -> Option<Scope> {
        fn step(left: &mut usize, len: usize) -> Option<usize> {
            *left = (*left).min(len).checked_sub(1)?;
            Some(*left)
        }
        let name = if let Some(at) = step(&mut cursor.services, self.services.len()) {
            self.services.get_index(at)?.0
        } else if let Some(at) = step(&mut cursor.namespaces, self.namespaces.len()) {
            self.namespaces.get_index(at)?.0
        } else {
            let at = step(&mut cursor.cluster_ips, self.cluster_ips.len())?;
            return Some(Name::reverse_of(*self.cluster_ips.get_index(at)?.0));
        };
        // The root has no records, and so serves in place of a name that is too long.
        Some(self.scope(name).unwrap_or_default())
    }

    /// The API objects that decide a scope's answers, or the one that is missing.
    pub fn objects_behind(&self, scope: &Scope) -> Vec<String> {
        let front = self.owner_of(scope).or(scope.within(self.domain())).unwrap_or_default();
        let front = front
            .strip_prefix(ALL_ENDPOINTS)
            .filter(|it| self.services.contains_key(*it))
            .unwrap_or(front);
        match (self.services.get(front), &Vec::from_iter(front.split_terminator('.'))[..]) {
            (Some(service), _) => {
                let mut slices = self.endpoints.of_service(front);
                let first =
                    BTreeSet::from_iter(slices.by_ref().take(DESCRIBED_SLICES).map(describe));
                let more = slices.next().map(|_| "more EndpointSlices".to_owned());
                [describe(service)].into_iter().chain(first).chain(more).collect()
            }
            (_, [_, namespace, _]) if self.has_gap(WatchKind::Services, namespace) => {
                vec![format!("some Services in {namespace} are not stored")]
            }
            (_, [name, namespace, _]) => vec![format!("no Service {namespace}/{name}")],
            (_, [name, _]) if self.is_present(scope) => vec![format!("Namespace {name}")],
            (_, [name, _]) => vec![format!("no Namespace {name}")],
            _ => Vec::new(),
        }
    }

    /// The names of the Services of the type ExternalName.
    pub fn external_names(&self) -> impl Iterator<Item = Name> {
        self.services.iter().filter_map(|(front, object)| {
            let Object::Service(service) = object else { return None };
            matches!(service.kind, ServiceKind::ExternalName(_)).then(|| self.scope(front))?
        })
    }

    /// The names that exist whatever the cluster holds.
    pub fn fixed_names(&self) -> impl Iterator<Item = Name> {
        TOP_LABELS.into_iter().filter_map(|label| self.domain().under(label))
    }

    /// Whether this is a Service, a namespace or a fixed name, so that the kernel must not deny
    /// names under it.
    pub fn is_present(&self, scope: &Scope) -> bool {
        scope.within(self.domain()).is_some_and(|front| {
            self.services.contains_key(front)
                || self.namespaces.contains_key(front)
                || front.strip_suffix('.').is_some_and(|label| TOP_LABELS.contains(&label))
        })
    }

    /// The Service whose cluster IP has this reverse name.
    pub(super) fn owner_of(&self, reverse: &Name) -> Option<&str> {
        self.cluster_ips.get(&spelled_address(reverse)?).map(|service| &**service)
    }

    /// The questions of a scope that are loaded into the kernel ahead of any query.
    pub fn preloaded_questions(&self, scope: &Scope) -> Vec<Question> {
        let ask = |qtype| Question::new(scope.clone(), qtype);
        if self.owner_of(scope).is_some() {
            return vec![ask(RecordType::PTR)];
        }
        let front = scope.within(self.domain()).unwrap_or_default();
        let ports = match self.services.get(front) {
            Some(Object::Service(service))
                if !matches!(service.kind, ServiceKind::ExternalName(_)) =>
            {
                &service.ports[..]
            }
            None if !self.namespaces.contains_key(front) => return Vec::new(),
            _ => &[],
        };
        let mut questions = vec![ask(RecordType::A), ask(RecordType::AAAA)];
        for port in ports.iter().take(PRELOADED_PORTS).filter(|port| !port.name.is_empty()) {
            let name = scope.under(&format!("_{}._{}", port.name, port.protocol));
            questions.extend(name.map(|name| Question::new(name, RecordType::SRV)));
        }
        questions
    }
}

/// The address of which this is the reverse name, in its one usual spelling.
pub(super) fn spelled_address(reverse: &Name) -> Option<IpAddr> {
    let reverse = Some(reverse).filter(|name| name.is_reverse())?;
    let address = reverse.to_wire().parse_arpa_name().ok()?.addr();
    (Name::reverse_of(address) == *reverse).then_some(address)
}

fn describe(object: &Object) -> String {
    match object {
        Object::Service(service) => {
            let kind = match service.kind {
                ServiceKind::ClusterIp(_) => "",
                ServiceKind::Headless { .. } => ", headless",
                ServiceKind::ExternalName(_) => ", an ExternalName",
            };
            format!("Service {}{kind}", service.key)
        }
        Object::Slice(slice) => {
            format!("EndpointSlice {}, {} ready", slice.key, slice.endpoints.len())
        }
        Object::StandIn(stand_in) => stand_in.to_string(),
        other => other.key().to_string(),
    }
}
