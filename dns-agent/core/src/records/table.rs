//! Keeps the kernel's records in step with the route table.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use dns_common::{shortcut::shortcut_key, verdict::Outcome, wire::OPT_LEN};
use hickory_proto::{op::ResponseCode, rr::RecordType};

use super::{
    capacity::{Capacity, MapUsage},
    denial_index::{DenialIndex, IndexFull},
    encoding::{self, Expiry, KernelRecord},
    ledger::{CacheExpiry, Ledger, MAX_DEPENDENTS, RecordKind, StoredRecord},
    maps::RecordMaps,
};
use crate::{
    model::USUAL_SERVICES,
    resolver::{HotReply, REFRESH_LEAD},
    routes::{LocalAnswer, Revision, RouteTable, ZoneTrust},
    search_list::SearchList,
    wire::{Answer, Name, Question},
    zone::{Scope, ScopeCursor, is_for_all_endpoints},
};

/// The datapath's clock is behind by up to three ticks, which must not add a second to a TTL.
const CLOCK_LAG: Duration = Duration::from_millis(30);

/// The memory for preloaded records, for each Service. A smaller cluster has that of a usual one.
const PRELOADED_BYTES_PER_SERVICE: usize = 1600;
/// Beyond this many preloaded records, SRV, PTR and empty replies wait until they are asked for. A node
/// asks for few of a large cluster's Services, and they would take three quarters of the memory.
const PRELOADED_IN_FULL: usize = 4096;
/// Once a scope's preloaded records take this much, its others wait until they are asked for.
const MAX_PRELOADED_BYTES_PER_SCOPE: usize = 4096;
/// Removing this many records takes about as long as writing one.
const REMOVALS_PER_STEP: usize = 4;

const ADDRESS_TYPES: [RecordType; 2] = [RecordType::A, RecordType::AAAA];

/// How far a pass over every scope has come.
enum Pass {
    /// It visits the scopes that only the kernel still has, in order, and was last at this one.
    Kernel(Scope),
    Zone(ScopeCursor),
}

pub struct RecordTable<M> {
    seed: u64,
    ledger: Ledger<M>,
    index: DenialIndex,
    /// The route table's revision at the last `sync`.
    revision: Option<Revision>,
    /// `Zone::wide_changes` at the last `sync`.
    wide_changes: u64,
    knows_all_names: bool,
    max_reply: usize,
    /// Whether the kernel has been told that it may serve the zone's records.
    is_zone_live: bool,
    /// Scopes whose records have to be written again.
    dirty: BTreeSet<Scope>,
    /// Set while the records of every scope have to be written again.
    pass: Option<Pass>,
    /// The questions of ExternalNames whose records were removed because their target changed.
    aliases: Vec<Question>,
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
            pass: None,
            aliases: Vec::new(),
            wide_changes: 0,
            knows_all_names: true,
            displaced: HashSet::new(),
        }
    }

    pub fn maps(&self) -> &M {
        &self.ledger.maps
    }

    pub fn seed(&self) -> u64 {
        self.seed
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
        match self.ledger.kind(self.key(question)) {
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
        self.dirty.is_empty() && self.aliases.is_empty() && self.pass.is_none()
    }

    /// To be called after every change to `routes`, and then until `is_synced`. It stops once it
    /// has built about `max_steps` records, so that no change holds queries up.
    ///
    /// The kernel stops serving the zone as soon as the zone is not trusted or the rules change. It
    /// starts again only when every record has been brought up to date.
    pub fn sync(&mut self, routes: &RouteTable, max_steps: usize) -> Result<(), M::Error> {
        let is_trusted = routes.trust() == ZoneTrust::Trusted;
        let revision = routes.revision();
        let previous = self.revision.replace(revision);
        let has_new_rules = previous.is_none_or(|previous| previous.rules != revision.rules);
        if has_new_rules || !is_trusted {
            self.set_zone_live(routes, false)?;
        }
        if previous != Some(revision) {
            self.remove_hot(|_, _| true);
        }
        let zone = routes.zone();
        let last_wide_changes = std::mem::replace(&mut self.wide_changes, zone.wide_changes());
        if has_new_rules || last_wide_changes != self.wide_changes {
            self.pass = Some(Pass::Kernel(Scope::default()));
            self.max_reply = routes.rules().least_max_reply().map_or(usize::MAX, usize::from);
        }
        if has_new_rules || zone.knows_all_names() != self.knows_all_names {
            self.knows_all_names = zone.knows_all_names();
            self.index.reset(zone, routes.exemptions(), &mut self.ledger.maps);
        }
        if is_trusted && !self.displaced.is_empty() {
            self.dirty.extend(self.displaced.drain());
        }
        if !self.is_synced() {
            let services = zone.service_count().min(self.ledger.capacity.services());
            self.ledger.max_preloaded_bytes =
                services.max(USUAL_SERVICES) * PRELOADED_BYTES_PER_SERVICE;
            let mut steps = 0;
            while steps < max_steps && !self.is_synced() {
                steps += 1 + self.do_next(routes);
            }
            if self.is_synced() {
                self.index.try_enable(&mut self.ledger.maps);
            }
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

    /// Does the most urgent piece of work, and returns how many steps that took.
    fn do_next(&mut self, routes: &RouteTable) -> usize {
        // Reverse names sort first. They are written last, in case the maps fill up.
        if let Some(scope) = self.dirty.pop_last() {
            return self.rewrite(&scope, routes);
        }
        if let Some(question) = self.aliases.pop() {
            // Its own scope may have changed since.
            if routes.zone().preloaded_questions(&question.name).contains(&question) {
                self.preload(question, routes);
            }
            return 1;
        }
        let zone = routes.zone();
        let scope = match &mut self.pass {
            Some(Pass::Kernel(last)) => {
                let sources = [self.ledger.scope_after(last), self.index.name_after(last)];
                let next = sources.into_iter().flatten().min().cloned();
                self.pass =
                    Some(next.clone().map_or(Pass::Zone(zone.scope_cursor()), Pass::Kernel));
                next.filter(|scope| zone.preloaded_questions(scope).is_empty())
            }
            Some(Pass::Zone(cursor)) => {
                let next = zone.next_scope(cursor);
                self.pass.take_if(|_| next.is_none());
                next
            }
            None => None,
        };
        scope.map_or(0, |scope| self.rewrite(&scope, routes))
    }

    /// Preloads a scope's records, and removes every other record that depends on it. Returns how
    /// many steps that took.
    fn rewrite(&mut self, scope: &Scope, routes: &RouteTable) -> usize {
        let exists = routes.zone().is_present(scope);
        if exists {
            self.index.insert(scope, &mut self.ledger.maps);
        }
        let mut outdated =
            HashSet::<u64>::from_iter(self.ledger.dependents(scope).take(MAX_DEPENDENTS));
        if outdated.len() == MAX_DEPENDENTS && is_for_all_endpoints(scope) {
            self.dirty.insert(scope.clone());
        } else if outdated.len() == MAX_DEPENDENTS {
            outdated.extend(self.ledger.dependents(scope));
        }
        let own = ADDRESS_TYPES.map(|qtype| self.key(&Question::new(scope.clone(), qtype)));
        outdated.extend(own.into_iter().filter(|&key| self.ledger.is_own_address(key)));
        let mut steps = outdated.len() / REMOVALS_PER_STEP;
        let mut bytes = 0;
        for question in routes.zone().preloaded_questions(scope) {
            if bytes >= MAX_PRELOADED_BYTES_PER_SCOPE {
                break;
            }
            steps += 1;
            if let Some(key) = self.preload(question, routes) {
                outdated.remove(&key);
                bytes += self.ledger.bytes(key);
            }
        }
        let is_alias = |stored: &&StoredRecord| {
            stored.kind == RecordKind::Preloaded && stored.scopes.first() != Some(scope)
        };
        for key in outdated {
            let alias = self.ledger.get(key).filter(is_alias);
            self.aliases.extend(alias.map(|stored| stored.question.clone()));
            self.ledger.remove(key);
        }
        if !exists {
            self.index.remove(scope, &mut self.ledger.maps);
        }
        steps
    }

    /// Returns the key, unless the zone has no answer that the kernel could send, or it has to wait.
    fn preload(&mut self, question: Question, routes: &RouteTable) -> Option<u64> {
        // One that has been asked for stays, in its new form.
        let is_wanted = self.ledger.preloaded_count() < PRELOADED_IN_FULL
            || self.ledger.kind(self.key(&question)).is_some();
        if !(is_wanted || question.qtype.is_ip_addr()) {
            return None;
        }
        let local = routes.zone_answer(&question)?;
        let is_empty = local.answer.rcode() == ResponseCode::NoError && !local.answer.is_positive();
        if is_empty && !is_wanted {
            return None;
        }
        let record = self.encode(&question, &local.answer, Expiry::default())?;
        self.ledger.insert(&record, question, RecordKind::Preloaded, local.scopes);
        Some(record.key)
    }

    /// Stores an answer of the zone that a query has needed. Denials are not stored, since any
    /// client can make up any number of them.
    pub fn insert_on_demand(&mut self, question: Question, local: LocalAnswer) {
        let is_wanted = !local.scopes.is_empty()
            && local.answer.rcode() == ResponseCode::NoError
            && self.ledger.kind(self.key(&question)).is_none();
        if is_wanted && let Some(record) = self.encode(&question, &local.answer, Expiry::default())
        {
            self.ledger.insert(&record, question, RecordKind::OnDemand, local.scopes);
        }
    }

    pub fn insert_hot(&mut self, hot: HotReply, now: Instant) {
        let HotReply { question, answer, expires_at, ttl_surplus, scopes, mut origin, search } =
            hot;
        if expires_at <= now {
            return;
        }
        let key =
            search.as_ref().map_or(self.key(&question), |it| self.shortcut_key(&question, it));
        let known = self.ledger.kind(key);
        match known {
            Some(RecordKind::Hot(known)) if known.expires_at == expires_at => return,
            // A refreshed reply still counts against whoever made it hot.
            Some(RecordKind::Hot(known)) => origin = known.origin,
            _ if !self.ledger.has_room_for_hot(origin) => return,
            _ => {}
        }
        let expiry = Expiry { at_ns: self.maps().clock_ns(expires_at - CLOCK_LAG), ttl_surplus };
        let Some(record) = self.encode(&question, &answer, expiry) else { return };
        let record = record.with_key(key);
        if known == Some(&RecordKind::Preloaded) {
            let scope = self.ledger.get(key).map_or(&question.name, |stored| &stored.scopes[0]);
            self.displaced.insert(scope.clone());
        }
        let due_at = Some(expires_at - REFRESH_LEAD).filter(|&at| at > now).unwrap_or(expires_at);
        let kind = RecordKind::Hot(CacheExpiry { expires_at, due_at, origin, search }.into());
        self.ledger.insert(&record, question, kind, scopes);
    }

    /// Removes hot replies, and returns how many. `is_hit` gets the name, and whether the reply was
    /// built with the cluster's zone.
    pub fn remove_hot(&mut self, is_hit: impl Fn(&Name, bool) -> bool) -> usize {
        let is_hit = |it: &StoredRecord| is_hit(&it.question.name, !it.scopes.is_empty());
        let keys = self.ledger.hot_keys().filter(|&key| self.ledger.get(key).is_some_and(is_hit));
        let keys = Vec::from_iter(keys);
        keys.iter().for_each(|&key| self.ledger.remove(key));
        keys.len()
    }

    pub fn remove_shortcut(&mut self, name: &Name, search: &SearchList) {
        for qtype in ADDRESS_TYPES {
            self.ledger.remove(self.shortcut_key(&Question::new(name.clone(), qtype), search));
        }
    }

    /// When `poll` next has something to do.
    pub fn wakes_at(&self) -> Option<Instant> {
        self.ledger.first_hot().map(|(due_at, _)| due_at)
    }

    /// Removes the hot replies that have expired, and returns those that are worth a refresh. A search
    /// shortcut comes with its list.
    pub fn poll(&mut self, now: Instant) -> Vec<(Question, Option<Arc<SearchList>>)> {
        self.ledger.expire_hot(now)
    }

    fn key(&self, question: &Question) -> u64 {
        encoding::key_of(self.seed, &question.name, question.qtype.into())
    }

    fn shortcut_key(&self, question: &Question, search: &SearchList) -> u64 {
        shortcut_key(self.key(question), search.id)
    }

    /// `None` if the kernel cannot answer this question, or may not send a reply so large.
    fn encode(&self, question: &Question, answer: &Answer, expiry: Expiry) -> Option<KernelRecord> {
        let fits = encoding::reply_len(&question.name, answer) + OPT_LEN <= self.max_reply;
        (question.is_plain() && fits).then(|| {
            KernelRecord::new(self.seed, &question.name, question.qtype.into(), answer, expiry)
        })?
    }
}
