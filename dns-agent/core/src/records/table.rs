//! Keeps the kernel's records in step with the route table.

use std::{
    collections::{BTreeSet, HashSet},
    time::{Duration, Instant},
};

use dns_common::{verdict::Outcome, wire::OPT_LEN};
use hickory_proto::op::ResponseCode;

use super::{
    capacity::{Capacity, MapUsage},
    denial_index::{DenialIndex, IndexFull},
    encoding::{self, Expiry, KernelRecord},
    ledger::{CacheExpiry, Ledger, RecordKind, StoredRecord},
    maps::RecordMaps,
};
use crate::{
    resolver::HotReply,
    routes::{LocalAnswer, Revision, RouteTable, ZoneTrust},
    wire::{Answer, Question},
    zone::Scope,
};

/// A hot reply is refreshed this long before it expires.
const REFRESH_LEAD: Duration = Duration::from_millis(500);
/// The datapath's clock is behind by up to three ticks, which must not add a second to a TTL.
const CLOCK_LAG: Duration = Duration::from_millis(30);

pub struct RecordTable<M> {
    seed: u64,
    ledger: Ledger<M>,
    index: DenialIndex,
    /// The route table's revision at the last `sync`.
    revision: Option<Revision>,
    max_reply: usize,
    /// Whether the kernel has been told that it may serve the zone's records.
    is_zone_live: bool,
    /// Scopes whose records have to be written again.
    dirty: BTreeSet<Scope>,
    /// Scopes whose records were replaced by a backend's replies while the zone was not trusted.
    displaced: HashSet<Scope>,
}

impl<M: RecordMaps> RecordTable<M> {
    /// `seed` is that of the datapath's hashes.
    pub fn new(maps: M, capacity: Capacity, seed: u64) -> Self {
        Self {
            seed,
            ledger: Ledger::new(maps, capacity),
            index: DenialIndex::new(seed),
            revision: None,
            max_reply: usize::MAX,
            is_zone_live: false,
            dirty: BTreeSet::new(),
            displaced: HashSet::new(),
        }
    }

    pub fn maps(&self) -> &M {
        &self.ledger.maps
    }

    pub fn record_count(&self) -> usize {
        self.ledger.counts().iter().sum()
    }

    pub fn usage(&self) -> impl Iterator<Item = MapUsage> {
        let entries = self.ledger.counts().into_iter().chain([self.index.entries()]);
        let sizes = self.ledger.capacity.by_map().zip(entries);
        sizes.map(|((map, capacity), entries)| MapUsage { map, entries, capacity })
    }

    /// How the kernel would answer a question, if it would.
    pub fn outcome(&self, question: &Question, routes: &RouteTable) -> Option<Outcome> {
        let is_denied = || {
            let local = routes.zone_answer(question);
            local.is_some_and(|local| local.answer.rcode() == ResponseCode::NXDomain)
                && self.index.denies(question, routes.zone().domain(), self.maps())
        };
        match self.ledger.get(self.key(question)).map(|stored| &stored.kind) {
            Some(RecordKind::Hot(_)) => Some(Outcome::AnswerHot),
            _ if !self.is_zone_live => None,
            Some(_) => Some(Outcome::AnswerRecord),
            None => is_denied().then_some(Outcome::AnswerProof),
        }
    }

    /// The next calls of `sync` write the records of these scopes again.
    pub fn invalidate(&mut self, scopes: impl IntoIterator<Item = Scope>) {
        self.dirty.extend(scopes);
    }

    pub fn is_synced(&self) -> bool {
        self.dirty.is_empty()
    }

    /// To be called after every change to `routes`, and then until `is_synced`. It writes at most
    /// `max_scopes` scopes, so that a relist does not hold queries up.
    ///
    /// The kernel stops serving the zone as soon as the zone is not trusted or the rules change. It
    /// starts again only when every record has been brought up to date.
    pub fn sync(&mut self, routes: &RouteTable, max_scopes: usize) -> Result<(), M::Error> {
        let is_trusted = routes.trust() == ZoneTrust::Trusted;
        let revision = routes.revision();
        let previous = self.revision.replace(revision);
        let has_new_rules = previous.is_none_or(|previous| previous.rules != revision.rules);
        if has_new_rules || !is_trusted {
            self.set_zone_live(routes, false)?;
        }
        if previous != Some(revision) {
            while let Some((_, key)) = self.ledger.first_hot() {
                self.ledger.remove(key);
            }
        }
        if has_new_rules {
            self.dirty.extend(self.ledger.scopes().cloned());
            self.max_reply = routes.rules().max_reply.map_or(usize::MAX, usize::from);
            self.index.reset(routes.allows_denial().then(|| routes.zone()), &mut self.ledger.maps);
        }
        if is_trusted && !self.displaced.is_empty() {
            self.dirty.extend(self.displaced.drain());
        }
        if has_new_rules || !self.is_synced() {
            for _ in 0..max_scopes {
                // Reverse names sort first. They are written last, in case the maps fill up.
                let Some(scope) = self.dirty.pop_last() else { break };
                self.rewrite(&scope, routes);
            }
            self.index.try_enable(&mut self.ledger.maps);
        }
        if is_trusted && self.is_synced() {
            self.set_zone_live(routes, true)?;
        }
        Ok(())
    }

    /// Says once that the denial index has overflowed.
    pub fn take_overflow(&mut self) -> Option<IndexFull> {
        self.index.overflow.take()
    }

    fn set_zone_live(&mut self, routes: &RouteTable, is_live: bool) -> Result<(), M::Error> {
        if self.is_zone_live != is_live {
            self.ledger.maps.set_zone(routes.zone().domain().labels().count() as u8, is_live)?;
            self.is_zone_live = is_live;
        }
        Ok(())
    }

    /// Preloads a scope's records, and removes every other record that depends on it.
    fn rewrite(&mut self, scope: &Scope, routes: &RouteTable) {
        let exists = routes.zone().is_present(scope);
        if exists {
            self.index.insert(scope, &mut self.ledger.maps);
        }
        let mut outdated = HashSet::<u64>::from_iter(self.ledger.dependents(scope).iter().copied());
        // These are the records of ExternalNames that point into this scope.
        let is_alias = |stored: &&StoredRecord| {
            stored.kind == RecordKind::Preloaded && stored.scopes.first() != Some(scope)
        };
        let aliases = outdated.iter().filter_map(|&key| self.ledger.get(key)).filter(is_alias);
        let mut questions = Vec::from_iter(aliases.map(|stored| stored.question.clone()));
        questions.extend(routes.zone().preloaded_questions(scope));
        for question in questions {
            if let Some(local) = routes.zone_answer(&question)
                && let Some(record) = self.encode(&question, &local.answer, Expiry::default())
            {
                outdated.remove(&record.key);
                self.ledger.insert(&record, question, RecordKind::Preloaded, local.scopes);
            }
        }
        outdated.into_iter().for_each(|key| self.ledger.remove(key));
        if !exists {
            self.index.remove(scope, &mut self.ledger.maps);
        }
    }

    /// Stores an answer of the zone that a query has needed. Denials are not stored, since any
    /// client can make up any number of them.
    pub fn insert_on_demand(&mut self, question: Question, local: LocalAnswer) {
        let is_wanted = !local.scopes.is_empty()
            && local.answer.rcode() == ResponseCode::NoError
            && self.ledger.get(self.key(&question)).is_none();
        if is_wanted && let Some(record) = self.encode(&question, &local.answer, Expiry::default())
        {
            self.ledger.insert(&record, question, RecordKind::OnDemand, local.scopes);
        }
    }

    pub fn insert_hot(&mut self, hot: HotReply, now: Instant) {
        let HotReply { question, answer, expires_at, ttl_surplus, scopes, mut origin } = hot;
        if expires_at <= now {
            return;
        }
        let known = self.ledger.get(self.key(&question));
        match known.map(|stored| &stored.kind) {
            Some(RecordKind::Hot(known)) if known.expires_at == expires_at => return,
            // A refreshed reply still counts against whoever made it hot.
            Some(RecordKind::Hot(known)) => origin = known.origin,
            _ if !self.ledger.has_room_for_hot(origin) => return,
            _ => {}
        }
        let expiry = Expiry { at_ns: self.maps().clock_ns(expires_at - CLOCK_LAG), ttl_surplus };
        let Some(record) = self.encode(&question, &answer, expiry) else { return };
        let preloaded = known.filter(|stored| stored.kind == RecordKind::Preloaded);
        self.displaced.extend(preloaded.map(|stored| stored.scopes[0].clone()));
        let due_at = Some(expires_at - REFRESH_LEAD).filter(|&at| at > now).unwrap_or(expires_at);
        let kind = RecordKind::Hot(CacheExpiry { expires_at, due_at, origin }.into());
        self.ledger.insert(&record, question, kind, scopes);
    }

    /// When `poll` next has something to do.
    pub fn wakes_at(&self) -> Option<Instant> {
        self.ledger.first_hot().map(|(due_at, _)| due_at)
    }

    /// Removes the hot replies that have expired, and returns those that are worth a refresh.
    pub fn poll(&mut self, now: Instant) -> Vec<Question> {
        self.ledger.expire_hot(now)
    }

    fn key(&self, question: &Question) -> u64 {
        encoding::key_of(self.seed, &question.name, question.qtype.into())
    }

    /// `None` if the kernel cannot answer this question, or may not send a reply so large.
    fn encode(&self, question: &Question, answer: &Answer, expiry: Expiry) -> Option<KernelRecord> {
        let fits = encoding::reply_len(&question.name, answer) + OPT_LEN <= self.max_reply;
        (question.is_plain() && fits).then(|| {
            KernelRecord::new(self.seed, &question.name, question.qtype.into(), answer, expiry)
        })?
    }
}
