//! The cluster's names. This file keeps the objects; `lookup` turns them into answers.

mod lookup;
mod records;

use std::{
    cell::OnceCell,
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use hickory_proto::rr::{Record, RecordType};
pub use lookup::{Certainty, Finding, Found};

use super::{
    objects::{self, Key, Object, Service, ServiceKind, Slice},
    store::Change,
};
use crate::wire::{Answer, Name, Question};

/// The labels directly under the zone that CoreDNS knows.
const TOP_LABELS: [&str; 4] = ["svc", "pod", "dns", "dns-version"];

/// Which EndpointSlices the agent sees.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Endpoints {
    None,
    Headless,
    All,
}

/// Whether `<dashed address>.<namespace>.pod` resolves.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PodNames {
    /// It takes pods that the agent does not watch, or a Corefile that it has not read.
    #[default]
    Unknown,
    Disabled,
    /// To the address that it spells, in any namespace that exists.
    Insecure,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub domain: Name,
    pub ttl: u32,
    pub pod_names: PodNames,
    pub endpoints: Endpoints,
    /// Whether a slice is seen even if it lacks the headless label, as it is in manifests.
    pub sees_unlabelled: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// Never synced.
    #[default]
    Empty,
    /// Synced once, or loaded from the snapshot, but perhaps out of date.
    Stale,
    Live,
}

impl State {
    pub const ALL: [Self; 3] = [Self::Empty, Self::Stale, Self::Live];

    pub fn label(self) -> &'static str {
        match self {
            Self::Empty => "empty",
            Self::Stale => "stale",
            Self::Live => "live",
        }
    }
}

/// The unit in which answers change: the name of a Service, of a namespace or of an address.
pub type Scope = Name;

#[derive(Default)]
struct Namespace {
    object: Option<Arc<objects::Namespace>>,
    services: usize,
}

pub struct Zone {
    settings: Settings,
    namespaces: HashMap<Scope, Namespace>,
    services: HashMap<Scope, Arc<Service>>,
    slices: HashMap<Scope, Vec<Arc<Slice>>>,
    /// For the reverse name of each cluster IP, its Service.
    cluster_ips: HashMap<Scope, Scope>,
    /// For each endpoint's address, the Service of each slice that lists it.
    holders: HashMap<IpAddr, Vec<Scope>>,
    /// Denials are without number, and building one is most of the cost of serving it.
    soa: Record,
    /// By the length of the name, which is all that they differ in.
    denials: Vec<OnceCell<Arc<Answer>>>,
}

impl Zone {
    pub fn new(settings: Settings) -> Self {
        let (namespaces, services, slices, cluster_ips, holders) = Default::default();
        let (soa, denials) = (records::soa(&settings), vec![OnceCell::new(); 256]);
        Self { settings, namespaces, services, slices, cluster_ips, holders, soa, denials }
    }

    pub fn domain(&self) -> &Name {
        &self.settings.domain
    }

    pub fn sees_all_endpoints(&self) -> bool {
        self.settings.endpoints == Endpoints::All
    }

    /// Returns every scope that there was and that there now is.
    pub fn reconfigure(&mut self, settings: Settings) -> BTreeSet<Scope> {
        let old = std::mem::replace(self, Self::new(settings));
        let mut scopes =
            BTreeSet::from_iter(old.namespaces.keys().chain(old.services.keys()).cloned());
        let namespaces =
            old.namespaces.into_values().filter_map(|it| it.object).map(Object::Namespace);
        let slices = old.slices.into_values().flatten().map(Object::Slice);
        for object in
            namespaces.chain(old.services.into_values().map(Object::Service)).chain(slices)
        {
            scopes.extend(self.apply(Change { old: None, new: Some(object) }));
        }
        scopes
    }

    /// Counting `place` up walks through the Services, and one name that does not exist.
    pub fn sample(&self, place: usize) -> Option<Question> {
        let Some(scope) = self.services.keys().nth(place % (self.services.len() + 1)) else {
            let absent = self.domain().under("reflex-audit.default.svc")?;
            return Some(Question::new(absent, RecordType::A));
        };
        let mut questions = self.expected_questions(scope);
        Some(questions.swap_remove(place / (self.services.len() + 1) % questions.len()))
    }

    /// Returns the scopes whose answers may now differ.
    pub fn apply(&mut self, change: Change) -> BTreeSet<Scope> {
        let mut touched = BTreeSet::new();
        for (object, is_present) in [(change.old, false), (change.new, true)] {
            match object {
                Some(Object::Namespace(namespace)) => {
                    let object = is_present.then(|| namespace.clone());
                    touched
                        .extend(self.edit_namespace(&namespace.key.name, |it| it.object = object));
                }
                Some(Object::Service(service)) => {
                    self.edit_service(service, is_present, &mut touched)
                }
                Some(Object::Slice(slice)) => touched.extend(self.edit_slice(slice, is_present)),
                _ => {}
            }
        }
        touched
    }

    /// A Service implies its namespace: the two watches race, and manifests often omit one.
    fn edit_namespace(&mut self, name: &str, edit: impl FnOnce(&mut Namespace)) -> Option<Scope> {
        let scope = self.domain().under(&format!("{name}.svc"))?;
        let namespace = self.namespaces.entry(scope.clone()).or_default();
        edit(namespace);
        if namespace.object.is_none() && namespace.services == 0 {
            self.namespaces.remove(&scope);
        }
        Some(scope)
    }

    fn edit_service(
        &mut self,
        service: Arc<Service>,
        is_present: bool,
        touched: &mut BTreeSet<Scope>,
    ) {
        let Some(scope) = self.service_name(&service.key) else { return };
        let step = if is_present { 1 } else { -1 };
        let count = |it: &mut Namespace| it.services = it.services.saturating_add_signed(step);
        touched.extend(self.edit_namespace(&service.key.namespace, count));
        for reverse in service.cluster_ips().iter().map(|&address| Name::reverse_of(address)) {
            // A relist may show an address's new holder before it shows that the old one let go.
            if is_present {
                self.cluster_ips.insert(reverse.clone(), scope.clone());
            } else if self.cluster_ips.get(&reverse) == Some(&scope) {
                self.cluster_ips.remove(&reverse);
            }
            touched.insert(reverse);
        }
        if is_present {
            self.services.insert(scope.clone(), service);
        } else {
            self.services.remove(&scope);
        }
        touched.insert(scope);
    }

    fn edit_slice(&mut self, slice: Arc<Slice>, is_present: bool) -> Option<Scope> {
        let scope = self.service_name(&Key::new(&slice.key.namespace, &slice.service))?;
        for endpoint in &slice.endpoints {
            let holders =
                self.holders.entry(endpoint.address).or_insert_with(|| Vec::with_capacity(1));
            if is_present {
                holders.push(scope.clone());
            } else if let Some(at) = holders.iter().position(|holder| *holder == scope) {
                holders.swap_remove(at);
            }
            if holders.is_empty() {
                self.holders.remove(&endpoint.address);
            }
        }
        let slices = self.slices.entry(scope.clone()).or_default();
        slices.retain(|other| other.key != slice.key);
        if is_present {
            slices.insert(slices.partition_point(|other| other.key < slice.key), slice);
        } else if slices.is_empty() {
            self.slices.remove(&scope);
        }
        Some(scope)
    }

    fn service_name(&self, key: &Key) -> Option<Name> {
        self.domain().under(&format!("{}.{}.svc", key.name, key.namespace))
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

    /// Whether a proof must leave this scope, and the names below it, alone.
    pub fn is_present(&self, scope: &Scope) -> bool {
        self.services.contains_key(scope) || self.namespaces.contains_key(scope)
    }

    /// The questions of a scope that are loaded into the kernel ahead of any query.
    pub fn expected_questions(&self, scope: &Scope) -> Vec<Question> {
        let ask = |qtype| Question::new(scope.clone(), qtype);
        if self.cluster_ips.contains_key(scope) {
            return vec![ask(RecordType::PTR)];
        }
        if !self.is_present(scope) {
            return Vec::new();
        }
        let mut questions = vec![ask(RecordType::A), ask(RecordType::AAAA)];
        let service = self.services.get(scope);
        let service = service.filter(|it| !matches!(it.kind, ServiceKind::ExternalName(_)));
        for port in service.iter().flat_map(|it| &it.ports).filter(|port| !port.name.is_empty()) {
            let name = scope.under(&format!("_{}._{}", port.name, port.protocol));
            questions.extend(name.map(|name| Question::new(name, RecordType::SRV)));
        }
        questions
    }
}
