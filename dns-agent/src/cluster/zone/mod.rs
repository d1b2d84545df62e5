//! The cluster's names. This file keeps the objects; `lookup` turns them into answers.

mod contents;
mod lookup;
mod records;

use std::{
    cell::OnceCell,
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use hickory_proto::rr::Record;
pub use lookup::{Certainty, Finding, Found};

use super::{
    objects::{self, Key, Object, Service, Slice},
    store::Change,
};
use crate::wire::{Answer, Name};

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
        // A label's value may have capitals, and then names no Service.
        let scope = self
            .service_name(&Key::new(&slice.key.namespace, &slice.service))
            .filter(|scope| scope.labels().next() == Some(&slice.service))?;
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
}
