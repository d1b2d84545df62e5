//! The zone's objects, indexed by DNS name, and which names each change affects.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use hickory_proto::rr::Record;
use indexmap::IndexMap;

use super::{
    endpoints::{EndpointIndex, changed_labels},
    options::ZoneOptions,
    settings::{WatchedEndpoints, ZoneSettings},
};
use crate::{
    model::{Change, Key, Object, StandIn, WatchKind},
    wire::{Answer, Name},
};

/// The unit in which answers change: the name of a Service, of a namespace, of an address or of an
/// endpoint. A change to an object affects only the answers that depend on its scopes.
///
/// An endpoint's name has two: itself, and `*` under its Service, which stands for all such names. So
/// an edit of one slice leaves the names of the other endpoints alone.
pub type Scope = Name;

pub(super) const ALL_ENDPOINTS: &str = "*.";

pub fn is_for_all_endpoints(scope: &Scope) -> bool {
    scope.as_str().starts_with(ALL_ENDPOINTS)
}

#[derive(Default)]
pub(super) struct NamespaceEntry {
    has_object: bool,
    services: usize,
}

/// Names are stored without the domain, as in `web.shop.svc.`, so that new settings cost nothing.
pub struct Zone {
    pub(super) settings: ZoneSettings,
    pub(super) namespaces: IndexMap<Arc<str>, NamespaceEntry>,
    /// Each Service, or its stand-in.
    pub(super) services: IndexMap<Arc<str>, Object>,
    /// The Service of each cluster IP.
    pub(super) cluster_ips: IndexMap<IpAddr, Arc<str>>,
    pub(super) endpoints: EndpointIndex,
    /// For each kind, the namespaces in which any object may be unknown, with the number of
    /// stand-ins that say so. The empty namespace means all.
    gaps: BTreeMap<WatchKind, BTreeMap<String, usize>>,
    gap_changes: u64,
    /// How many Services and slices have a stand-in.
    pub(super) stand_ins: usize,
    pub(super) soa: Record,
    /// Encoded NXDOMAIN replies, indexed by the length of the name, which is all that they differ
    /// in. Encoding one is most of the cost of serving it.
    pub(super) denials: Vec<OnceCell<Arc<Answer>>>,
}

impl Zone {
    pub fn new(settings: ZoneSettings) -> Self {
        Self {
            namespaces: IndexMap::new(),
            services: IndexMap::new(),
            cluster_ips: IndexMap::new(),
            endpoints: EndpointIndex::default(),
            gaps: BTreeMap::new(),
            gap_changes: 0,
            stand_ins: 0,
            soa: settings.soa(),
            denials: vec![OnceCell::new(); 256],
            settings,
        }
    }

    pub fn domain(&self) -> &Name {
        &self.settings.domain
    }

    pub fn options(&self) -> &ZoneOptions {
        &self.settings.options
    }

    pub fn sees_all_endpoints(&self) -> bool {
        self.settings.endpoints == WatchedEndpoints::All
    }

    /// Whether it has the name of every Service and namespace.
    pub fn knows_all_names(&self) -> bool {
        let is_whole = |kind| self.gaps.get(kind).is_none_or(BTreeMap::is_empty);
        [WatchKind::Services, WatchKind::Namespaces].iter().all(is_whole)
    }

    /// Counts the changes after which the answers of any scope may differ, and not only of those
    /// that `apply` returns.
    pub fn wide_changes(&self) -> u64 {
        self.gap_changes
    }

    /// Whether objects of this kind may be unknown in the namespace.
    pub(super) fn has_gap(&self, kind: WatchKind, namespace: &str) -> bool {
        self.gaps
            .get(&kind)
            .is_some_and(|gaps| gaps.contains_key("") || gaps.contains_key(namespace))
    }

    /// Any answer may differ afterwards.
    pub fn reconfigure(&mut self, settings: ZoneSettings) {
        self.soa = settings.soa();
        self.denials.fill(OnceCell::new());
        self.settings = settings;
    }

    /// Returns the scopes whose answers may now differ.
    pub fn apply(&mut self, change: Change) -> BTreeSet<Scope> {
        let mut touched = BTreeSet::new();
        let with_slices = BTreeSet::from_iter(change.objects().filter_map(service_of_slice));
        let outlines = Vec::from_iter(with_slices.iter().map(|it| self.endpoints.outline(it)));
        for (object, is_present) in [(&change.old, false), (&change.new, true)] {
            let Some(object) = object else { continue };
            let kind = match object {
                Object::Namespace(_) => WatchKind::Namespaces,
                Object::Service(_) => WatchKind::Services,
                Object::Slice(_) => WatchKind::Slices,
                Object::StandIn(stand_in) => {
                    self.count_stand_in(stand_in, is_present);
                    stand_in.kind
                }
                _ => continue,
            };
            match kind {
                WatchKind::Namespaces => {
                    let edit = |entry: &mut NamespaceEntry| entry.has_object = is_present;
                    touched.extend(self.edit_namespace(&object.key().name, edit));
                }
                WatchKind::Services => _ = self.edit_service(object, is_present, &mut touched),
                WatchKind::Slices => touched.extend(self.edit_slice(object, is_present)),
                _ => {}
            }
        }
        for (service, outline) in with_slices.iter().zip(outlines) {
            let labels = match self.endpoints.outline(service) == outline {
                true => changed_labels(&change),
                false => vec!["*".to_owned()],
            };
            let Some(scope) = self.scope(service) else { continue };
            touched.extend(labels.iter().filter_map(|label| scope.under(label)));
        }
        touched
    }

    fn count_stand_in(&mut self, stand_in: &StandIn, is_present: bool) {
        let StandIn { kind, key, service, .. } = stand_in;
        if *kind != WatchKind::Namespaces {
            self.stand_ins = stepped(self.stand_ins, is_present);
        }
        if stand_in.is_for_many() || *kind == WatchKind::Slices && service.is_none() {
            let gaps = self.gaps.entry(*kind).or_default();
            let before = gaps.remove(key.namespace.as_str()).unwrap_or(0);
            let after = stepped(before, is_present);
            gaps.extend((after > 0).then(|| (key.namespace.to_string(), after)));
            self.gap_changes += u64::from(before == 0 || after == 0);
        }
    }

    /// A namespace exists if it has a Service, even without its own object: the two watches race,
    /// and manifests often leave the Namespace out.
    fn edit_namespace(
        &mut self,
        name: &str,
        edit: impl FnOnce(&mut NamespaceEntry),
    ) -> Option<Scope> {
        let name = stored_name(&format!("{name}.svc"))?;
        let namespace = self.namespaces.entry(name.clone()).or_default();
        edit(namespace);
        if !namespace.has_object && namespace.services == 0 {
            self.namespaces.swap_remove(&name);
        }
        self.scope(&name)
    }

    fn edit_service(
        &mut self,
        object: &Object,
        is_present: bool,
        touched: &mut BTreeSet<Scope>,
    ) -> Option<()> {
        let Key { namespace, name } = object.key();
        let name = stored_name(&format!("{name}.{namespace}.svc"))?;
        let count =
            |entry: &mut NamespaceEntry| entry.services = stepped(entry.services, is_present);
        touched.extend(self.edit_namespace(namespace, count));
        touched.extend(self.scope(&name));
        if let Object::Service(service) = object {
            for &address in service.cluster_ips() {
                // A relist may add an address's new Service before it deletes the old one.
                if is_present {
                    self.cluster_ips.insert(address, name.clone());
                } else if self.cluster_ips.get(&address) == Some(&name) {
                    self.cluster_ips.swap_remove(&address);
                }
                touched.insert(Name::reverse_of(address));
            }
        }
        if is_present {
            self.services.insert(name, object.clone());
        } else {
            self.services.swap_remove(&name);
            touched.extend(self.scope(&format!("{ALL_ENDPOINTS}{name}")));
        }
        Some(())
    }

    fn edit_slice(&mut self, object: &Object, is_present: bool) -> Option<Scope> {
        let name = service_of_slice(object)?;
        if is_present {
            self.endpoints.insert(name.clone(), object.clone());
        } else {
            self.endpoints.remove(object.key());
        }
        self.scope(&name)
    }

    /// The full name, unless the domain makes it too long.
    pub(super) fn scope(&self, stored: &str) -> Option<Scope> {
        self.domain().under(stored.strip_suffix('.')?)
    }
}

/// The stored name of the Service that a slice, or a slice's stand-in, belongs to.
fn service_of_slice(object: &Object) -> Option<Arc<str>> {
    let service = match object {
        Object::Slice(slice) => slice.service.as_str(),
        Object::StandIn(it) if it.kind == WatchKind::Slices => it.service.as_deref()?,
        _ => return None,
    };
    // A label's value may have capitals or dots, and then names no Service.
    stored_name(&format!("{service}.{}.svc", object.key().namespace))
        .filter(|name| name.split('.').next() == Some(service))
}

fn stored_name(labels: &str) -> Option<Arc<str>> {
    labels.parse::<Name>().ok().map(|name| name.as_str().into())
}

fn stepped(count: usize, is_up: bool) -> usize {
    count.saturating_add_signed(if is_up { 1 } else { -1 })
}
