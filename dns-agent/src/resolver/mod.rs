//! Answers the queries that the kernel does not.
//!
//! Nothing here does I/O or reads a clock: time comes in as an argument and `Effect`s come out.

mod authority;
mod cache;
mod effect;
mod forwarder;
pub mod resolv_conf;

use std::{
    collections::{BTreeSet, VecDeque},
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use hickory_proto::op::ResponseCode;

pub use self::{
    authority::{Authority, Own},
    effect::{Client, Effect, Hot, Source},
    forwarder::{Attempt, Health, Kind, Origin, Outcome, Pool, PoolId, Purpose, Reason, Server},
};
use self::{
    authority::{Forward, Plan, Rule, aliased},
    cache::{Cache, Entry},
    forwarder::{Event, Failure, Forwarder, Request},
};
use crate::{
    cluster::{
        store::Change,
        zone::{Scope, State, Zone},
    },
    wire::{Answer, Name, Question, Sections},
};

pub const CLUSTER: PoolId = 0;
pub const UPSTREAM: PoolId = 1;
/// Short, so that clients come back for the real answer soon.
const STALE_TTL: u32 = 2;
const PACKED_ANSWERS: usize = 64;
/// A smaller answer is quick to build anew.
const WORTH_KEEPING: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub stub_zones: Vec<(Name, Vec<Server>)>,
    pub nxdomains: Vec<Name>,
    /// Packets a second to each upstream and each server of a stub zone.
    pub packet_rate: Option<NonZeroU32>,
}

/// `C` is whatever the host needs to reply to a client.
pub struct Resolver<C> {
    authority: Authority,
    /// Large answers of the zone as it is now.
    packed: quick_cache::unsync::Cache<Question, Own>,
    cache: Cache,
    /// A waiter without a client keeps a question open that was served stale.
    forwarder: Forwarder<Option<(Client<C>, Forward)>>,
    effects: VecDeque<Effect<C>>,
}

impl<C> Resolver<C> {
    pub fn new(zone: Zone, settings: Settings, seed: u64, now: Instant) -> Self {
        let mut pools = vec![
            Pool::new(Kind::Cluster, zone.domain().clone(), None, now),
            Pool::new(Kind::Upstream, Name::default(), settings.packet_rate, now),
        ];
        let mut rules = Vec::new();
        for (zone, servers) in settings.stub_zones {
            let mut pool = Pool::new(Kind::Stub, zone.clone(), settings.packet_rate, now);
            pool.set_servers(&servers);
            rules.push((zone, Rule::Stub(pools.len())));
            pools.push(pool);
        }
        rules.extend(settings.nxdomains.into_iter().map(|zone| (zone, Rule::Nxdomain)));
        Self {
            authority: Authority::new(zone, rules),
            packed: quick_cache::unsync::Cache::new(PACKED_ANSWERS),
            cache: Cache::new(),
            forwarder: Forwarder::new(pools, seed),
            effects: VecDeque::new(),
        }
    }

    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    pub fn pools(&self) -> &[Pool] {
        self.forwarder.pools()
    }

    /// How many queries it holds.
    pub fn waiting(&self) -> usize {
        self.forwarder.waiting()
    }

    /// Returns the scopes whose answers may now differ.
    pub fn apply(&mut self, change: Change) -> BTreeSet<Scope> {
        if !self.packed.is_empty() {
            self.packed.clear();
        }
        self.authority.zone.apply(change)
    }

    pub fn set_state(&mut self, state: State) {
        self.packed.clear();
        self.authority.state = state;
    }

    /// With no endpoints known, the Service's own addresses stand in for them.
    pub fn set_backends(&mut self, endpoints: &[Server], service: &[Server], now: Instant) {
        self.authority.has_backends = !endpoints.is_empty();
        self.forwarder.set_servers(
            CLUSTER,
            if endpoints.is_empty() { service } else { endpoints },
            now,
        );
    }

    /// Other servers may hold other data, so what the old ones said is dropped.
    pub fn set_upstreams(&mut self, servers: &[Server], now: Instant) {
        self.authority.has_upstreams = !servers.is_empty();
        self.cache.clear();
        self.forwarder.set_servers(UPSTREAM, servers, now);
    }

    /// A query that the kernel steered to a backend at `sent_at` has had no reply.
    pub fn suspect(&mut self, backend: Server, sent_at: Instant, now: Instant) {
        self.forwarder.suspect(CLUSTER, backend, sent_at, now);
    }

    pub fn report(&mut self, attempt: &Attempt, outcome: Outcome, now: Instant) {
        self.forwarder.report(attempt, outcome, now);
    }

    /// Asks again for a hot name that is about to expire.
    pub fn refresh(&mut self, question: &Question, now: Instant) {
        if let Plan::Forward(forward) = self.authority.plan(question)
            && forward.chain.is_empty()
            && !self.authority.is_cluster_name(question, forward.pool)
            && !self.pools()[forward.pool].is_down()
        {
            self.forwarder.refresh(question, forward.pool, now);
        }
    }

    /// When `poll` next has something to do.
    pub fn wakes_at(&self) -> Option<Instant> {
        self.forwarder.wakes_at()
    }

    pub fn poll(&mut self, now: Instant) {
        self.forwarder.poll(now);
    }

    /// To be called until it gives `None`, after any other call.
    pub fn next_effect(&mut self, now: Instant) -> Option<Effect<C>> {
        while self.effects.is_empty() {
            match self.forwarder.events.pop_front()? {
                Event::Send(attempt) => return Some(Effect::Send(attempt)),
                Event::Health { pool, server, health } => {
                    return Some(Effect::Health { pool, server, health });
                }
                Event::Late(question) => self.serve_late(&question, now),
                Event::Finished { question, result: Ok(reply), waiters, origin } => {
                    self.accept(
                        &question,
                        reply,
                        Vec::from_iter(waiters.into_iter().flatten()),
                        origin,
                        now,
                    );
                }
                Event::Finished { question, result: Err(failure), waiters, .. } => {
                    self.cache.note_failure(&question, now);
                    for (client, forward) in waiters.into_iter().flatten() {
                        self.fail(client, &forward, &failure, now);
                    }
                }
            }
        }
        self.effects.pop_front()
    }

    pub fn ask(&mut self, client: Client<C>, now: Instant) {
        let question = &client.query.question;
        if self.forwarder.catch_loop(question, now) {
            return self.reply(
                client,
                Answer::empty(ResponseCode::ServFail).into(),
                None,
                Source::Failed,
            );
        }
        match self
            .packed
            .get(question)
            .cloned()
            .map_or_else(|| self.authority.plan(question), Plan::Own)
        {
            Plan::Own(own) => self.serve_own(client, own),
            Plan::Deny(denial) => {
                let answer = Arc::new(Answer::pack(question, denial));
                let is_repeat = self.cache.get(question).is_some();
                if let Some(entry) =
                    self.cache.put(question, answer.clone(), false, now).filter(|_| is_repeat)
                {
                    self.promote(question, &entry, Vec::new(), client.origin);
                }
                self.reply(client, answer, None, Source::Zone);
            }
            Plan::Forward(forward) => self.forward(client, forward, now),
        }
    }

    fn serve_own(&mut self, client: Client<C>, own: Own) {
        let (question, answer) = (client.query.question.clone(), own.answer.clone());
        if answer.body().len() >= WORTH_KEEPING && self.packed.peek(&question).is_none() {
            self.packed.insert(question.clone(), own.clone());
        }
        self.effects.push_back(Effect::Load(question, own));
        self.reply(client, answer, None, Source::Zone);
    }

    fn forward(&mut self, client: Client<C>, forward: Forward, now: Instant) {
        let Forward { question, pool, .. } = forward.clone();
        if let Some(entry) =
            self.cache.get(&question).filter(|entry| entry.ttl(now).is_some()).cloned()
        {
            return self.serve_entry(client, &forward, &entry, Source::Cache, true, now);
        }
        let has_last_resort = || self.last_resort(&client, &forward, now).is_some();
        if self.pools()[pool].is_down() && (self.may_hand_back(pool) || has_last_resort()) {
            return self.fail(client, &forward, &Failure::Unreachable, now);
        }
        let request =
            Request { question: &question, pool, query_id: client.query.id, origin: client.origin };
        let waiter =
            if self.cache.stale(&question, now).is_some_and(|entry| entry.has_failed_lately(now)) {
                self.fail(client, &forward, &Failure::Timeout, now);
                None
            } else {
                Some((client, forward))
            };
        if let Err(Some((client, forward))) = self.forwarder.join(request, waiter, now) {
            self.fail(client, &forward, &Failure::Overload, now);
        }
    }

    fn accept(
        &mut self,
        question: &Question,
        reply: Sections,
        waiters: Vec<(Client<C>, Forward)>,
        origin: Origin,
        now: Instant,
    ) {
        let plan = self.authority.plan(question);
        let Plan::Forward(asked) = plan else {
            // The zone has learnt the name meanwhile, and knows better.
            return waiters.into_iter().for_each(|(client, _)| self.ask(client, now));
        };
        let answer = Arc::new(Answer::pack(question, reply));
        let is_repeat = waiters.len() > 1 || self.cache.get(question).is_some();
        let is_cluster_name = self.authority.is_cluster_name(question, asked.pool);
        let entry = self.cache.put(question, answer.clone(), is_cluster_name, now);
        if let Some(entry) = entry.as_ref().filter(|_| origin == Origin::Agent) {
            self.promote(question, entry, asked.scopes, origin);
        }
        for (client, forward) in waiters {
            // The chain may have changed since the client asked, so only a cache hit promotes it.
            let is_hot = is_repeat && forward.chain.is_empty();
            match &entry {
                Some(entry) => {
                    self.serve_entry(client, &forward, entry, Source::Backend, is_hot, now)
                }
                None => {
                    let answer = behind_chain(&client, &forward, &answer);
                    self.reply(client, answer, None, Source::Backend);
                }
            }
        }
    }

    fn serve_entry(
        &mut self,
        client: Client<C>,
        forward: &Forward,
        entry: &Entry,
        source: Source,
        is_hot: bool,
        now: Instant,
    ) {
        let mut entry = entry.clone();
        entry.answer = behind_chain(&client, forward, &entry.answer);
        if let Some(alias) = forward.chain.first() {
            entry.expires_at = entry.expires_at.min(now + Duration::from_secs(alias.ttl.into()));
        }
        if is_hot {
            self.promote(&client.query.question, &entry, forward.scopes.clone(), client.origin);
        }
        let ttl = entry.ttl(now).unwrap_or(0);
        self.reply(client, entry.answer, Some(ttl), source);
    }

    fn promote(&mut self, question: &Question, entry: &Entry, scopes: Vec<Scope>, origin: Origin) {
        let Entry { answer, expires_at, ttl_surplus, .. } = entry.clone();
        let hot =
            Hot { question: question.clone(), answer, expires_at, ttl_surplus, scopes, origin };
        self.effects.push_back(Effect::Promote(hot));
    }

    fn serve_late(&mut self, question: &Question, now: Instant) {
        self.cache.note_failure(question, now);
        if self.cache.stale(question, now).is_some()
            || self.authority.last_resort(question).is_some()
        {
            for (client, forward) in
                self.forwarder.take_waiters(question, Option::is_some).into_iter().flatten()
            {
                self.fail(client, &forward, &Failure::Timeout, now);
            }
        }
    }

    /// A live zone is newer than any cached reply. A stale one is older.
    fn last_resort(
        &self,
        client: &Client<C>,
        forward: &Forward,
        now: Instant,
    ) -> Option<Arc<Answer>> {
        let question = &client.query.question;
        let from_zone = || {
            self.authority.last_resort(question).map(|reply| Answer::pack(question, reply).into())
        };
        let from_cache = || {
            self.cache
                .stale(&forward.question, now)
                .map(|it| behind_chain(client, forward, &it.answer))
        };
        if self.authority.state == State::Live && forward.chain.is_empty() {
            from_zone().or_else(from_cache)
        } else {
            from_cache().or_else(from_zone)
        }
    }

    /// A stub zone's names must never reach other servers, and a loop must end here.
    fn may_hand_back(&self, pool: PoolId) -> bool {
        let pool = &self.pools()[pool];
        self.authority.has_backends
            && pool.kind != Kind::Stub
            && pool.best_health() != Some(Health::Looping)
    }

    fn fail(&mut self, client: Client<C>, forward: &Forward, failure: &Failure, now: Instant) {
        let is_refusal =
            matches!(failure, Failure::Error(reply) if reply.rcode() == ResponseCode::Refused);
        let is_beyond_reach = matches!(failure, Failure::Unreachable | Failure::Garbled)
            && self.may_hand_back(forward.pool);
        // The bare CNAME of an ExternalName is worth less than a try on the ordinary path.
        let is_bare_alias =
            !forward.chain.is_empty() && self.cache.stale(&forward.question, now).is_none();
        let last_resort =
            self.last_resort(&client, forward, now).filter(|_| !(is_beyond_reach && is_bare_alias));
        let (answer, ttl, source) = match (last_resort, failure) {
            // A refusal is a decision of the cluster's, not an outage to be bridged.
            (Some(answer), _) if !is_refusal || is_bare_alias => {
                (answer, Some(STALE_TTL), Source::Stale)
            }
            _ if is_beyond_reach => return self.effects.push_back(Effect::HandBack(client)),
            (_, Failure::Error(reply)) => {
                (Answer::pack(&client.query.question, reply.clone()).into(), None, Source::Backend)
            }
            (_, Failure::Overload) => {
                (Answer::empty(ResponseCode::ServFail).into(), None, Source::Shed)
            }
            _ => (Answer::empty(ResponseCode::ServFail).into(), None, Source::Failed),
        };
        self.reply(client, answer, ttl, source);
    }

    fn reply(&mut self, client: Client<C>, answer: Arc<Answer>, ttl: Option<u32>, source: Source) {
        self.effects.push_back(Effect::Reply { client, answer, ttl, source });
    }
}

/// The answer to what the client asked, given the answer to what was forwarded.
fn behind_chain<C>(client: &Client<C>, forward: &Forward, answer: &Arc<Answer>) -> Arc<Answer> {
    if forward.chain.is_empty() {
        return answer.clone();
    }
    Answer::pack(
        &client.query.question,
        aliased(forward.chain.clone(), answer.unpack(&forward.question)),
    )
    .into()
}
