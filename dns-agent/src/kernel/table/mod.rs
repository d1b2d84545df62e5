//! Keeps the kernel's records in step with the zone and the resolver.
//!
//! A missing record costs only a trip to the agent, so whatever is in doubt is removed.

mod hot;
mod proof;
mod shelves;

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    time::Instant,
};

use dns_common::{verdict::Outcome, wire::OPT_LEN};
use hickory_proto::op::ResponseCode;

pub use self::shelves::Shelves;
use self::{hot::Heat, proof::Proof};
use super::{
    Capacity, Error, Fill, Programs,
    record::{self, Encoded, Expiry, Shelf},
};
use crate::{
    cluster::zone::Scope,
    resolver::{Authority, Origin, Own},
    wire::{Answer, Question},
};

const MAX_USED: usize = 8192;

#[derive(PartialEq)]
enum Kind {
    /// A record of the zone that is there ahead of any query.
    Preloaded,
    /// One that is there because it was asked for.
    Used,
    /// Boxed, since a large zone has many entries and few are hot.
    Hot(Box<Heat>),
}

struct Entry {
    question: Question,
    kind: Kind,
    scopes: Box<[Scope]>,
    seal: u64,
    shelf: Shelf,
}

pub struct Table {
    seed: u64,
    max_reply: usize,
    shelves: Shelves,
    proof: Proof,
    entries: HashMap<u64, Entry>,
    dependents: HashMap<Scope, Vec<u64>>,
    dirty: BTreeSet<Scope>,
    /// Scopes whose records gave way to a backend's replies while the zone was stale.
    displaced: HashSet<Scope>,
    /// Oldest first. Some may have gone since.
    used: VecDeque<u64>,
    hot: BTreeSet<(Instant, u64)>,
    hot_by_origin: HashMap<Origin, usize>,
    /// For each shelf, its entries, and how many of them are preloaded.
    stored: [usize; 3],
    preloaded: [usize; 3],
}

impl Table {
    pub(super) fn new(
        programs: &mut Programs,
        seed: u64,
        capacity: Capacity,
    ) -> Result<Self, Error> {
        Ok(Self {
            seed,
            max_reply: usize::MAX,
            shelves: Shelves::new(programs, capacity)?,
            proof: Proof::new(programs, seed)?,
            entries: HashMap::new(),
            dependents: HashMap::new(),
            dirty: BTreeSet::new(),
            displaced: HashSet::new(),
            used: VecDeque::new(),
            hot: BTreeSet::new(),
            hot_by_origin: HashMap::new(),
            stored: [0; 3],
            preloaded: [0; 3],
        })
    }

    /// The rules have changed, and with them perhaps every answer.
    pub fn configure(&mut self, authority: &Authority) {
        self.forget_hot();
        self.dirty.extend(self.dependents.keys().cloned());
        self.max_reply = authority.rules.max_reply.map_or(usize::MAX, usize::from);
        self.proof.configure(authority.may_prove().then_some(&authority.zone), &mut self.shelves);
    }

    fn fits(&self, question: &Question, answer: &Answer) -> bool {
        record::reply_len(&question.name, answer) + OPT_LEN <= self.max_reply
    }

    pub fn records(&self) -> usize {
        self.entries.len()
    }

    pub fn fill(&self) -> impl Iterator<Item = Fill> {
        let entries = self.stored.into_iter().chain([self.proof.listed]);
        let sizes = self.shelves.capacity.by_map().zip(entries);
        sizes.map(|((map, capacity), entries)| Fill { map, entries, capacity })
    }

    pub fn shelves(&self) -> &Shelves {
        &self.shelves
    }

    /// How the kernel would answer a question, if it would.
    pub fn outcome(&self, question: &Question, authority: &Authority) -> Option<Outcome> {
        let key = record::key(self.seed, &question.name, question.qtype.into());
        let is_denied = || {
            authority.own(question).is_some_and(|it| it.answer.rcode() == ResponseCode::NXDomain)
        };
        match self.entries.get(&key).map(|entry| &entry.kind) {
            Some(Kind::Hot(_)) => Some(Outcome::AnswerHot),
            _ if !authority.is_trusted() => None,
            Some(_) => Some(Outcome::AnswerRecord),
            None => (is_denied() && self.proof.denies(question, authority.zone.domain()))
                .then_some(Outcome::AnswerProof),
        }
    }

    pub fn invalidate(&mut self, scopes: impl IntoIterator<Item = Scope>) {
        self.dirty.extend(scopes);
    }

    /// The zone is live again, so its own records take their places back.
    pub fn reinstate(&mut self) {
        self.dirty.extend(self.displaced.drain());
    }

    pub fn is_in_step(&self) -> bool {
        self.dirty.is_empty()
    }

    /// Rewrites at most `most` scopes, so that a relist does not hold queries up.
    pub fn catch_up(&mut self, authority: &Authority, most: usize) {
        for _ in 0..most {
            // Reverse names sort first, and should be the last to find room.
            let Some(scope) = self.dirty.pop_last() else { break };
            self.rewrite(&scope, authority);
        }
        self.proof.resume(&mut self.shelves);
    }

    fn rewrite(&mut self, scope: &Scope, authority: &Authority) {
        let is_present = authority.zone.is_present(scope);
        if is_present {
            self.proof.list(scope, &mut self.shelves);
        }
        let mut outdated =
            HashSet::<u64>::from_iter(self.dependents.get(scope).into_iter().flatten().copied());
        let is_alias =
            |entry: &&Entry| entry.kind == Kind::Preloaded && entry.scopes.first() != Some(scope);
        let aliases = outdated.iter().filter_map(|key| self.entries.get(key)).filter(is_alias);
        let mut questions = Vec::from_iter(aliases.map(|entry| entry.question.clone()));
        questions.extend(authority.zone.expected_questions(scope));
        for question in questions {
            if let Some(own) = authority.own(&question)
                && let Some(record) = self.encode(&question, &own)
            {
                outdated.remove(&record.key);
                self.write(&record, question, Kind::Preloaded, own.scopes);
            }
        }
        outdated.into_iter().for_each(|key| self.remove(key));
        if !is_present {
            self.proof.unlist(scope);
        }
    }

    fn encode(&self, question: &Question, own: &Own) -> Option<Encoded> {
        Encoded::new(
            self.seed,
            &question.name,
            question.qtype.into(),
            &own.answer,
            Expiry::default(),
        )
        .filter(|_| self.fits(question, &own.answer))
    }

    /// Stores an answer of the zone's that a query needed. Denials are without number, so not those.
    pub fn load(&mut self, question: Question, own: Own) {
        let is_storable = question.is_plain()
            && !own.scopes.is_empty()
            && own.answer.rcode() == ResponseCode::NoError;
        let key =
            is_storable.then(|| record::key(self.seed, &question.name, question.qtype.into()));
        let Some(key) = key.filter(|key| !self.entries.contains_key(key)) else { return };
        let Some(record) = self.encode(&question, &own) else { return };
        if self.used.len() == MAX_USED
            && let Some(oldest) = self.used.pop_front()
            && self.entries.get(&oldest).is_some_and(|entry| entry.kind == Kind::Used)
        {
            self.remove(oldest);
        }
        self.used.push_back(key);
        self.write(&record, question, Kind::Used, own.scopes);
    }

    fn write(&mut self, record: &Encoded, question: Question, kind: Kind, scopes: Vec<Scope>) {
        let (key, seal, shelf) = (record.key, record.seal(), record.shelf);
        let (old, capacity) = (self.forget(key), self.shelves.capacity.of(shelf));
        // In a zone too large for the maps, the records that are asked for must still find room.
        let has_room = kind != Kind::Preloaded
            || self.preloaded[shelf as usize] + MAX_USED.min(capacity / 4) < capacity;
        let is_stored = has_room
            && (old.as_ref().is_some_and(|old| old.seal == seal)
                || self.shelves.put(record).is_ok()
                || (!matches!(kind, Kind::Hot(_))
                    && self.evict_guest(shelf)
                    && self.shelves.put(record).is_ok()));
        if let Some(old) = old.filter(|old| !is_stored || old.shelf != shelf) {
            self.shelves.remove(key, old.shelf);
        }
        if !is_stored {
            return;
        }
        // Each scope's text is kept once, however many records depend on it.
        let share = |scope| {
            let dependents = self.dependents.entry(scope);
            let shared = dependents.key().clone();
            dependents.or_default().push(key);
            shared
        };
        let scopes = scopes.into_iter().map(share).collect();
        if let Kind::Hot(heat) = &kind {
            self.hot.insert((heat.due_at, key));
            *self.hot_by_origin.entry(heat.origin).or_default() += 1;
        }
        self.stored[shelf as usize] += 1;
        self.preloaded[shelf as usize] += usize::from(kind == Kind::Preloaded);
        self.entries.insert(key, Entry { question, kind, scopes, seal, shelf });
    }

    /// Makes room for one of the zone's own records, if anything else is in the way.
    fn evict_guest(&mut self, shelf: Shelf) -> bool {
        let is_guest = |entry: &Entry| entry.kind != Kind::Preloaded && entry.shelf == shelf;
        let mut guests = self.hot.iter().map(|timer| timer.1).chain(self.used.iter().copied());
        let guest = guests.find(|key| self.entries.get(key).is_some_and(is_guest));
        guest.map(|key| self.remove(key)).is_some()
    }

    fn remove(&mut self, key: u64) {
        if let Some(entry) = self.forget(key) {
            self.shelves.remove(key, entry.shelf);
        }
    }

    /// Takes an entry out of the books, and leaves the kernel's copy to the caller.
    fn forget(&mut self, key: u64) -> Option<Entry> {
        let entry = self.entries.remove(&key)?;
        self.stored[entry.shelf as usize] -= 1;
        self.preloaded[entry.shelf as usize] -= usize::from(entry.kind == Kind::Preloaded);
        for scope in &entry.scopes {
            if let Some(keys) = self.dependents.get_mut(scope) {
                keys.retain(|&other| other != key);
                if keys.is_empty() {
                    self.dependents.remove(scope);
                }
            }
        }
        if let Kind::Hot(heat) = &entry.kind {
            let Heat { due_at, origin, .. } = **heat;
            self.hot.remove(&(due_at, key));
            match self.hot_by_origin.get_mut(&origin) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.hot_by_origin.remove(&origin),
            }
        }
        Some(entry)
    }
}
