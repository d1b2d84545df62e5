//! Keeps the kernel's records in step with the zone and the resolver.
//!
//! A missing record costs only a trip to the agent, so whatever is in doubt is removed.

mod proof;
mod shelves;

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    time::{Duration, Instant},
};

use dns_common::wire::{HEADER_LEN, OPT_LEN, QUESTION_TAIL_LEN};
use hickory_proto::op::ResponseCode;

use self::{proof::Proof, shelves::Shelves};
use super::{
    Error, Programs, monotonic_ns,
    record::{self, Encoded, Expiry},
};
use crate::{
    cluster::zone::Scope,
    resolver::{Authority, Hot, Origin, Own},
    wire::{Answer, Question},
};

const MAX_USED: usize = 8192;
const MAX_HOT: usize = 8192;
/// So that one pod cannot take all the room.
const MAX_HOT_PER_ORIGIN: usize = MAX_HOT / 4;
const REFRESH_LEAD: Duration = Duration::from_millis(500);
/// The datapath's clock is behind by up to two ticks, which must not add a second to a TTL.
const CLOCK_LAG: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A record of the zone that is there ahead of any query.
    Preloaded,
    /// One that is there because it was asked for.
    Used,
    Hot {
        expires_at: Instant,
        due_at: Instant,
        origin: Origin,
    },
}

struct Entry {
    question: Question,
    kind: Kind,
    scopes: Vec<Scope>,
    seal: u64,
    is_large: bool,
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
}

impl Table {
    pub(super) fn new(programs: &mut Programs, seed: u64) -> Result<Self, Error> {
        Ok(Self {
            seed,
            max_reply: usize::MAX,
            shelves: Shelves::new(programs)?,
            proof: Proof::new(programs, seed)?,
            entries: HashMap::new(),
            dependents: HashMap::new(),
            dirty: BTreeSet::new(),
            displaced: HashSet::new(),
            used: VecDeque::new(),
            hot: BTreeSet::new(),
            hot_by_origin: HashMap::new(),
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
        HEADER_LEN
            + question.name.as_str().len()
            + 1
            + QUESTION_TAIL_LEN
            + answer.body().len()
            + OPT_LEN
            <= self.max_reply
    }

    pub fn records(&self) -> usize {
        self.entries.len()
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
            let Some(scope) = self.dirty.pop_first() else { break };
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
        let key = record::key(self.seed, &question.name, question.qtype.into());
        if !is_storable || self.entries.contains_key(&key) {
            return;
        }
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

    pub fn promote(&mut self, hot: Hot, now: Instant) {
        let Hot { question, answer, expires_at, ttl_surplus, scopes, origin } = hot;
        let key = record::key(self.seed, &question.name, question.qtype.into());
        let known = self.entries.get(&key);
        let origin = match known.map(|entry| entry.kind) {
            _ if !question.is_plain() || !self.fits(&question, &answer) || expires_at <= now => {
                return;
            }
            Some(Kind::Hot { expires_at: known, .. }) if known == expires_at => return,
            Some(Kind::Hot { origin: first, .. }) => first,
            _ if self.hot.len() >= MAX_HOT
                || self.hot_by_origin.get(&origin) >= Some(&MAX_HOT_PER_ORIGIN) =>
            {
                return;
            }
            _ => origin,
        };
        self.displaced.extend(
            known
                .filter(|entry| entry.kind == Kind::Preloaded)
                .map(|entry| entry.scopes[0].clone()),
        );
        let left = expires_at.saturating_duration_since(Instant::now() + CLOCK_LAG);
        let expiry = Expiry { at_ns: monotonic_ns() + left.as_nanos() as u64, ttl_surplus };
        if let Some(record) =
            Encoded::new(self.seed, &question.name, question.qtype.into(), &answer, expiry)
        {
            let due_at =
                Some(expires_at - REFRESH_LEAD).filter(|&at| at > now).unwrap_or(expires_at);
            self.write(&record, question, Kind::Hot { expires_at, due_at, origin }, scopes);
        }
    }

    pub fn forget_hot(&mut self) {
        while let Some(&(_, key)) = self.hot.first() {
            self.remove(key);
        }
    }

    pub fn wakes_at(&self) -> Option<Instant> {
        self.hot.first().map(|timer| timer.0)
    }

    /// Removes hot replies that have expired, and returns those that are worth a refresh.
    pub fn poll(&mut self, now: Instant) -> Vec<Question> {
        let mut wanted = Vec::new();
        while let Some(&(due, key)) = self.hot.first().filter(|timer| timer.0 <= now) {
            match self.entries.get_mut(&key) {
                Some(Entry {
                    kind: Kind::Hot { expires_at, due_at, .. },
                    question,
                    is_large,
                    ..
                }) if now < *expires_at => {
                    self.hot.remove(&(due, key));
                    self.hot.insert((*expires_at, key));
                    *due_at = *expires_at;
                    wanted.extend(self.shelves.was_asked(key, *is_large).then(|| question.clone()));
                }
                _ => self.remove(key),
            }
        }
        wanted
    }

    fn write(&mut self, record: &Encoded, question: Question, kind: Kind, scopes: Vec<Scope>) {
        let (key, seal, is_large) = (record.key, record.seal(), record.is_large());
        let old = self.forget(key);
        let is_stored = old.as_ref().is_some_and(|old| old.seal == seal)
            || self.shelves.put(record).is_ok()
            || (kind == Kind::Preloaded
                && self.evict_guest(is_large)
                && self.shelves.put(record).is_ok());
        if let Some(old) = old.filter(|old| !is_stored || old.is_large != is_large) {
            self.shelves.remove(key, old.is_large);
        }
        if !is_stored {
            return;
        }
        for scope in &scopes {
            self.dependents.entry(scope.clone()).or_default().push(key);
        }
        if let Kind::Hot { due_at, origin, .. } = kind {
            self.hot.insert((due_at, key));
            *self.hot_by_origin.entry(origin).or_default() += 1;
        }
        self.entries.insert(key, Entry { question, kind, scopes, seal, is_large });
    }

    /// Makes room for one of the zone's own records, if anything else is in the way.
    fn evict_guest(&mut self, is_large: bool) -> bool {
        let is_guest = |entry: &Entry| entry.kind != Kind::Preloaded && entry.is_large == is_large;
        let mut guests = self.hot.iter().map(|timer| timer.1).chain(self.used.iter().copied());
        let guest = guests.find(|key| self.entries.get(key).is_some_and(is_guest));
        guest.map(|key| self.remove(key)).is_some()
    }

    fn remove(&mut self, key: u64) {
        if let Some(entry) = self.forget(key) {
            self.shelves.remove(key, entry.is_large);
        }
    }

    /// Takes an entry out of the books, and leaves the kernel's copy to the caller.
    fn forget(&mut self, key: u64) -> Option<Entry> {
        let entry = self.entries.remove(&key)?;
        for scope in &entry.scopes {
            if let Some(keys) = self.dependents.get_mut(scope) {
                keys.retain(|&other| other != key);
                if keys.is_empty() {
                    self.dependents.remove(scope);
                }
            }
        }
        if let Kind::Hot { due_at, origin, .. } = entry.kind {
            self.hot.remove(&(due_at, key));
            match self.hot_by_origin.get_mut(&origin) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.hot_by_origin.remove(&origin),
            }
        }
        Some(entry)
    }
}
