//! Serves the questions that other servers have to answer: from the cache, or by asking them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use dns_common::{limits::MAX_REPLY, wire::flag};

use super::{Resolver, Sender, Waiter};
use crate::{
    forwarder::{
        self, Failure, Forwarder, ForwarderEvent, Health, Origin, Pool, Request, RoutedQuestion,
    },
    resolver::{
        cache::CachedReply,
        effect::{Client, Effect, Reply, ReplySource},
        fallback::{Fallback, LastResort, OrdinaryPath, overrides},
    },
    routes::{Action, Arrival, Forward, Route},
    upstream::Upstream,
    wire::{Answer, Question, Sections},
};

/// A reply behind an alias is encoded anew for each client, so a larger one is left to cluster DNS.
const MAX_ALIASED_BYTES: usize = 4096;
/// After a reply that cannot be relayed, the question is handed back at once for this long.
const GARBLED_MEMORY: Duration = Duration::from_secs(5);

impl<C> Resolver<C> {
    pub(super) fn forward(&mut self, client: Client<C>, forward: Forward, now: Instant) {
        // The kernel cannot steer a query out of a connection.
        let is_steered = client.query.is_over_tcp && self.routes.steers_all_misses();
        if is_steered && self.ordinary_path(&client, &forward).is_usable() {
            return self.effects.push_back(Effect::HandBack(client));
        }
        let is_node_unfit = match self.sender {
            Sender::Node => false,
            Sender::PodForSecrecy => client.origin != Origin::Node,
            Sender::PodForReach => true,
        };
        let needs_pod = forward.route == Route::ClusterDns
            && (is_node_unfit || self.routes.needs_client(&forward.question));
        self.forward_as(client, forward, needs_pod, now);
    }

    /// With `needs_pod`, the node's address is used only for a client that has no other way.
    fn forward_as(&mut self, client: Client<C>, forward: Forward, needs_pod: bool, now: Instant) {
        let mut key = RoutedQuestion::new(forward.route.clone(), forward.question.clone());
        let cache_key = self.cache_key(key.route.clone(), &key.question);
        if let Some(cached) = self.cache.get(&cache_key).filter(|cached| cached.ttl(now).is_some())
        {
            return self.serve_cached(client, forward, cached, None, true, now);
        }
        let path = self.ordinary_path(&client, &forward);
        // The agent always asks for recursion, and a server may treat such a query differently.
        if client.query.flags & flag::RECURSION_DESIRED == 0 && path == OrdinaryPath::SameServers {
            return self.effects.push_back(Effect::HandBack(client));
        }
        // An upstream on the node may be forwarding the agent's own question to cluster DNS. Or it
        // may be the one that asks, and would then have the agent wait for the agent's own reply.
        let may_be_echo = client.origin == Origin::Node && path == OrdinaryPath::OtherServers;
        if may_be_echo && (self.has_upstream_on_node || self.forwarder.has_asked(&key)) {
            return self.effects.push_back(Effect::HandBack(client));
        }
        if let (true, Arrival::PermittedPod, Origin::Pod(link)) =
            (needs_pod, client.arrival, client.origin)
        {
            key.as_pod = Some(link);
        } else if needs_pod
            && path.is_usable()
            && (self.sender == Sender::PodForReach || !self.is_down(&key.route))
        {
            return self.effects.push_back(Effect::HandBack(client));
        }
        let shared_key = RoutedQuestion { as_pod: None, ..key.clone() };
        if let Some(failure) = self.cache.failure(&shared_key, now).cloned() {
            return self.fail_again(client, &forward, &failure, now);
        }
        if self.is_down(&key.route)
            && (path.is_usable() || self.fallback(&client, &forward, now).old_answer().is_some())
        {
            return self.fail(client, &forward, &Failure::Unreachable, now);
        }
        let (query_id, is_over_tcp) = (client.query.id, client.query.is_over_tcp);
        let origin = client.origin;
        if !self.routes.shares_replies(&key.route, &key.question) {
            key.asker = Some((origin, query_id));
        }
        key.is_for_tcp = is_over_tcp && key.route == Route::ClusterDns;
        let stale = self.cache.stale(&cache_key, now);
        let client = if stale.is_some_and(|old| old.has_timed_out_recently(key.is_for_tcp, now)) {
            self.fail(client, &forward, &Failure::Timeout, now);
            None
        } else {
            Some((client, forward))
        };
        // SERVFAIL at the deadline would end a lookup that the ordinary path might still answer.
        let is_patient = client.is_some() && path == OrdinaryPath::SameServers;
        let has_other_path = path.is_usable() && !is_over_tcp;
        let waiter = forwarder::Waiter { origin, is_patient, has_other_path, client };
        let may_be_declined = self.is_behind && has_other_path;
        let request = Request { key, query_id, waiter, may_be_declined };
        self.with_forwarder(now, |forwarder, events| forwarder.ask(request, now, events));
    }

    /// Calls the forwarder, and turns what it causes into effects at once.
    pub(super) fn with_forwarder<T>(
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
                ForwarderEvent::Answered { key, server, reply, origin, waiters, is_outdated } => {
                    self.accept(key, (server, reply), origin, waiters, is_outdated, now);
                }
                ForwarderEvent::Failed { key, failure, waiters } => {
                    self.note_failure(key, &failure, now);
                    self.fail_all(waiters, &failure, now);
                }
                ForwarderEvent::RouteRemoved(waiters) => self.ask_again(waiters, now),
            }
        }
        result
    }

    fn accept(
        &mut self,
        RoutedQuestion { route, question, as_pod, .. }: RoutedQuestion,
        (server, reply): (Upstream, Sections),
        origin: Origin,
        waiters: Vec<Waiter<C>>,
        is_outdated: bool,
        now: Instant,
    ) {
        let key = &RoutedQuestion::new(route, question);
        let Action::Forward(current) = self.routes.decide(&key.question, Arrival::Direct).action
        else {
            // The zone has learnt the name meanwhile, and its answer is the newer one.
            return self.ask_again(waiters, now);
        };
        let clients = Vec::from_iter(waiters.into_iter().flatten());
        let rotates = self.routes.rotates(&key.question.name);
        let mut answer = Answer::relay(&key.question, &reply).with_rotation(rotates);
        if self.routes.is_in_cluster_domain(&key.question.name) {
            answer.require_all();
        }
        let answer = Arc::new(answer);
        self.routes.end_reload_if_due(now);
        let is_repeat = clients.len() > 1 || self.cache.get(key).is_some();
        let needs_client = self.needs_client(key, &reply);
        let retention = match needs_client {
            true => Default::default(),
            false => self.routes.retention(&key.route, &key.question, &answer),
        };
        let cached = if is_outdated { None } else { self.cache.put(key, &answer, retention, now) };
        let cached = cached.filter(|cached| cached.ttl(now).is_some());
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
            } else if needs_client && as_pod.is_none() && client.arrival == Arrival::PermittedPod {
                self.forward_as(client, forward, true, now);
            } else if needs_client && client.arrival == Arrival::Hook
                || self.is_better_handed_back(&client, &forward, &answer)
            {
                self.effects.push_back(Effect::HandBack(client));
            } else if client.query.is_over_tcp && reply.is_truncated() && reply.answers.is_empty() {
                // Over TCP a client ignores TC, and would take this for a name without records.
                self.reply(client, Reply::servfail(ReplySource::Failed));
            } else {
                let ttl = match forward.aliases.first() {
                    Some(alias) => retention.ttl.or(answer.ttl()).map(|ttl| ttl.min(alias.ttl)),
                    None => retention.ttl,
                };
                let answer = forward.answer(&client.query.question, &answer);
                let source = ReplySource::Backend;
                self.reply(client, Reply { answer, ttl, source, server: Some(server) });
            }
        }
    }

    /// CoreDNS looks the target of a CNAME up under the asker's address, and so through its rules. A
    /// rule may also have come since the question was sent.
    fn needs_client(
        &self,
        RoutedQuestion { route, question, .. }: &RoutedQuestion,
        reply: &Sections,
    ) -> bool {
        let is_covered = |name| self.routes.needs_client(&Question { name, ..question.clone() });
        *route == Route::ClusterDns
            && (self.routes.needs_client(question) || reply.alias_targets().any(is_covered))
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
        if self.is_better_handed_back(&client, &forward, &cached.answer) {
            return self.effects.push_back(Effect::HandBack(client));
        }
        cached.answer = forward.answer(&client.query.question, &cached.answer);
        if let Some(alias) = forward.aliases.first() {
            cached.expires_at = cached.expires_at.min(now + Duration::from_secs(alias.ttl.into()));
            let left = cached.ttl(now).map_or(0, |ttl| ttl - cached.ttl_surplus);
            cached.ttl_surplus = cached.ttl_surplus.min(alias.ttl.saturating_sub(left));
        }
        if is_hot {
            self.insert_hot(&client.query.question, &cached, forward.scopes, client.origin);
        }
        let ttl = Some(cached.ttl(now).unwrap_or(0));
        let source = if server.is_some() { ReplySource::Backend } else { ReplySource::Cache };
        self.reply(client, Reply { answer: cached.answer, ttl, source, server });
    }

    /// A reply is still truncated if the retry over TCP has failed. A client that offers more room
    /// than the agent does may get all of it by the ordinary path.
    fn is_better_handed_back(&self, client: &Client<C>, forward: &Forward, reply: &Answer) -> bool {
        let is_costly = !forward.aliases.is_empty() && reply.body().len() > MAX_ALIASED_BYTES;
        let has_more_room = client.query.is_over_tcp || client.query.udp_limit() > MAX_REPLY;
        let is_cut = reply.flags() & flag::TRUNCATED != 0 && has_more_room;
        (is_costly || is_cut) && self.ordinary_path(client, forward).is_usable()
    }

    /// The question stays open, so that a late reply still reaches the cache.
    fn serve_stale(&mut self, key: &RoutedQuestion, now: Instant) {
        let cache_key = self.cache_key(key.route.clone(), &key.question);
        self.cache.note_timeout(&cache_key, key.is_for_tcp, now);
        if self.cache.stale(&cache_key, now).is_some()
            || self.routes.last_known_answer(&key.question).is_some()
        {
            let waiters = self.forwarder.take_waiters(key, Option::is_some);
            self.fail_all(waiters, &Failure::Timeout, now);
        }
    }

    fn note_failure(&mut self, key: RoutedQuestion, failure: &Failure, now: Instant) {
        let cache_key = self.cache_key(key.route.clone(), &key.question);
        let old = self.cache.stale(&cache_key, now);
        match (failure, old) {
            // Only a wait is worth skipping. Servers that are down are not waited for anyway.
            (Failure::Timeout, _) if !self.is_down(&key.route) => {
                self.cache.note_timeout(&cache_key, key.is_for_tcp, now)
            }
            (Failure::ErrorReply(_, reply), Some(old)) if overrides(reply, &key.route, old) => {
                self.cache.remove(&cache_key)
            }
            _ => {}
        }
        let lifetime = match failure {
            Failure::ErrorReply(_, reply) => {
                self.routes.failure_lifetime(&key.route, &key.question, reply.rcode())
            }
            Failure::Garbled if key.route == Route::ClusterDns => GARBLED_MEMORY,
            _ => Duration::ZERO,
        };
        if !lifetime.is_zero() {
            self.cache.put_failure(
                RoutedQuestion::new(key.route, key.question),
                failure,
                now + lifetime,
            );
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
        let last_resort = self.fallback(&client, forward, now).choose(failure);
        self.effects.push_back(last_resort.into_effect(client));
    }

    /// For a failure that is remembered, so that no server has been asked.
    fn fail_again(
        &mut self,
        client: Client<C>,
        forward: &Forward,
        failure: &Failure,
        now: Instant,
    ) {
        let last_resort = match self.fallback(&client, forward, now).choose(failure) {
            LastResort::Reply(reply) if reply.source == ReplySource::Backend => {
                LastResort::Reply(Reply::new(reply.answer, ReplySource::Cache))
            }
            other => other,
        };
        self.effects.push_back(last_resort.into_effect(client));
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
        let stale =
            self.cache.stale(&self.cache_key(forward.route.clone(), &forward.question), now);
        Fallback {
            routes: &self.routes,
            asked: &client.query.question,
            forward,
            stale: stale.map(|cached| &cached.answer),
            ordinary_path: self.ordinary_path(client, forward),
        }
    }

    /// The entry to read for a question. Servers that only stand in for cluster DNS may know less than
    /// it did, so its own reply is used for as long as that is the one that expires last.
    pub(super) fn cache_key(&self, route: Route, question: &Question) -> RoutedQuestion {
        let key = RoutedQuestion::new(route, question.clone());
        if self.routes.cluster_dns().is_ready() {
            return key;
        }
        let original = RoutedQuestion::new(Route::ClusterDns, question.clone());
        let expiry = |key| self.cache.peek(key).map(|cached| cached.expires_at);
        if expiry(&original) > expiry(&key) { original } else { key }
    }

    pub(super) fn is_down(&self, route: &Route) -> bool {
        self.forwarder.pool(route).is_none_or(Pool::is_down)
    }
}
