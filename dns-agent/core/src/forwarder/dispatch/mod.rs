//! The open questions. Clients that ask the same question by the same route wait for one answer.

mod admission;
mod routes;

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    time::{Duration, Instant},
};

use dns_common::hash::name_hash;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{
    attempt::{
        Attempt, AttemptResult, DEADLINE, Delivery, Failure, Purpose, QuestionId, RoutedQuestion,
    },
    budget::Priority,
    floods::{Domains, FLOOD_QUERIES, Floods, Verdict},
    history::History,
    member::Health,
    pool::Pool,
    query_keys::QueryKeys,
    question::{OpenQuestion, Timeout, Timers, Waiter},
    schedule::{NextStep, Schedule},
    shares::{Origin, Shares},
};
use crate::{
    routes::Route,
    upstream::Upstream,
    wire::{Question, Sections},
};

/// Each holds a socket, or a few.
const MAX_OPEN_QUESTIONS: usize = 3072;
const MAX_WAITING_BYTES: usize = 12 << 20;
/// What a waiting query takes at most, apart from its name.
const WAITER_BYTES: usize = 1024;

/// `W` is whatever the caller keeps for a client that waits.
pub enum ForwarderEvent<W> {
    Send(Attempt),
    HealthChanged {
        route: Route,
        server: Upstream,
        health: Health,
    },
    /// The question stays open, but its waiters should get stale data if there is any.
    Late(RoutedQuestion),
    Answered {
        key: RoutedQuestion,
        server: Upstream,
        reply: Sections,
        origin: Origin,
        waiters: Vec<W>,
        /// It was asked before the last flush.
        is_outdated: bool,
    },
    Failed {
        key: RoutedQuestion,
        failure: Failure,
        waiters: Vec<W>,
    },
    /// These waiters have to be routed again, because their route has gone or changed.
    RouteRemoved(Vec<W>),
}

/// Each method adds what it causes to the caller's list.
type Events<W> = Vec<ForwarderEvent<W>>;

pub struct Request<W> {
    pub key: RoutedQuestion,
    /// It picks the first server.
    pub query_id: u16,
    pub waiter: Waiter<W>,
    /// Set if the agent is behind, and the query has somewhere else to go.
    pub may_be_declined: bool,
}

pub struct Forwarder<W> {
    pools: Vec<Pool>,
    open: HashMap<QuestionId, OpenQuestion<W>>,
    /// The open questions that may still be joined.
    ids: HashMap<RoutedQuestion, QuestionId>,
    /// How many are open for each `name_key`, on the routes whose servers are tried in order.
    open_names: HashMap<RoutedQuestion, usize>,
    timers: BTreeSet<(Instant, QuestionId)>,
    floods: Floods<Request<W>>,
    history: History,
    query_keys: QueryKeys,
    question_shares: Shares,
    waiter_shares: Shares,
    last_id: QuestionId,
    last_id_at_flush: QuestionId,
    hash_seed: u64,
    random: StdRng,
}

impl<W> Forwarder<W> {
    pub fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        Self {
            pools: Vec::new(),
            open: HashMap::new(),
            ids: HashMap::new(),
            open_names: HashMap::new(),
            timers: BTreeSet::new(),
            floods: Floods::new(),
            history: History::new(),
            query_keys: QueryKeys::default(),
            question_shares: Shares::new(MAX_OPEN_QUESTIONS),
            waiter_shares: Shares::new(MAX_WAITING_BYTES),
            last_id: 0,
            last_id_at_flush: 0,
            hash_seed: random.next_u64(),
            random,
        }
    }

    pub fn pools(&self) -> &[Pool] {
        &self.pools
    }

    pub fn pool(&self, route: &Route) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.route() == route)
    }

    /// Whether this name and type are being asked by this route, for anybody and with any flags.
    pub fn has_asked(&self, key: &RoutedQuestion) -> bool {
        self.open_names.contains_key(&key.name_key())
    }

    pub fn waiting(&self) -> usize {
        self.waiter_shares.holdings()
    }

    /// When `poll` next has something to do.
    pub fn wakes_at(&self) -> Option<Instant> {
        let first_timer = self.timers.first().map(|&(at, _)| at);
        let of_pools = self.pools.iter().filter_map(Pool::wakes_at);
        of_pools.chain(first_timer).chain(self.floods.wakes_at()).min()
    }

    /// Asks with nobody waiting, if the route's budget allows.
    pub fn refresh(&mut self, key: &RoutedQuestion, now: Instant, events: &mut Events<W>) {
        let query_id = self.random.next_u32() as u16;
        if !self.ids.contains_key(key)
            && self.spend_budget(&key.route, now)
            && let Some(id) = self.open_question(key, query_id, Origin::Agent, now)
        {
            self.advance(id, now, events);
            self.poll(now, events);
        }
    }

    /// Returns whether a route's servers may be sent a packet that no client has asked for.
    pub fn spend_budget(&mut self, route: &Route, now: Instant) -> bool {
        let pool = find_pool(&mut self.pools, route);
        pool.is_some_and(|pool| pool.budget.spend(Priority::Optional, now))
    }

    /// Marks every open question as outdated, since any reply may have a CNAME for a flushed name.
    /// No more clients join those that `is_flushed` picks.
    pub fn flush(&mut self, is_flushed: impl Fn(&Question) -> bool) {
        self.last_id_at_flush = self.last_id;
        self.ids.retain(|key, _| !is_flushed(&key.question));
    }

    /// Removes the waiters of a question that `should_leave` picks. The question stays open.
    pub fn take_waiters(
        &mut self,
        key: &RoutedQuestion,
        should_leave: impl Fn(&W) -> bool,
    ) -> Vec<W> {
        let Some(open) = self.ids.get(key).and_then(|id| self.open.get_mut(id)) else {
            return Vec::new();
        };
        let leaving = open.waiters.extract_if(.., |waiter| should_leave(&waiter.client));
        release(&mut self.waiter_shares, key, leaving)
    }

    pub fn report(
        &mut self,
        attempt: &Attempt,
        result: AttemptResult,
        now: Instant,
        events: &mut Events<W>,
    ) {
        let mut pool = find_pool(&mut self.pools, &attempt.route);
        pool.iter_mut().for_each(|pool| pool.observe(attempt, &result, now));
        if let Purpose::Query(id, _) = attempt.purpose
            && let Some(open) = self.open.get_mut(&id)
        {
            let (origin, server) = (open.origin, attempt.server);
            let result = open.screen(attempt, result, pool.as_deref());
            if let Some(reply) = open.schedule.record(attempt, result, now) {
                for (loser, has_failed) in open.schedule.losers(server) {
                    pool.iter_mut().for_each(|pool| pool.note_lost_race(loser, has_failed, now));
                }
                if let Some(pool) = pool {
                    pool.note_winner(attempt, now);
                    pool.note_outcome(&attempt.question.name, Ok(reply.rcode()), now);
                }
                self.history.note_answer(open.parent, now.duration_since(attempt.sent_at));
                let (key, waiters) = self.close(id, true, now);
                let is_outdated = id <= self.last_id_at_flush;
                events.push(ForwarderEvent::Answered {
                    key,
                    server,
                    reply,
                    origin,
                    waiters,
                    is_outdated,
                });
            } else {
                self.advance(id, now, events);
            }
        }
        self.poll(now, events);
    }

    pub fn note_steered_reply(&mut self, backend: SocketAddr, now: Instant) {
        if let Some(pool) = find_pool(&mut self.pools, &Route::ClusterDns) {
            pool.hear(backend, now);
        }
    }

    /// A query that the kernel steered to a backend at `sent_at` is overdue.
    pub fn suspect(&mut self, backend: SocketAddr, sent_at: Instant, now: Instant) {
        if let Some(pool) = find_pool(&mut self.pools, &Route::ClusterDns) {
            pool.suspect(backend, sent_at, now);
        }
    }

    /// Returns whether `question` is one of the agent's own loop probes. If so, the server that it
    /// was sent to is marked as looping.
    pub fn catch_loop(&mut self, question: &Question, now: Instant) -> bool {
        self.pools.iter_mut().any(|pool| pool.catch_loop(question, now))
    }

    /// Does everything that is due.
    pub fn poll(&mut self, now: Instant, events: &mut Events<W>) {
        loop {
            if let Some(&(_, id)) = self.timers.first().filter(|(at, _)| *at <= now) {
                self.advance(id, now, events);
            } else if let Some((held, verdict)) = self.floods.next_batch(now) {
                for request in held {
                    match verdict {
                        Verdict::Shed => self.refuse(request, Failure::Flood, events),
                        _ => self.join(request, now, events),
                    }
                }
            } else if let Some(changed) = self.poll_pools(now, events) {
                self.advance_where(|route| *route == changed, now, events);
            } else {
                return;
            }
        }
    }

    /// Sends the probes that are due. Stops at a route whose ranking has changed, and returns it.
    fn poll_pools(&mut self, now: Instant, events: &mut Events<W>) -> Option<Route> {
        for pool in &mut self.pools {
            for (server, purpose, question) in pool.due_probes(&mut self.random, now) {
                let route = pool.route().clone();
                let expires_at = now + DEADLINE;
                let probe = Attempt {
                    route,
                    server,
                    question,
                    purpose,
                    as_pod: None,
                    sent_at: now,
                    expires_at,
                    delivery: Delivery::OWN,
                };
                events.push(ForwarderEvent::Send(probe));
            }
            let changes = pool.take_changes();
            if !changes.is_empty() {
                events.extend(changes.into_iter().filter_map(|(server, health)| {
                    let route = pool.route().clone();
                    Some(ForwarderEvent::HealthChanged { route, server, health: health? })
                }));
                return Some(pool.route().clone());
            }
        }
        None
    }

    fn advance_where(&mut self, on: impl Fn(&Route) -> bool, now: Instant, events: &mut Events<W>) {
        let ids = self.timers.iter().map(|&(_, id)| id).filter(|id| on(&self.open[id].key.route));
        for id in Vec::from_iter(ids) {
            self.advance(id, now, events);
        }
    }

    fn domains_of(&self, key: &RoutedQuestion) -> Domains {
        Domains::of(&key.question.name, self.hash_seed)
    }

    /// How long names with this parent have taken.
    fn usual_time(&self, parent: u64) -> Option<Duration> {
        self.history.get(parent).usual_max_rtt().map(|time| time.min(DEADLINE))
    }

    /// For a request that already has its share of the waiting room.
    fn join(&mut self, request: Request<W>, now: Instant, events: &mut Events<W>) {
        let Request { key, query_id, waiter, .. } = &request;
        let known = self.ids.get(key).copied();
        let Some(id) = known.or_else(|| self.open_question(key, *query_id, waiter.origin, now))
        else {
            return self.refuse(request, Failure::Overload, events);
        };
        let open = self.open.get_mut(&id).expect("every listed question is open");
        open.timers.add_waiter(waiter.is_patient, now);
        open.schedule.add_query();
        open.waiters.push(request.waiter);
        self.advance(id, now, events);
    }

    /// For a request that already has its share of the waiting room.
    fn refuse(&mut self, request: Request<W>, failure: Failure, events: &mut Events<W>) {
        self.waiter_shares.give_back(request.waiter.origin, waiter_bytes(&request.key));
        events.push(request.into_failure(failure));
    }

    /// `None` if the origin has its share of questions open.
    fn open_question(
        &mut self,
        key: &RoutedQuestion,
        query_id: u16,
        origin: Origin,
        now: Instant,
    ) -> Option<QuestionId> {
        if !self.question_shares.try_take(origin, 1) {
            return None;
        }
        let parent = key.question.name.as_str().split_once('.').unwrap_or_default().1;
        let is_down = self.pool(&key.route).is_none_or(Pool::is_down);
        let query_key =
            self.query_keys.draw(&key.question, query_id, origin, &mut self.random, now);
        let open = OpenQuestion {
            key: key.clone(),
            schedule: Schedule::new(query_key, is_down, key.is_for_tcp),
            waiters: Vec::with_capacity(1),
            origin,
            domains: self.domains_of(key),
            parent: name_hash(self.hash_seed, parent.as_bytes()),
            timers: Timers::new(is_down, now),
            wakes_at: now,
        };
        self.floods.note_open(&open.domains, self.usual_time(open.parent), now);
        self.last_id += 1;
        self.open.insert(self.last_id, open);
        self.ids.insert(key.clone(), self.last_id);
        if !key.route.has_equal_servers() {
            *self.open_names.entry(key.name_key()).or_default() += 1;
        }
        Some(self.last_id)
    }

    /// Sends whatever attempts a question needs now, and sets its timer.
    fn advance(&mut self, id: QuestionId, now: Instant, events: &mut Events<W>) {
        let Some(open) = self.open.get_mut(&id) else { return };
        let Some(pool) = find_pool(&mut self.pools, &open.key.route) else {
            return events.push(ForwarderEvent::RouteRemoved(self.close(id, false, now).1));
        };
        self.timers.remove(&(open.wakes_at, id));
        match open.timers.take_due(now) {
            None => {}
            Some(Timeout::Late) => events.push(ForwarderEvent::Late(open.key.clone())),
            Some(Timeout::Deadline) if open.waiters.len() >= FLOOD_QUERIES => {
                return self.fail(id, Failure::Flood, now, events);
            }
            Some(Timeout::Deadline) => {
                end_joining(&mut self.ids, &open.key, id);
                let leaving = open.waiters.extract_if(.., |waiter| !waiter.is_patient);
                let waiters = release(&mut self.waiter_shares, &open.key, leaving);
                let key = open.key.clone();
                pool.note_outcome(&key.question.name, Err(&Failure::Timeout), now);
                events.push(ForwarderEvent::Failed { key, failure: Failure::Timeout, waiters });
            }
            Some(Timeout::End) => return self.fail(id, Failure::Timeout, now, events),
        }
        let next_step_at = loop {
            let domain = self.history.get(open.parent);
            match open.schedule.next_step(pool, domain, now) {
                NextStep::Send { server, at, kind } => {
                    if kind.is_extra() {
                        self.history.note_extra(open.parent, open.key.is_for_tcp, now);
                    }
                    let RoutedQuestion { route, question, as_pod, .. } = open.key.clone();
                    events.push(ForwarderEvent::Send(Attempt {
                        route,
                        server,
                        question,
                        purpose: Purpose::Query(id, kind),
                        as_pod,
                        sent_at: at,
                        expires_at: open.timers.ends_at(),
                        delivery: open.delivery(kind.is_extra() || pool.loses_datagrams(now)),
                    }));
                }
                NextStep::Wait(until) => break until,
                NextStep::Fail(failure) => {
                    // Servers that can no longer be sent to may still reply, and these clients
                    // cannot simply be handed back.
                    let is_worth_waiting =
                        failure == Failure::Unreachable && open.needs_whole_reply();
                    let due_at = open.schedule.reply_due_at(domain);
                    match due_at.filter(|&at| is_worth_waiting && now < at) {
                        Some(at) => break Some(at),
                        None => return self.fail(id, failure, now, events),
                    }
                }
            }
        };
        open.wakes_at = next_step_at.into_iter().fold(open.timers.wakes_at(), Instant::min);
        self.timers.insert((open.wakes_at, id));
    }

    fn fail(&mut self, id: QuestionId, failure: Failure, now: Instant, events: &mut Events<W>) {
        let (key, waiters) = self.close(id, false, now);
        if let Some(pool) = find_pool(&mut self.pools, &key.route) {
            pool.note_outcome(&key.question.name, Err(&failure), now);
        }
        events.push(ForwarderEvent::Failed { key, failure, waiters });
    }

    fn close(
        &mut self,
        id: QuestionId,
        was_answered: bool,
        now: Instant,
    ) -> (RoutedQuestion, Vec<W>) {
        let open = self.open.remove(&id).expect("only an open question is closed");
        end_joining(&mut self.ids, &open.key, id);
        self.timers.remove(&(open.wakes_at, id));
        if !open.key.route.has_equal_servers()
            && let Some((key, count @ 2..)) = self.open_names.remove_entry(&open.key.name_key())
        {
            self.open_names.insert(key, count - 1);
        }
        self.question_shares.give_back(open.origin, 1);
        self.floods.note_closed(&open.domains, was_answered, now);
        let waiters = release(&mut self.waiter_shares, &open.key, open.waiters);
        (open.key, waiters)
    }
}

impl<W> Request<W> {
    fn into_failure(self, failure: Failure) -> ForwarderEvent<W> {
        ForwarderEvent::Failed { key: self.key, failure, waiters: vec![self.waiter.client] }
    }
}

/// Lets no more clients join a question. Its key may already belong to a newer one, which stays.
fn end_joining(
    ids: &mut HashMap<RoutedQuestion, QuestionId>,
    key: &RoutedQuestion,
    id: QuestionId,
) {
    if ids.get(key) == Some(&id) {
        ids.remove(key);
    }
}

fn find_pool<'a>(pools: &'a mut [Pool], route: &Route) -> Option<&'a mut Pool> {
    pools.iter_mut().find(|pool| pool.route() == route)
}

fn waiter_bytes(key: &RoutedQuestion) -> usize {
    WAITER_BYTES + key.question.name.as_str().len()
}

/// Stops counting these waiters, and returns their clients.
fn release<W>(
    shares: &mut Shares,
    key: &RoutedQuestion,
    waiters: impl IntoIterator<Item = Waiter<W>>,
) -> Vec<W> {
    let release = |waiter: Waiter<W>| {
        shares.give_back(waiter.origin, waiter_bytes(key));
        waiter.client
    };
    waiters.into_iter().map(release).collect()
}
