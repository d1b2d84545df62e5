//! The objects of one kind, and which of them to leave out when they take too much memory.
//!
//! The largest object of the namespace that takes the most goes first. So a namespace loses an
//! object only while no other takes more than it does.

use std::{
    borrow::Borrow,
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    limits::StoreLimits,
    objects::{Key, Object, Omission, StandIn},
    watch_kind::WatchKind,
};

/// The memory for one entry of `shares` and of `ranking`.
const SHARE_BYTES: usize = 160;
/// An object is dropped altogether unless its own stand-in is smaller by this much.
const MIN_SAVING: usize = 128;
/// Beyond this many stand-ins for a namespace's objects, one stands for those of all namespaces.
const MAX_GAPS: usize = 64;

/// One object before and after an event. At least one side is set, and they differ.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub old: Option<Object>,
    pub new: Option<Object>,
}

impl Change {
    pub fn between(old: Option<Object>, new: Option<Object>) -> Option<Self> {
        (old != new).then_some(Self { old, new })
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.old.iter().chain(&self.new)
    }
}

/// Lets a map use the key that is inside the object, and not a copy.
struct ByKey(Object);

/// In the order of namespace, size and name.
struct BySize(usize, Object);

impl Borrow<Key> for ByKey {
    fn borrow(&self) -> &Key {
        self.0.key()
    }
}

macro_rules! order_by {
    ($type:ty, |$own:ident| $key:expr) => {
        impl Ord for $type {
            fn cmp(&self, other: &Self) -> Ordering {
                let [one, other] = [self, other].map(|$own| $key);
                one.cmp(&other)
            }
        }

        impl PartialOrd for $type {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl PartialEq for $type {
            fn eq(&self, other: &Self) -> bool {
                self.cmp(other).is_eq()
            }
        }

        impl Eq for $type {}
    };
}

order_by!(ByKey, |own| own.0.key());
order_by!(BySize, |own| (&own.1.key().namespace, own.0, &own.1.key().name));

#[derive(Clone, Copy)]
struct Entry {
    bytes: u32,
    /// The last list that began before the object was last seen.
    list: u32,
}

pub struct Collection {
    kind: WatchKind,
    /// Without limits, nothing is ranked.
    limits: Option<Arc<StoreLimits>>,
    objects: BTreeMap<ByKey, Entry>,
    /// The objects that may be left out.
    by_size: BTreeSet<BySize>,
    /// What those take in each namespace.
    shares: BTreeMap<Arc<str>, usize>,
    /// Whether a namespace is a tenant's, its share and its name. The last is the first to lose.
    ranking: BTreeSet<(bool, usize, Arc<str>)>,
    object_bytes: usize,
    list: u32,
    /// How many stand-ins are for many objects, and how many are there for lack of room.
    gaps: usize,
    omitted_for_room: usize,
}

impl Collection {
    pub fn new(kind: WatchKind, limits: Option<Arc<StoreLimits>>) -> Self {
        Self {
            kind,
            limits,
            objects: BTreeMap::new(),
            by_size: BTreeSet::new(),
            shares: BTreeMap::new(),
            ranking: BTreeSet::new(),
            object_bytes: 0,
            list: 0,
            gaps: 0,
            omitted_for_room: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.objects.len()
    }

    pub fn bytes(&self) -> usize {
        self.object_bytes + self.shares.len() * SHARE_BYTES
    }

    pub fn has_omitted_for_room(&self) -> bool {
        self.omitted_for_room > 0
    }

    pub fn get(&self, key: &Key) -> Option<&Object> {
        self.objects.get_key_value(key).map(|(object, _)| &object.0)
    }

    /// In the order of their keys.
    pub fn objects_from(&self, first: &Key) -> impl Iterator<Item = &Object> + use<'_> {
        self.objects.range::<Key, _>(first..).map(|(object, _)| &object.0)
    }

    pub fn begin_list(&mut self) {
        self.list = self.list.wrapping_add(1);
    }

    /// Removes what has not been seen since the list began.
    pub fn end_list(&mut self) -> Vec<Change> {
        let unseen = self.objects.iter().filter(|(_, entry)| entry.list != self.list);
        let unseen = Vec::from_iter(unseen.map(|(object, _)| object.0.clone()));
        unseen.iter().filter_map(|object| self.delete(object.key())).collect()
    }

    pub fn delete(&mut self, key: &Key) -> Option<Change> {
        Change::between(self.remove(key).map(|(old, _)| old), None)
    }

    /// Stores an object, and then leaves out as many as it takes to stay within `max_bytes`.
    pub fn put(&mut self, object: Object, max_bytes: usize) -> Vec<Change> {
        let old = self.replace(&object);
        let mut changes = Vec::new();
        while self.bytes() > max_bytes && self.leave_one_out(&mut changes).is_some() {}
        changes.retain(|change| change.objects().all(|other| other.key() != object.key()));
        changes.extend(Change::between(old, self.get(object.key()).cloned()));
        changes
    }

    /// Returns the old object. If the two are equal, the old one stays, since others share it.
    fn replace(&mut self, object: &Object) -> Option<Object> {
        let old = self.get(object.key()).cloned();
        match self.objects.get_mut(object.key()) {
            Some(entry) if old.as_ref() == Some(object) => entry.list = self.list,
            _ => {
                self.remove(object.key());
                self.insert(object.clone(), self.list);
            }
        }
        old
    }

    fn leave_one_out(&mut self, changes: &mut Vec<Change>) -> Option<()> {
        let (.., namespace) = self.ranking.last()?;
        let mut gap = Key::new(namespace, "");
        let beyond = BySize(usize::MAX, Object::Other(gap.clone().into()));
        let largest = self.by_size.range(..beyond).next_back()?.1.clone();
        let (old, entry) = self.remove(largest.key())?;
        let stand_in = old.stand_in(self.kind, Omission::NoRoom);
        if stand_in.bytes() + MIN_SAVING <= entry.bytes as usize {
            self.insert(stand_in.clone(), entry.list);
            changes.push(Change { old: Some(old), new: Some(stand_in) });
            return Some(());
        }
        if self.gaps >= MAX_GAPS && self.get(&gap).is_none() {
            gap = Key::default();
        }
        // This change comes first, so that the object is never taken for deleted.
        let for_many = Object::StandIn(StandIn::new(self.kind, gap, Omission::NoRoom).into());
        changes.extend(Change::between(self.replace(&for_many), Some(for_many)));
        changes.push(Change { old: Some(old), new: None });
        Some(())
    }

    fn insert(&mut self, object: Object, list: u32) {
        let bytes = u32::try_from(object.bytes()).unwrap_or(u32::MAX);
        self.account(&object, bytes as usize, true);
        self.objects.insert(ByKey(object), Entry { bytes, list });
    }

    fn remove(&mut self, key: &Key) -> Option<(Object, Entry)> {
        let (ByKey(object), entry) = self.objects.remove_entry(key)?;
        self.account(&object, entry.bytes as usize, false);
        Some((object, entry))
    }

    fn account(&mut self, object: &Object, bytes: usize, is_added: bool) {
        let moved = |total: usize, by: usize| if is_added { total + by } else { total - by };
        self.object_bytes = moved(self.object_bytes, bytes);
        if let Object::StandIn(stand_in) = object {
            let is_for_room = stand_in.cause == Omission::NoRoom;
            self.omitted_for_room = moved(self.omitted_for_room, is_for_room.into());
            if stand_in.is_for_many() {
                self.gaps = moved(self.gaps, 1);
                return;
            }
        }
        let Some(limits) = &self.limits else { return };
        let Key { namespace, name } = object.key();
        if self.kind == WatchKind::Namespaces && limits.is_dns_namespace(name) {
            return;
        }
        let is_tenants = !limits.is_dns_namespace(namespace);
        let known = self.shares.remove_entry(namespace.as_str());
        let (namespace, share) = known.unwrap_or_else(|| (namespace.as_str().into(), 0));
        self.ranking.remove(&(is_tenants, share, namespace.clone()));
        let share = moved(share, self.kind.share_of(bytes));
        if share > 0 {
            self.ranking.insert((is_tenants, share, namespace.clone()));
            self.shares.insert(namespace, share);
        }
        if is_added {
            self.by_size.insert(BySize(bytes, object.clone()));
        } else {
            self.by_size.remove(&BySize(bytes, object.clone()));
        }
    }
}
