//! Answers the queries that the kernel does not.
//!
//! Nothing here does I/O or reads a clock: time comes in as an argument and `Effect`s come out.

pub mod audit;
mod authority;
mod cache;
mod effect;
mod forwarder;
mod last_resort;
mod reasons;
pub mod resolv_conf;
mod serving;

use std::{
    collections::{BTreeSet, VecDeque},
    num::NonZeroU32,
    time::Instant,
};

pub use self::{
    authority::{Authority, Own, aliased},
    effect::{Client, Effect, Hot, Source},
    forwarder::{Attempt, Health, Kind, Origin, Outcome, Pool, PoolId, Purpose, Reason, Server},
    reasons::Course,
};
use self::{
    authority::{Forward, Plan, Rule},
    cache::Cache,
    forwarder::{Event, Forwarder},
};
use crate::{
    cluster::{
        rules::Rules,
        store::Change,
        zone::{self, Scope, State, Zone},
    },
    wire::{Name, Question},
};

pub const CLUSTER: PoolId = 0;
pub const UPSTREAM: PoolId = 1;
/// The upstreams of kube-dns.
const LISTED_UPSTREAM: PoolId = 2;
const PACKED_ANSWERS: usize = 64;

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

    pub fn set_disputed(&mut self, is_disputed: bool) {
        self.packed.clear();
        self.authority.is_disputed = is_disputed;
    }

    /// Drops what was learnt under the old rules, and returns every scope.
    pub fn set_rules(
        &mut self,
        rules: Rules,
        zone: zone::Settings,
        now: Instant,
    ) -> BTreeSet<Scope> {
        self.packed.clear();
        self.cache.clear();
        self.forwarder.rename(CLUSTER, zone.domain.clone(), now);
        self.forwarder.set_servers(LISTED_UPSTREAM, &rules.upstreams, now);
        let first = self.authority.first_listed_stub();
        for pool in first..self.pools().len().max(first + rules.stub_zones.len()) {
            let (zone, servers) = rules.stub_zones.get(pool - first).cloned().unwrap_or_default();
            self.forwarder.rename(pool, zone, now);
            self.forwarder.set_servers(pool, &servers, now);
        }
        self.authority.rules = rules;
        self.authority.zone.reconfigure(zone)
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
}
