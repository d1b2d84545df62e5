//! The agent's list of the records in the kernel, with the indexes by which it finds them again.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    ops::Bound,
    sync::Arc,
    time::Instant,
};

use super::{
    capacity::Capacity,
    encoding::{KernelRecord, SizeClass},
    maps::RecordMaps,
};
use crate::{
    forwarder::Origin,
    search_list::SearchList,
    wire::Question,
    zone::{Scope, is_for_all_endpoints},
};

const MAX_ON_DEMAND: usize = 16_384;
const MAX_HOT: usize = 8192;
/// The most memory for each kind of record, in the kernel and here together.
const MAX_ON_DEMAND_BYTES: usize = 7 << 20;
const MAX_HOT_BYTES: usize = 4 << 20;
/// One origin may have this fraction of the hot replies, so that one pod cannot take all the room.
const HOT_SHARES: usize = 4;
/// A change to a scope removes the records that depend on it at once, so they must be few. Those
/// of all a Service's endpoints may be many, and are removed this many at a time.
pub const MAX_DEPENDENTS: usize = 512;
/// What an entry of `Ledger::addresses` takes.
const ADDRESS_ENTRY_BYTES: usize = 48;

#[derive(PartialEq)]
pub enum RecordKind {
    /// An answer of the zone that is inserted before anyone asks for it.
    Preloaded,
    /// An answer of the zone that is inserted when it is first asked for.
    OnDemand,
    /// A server's reply. It is boxed because a large zone has many records, and few are hot.
    Hot(Box<CacheExpiry>),
}

#[derive(PartialEq)]
pub struct CacheExpiry {
    pub expires_at: Instant,
    /// The time for its refresh, and after that for its removal.
    pub due_at: Instant,
    pub origin: Origin,
    /// As in `HotReply`.
    pub search: Option<Arc<SearchList>>,
}

pub struct StoredRecord {
    pub question: Question,
    pub kind: RecordKind,
    pub scopes: Box<[Scope]>,
    entry: MapEntry,
}

/// What the kernel has under a key.
#[derive(Clone, Copy)]
struct MapEntry {
    checksum: u64,
    size: SizeClass,
}

impl StoredRecord {
    /// The memory that it takes, in the kernel and here.
    fn bytes(&self) -> usize {
        let whole = 144 + self.question.name.as_str().len() + 56 * self.scopes.len();
        self.entry.size.bytes() + if self.is_own_address() { ADDRESS_ENTRY_BYTES } else { whole }
    }

    /// Whether it is the preloaded A or AAAA record of its only scope.
    fn is_own_address(&self) -> bool {
        self.kind == RecordKind::Preloaded
            && self.question.qtype.is_ip_addr()
            && *self.scopes == *std::slice::from_ref(&self.question.name)
    }
}

#[derive(Clone, Copy, Default)]
struct Usage {
    records: usize,
    bytes: usize,
}

pub struct Ledger<M> {
    pub maps: M,
    pub capacity: Capacity,
    pub max_preloaded_bytes: usize,
    /// Most records of a large zone are their own scope's addresses. Their keys follow from the scope,
    /// so they need no more than this.
    addresses: HashMap<u64, MapEntry>,
    /// All other records.
    records: HashMap<u64, StoredRecord>,
    /// The keys of those that depend on each scope.
    dependents: BTreeSet<(Scope, u64)>,
    /// Oldest first. Some may have been removed since.
    on_demand: VecDeque<u64>,
    /// By `due_at`.
    hot: BTreeSet<(Instant, u64)>,
    hot_by_origin: HashMap<Origin, Usage>,
    preloaded_bytes: usize,
    on_demand_bytes: usize,
    hot_bytes: usize,
    /// Both are indexed by `SizeClass`.
    stored: [usize; 3],
    preloaded: [usize; 3],
}

impl<M: RecordMaps> Ledger<M> {
    pub fn new(maps: M, capacity: Capacity) -> Self {
        Self {
            maps,
            capacity,
            addresses: HashMap::new(),
            records: HashMap::new(),
            max_preloaded_bytes: 0,
            dependents: BTreeSet::new(),
            on_demand: VecDeque::new(),
            hot: BTreeSet::new(),
            hot_by_origin: HashMap::new(),
            preloaded_bytes: 0,
            on_demand_bytes: 0,
            hot_bytes: 0,
            stored: [0; 3],
            preloaded: [0; 3],
        }
    }

    /// `None` also for a scope's own addresses.
    pub fn get(&self, key: u64) -> Option<&StoredRecord> {
        self.records.get(&key)
    }

    pub fn is_own_address(&self, key: u64) -> bool {
        self.addresses.contains_key(&key)
    }

    pub fn kind(&self, key: u64) -> Option<&RecordKind> {
        let of_address = self.is_own_address(key).then_some(&RecordKind::Preloaded);
        of_address.or_else(|| self.get(key).map(|stored| &stored.kind))
    }

    /// The memory that a record takes, in the kernel and here.
    pub fn bytes(&self, key: u64) -> usize {
        let of_address = self.addresses.get(&key).map(|it| it.size.bytes() + ADDRESS_ENTRY_BYTES);
        of_address.or_else(|| self.get(key).map(StoredRecord::bytes)).unwrap_or(0)
    }

    pub fn preloaded_count(&self) -> usize {
        self.preloaded.iter().sum()
    }

    pub fn counts(&self) -> [usize; 3] {
        self.stored
    }

    /// The next scope in order on which a record depends.
    pub fn scope_after(&self, last: &Scope) -> Option<&Scope> {
        let later = (Bound::Excluded((last.clone(), u64::MAX)), Bound::Unbounded);
        self.dependents.range(later).next().map(|(scope, _)| scope)
    }

    /// Without the scope's own addresses.
    pub fn dependents(&self, scope: &Scope) -> impl Iterator<Item = u64> {
        self.dependents.range((scope.clone(), 0)..=(scope.clone(), u64::MAX)).map(|&(_, key)| key)
    }

    pub fn has_room_for_hot(&self, origin: Origin) -> bool {
        let own = self.hot_by_origin.get(&origin).copied().unwrap_or_default();
        self.hot.len().max(own.records * HOT_SHARES) < MAX_HOT
            && own.bytes * HOT_SHARES < MAX_HOT_BYTES
    }

    pub fn hot_keys(&self) -> impl Iterator<Item = u64> {
        self.hot.iter().map(|&(_, key)| key)
    }

    /// The time and key of the hot reply that is due first.
    pub fn first_hot(&self) -> Option<(Instant, u64)> {
        self.hot.first().copied()
    }

    /// Removes the hot replies that have expired. Returns those that are about to, and that the
    /// kernel has been answering from.
    pub fn expire_hot(&mut self, now: Instant) -> Vec<(Question, Option<Arc<SearchList>>)> {
        let mut in_use = Vec::new();
        while let Some((due_at, key)) = self.first_hot().filter(|&(due_at, _)| due_at <= now) {
            match self.records.get_mut(&key) {
                Some(StoredRecord { kind: RecordKind::Hot(expiry), question, entry, .. })
                    if now < expiry.expires_at =>
                {
                    self.hot.remove(&(due_at, key));
                    self.hot.insert((expiry.expires_at, key));
                    expiry.due_at = expiry.expires_at;
                    if self.maps.was_asked(key, entry.size) {
                        in_use.push((question.clone(), expiry.search.clone()));
                    }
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
        let scopes = scopes.into_boxed_slice();
        let entry = MapEntry { checksum: record.checksum(), size };
        let new = StoredRecord { question, kind, scopes, entry };
        if new.kind == RecordKind::OnDemand {
            if !self.has_room_in_scopes(&new) {
                return;
            }
            self.make_room_on_demand(new.bytes());
            self.on_demand.push_back(key);
        }
        let old = self.unlink(key);
        let is_unchanged = old.as_ref().is_some_and(|old| old.checksum == entry.checksum);
        let is_stored = self.has_room_for(&new) && (is_unchanged || self.write(record, &new.kind));
        if let Some(old) = old.filter(|old| !is_stored || old.size != size) {
            self.maps.remove_record(key, old.size);
        }
        if is_stored {
            self.link(key, new);
        }
    }

    pub fn remove(&mut self, key: u64) {
        if let Some(entry) = self.unlink(key) {
            self.maps.remove_record(key, entry.size);
        }
    }

    fn make_room_on_demand(&mut self, bytes: usize) {
        while (self.on_demand.len() == MAX_ON_DEMAND
            || self.on_demand_bytes + bytes > MAX_ON_DEMAND_BYTES)
            && let Some(oldest) = self.on_demand.pop_front()
        {
            if self.get(oldest).is_some_and(|stored| stored.kind == RecordKind::OnDemand) {
                self.remove(oldest);
            }
        }
    }

    fn has_room_for(&self, new: &StoredRecord) -> bool {
        match new.kind {
            RecordKind::Preloaded => {
                self.preloaded_bytes + new.bytes() <= self.max_preloaded_bytes
                    && self.has_room_to_preload(new.entry.size)
                    && self.has_room_in_scopes(new)
            }
            RecordKind::OnDemand => true,
            RecordKind::Hot(_) => {
                self.hot_bytes + new.bytes() <= MAX_HOT_BYTES && self.has_room_in_scopes(new)
            }
        }
    }

    /// A scope's own preloaded records are few, and other records cannot crowd them out.
    fn has_room_in_scopes(&self, new: &StoredRecord) -> bool {
        let mut scopes = new.scopes.iter().skip((new.kind == RecordKind::Preloaded).into());
        scopes.all(|it| {
            is_for_all_endpoints(it) || self.dependents(it).nth(MAX_DEPENDENTS - 1).is_none()
        })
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
        let size = record.size as usize;
        if matches!(kind, RecordKind::Hot(_)) || self.stored[size] == self.preloaded[size] {
            return false;
        }
        let is_evictable = |stored: &StoredRecord| {
            stored.kind != RecordKind::Preloaded && stored.entry.size == record.size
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
        let size = stored.entry.size as usize;
        self.stored[size] += 1;
        self.preloaded[size] += usize::from(stored.kind == RecordKind::Preloaded);
        *self.bytes_of(&stored.kind) += stored.bytes();
        if stored.is_own_address() {
            self.addresses.insert(key, stored.entry);
            return;
        }
        for scope in &mut stored.scopes {
            // Sharing a copy keeps each scope's text in memory only once.
            let neighbour = self.dependents.range((scope.clone(), 0)..).next();
            let copies = [neighbour.map(|(name, _)| name), Some(&stored.question.name)];
            if let Some(copy) = copies.into_iter().flatten().find(|copy| *copy == scope) {
                *scope = copy.clone();
            }
            self.dependents.insert((scope.clone(), key));
        }
        if let RecordKind::Hot(expiry) = &stored.kind {
            self.hot.insert((expiry.due_at, key));
            let usage = self.hot_by_origin.entry(expiry.origin).or_default();
            usage.records += 1;
            usage.bytes += stored.bytes();
        }
        self.records.insert(key, stored);
    }

    /// Removes a record from the list and the indexes, and not from the kernel.
    fn unlink(&mut self, key: u64) -> Option<MapEntry> {
        if let Some(entry) = self.addresses.remove(&key) {
            self.stored[entry.size as usize] -= 1;
            self.preloaded[entry.size as usize] -= 1;
            self.preloaded_bytes -= entry.size.bytes() + ADDRESS_ENTRY_BYTES;
            return Some(entry);
        }
        let stored = self.records.remove(&key)?;
        let size = stored.entry.size as usize;
        self.stored[size] -= 1;
        self.preloaded[size] -= usize::from(stored.kind == RecordKind::Preloaded);
        for scope in &stored.scopes {
            self.dependents.remove(&(scope.clone(), key));
        }
        *self.bytes_of(&stored.kind) -= stored.bytes();
        if let RecordKind::Hot(expiry) = &stored.kind {
            self.hot.remove(&(expiry.due_at, key));
            match self.hot_by_origin.get_mut(&expiry.origin) {
                Some(usage) if usage.records > 1 => {
                    usage.records -= 1;
                    usage.bytes -= stored.bytes();
                }
                _ => _ = self.hot_by_origin.remove(&expiry.origin),
            }
        }
        Some(stored.entry)
    }

    fn bytes_of(&mut self, kind: &RecordKind) -> &mut usize {
        match kind {
            RecordKind::Preloaded => &mut self.preloaded_bytes,
            RecordKind::OnDemand => &mut self.on_demand_bytes,
            RecordKind::Hot(_) => &mut self.hot_bytes,
        }
    }
}
