//! Carries out the route table's decision for each query.
//!
//! Every method that takes the time may queue `Effect`s. The caller takes them with `next_effect`.

use std::{
    borrow::Cow,
    collections::{BTreeSet, VecDeque},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use quick_cache::unsync;

use super::{
    audit::{Audit, AuditCounts, AuditNotice},
    cache::{Cache, CachedReply},
    effect::{Client, Effect, HotReply, Reply, ReplySource},
    fallback::{Fallback, LastResort, OrdinaryPath},
};
use crate::{
    forwarder::{
        self, Attempt, AttemptResult, Failure, Forwarder, ForwarderEvent, Health, Origin, Pool,
        Purpose, Request, RoutedQuestion,
    },
    model::Change,
    routes::{
        Action, Arrival, Caching, ClusterDns, Forward, Freshness, LocalAnswer, Route,
        RouteSettings, RouteTable,
    },
    rules::DnsRules,
    upstream::Upstream,
    wire::{Answer, Name, Question, Sections},
    zone::{Scope, ZoneSettings},
};

const LARGE_ANSWERS: usize = 64;
/// An answer of the zone with fewer bytes than this is quick to build again.
const LARGE_ANSWER_BYTES: usize = 256;
const RECENT_DENIALS: usize = 8192;
/// A reply behind an alias is encoded anew for each client, so a larger one is left to cluster DNS.
const MAX_ALIASED_BYTES: usize = 4096;

/// `None` keeps a question open for a client that has already been served stale data.
type Waiter<C> = Option<(Client<C>, Forward)>;

/// `C` is whatever the caller needs to reply to a client.
pub struct Resolver<C> {
    routes: RouteTable,
    /// Cleared whenever the zone or the route table changes.
    large_answers: unsync::Cache<Question, LocalAnswer>,
    /// Questions under `--nxdomain`. One that is asked again goes to the kernel.
    recent_denials: unsync::Cache<Question, ()>,
    cache: Cache,
    forwarder: Forwarder<Waiter<C>>,
    audit: Audit,
    private_zones: Vec<Name>,
    is_behind: bool,
    effects: VecDeque<Effect<C>>,
}

/// Changes to what the resolver knows.
impl<C> Resolver<C> {
    pub fn new(zone: ZoneSettings, settings: RouteSettings, seed: u64, now: Instant) -> Self {
        let audit = Audit::new(seed as u32 as usize, zone.ttl, now);
        let stub_zones = settings.stub_zones.iter().map(|(zone, _)| zone);
        let mut resolver = Self {
            private_zones: stub_zones.chain(&settings.denied_zones).cloned().collect(),
            is_behind: false,
            routes: RouteTable::new(zone, settings),
            large_answers: unsync::Cache::new(LARGE_ANSWERS),
            recent_denials: unsync::Cache::new(RECENT_DENIALS),
            cache: Cache::new(),
            forwarder: Forwarder::new(seed),
            audit,
            effects: VecDeque::new(),
        };
        resolver.update_pools(now);
        resolver
    }

    /// Returns the scopes whose answers may now differ.
    pub fn apply(&mut self, change: Change) -> BTreeSet<Scope> {
        self.routes_mut().apply(change)
    }

    pub fn set_freshness(&mut self, freshness: Freshness) {
        self.routes_mut().set_freshness(freshness);
    }

    /// Drops what was cached under the old rules.
    pub fn set_rules(&mut self, rules: Arc<DnsRules>, zone: ZoneSettings, now: Instant) {
        self.cache.clear();
        self.audit.restart(zone.ttl, now);
        self.routes_mut().set_rules(rules, zone);
        self.update_pools(now);
    }

    pub fn set_cluster_dns(&mut self, cluster_dns: ClusterDns, now: Instant) {
        self.routes_mut().set_cluster_dns(cluster_dns);
        self.update_pools(now);
    }

    /// The new servers may hold other data, so the cache is dropped.
    pub fn set_upstreams(&mut self, servers: Vec<Upstream>, now: Instant) {
        self.cache.clear();
        self.routes_mut().set_upstreams(servers);
        self.update_pools(now);
    }

    /// While this is set, questions that would have to be forwarded are handed back if they can be.
    pub fn set_behind(&mut self, is_behind: bool) {
        self.is_behind = is_behind;
    }

    fn routes_mut(&mut self) -> &mut RouteTable {
        if !self.large_answers.is_empty() {
            self.large_answers.clear();
        }
        &mut self.routes
    }

    fn update_pools(&mut self, now: Instant) {
        let routes = self.routes.routes();
        self.with_forwarder(now, |forwarder, events| forwarder.set_routes(routes, now, events));
    }
}

/// Views of its state.
impl<C> Resolver<C> {
    pub fn routes(&self) -> &RouteTable {
        &self.routes
    }

    pub fn pools(&self) -> &[Pool] {
        self.forwarder.pools()
    }

    /// The servers of a route that share the best health, among those no worse than `worst`.
    pub fn healthiest(&self, route: &Route, worst: Health) -> Vec<Upstream> {
        self.forwarder.pool(route).map(|pool| pool.healthiest(worst, &[])).unwrap_or_default()
    }

    /// The reply that `forward` would get from the cache, and the TTL that it has left.
    pub fn cached(&self, forward: &Forward, now: Instant) -> Option<(&Arc<Answer>, u32)> {
        let cached = self.cache.peek(&self.cache_key(&key_of(forward)))?;
        Some((&cached.answer, cached.ttl(now)?))
    }

    /// The zones of `--stub-zone` and `--nxdomain`, whose names must not take the ordinary path.
    pub fn private_zones(&self) -> &[Name] {
        &self.private_zones
    }

    /// Whether a query that bypasses the agent would find a backend.
    pub fn can_be_bypassed(&self) -> bool {
        self.routes.cluster_dns().is_ready() && !self.is_down(&Route::ClusterDns)
    }

    /// The backends that the kernel may steer to. They are real endpoints, and never the Service's
    /// own address.
    pub fn steered_backends(&self, now: Instant) -> Vec<SocketAddr> {
        let pool = self.forwarder.pool(&Route::ClusterDns);
        let pool = pool.filter(|_| self.routes.cluster_dns().is_ready());
        pool.map(|pool| pool.working(now)).unwrap_or_default()
    }

    /// How many queries it holds.
    pub fn waiting(&self) -> usize {
        self.forwarder.waiting()
    }

    pub fn audit_counts(&self) -> AuditCounts {
        self.audit.counts
    }

    /// When `poll` next has something to do.
    pub fn wakes_at(&self) -> Option<Instant> {
        self.forwarder.wakes_at()
    }
}

/// Queries, replies and time.
impl<C> Resolver<C> {
    pub fn next_effect(&mut self) -> Option<Effect<C>> {
        self.effects.pop_front()
    }

    pub fn ask(&mut self, client: Client<C>, now: Instant) {
        let question = &client.query.question;
        if self.forwarder.catch_loop(question, now) {
            self.reply(client, Reply::servfail(ReplySource::Failed));
            return self.poll(now);
        }
        let action = match self.large_answers.get(question) {
            Some(local) => Action::Answer(local.clone()),
            None => self.routes.decide(question, client.arrival).action,
        };
        match action {
            Action::Answer(local) => self.answer_locally(client, local),
            Action::Deny(denial) => self.deny(client, denial, now),
            Action::Forward(forward) => self.forward(client, forward, now),
            Action::OrdinaryPath => self.effects.push_back(Effect::HandBack(client)),
        }
    }

    /// Takes the result of an `Effect::Send`.
    pub fn report(&mut self, attempt: &Attempt, result: AttemptResult, now: Instant) {
        if attempt.purpose != Purpose::Audit {
            self.with_forwarder(now, |forwarder, events| {
                forwarder.report(attempt, result, now, events);
            });
        } else if let Some(notice) = self.audit.report(attempt, &result, &self.routes, now) {
            self.routes_mut().set_disputed(notice != AuditNotice::DisputeEnded);
            self.effects.push_back(Effect::Audit(notice));
        }
    }

    /// A backend has replied to a query that the kernel steered to it.
    pub fn note_steered_reply(&mut self, backend: SocketAddr, now: Instant) {
        self.forwarder.note_steered_reply(backend, now);
    }

    /// A query that the kernel steered to a backend at `sent_at` has had no reply.
    pub fn suspect(&mut self, backend: SocketAddr, sent_at: Instant, now: Instant) {
        self.forwarder.suspect(backend, sent_at, now);
        self.poll(now);
    }

    /// Asks again for a hot reply that is about to expire.
    pub fn refresh(&mut self, question: &Question, now: Instant) {
        if let Action::Forward(forward) = self.routes.decide(question, Arrival::Direct).action
            && forward.aliases.is_empty()
            && !self.routes.is_cluster_name(&forward.route, &question.name)
            && !self.is_down(&forward.route)
            && !self.is_behind
        {
            let key = key_of(&forward);
            self.with_forwarder(now, |forwarder, events| forwarder.refresh(&key, now, events));
        }
    }

    pub fn poll(&mut self, now: Instant) {
        self.with_forwarder(now, |forwarder, events| forwarder.poll(now, events));
    }

    /// Sends the audit's next question if one is due. `zone_answers` counts the queries that the
    /// zone has answered so far, in the kernel and here.
    pub fn poll_audit(&mut self, zone_answers: impl FnOnce() -> u64, now: Instant) {
        let pool = self.forwarder.pool(&Route::ClusterDns);
        let backends = || pool.map_or(Vec::new(), |pool| pool.healthiest(Health::Degraded, &[]));
        let attempt = self.audit.next_attempt(&self.routes, backends, zone_answers, now);
        let attempt = attempt.filter(|attempt| self.forwarder.spend_budget(&attempt.route, now));
        self.effects.extend(attempt.map(Effect::Send));
    }

    fn answer_locally(&mut self, client: Client<C>, local: LocalAnswer) {
        let question = client.query.question.clone();
        let answer = local.answer.clone();
        if answer.body().len() >= LARGE_ANSWER_BYTES && self.large_answers.peek(&question).is_none()
        {
            self.large_answers.insert(question.clone(), local.clone());
        }
        self.effects.push_back(Effect::InsertKernelRecord(question, local));
        self.reply(client, Reply::new(answer, ReplySource::Zone));
    }

    fn deny(&mut self, client: Client<C>, denial: Arc<Answer>, now: Instant) {
        let question = &client.query.question;
        if self.recent_denials.get(question).is_none() {
            self.recent_denials.insert(question.clone(), ());
        } else if let Some(cached) = CachedReply::new(denial.clone(), Caching::ForItsTtl, now) {
            self.insert_hot(question, &cached, Vec::new(), client.origin);
        }
        self.reply(client, Reply::new(denial, ReplySource::Zone));
    }

    fn forward(&mut self, client: Client<C>, forward: Forward, now: Instant) {
        let key = key_of(&forward);
        let cache_key = self.cache_key(&key);
        if let Some(cached) = self.cache.get(&cache_key).filter(|cached| cached.ttl(now).is_some())
        {
            return self.serve_cached(client, forward, cached.clone(), None, true, now);
        }
        if self.is_down(&key.route) {
            let fallback = self.fallback(&client, &forward, now);
            if fallback.ordinary_path.is_usable() || fallback.old_answer().is_some() {
                return self.fail(client, &forward, &Failure::Unreachable, now);
            }
        }
        let query_id = client.query.id;
        let origin = client.origin;
        let path = self.ordinary_path(&client, &forward);
        let stale = self.cache.stale(&cache_key, now);
        let client = if stale.is_some_and(|old| old.has_failed_recently(now)) {
            self.fail(client, &forward, &Failure::Timeout, now);
            None
        } else {
            Some((client, forward))
        };
        // SERVFAIL at the deadline would end a lookup that the ordinary path might still answer.
        let is_patient = client.is_some() && path == OrdinaryPath::SameServers;
        let waiter = forwarder::Waiter { origin, is_patient, client };
        let may_be_declined = self.is_behind && path.is_usable();
        let request = Request { key, query_id, waiter, may_be_declined };
        self.with_forwarder(now, |forwarder, events| forwarder.ask(request, now, events));
    }

    /// Calls the forwarder, and turns what it causes into effects at once.
    fn with_forwarder<T>(
        &mut self,
        now: Instant,
        call: impl FnOnce(&mut Forwarder<Waiter<C>>, &mut Vec<ForwarderEvent<Waiter<C>>>) -> T,
    ) -> T {
        let mut events = Vec::new();
        let result = call(&mut self.forwarder, &mut events);
        for event in events {
            match event {
                ForwarderEvent::Send(attempt) => self.effects.push_back(Effect::Send(attempt)),
                ForwarderEvent::HealthChanged { route, server, health } => {
                    self.effects.push_back(Effect::HealthChanged { route, server, health });
                }
                ForwarderEvent::Late(key) => self.serve_stale(&key, now),
                ForwarderEvent::Answered { key, server, reply, origin, waiters } => {
                    self.accept(&key, (server, reply), origin, waiters, now);
                }
                ForwarderEvent::Failed { key, failure, waiters } => {
                    if !matches!(failure, Failure::Overload | Failure::Flood) {
                        self.cache.note_failure(&self.cache_key(&key), now);
                    }
                    self.fail_all(waiters, &failure, now);
                }
                ForwarderEvent::RouteRemoved(waiters) => self.ask_again(waiters, now),
            }
        }
        result
    }

    fn accept(
        &mut self,
        key: &RoutedQuestion,
        (server, reply): (Upstream, Sections),
        origin: Origin,
        waiters: Vec<Waiter<C>>,
        now: Instant,
    ) {
        let Action::Forward(current) = self.routes.decide(&key.question, Arrival::Direct).action
        else {
            // The zone has learnt the name meanwhile, and its answer is the newer one.
            return self.ask_again(waiters, now);
        };
        let clients = Vec::from_iter(waiters.into_iter().flatten());
        let answer = Arc::new(Answer::pack(&key.question, reply));
        let is_repeat = clients.len() > 1 || self.cache.get(key).is_some();
        let caching = self.routes.caching(&key.route, &key.question.name);
        let cached = self.cache.put(key, &answer, caching, now);
        // The kernel's records are not kept by route, so it gets only replies by the current one.
        let is_current = current.route == key.route;
        if let Some(cached) = cached.as_ref().filter(|_| is_current && origin == Origin::Agent) {
            self.insert_hot(&key.question, cached, current.scopes, origin);
        }
        for (client, forward) in clients {
            if let Some(cached) = &cached {
                // An alias may have changed since the client asked, so only a later hit is hot.
                let is_hot = is_repeat && is_current && forward.aliases.is_empty();
                self.serve_cached(client, forward, cached.clone(), Some(server), is_hot, now);
            } else if self.is_too_costly(&client, &forward, &answer) {
                self.effects.push_back(Effect::HandBack(client));
            } else {
                let answer = forward.answer(&client.query.question, &answer);
                let reply = Reply::new(answer, ReplySource::Backend);
                self.reply(client, Reply { server: Some(server), ..reply });
            }
        }
    }

    /// `server` is set if the reply has only just come from it.
    fn serve_cached(
        &mut self,
        client: Client<C>,
        forward: Forward,
        mut cached: CachedReply,
        server: Option<Upstream>,
        is_hot: bool,
        now: Instant,
    ) {
        if self.is_too_costly(&client, &forward, &cached.answer) {
            return self.effects.push_back(Effect::HandBack(client));
        }
        cached.answer = forward.answer(&client.query.question, &cached.answer);
        if let Some(alias) = forward.aliases.first() {
            cached.expires_at = cached.expires_at.min(now + Duration::from_secs(alias.ttl.into()));
        }
        if is_hot {
            self.insert_hot(&client.query.question, &cached, forward.scopes, client.origin);
        }
        let ttl = Some(cached.ttl(now).unwrap_or(0));
        let source = if server.is_some() { ReplySource::Backend } else { ReplySource::Cache };
        self.reply(client, Reply { answer: cached.answer, ttl, source, server });
    }

    fn is_too_costly(&self, client: &Client<C>, forward: &Forward, reply: &Answer) -> bool {
        !forward.aliases.is_empty()
            && reply.body().len() > MAX_ALIASED_BYTES
            && self.ordinary_path(client, forward).is_usable()
    }

    /// The question stays open, so that a late reply still reaches the cache.
    fn serve_stale(&mut self, key: &RoutedQuestion, now: Instant) {
        let cache_key = self.cache_key(key);
        self.cache.note_failure(&cache_key, now);
        if self.cache.stale(&cache_key, now).is_some()
            || self.routes.last_known_answer(&key.question).is_some()
        {
            let waiters = self.forwarder.take_waiters(key, Option::is_some);
            self.fail_all(waiters, &Failure::Timeout, now);
        }
    }

    fn ask_again(&mut self, waiters: Vec<Waiter<C>>, now: Instant) {
        waiters.into_iter().flatten().for_each(|(client, _)| self.ask(client, now));
    }

    fn fail_all(&mut self, waiters: Vec<Waiter<C>>, failure: &Failure, now: Instant) {
        for (client, forward) in waiters.into_iter().flatten() {
            self.fail(client, &forward, failure, now);
        }
    }

    fn fail(&mut self, client: Client<C>, forward: &Forward, failure: &Failure, now: Instant) {
        let effect = match self.fallback(&client, forward, now).choose(failure) {
            LastResort::Reply(reply) => Effect::Reply(client, reply),
            LastResort::HandBack => Effect::HandBack(client),
            LastResort::NoReply => Effect::NoReply(client),
        };
        self.effects.push_back(effect);
    }

    fn ordinary_path(&self, client: &Client<C>, forward: &Forward) -> OrdinaryPath {
        let health = self.forwarder.pool(&forward.route).and_then(Pool::best_health);
        let is_looping = health == Some(Health::Looping);
        OrdinaryPath::of(&self.routes, &forward.route, client.arrival, is_looping)
    }

    fn fallback<'a>(
        &'a self,
        client: &'a Client<C>,
        forward: &'a Forward,
        now: Instant,
    ) -> Fallback<'a> {
        let stale = self.cache.stale(&self.cache_key(&key_of(forward)), now);
        Fallback {
            routes: &self.routes,
            asked: &client.query.question,
            forward,
            stale: stale.map(|cached| &cached.answer),
            ordinary_path: self.ordinary_path(client, forward),
        }
    }

    /// The entry to read for `key`. Servers that only stand in for cluster DNS may know less than it
    /// did, so its own reply is used for as long as that is the one that expires last.
    fn cache_key<'a>(&self, key: &'a RoutedQuestion) -> Cow<'a, RoutedQuestion> {
        if self.routes.cluster_dns().is_ready() {
            return Cow::Borrowed(key);
        }
        let original = RoutedQuestion { route: Route::ClusterDns, question: key.question.clone() };
        let expiry = |key| self.cache.peek(key).map(|cached| cached.expires_at);
        if expiry(&original) > expiry(key) { Cow::Owned(original) } else { Cow::Borrowed(key) }
    }

    fn is_down(&self, route: &Route) -> bool {
        self.forwarder.pool(route).is_none_or(Pool::is_down)
    }

    fn insert_hot(
        &mut self,
        question: &Question,
        cached: &CachedReply,
        scopes: Vec<Scope>,
        origin: Origin,
    ) {
        self.effects.push_back(Effect::InsertHotReply(HotReply {
            question: question.clone(),
            answer: cached.answer.clone(),
            expires_at: cached.expires_at,
            ttl_surplus: cached.ttl_surplus,
            scopes,
            origin,
        }));
    }

    fn reply(&mut self, client: Client<C>, reply: Reply) {
        self.effects.push_back(Effect::Reply(client, reply));
    }
}

fn key_of(forward: &Forward) -> RoutedQuestion {
    RoutedQuestion { route: forward.route.clone(), question: forward.question.clone() }
}
