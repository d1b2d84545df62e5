//! The agent's list of the records in the kernel, with the indexes by which it finds them again.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::Instant,
};

use super::{
    capacity::Capacity,
    encoding::{KernelRecord, SizeClass},
    maps::RecordMaps,
};
use crate::{forwarder::Origin, wire::Question, zone::Scope};

const MAX_ON_DEMAND: usize = 8192;
const MAX_HOT: usize = 8192;
/// So that one pod cannot take all the room.
const MAX_HOT_PER_ORIGIN: usize = MAX_HOT / 4;

#[derive(PartialEq)]
pub enum RecordKind {
    /// An answer of the zone that is inserted before anyone asks for it.
    Preloaded,
    /// An answer of the zone that is inserted when it is first asked for.
    OnDemand,
    /// A server's reply. It is boxed because a large zone has many records, and few are hot.
    Hot(Box<CacheExpiry>),
}

#[derive(Clone, Copy, PartialEq)]
pub struct CacheExpiry {
    pub expires_at: Instant,
    /// The time for its refresh, and after that for its removal.
    pub due_at: Instant,
    pub origin: Origin,
}

pub struct StoredRecord {
    pub question: Question,
    pub kind: RecordKind,
    pub scopes: Box<[Scope]>,
    checksum: u64,
    size: SizeClass,
}

pub struct Ledger<M> {
    pub maps: M,
    pub capacity: Capacity,
    records: HashMap<u64, StoredRecord>,
    /// The keys of the records that depend on each scope.
    dependents: HashMap<Scope, Vec<u64>>,
    /// Oldest first. Some may have been removed since.
    on_demand: VecDeque<u64>,
    /// By `due_at`.
    hot: BTreeSet<(Instant, u64)>,
    hot_by_origin: HashMap<Origin, usize>,
    /// Both are indexed by `SizeClass`.
    stored: [usize; 3],
    preloaded: [usize; 3],
}

impl<M: RecordMaps> Ledger<M> {
    pub fn new(maps: M, capacity: Capacity) -> Self {
        Self {
            maps,
            capacity,
            records: HashMap::new(),
            dependents: HashMap::new(),
            on_demand: VecDeque::new(),
            hot: BTreeSet::new(),
            hot_by_origin: HashMap::new(),
            stored: [0; 3],
            preloaded: [0; 3],
        }
    }

    pub fn get(&self, key: u64) -> Option<&StoredRecord> {
        self.records.get(&key)
    }

    pub fn counts(&self) -> [usize; 3] {
        self.stored
    }

    pub fn scopes(&self) -> impl Iterator<Item = &Scope> {
        self.dependents.keys()
    }

    pub fn dependents(&self, scope: &Scope) -> &[u64] {
        self.dependents.get(scope).map_or(&[], Vec::as_slice)
    }

    pub fn has_room_for_hot(&self, origin: Origin) -> bool {
        self.hot.len() < MAX_HOT && self.hot_by_origin.get(&origin) < Some(&MAX_HOT_PER_ORIGIN)
    }

    /// The time and key of the hot reply that is due first.
    pub fn first_hot(&self) -> Option<(Instant, u64)> {
        self.hot.first().copied()
    }

    /// Removes the hot replies that have expired. Returns those that are about to, and that the
    /// kernel has been answering from.
    pub fn expire_hot(&mut self, now: Instant) -> Vec<Question> {
        let mut in_use = Vec::new();
        while let Some((due_at, key)) = self.first_hot().filter(|&(due_at, _)| due_at <= now) {
            match self.records.get_mut(&key) {
                Some(StoredRecord { kind: RecordKind::Hot(expiry), question, size, .. })
                    if now < expiry.expires_at =>
                {
                    self.hot.remove(&(due_at, key));
                    self.hot.insert((expiry.expires_at, key));
                    expiry.due_at = expiry.expires_at;
                    in_use.extend(self.maps.was_asked(key, *size).then(|| question.clone()));
                }
                _ => self.remove(key),
            }
        }
        in_use
    }

    /// Replaces any record with the same key. If the new one does not fit, the old one still goes.
    pub fn insert(
        &mut self,
        record: &KernelRecord,
        question: Question,
        kind: RecordKind,
        scopes: Vec<Scope>,
    ) {
        let &KernelRecord { key, size, .. } = record;
        if kind == RecordKind::OnDemand {
            self.make_room_on_demand();
            self.on_demand.push_back(key);
        }
        let old = self.unlink(key);
        let is_unchanged = old.as_ref().is_some_and(|old| old.checksum == record.checksum());
        let is_stored = (kind != RecordKind::Preloaded || self.has_room_to_preload(size))
            && (is_unchanged || self.write(record, &kind));
        if let Some(old) = old.filter(|old| !is_stored || old.size != size) {
            self.maps.remove_record(key, old.size);
        }
        if is_stored {
            let scopes = scopes.into_boxed_slice();
            self.link(
                key,
                StoredRecord { question, kind, scopes, checksum: record.checksum(), size },
            );
        }
    }

    pub fn remove(&mut self, key: u64) {
        if let Some(stored) = self.unlink(key) {
            self.maps.remove_record(key, stored.size);
        }
    }

    fn make_room_on_demand(&mut self) {
        if self.on_demand.len() == MAX_ON_DEMAND
            && let Some(oldest) = self.on_demand.pop_front()
            && self.get(oldest).is_some_and(|stored| stored.kind == RecordKind::OnDemand)
        {
            self.remove(oldest);
        }
    }

    /// Some room is held back, so that in a zone that is too large for the maps the records that
    /// are asked for still fit.
    fn has_room_to_preload(&self, size: SizeClass) -> bool {
        let capacity = self.capacity.records(size);
        self.preloaded[size as usize] + MAX_ON_DEMAND.min(capacity / 4) < capacity
    }

    /// If the map is full, an answer of the zone evicts a hot reply, or else an on-demand record.
    fn write(&mut self, record: &KernelRecord, kind: &RecordKind) -> bool {
        if self.maps.insert_record(record).is_ok() {
            return true;
        }
        if matches!(kind, RecordKind::Hot(_)) {
            return false;
        }
        let is_evictable = |stored: &StoredRecord| {
            stored.kind != RecordKind::Preloaded && stored.size == record.size
        };
        let mut keys = self.hot.iter().map(|&(_, key)| key).chain(self.on_demand.iter().copied());
        let Some(evicted) = keys.find(|&key| self.get(key).is_some_and(is_evictable)) else {
            return false;
        };
        self.remove(evicted);
        self.maps.insert_record(record).is_ok()
    }

    /// Adds a record to the list and the indexes, and not to the kernel.
    fn link(&mut self, key: u64, mut stored: StoredRecord) {
        for scope in &mut stored.scopes {
            let dependents = self.dependents.entry(scope.clone());
            // Sharing the index's copy keeps each scope's text in memory only once.
            *scope = dependents.key().clone();
            dependents.or_default().push(key);
        }
        if let RecordKind::Hot(expiry) = &stored.kind {
            self.hot.insert((expiry.due_at, key));
            *self.hot_by_origin.entry(expiry.origin).or_default() += 1;
        }
        self.stored[stored.size as usize] += 1;
        self.preloaded[stored.size as usize] += usize::from(stored.kind == RecordKind::Preloaded);
        self.records.insert(key, stored);
    }

    /// Removes a record from the list and the indexes, and not from the kernel.
    fn unlink(&mut self, key: u64) -> Option<StoredRecord> {
        let stored = self.records.remove(&key)?;
        self.stored[stored.size as usize] -= 1;
        self.preloaded[stored.size as usize] -= usize::from(stored.kind == RecordKind::Preloaded);
        for scope in &stored.scopes {
            if let Some(keys) = self.dependents.get_mut(scope) {
                keys.retain(|&other| other != key);
                if keys.is_empty() {
                    self.dependents.remove(scope);
                }
            }
        }
        if let RecordKind::Hot(expiry) = &stored.kind {
            self.hot.remove(&(expiry.due_at, key));
            match self.hot_by_origin.get_mut(&expiry.origin) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.hot_by_origin.remove(&expiry.origin),
            }
        }
        Some(stored)
    }
}
