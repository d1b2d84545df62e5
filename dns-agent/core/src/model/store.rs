//! The objects that are known, and what each event changes.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use super::{
    objects::{ConfigMap, Key, Object, Pod},
    selector::Labels,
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

/// One object before and after an event. At least one side is set, and they differ.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub old: Option<Object>,
    pub new: Option<Object>,
}

#[derive(Default)]
pub struct Store {
    objects: BTreeMap<WatchKind, HashMap<Key, Object>>,
    listed: BTreeSet<WatchKind>,
    /// What each list that is arriving has held so far.
    seen: BTreeMap<WatchKind, HashSet<Key>>,
    forbidden: BTreeSet<WatchKind>,
}

impl Store {
    /// Returns only real differences, so that a relist disturbs no name that stayed the same.
    pub fn apply(&mut self, kind: WatchKind, event: StoreEvent) -> Vec<Change> {
        let known = self.objects.entry(kind).or_default();
        let put = |known: &mut HashMap<_, _>, new: Object| {
            let is_same = known.get(new.key()) == Some(&new);
            (!is_same).then(|| Change {
                old: known.insert(new.key().clone(), new.clone()),
                new: Some(new),
            })
        };
        let deletion = |old| Change { old: Some(old), new: None };
        match event {
            StoreEvent::Put(object) => Vec::from_iter(put(known, object)),
            StoreEvent::Deleted(object) => Vec::from_iter(known.remove(object.key()).map(deletion)),
            StoreEvent::ListBegan => {
                self.seen.insert(kind, HashSet::new());
                Vec::new()
            }
            StoreEvent::ListItem(object) => {
                self.seen.entry(kind).or_default().insert(object.key().clone());
                Vec::from_iter(put(known, object))
            }
            StoreEvent::ListEnded => {
                self.listed.insert(kind);
                let seen = self.seen.remove(&kind).unwrap_or_default();
                known
                    .extract_if(|key, _| !seen.contains(key))
                    .map(|(_, old)| deletion(old))
                    .collect()
            }
            StoreEvent::Listed(objects) => {
                self.listed.insert(kind);
                let listed = HashSet::<&Key>::from_iter(objects.iter().map(Object::key));
                let removed = known.extract_if(|key, _| !listed.contains(key));
                let mut changes = Vec::from_iter(removed.map(|(_, old)| deletion(old)));
                changes.extend(objects.into_iter().filter_map(|object| put(known, object)));
                changes
            }
        }
    }

    /// Marks a kind as not listed. Its objects are then unknown, which is not the same as absent.
    pub fn forget(&mut self, kind: WatchKind) {
        self.objects.remove(&kind);
        self.listed.remove(&kind);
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
        self.has_listed(kind) || self.is_unavailable(kind)
    }

    /// Whether the ConfigMaps that configure cluster DNS are all settled.
    pub fn knows_dns_config(&self) -> bool {
        [WatchKind::Corefile, WatchKind::CorefileImports, WatchKind::KubeDns]
            .into_iter()
            .all(|kind| self.is_settled(kind))
    }

    pub fn get(&self, kind: WatchKind, key: &Key) -> Option<&Object> {
        self.objects.get(&kind)?.get(key)
    }

    pub fn objects(&self, kind: WatchKind) -> impl Iterator<Item = &Object> {
        self.objects.get(&kind).into_iter().flat_map(HashMap::values)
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

    pub fn config_map(&self, kind: WatchKind, key: &Key) -> Option<&Arc<ConfigMap>> {
        match self.get(kind, key)? {
            Object::ConfigMap(map) => Some(map),
            _ => None,
        }
    }

    pub fn contents(&self) -> BTreeMap<WatchKind, Vec<Object>> {
        let lists = self.objects.iter().filter(|(kind, _)| self.has_listed(**kind));
        lists.map(|(kind, known)| (*kind, known.values().cloned().collect())).collect()
    }
}
