//! The zone's objects, indexed by DNS name, and which names each change affects.

use std::{
    cell::OnceCell,
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use hickory_proto::rr::Record;

use super::settings::{WatchedEndpoints, ZoneSettings};
use crate::{
    model::{Change, Key, Namespace, Object, Service, Slice},
    wire::{Answer, Name},
};

/// The unit in which answers change: the name of a Service, of a namespace or of an address. A
/// change to an object affects only the answers that depend on its scopes.
pub type Scope = Name;

#[derive(Default)]
pub(super) struct NamespaceEntry {
    object: Option<Arc<Namespace>>,
    services: usize,
}

pub struct Zone {
    pub(super) settings: ZoneSettings,
    pub(super) namespaces: HashMap<Scope, NamespaceEntry>,
    pub(super) services: HashMap<Scope, Arc<Service>>,
    pub(super) slices: HashMap<Scope, Vec<Arc<Slice>>>,
    /// For the reverse name of each cluster IP, its Service.
    pub(super) cluster_ips: HashMap<Scope, Scope>,
    /// For each endpoint's address, the Service of each slice that lists it.
    pub(super) holders: HashMap<IpAddr, Vec<Scope>>,
    pub(super) soa: Record,
    /// Encoded NXDOMAIN replies, indexed by the length of the name, which is all that they differ
    /// in. Encoding one is most of the cost of serving it.
    pub(super) denials: Vec<OnceCell<Arc<Answer>>>,
}

impl Zone {
    pub fn new(settings: ZoneSettings) -> Self {
        Self {
            namespaces: HashMap::new(),
            services: HashMap::new(),
            slices: HashMap::new(),
            cluster_ips: HashMap::new(),
            holders: HashMap::new(),
            soa: settings.soa(),
            denials: vec![OnceCell::new(); 256],
            settings,
        }
    }

    pub fn domain(&self) -> &Name {
        &self.settings.domain
    }

    pub fn sees_all_endpoints(&self) -> bool {
        self.settings.endpoints == WatchedEndpoints::All
    }

    /// Rebuilds the zone with new settings. Returns every scope, old and new.
    pub fn reconfigure(&mut self, settings: ZoneSettings) -> BTreeSet<Scope> {
        let old = std::mem::replace(self, Self::new(settings));
        let mut scopes =
            BTreeSet::from_iter(old.namespaces.keys().chain(old.services.keys()).cloned());
        let namespaces =
            old.namespaces.into_values().filter_map(|entry| entry.object).map(Object::Namespace);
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
                    touched.extend(
                        self.edit_namespace(&namespace.key.name, |entry| entry.object = object),
                    );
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

    /// A namespace exists if it has a Service, even without its own object: the two watches race,
    /// and manifests often leave the Namespace out.
    fn edit_namespace(
        &mut self,
        name: &str,
        edit: impl FnOnce(&mut NamespaceEntry),
    ) -> Option<Scope> {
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
        let count = |entry: &mut NamespaceEntry| {
            entry.services = entry.services.saturating_add_signed(step)
        };
        touched.extend(self.edit_namespace(&service.key.namespace, count));
        for reverse in service.cluster_ips().iter().map(|&address| Name::reverse_of(address)) {
            // A relist may add an address's new Service before it deletes the old one.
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
