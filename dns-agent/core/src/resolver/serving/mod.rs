//! Carries out the route table's decision for each query.
//!
//! Every method that takes the time may queue `Effect`s. The caller takes them with `next_effect`.

mod forwarding;
mod preview;
mod search_steps;

use std::{
    collections::{BTreeSet, VecDeque},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Instant,
};

use quick_cache::unsync;

use super::{
    audit::{Audit, AuditCounts, AuditNotice},
    cache::{Cache, CachedReply},
    effect::{Client, Effect, Reply, ReplySource},
    flush::{Dropped, FlushedNames},
};
use crate::{
    forwarder::{
        Attempt, AttemptResult, Forwarder, Health, Origin, Pool, Purpose, RoutedQuestion,
        is_loop_probe,
    },
    model::Change,
    permits::is_like_check,
    routes::{
        Action, Arrival, ClusterDns, Forward, Freshness, LocalAnswer, Retention, Route,
        RouteSettings, RouteTable,
    },
    rules::DnsRules,
    upstream::Upstream,
    wire::{Answer, Question},
    zone::{Scope, ZoneSettings},
};

const LARGE_ANSWERS: usize = 64;
/// An answer of the zone with fewer bytes than this is quick to build again.
const LARGE_ANSWER_BYTES: usize = 256;
const RECENT_DENIALS: usize = 8192;

/// `None` keeps a question open for a client that has already been served stale data.
type Waiter<C> = Option<(Client<C>, Forward)>;

/// Under whose address cluster DNS is asked, where no rule of its own reads the client.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Sender {
    #[default]
    Node,
    /// The pod's, because the node's queries would cross the network in clear.
    PodForSecrecy,
    /// The pod's, because the node's queries get no answer.
    PodForReach,
}

impl Sender {
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Node => "as the node",
            Self::PodForSecrecy => "as each pod, because only pods' traffic is encrypted",
            Self::PodForReach => "as each pod, because it answers pods and not the node",
        }
    }
}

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
    /// Counts changes to the zone and to the route table.
    changes: u64,
    is_behind: bool,
    has_upstream_on_node: bool,
    sender: Sender,
    effects: VecDeque<Effect<C>>,
}

/// Changes to what the resolver knows.
impl<C> Resolver<C> {
    pub fn new(zone: ZoneSettings, settings: RouteSettings, seed: u64, now: Instant) -> Self {
        let audit = Audit::new(seed as u32 as usize, zone.ttl, now);
        let mut resolver = Self {
            cache: Cache::new(settings.cache.serve_stale),
            changes: 0,
            is_behind: false,
            has_upstream_on_node: false,
            sender: Sender::Node,
            routes: RouteTable::new(zone, settings),
            large_answers: unsync::Cache::new(LARGE_ANSWERS),
            recent_denials: unsync::Cache::new(RECENT_DENIALS),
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
        if rules.is_edit_of(self.routes.rules()) {
            self.routes.begin_reload(now);
        }
        self.audit.restart(zone.ttl.max(zone.other_ttls().denial), now);
        self.routes_mut().set_rules(rules, zone);
        self.update_pools(now);
    }

    pub fn set_cluster_dns(&mut self, cluster_dns: ClusterDns, now: Instant) {
        if self.routes_mut().set_cluster_dns(cluster_dns) {
            self.cache.note_restart(now);
        }
        self.update_pools(now);
    }

    /// The new servers may hold other data, so the cache is dropped.
    pub fn set_upstreams(&mut self, servers: Vec<Upstream>, now: Instant) {
        self.cache.clear();
        self.routes_mut().set_upstreams(servers);
        self.update_pools(now);
    }

    /// Drops cached replies, stale ones included. Those that are on their way will not be cached.
    pub fn flush(&mut self, names: &FlushedNames) -> Dropped {
        let dropped = Dropped::from(&mut self.cache, names, &self.routes);
        self.forwarder.flush(|question| dropped.covers(&question.name));
        dropped
    }

    /// While this is set, questions that would have to be forwarded are handed back if they can be.
    pub fn set_behind(&mut self, is_behind: bool) {
        self.is_behind = is_behind;
    }

    /// Must be called again whenever these or the upstreams may have changed.
    pub fn set_node_addresses(&mut self, addresses: &BTreeSet<IpAddr>) {
        self.has_upstream_on_node = self.routes.has_upstream_on_node(addresses);
    }

    pub fn set_sender(&mut self, sender: Sender, now: Instant) {
        if std::mem::replace(&mut self.sender, sender) != sender {
            let route = Route::ClusterDns;
            self.with_forwarder(now, |forwarder, events| forwarder.restart(&route, now, events));
        }
    }

    fn routes_mut(&mut self) -> &mut RouteTable {
        self.changes += 1;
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

    pub fn sender(&self) -> Sender {
        self.sender
    }

    /// The backends, if cluster DNS has any that are ready.
    pub fn backends(&self) -> Option<&Pool> {
        self.forwarder.pool(&Route::ClusterDns).filter(|_| self.routes.cluster_dns().is_ready())
    }

    pub fn pools(&self) -> &[Pool] {
        self.forwarder.pools()
    }

    /// The servers of a route that share the best health, among those no worse than `worst`.
    pub fn healthiest(&self, route: &Route, worst: Health) -> Vec<Upstream> {
        self.forwarder.pool(route).map(|pool| pool.healthiest(worst, &[])).unwrap_or_default()
    }

    /// The reply that `forward` would get from the cache, and the TTL that it has left.
    pub fn cached(&self, forward: &Forward, now: Instant) -> Option<(Arc<Answer>, u32)> {
        let cached = self.cache.peek(&self.cache_key(forward.route.clone(), &forward.question))?;
        cached.ttl(now).map(|ttl| (cached.answer, ttl))
    }

    /// Whether a query that bypasses the agent would find a backend.
    pub fn can_be_bypassed(&self) -> bool {
        self.routes.cluster_dns().is_ready() && !self.is_down(&Route::ClusterDns)
    }

    /// The backends that the kernel may steer to. They are real endpoints, and never the Service's
    /// own address.
    pub fn steered_backends(&self, now: Instant) -> Vec<SocketAddr> {
        self.backends().map(|pool| pool.working(now)).unwrap_or_default()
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
        if client.arrival != Arrival::Direct && self.is_for_cluster_dns(&client) {
            return self.effects.push_back(Effect::HandBack(client));
        }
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

    /// Asks again for a hot reply that is about to expire. No pod's address is used for a name that
    /// it has not asked for.
    pub fn refresh(&mut self, question: &Question, now: Instant) {
        if let Action::Forward(forward) = self.routes.decide(question, Arrival::Direct).action
            && forward.aliases.is_empty()
            && !self.routes.is_kept_briefly(&forward.route, question)
            && !self.is_down(&forward.route)
            && !self.is_behind
            && (self.sender == Sender::Node || forward.route != Route::ClusterDns)
        {
            let key = RoutedQuestion::new(forward.route, forward.question);
            self.with_forwarder(now, |forwarder, events| forwarder.refresh(&key, now, events));
        }
    }

    /// Returns whether cluster DNS may be sent a query that no client has paid for.
    pub fn spend_budget(&mut self, now: Instant) -> bool {
        self.forwarder.spend_budget(&Route::ClusterDns, now)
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

    /// Whether a query must take the ordinary path, whatever the agent knows of its name.
    fn is_for_cluster_dns(&self, Client { query, origin, .. }: &Client<C>) -> bool {
        let question = &query.question;
        // With a reply from here, a pod could pass its own check.
        let is_check = is_like_check(question, self.routes.zone().domain());
        let may_be_looping = *origin == Origin::Node && is_loop_probe(question);
        (query.is_unusual || is_check || may_be_looping) && !self.routes.is_private(question)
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
        let retention =
            Retention { ttl: denial.ttl(), lifetime: denial.ttl(), ..Retention::default() };
        if self.recent_denials.get(question).is_none() {
            self.recent_denials.insert(question.clone(), ());
        } else if let Some(cached) = CachedReply::new(denial.clone(), retention, now) {
            self.insert_hot(question, &cached, Vec::new(), client.origin);
        }
        self.reply(client, Reply::new(denial, ReplySource::Zone));
    }

    fn insert_hot(
        &mut self,
        question: &Question,
        cached: &CachedReply,
        scopes: Vec<Scope>,
        origin: Origin,
    ) {
        self.effects.push_back(Effect::InsertHotReply(cached.to_hot(question, scopes, origin)));
    }

    fn reply(&mut self, client: Client<C>, reply: Reply) {
        self.effects.push_back(Effect::Reply(client, reply));
    }
}
