//! The objects that are known, and what each event changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    collection::{Change, Collection},
    labels::Labels,
    limits::StoreLimits,
    objects::{Key, Object, Pod},
    watch_kind::WatchKind,
};

#[derive(Debug)]
pub enum StoreEvent {
    /// Every object of the kind. Any that is not among them has been deleted.
    Listed(Vec<Object>),
    /// A list follows, one `ListItem` at a time. Any earlier list that has not ended is abandoned.
    ListBegan,
    ListItem(Object),
    /// The kind now counts as listed. Any object that was not in the list has been deleted.
    ListEnded,
    Put(Object),
    Deleted(Object),
}

/// The default has no limits, which suits manifests: no tenant writes those.
#[derive(Default)]
pub struct Store {
    limits: Option<Arc<StoreLimits>>,
    collections: BTreeMap<WatchKind, Collection>,
    listed: BTreeSet<WatchKind>,
    /// The kinds whose last list has begun and not ended.
    listing: BTreeSet<WatchKind>,
    forbidden: BTreeSet<WatchKind>,
    /// The kinds whose objects are too old to act on, until they are listed again.
    outdated: BTreeSet<WatchKind>,
    /// No API server has given the mode in time, so the last known one holds.
    pub has_given_up_on_mode: bool,
    /// How many bytes were free for each kind when it last had to leave an object out.
    free_when_full: BTreeMap<WatchKind, usize>,
}

impl Store {
    pub fn with_limits(limits: StoreLimits) -> Self {
        Self { limits: Some(limits.into()), ..Self::default() }
    }

    /// Returns only real differences, so that a relist disturbs no name that stayed the same. They
    /// include the objects of this kind that were left out to make room.
    pub fn apply(&mut self, kind: WatchKind, event: StoreEvent) -> Vec<Change> {
        match event {
            StoreEvent::Put(object @ Object::Irrelevant(_))
            | StoreEvent::ListItem(object @ Object::Irrelevant(_))
            | StoreEvent::Deleted(object) => {
                Vec::from_iter(self.collection(kind).delete(object.key()))
            }
            StoreEvent::Put(object) | StoreEvent::ListItem(object) => self.put(kind, object),
            StoreEvent::ListBegan => {
                self.listing.insert(kind);
                self.collection(kind).begin_list();
                Vec::new()
            }
            StoreEvent::ListEnded => {
                self.listing.remove(&kind);
                self.listed.insert(kind);
                self.outdated.remove(&kind);
                self.collection(kind).end_list()
            }
            StoreEvent::Listed(objects) => {
                let items = objects.into_iter().map(StoreEvent::ListItem);
                let events =
                    [StoreEvent::ListBegan].into_iter().chain(items).chain([StoreEvent::ListEnded]);
                events.flat_map(|event| self.apply(kind, event)).collect()
            }
        }
    }

    fn collection(&mut self, kind: WatchKind) -> &mut Collection {
        self.collections.entry(kind).or_insert_with(|| Collection::new(kind, self.limits.clone()))
    }

    fn put(&mut self, kind: WatchKind, object: Object) -> Vec<Change> {
        let object = match &self.limits {
            None => object,
            Some(limits) if limits.is_dns_namespace(&object.key().namespace) => {
                object.reduced(kind)
            }
            Some(_) => object.without_ingress_rules().reduced(kind),
        };
        let max_bytes = self.max_bytes(kind);
        let collection = self.collection(kind);
        let changes = collection.put(object.clone(), max_bytes);
        let is_other = |changed: &Object| changed.key() != object.key();
        if changes.iter().flat_map(Change::objects).any(is_other)
            || collection.get(object.key()) != Some(&object)
        {
            let free = max_bytes.saturating_sub(collection.bytes());
            self.free_when_full.insert(kind, free);
        }
        changes
    }

    /// The memory that the objects of a kind take, as `Object::bytes` estimates it.
    pub fn bytes(&self, kind: WatchKind) -> usize {
        self.collections.get(&kind).map_or(0, Collection::bytes)
    }

    /// A kind's reserve, and whatever the other kinds have left of the shared memory.
    fn max_bytes(&self, kind: WatchKind) -> usize {
        let Some(limits) = &self.limits else { return usize::MAX };
        let services = self.collections.get(&WatchKind::Services).map_or(0, Collection::count);
        let others = self.collections.iter().filter(|(other, _)| **other != kind);
        let taken =
            others.map(|(&other, own)| own.bytes().saturating_sub(limits.reserved_bytes(other)));
        limits.reserved_bytes(kind) + limits.shared_bytes(services).saturating_sub(taken.sum())
    }

    /// The kinds that left objects out for lack of room, and have much more room now. Only a new
    /// list can bring those objects back.
    pub fn kinds_worth_listing(&self) -> impl Iterator<Item = WatchKind> {
        let is_worth_it = |(&kind, free_then): (&WatchKind, &usize)| {
            let collection = self.collections.get(&kind)?;
            let max_bytes = self.max_bytes(kind);
            let has_room = max_bytes.saturating_sub(collection.bytes()) > free_then + max_bytes / 8;
            (has_room && collection.has_omitted_for_room() && !self.listing.contains(&kind))
                .then_some(kind)
        };
        self.free_when_full.iter().filter_map(is_worth_it)
    }

    /// Marks a kind as not listed. Its objects are then unknown, which is not the same as absent.
    pub fn forget(&mut self, kind: WatchKind) {
        self.collections.remove(&kind);
        self.listed.remove(&kind);
        self.outdated.remove(&kind);
    }

    /// A kind that is outdated is not settled before its next list. Returns whether that has changed.
    pub fn set_outdated(&mut self, kind: WatchKind, is_outdated: bool) -> bool {
        if is_outdated { self.outdated.insert(kind) } else { self.outdated.remove(&kind) }
    }

    /// Records whether the API server refuses to list a kind. Returns whether that has changed.
    pub fn set_forbidden(&mut self, kind: WatchKind, is_forbidden: bool) -> bool {
        if is_forbidden { self.forbidden.insert(kind) } else { self.forbidden.remove(&kind) }
    }

    pub fn forbidden(&self) -> &BTreeSet<WatchKind> {
        &self.forbidden
    }

    pub fn has_listed(&self, kind: WatchKind) -> bool {
        self.listed.contains(&kind)
    }

    /// Whether the agent goes on without a kind, because it cannot be read and is optional.
    pub fn is_unavailable(&self, kind: WatchKind) -> bool {
        let is_undiscoverable =
            matches!(kind, WatchKind::Foreign(_)) && self.forbidden.contains(&WatchKind::ApiGroups);
        is_undiscoverable || kind.is_optional() && self.forbidden.contains(&kind)
    }

    /// Whether there is nothing more to wait for about a kind.
    pub fn is_settled(&self, kind: WatchKind) -> bool {
        self.has_listed(kind) && !self.outdated.contains(&kind) || self.is_unavailable(kind)
    }

    /// The objects of a first list are not shown until it has ended.
    fn listed_collection(&self, kind: WatchKind) -> Option<&Collection> {
        self.collections.get(&kind).filter(|_| self.has_listed(kind))
    }

    pub fn get(&self, kind: WatchKind, key: &Key) -> Option<&Object> {
        self.listed_collection(kind)?.get(key)
    }

    /// In the order of their keys.
    pub fn objects(&self, kind: WatchKind) -> impl Iterator<Item = &Object> {
        self.listed_collection(kind).into_iter().flat_map(|own| own.objects_from(&Key::default()))
    }

    /// In the order of their names. The empty namespace has those that are cluster-wide.
    pub fn objects_in(&self, kind: WatchKind, namespace: &str) -> impl Iterator<Item = &Object> {
        let from =
            self.listed_collection(kind).map(|own| own.objects_from(&Key::new(namespace, "")));
        from.into_iter().flatten().take_while(move |object| object.key().namespace == namespace)
    }

    pub fn pods(&self, kind: WatchKind) -> impl Iterator<Item = &Arc<Pod>> {
        self.objects(kind).filter_map(|object| match object {
            Object::Pod(pod) => Some(pod),
            _ => None,
        })
    }

    pub fn namespace_labels(&self, name: &str) -> Option<&Labels> {
        match self.get(WatchKind::Namespaces, &Key::new("", name))? {
            Object::Namespace(namespace) => Some(&namespace.labels),
            _ => None,
        }
    }

    pub fn contents(&self) -> BTreeMap<WatchKind, Vec<Object>> {
        self.listed.iter().map(|&kind| (kind, self.objects(kind).cloned().collect())).collect()
    }
}
