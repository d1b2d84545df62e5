//! The open questions. Clients that ask the same question by the same route wait for one answer.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    time::{Duration, Instant},
};

use dns_common::{
    hash::{name_hash, record_key},
    rank::query_key,
};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{
    attempt::{Attempt, AttemptResult, Failure, Purpose, QuestionId, RoutedQuestion},
    limits::{Admission, Limits, Slots},
    member::Health,
    pool::Pool,
    schedule::{DEADLINE, NextStep, Schedule},
    waiters::{Origin, WaiterCounts},
};
use crate::{
    routes::{Route, RouteServers},
    upstream::Upstream,
    wire::{Question, Sections},
};

/// RFC 8767's client response timer: after this long, an old answer is better than none.
const LATE: Duration = Duration::from_millis(1800);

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
    },
    Failed {
        key: RoutedQuestion,
        failure: Failure,
        waiters: Vec<W>,
    },
    /// These waiters have to be routed again, because their route no longer exists.
    RouteRemoved(Vec<W>),
}

/// Each method adds what it causes to the caller's list. The forwarder keeps no queue of its own.
type Events<W> = Vec<ForwarderEvent<W>>;

struct OpenQuestion<W> {
    key: RoutedQuestion,
    schedule: Schedule,
    waiters: Vec<(Origin, W)>,
    /// Whose limits it counts against.
    origin: Origin,
    slots: Slots,
    late_at: Option<Instant>,
    wakes_at: Instant,
}

pub struct Forwarder<W> {
    pools: Vec<Pool>,
    open: HashMap<QuestionId, OpenQuestion<W>>,
    ids: HashMap<RoutedQuestion, QuestionId>,
    timers: BTreeSet<(Instant, QuestionId)>,
    limits: Limits,
    waiters: WaiterCounts,
    last_id: QuestionId,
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
            timers: BTreeSet::new(),
            limits: Limits::default(),
            waiters: WaiterCounts::default(),
            last_id: 0,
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

    pub fn waiting(&self) -> usize {
        self.waiters.in_all()
    }

    /// When `poll` next has something to do.
    pub fn wakes_at(&self) -> Option<Instant> {
        let first_timer = self.timers.first().map(|&(at, _)| at);
        self.pools.iter().filter_map(Pool::wakes_at).chain(first_timer).min()
    }

    /// A route that stays keeps its budget, and a server that stays keeps its health.
    pub fn set_routes(&mut self, routes: Vec<RouteServers>, now: Instant, events: &mut Events<W>) {
        let mut old = std::mem::take(&mut self.pools);
        for servers in routes {
            let known = old.extract_if(.., |pool| *pool.route() == servers.route).next();
            let mut pool = known.unwrap_or_else(|| Pool::new(servers.route.clone(), now));
            pool.configure(servers);
            self.pools.push(pool);
        }
        self.advance_where(|_| true, now, events);
        self.poll(now, events);
    }

    /// Adds a waiter to a question, and opens that if it is new. `query_id` picks the first server.
    /// Refuses the waiter, and returns it, if its origin, or the node, has too many.
    pub fn join(
        &mut self,
        key: &RoutedQuestion,
        query_id: u16,
        (origin, waiter): (Origin, W),
        now: Instant,
        events: &mut Events<W>,
    ) -> Option<W> {
        if !self.waiters.try_add(origin) {
            return Some(waiter);
        }
        let known = self.ids.get(key).copied();
        let id = known.unwrap_or_else(|| self.open_question(key, query_id, origin, now));
        let open = self.open.get_mut(&id).expect("every listed question is open");
        open.waiters.push((origin, waiter));
        open.late_at.get_or_insert(now + LATE);
        // A pod must not wait in another pod's queue, so the question becomes this pod's.
        if open.origin != origin && open.slots.is_queued_by_pod() {
            let old = std::mem::replace(&mut open.slots, slots_for(key, origin));
            self.limits.release(id, old, false, now);
            open.origin = origin;
        }
        self.advance(id, now, events);
        self.poll(now, events);
        None
    }

    /// Asks with nobody waiting, if the route's budget allows.
    pub fn refresh(&mut self, key: &RoutedQuestion, now: Instant, events: &mut Events<W>) {
        let pool = find_pool(&mut self.pools, &key.route);
        if !self.ids.contains_key(key) && pool.is_some_and(|pool| pool.budget.spend(now)) {
            let query_id = self.random.next_u32() as u16;
            let id = self.open_question(key, query_id, Origin::Agent, now);
            self.advance(id, now, events);
            self.poll(now, events);
        }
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
        let leaving = open.waiters.extract_if(.., |(_, waiter)| should_leave(waiter));
        self.waiters.release(leaving.collect())
    }

    pub fn report(
        &mut self,
        attempt: &Attempt,
        result: AttemptResult,
        now: Instant,
        events: &mut Events<W>,
    ) {
        if let Some(pool) = find_pool(&mut self.pools, &attempt.route) {
            pool.observe(attempt, &result, now);
        }
        if let Purpose::Query(id, _) = attempt.purpose
            && let Some(open) = self.open.get_mut(&id)
        {
            let origin = open.origin;
            if let Some(reply) = open.schedule.record(attempt, result) {
                let (key, waiters) = self.close(id, true, now);
                let server = attempt.server;
                events.push(ForwarderEvent::Answered { key, server, reply, origin, waiters });
            } else {
                self.advance(id, now, events);
            }
        }
        self.poll(now, events);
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
            if let Some((id, admission)) = self.limits.next_dequeued() {
                let open = self.open.get_mut(&id).expect("a dequeued question stays open");
                open.slots.leave_queue(admission);
                if admission == Admission::Shed {
                    self.fail(id, Failure::Overload, now, events);
                } else {
                    self.advance(id, now, events);
                }
            } else if let Some(&(_, id)) = self.timers.first().filter(|(at, _)| *at <= now) {
                self.advance(id, now, events);
            } else if let Some(changed) = self.poll_pools(now, events) {
                self.advance_where(|route| *route == changed, now, events);
            } else {
                return;
            }
        }
    }

    /// Sends the probes that are due. Stops at a route whose health has changed, and returns it.
    fn poll_pools(&mut self, now: Instant, events: &mut Events<W>) -> Option<Route> {
        for pool in &mut self.pools {
            for (server, purpose, question) in pool.due_probes(&mut self.random, now) {
                let route = pool.route().clone();
                let expires_at = now + DEADLINE;
                let probe = Attempt { route, server, question, purpose, sent_at: now, expires_at };
                events.push(ForwarderEvent::Send(probe));
            }
            let changes = pool.take_health_changes();
            if !changes.is_empty() {
                events.extend(changes.into_iter().map(|(server, health)| {
                    ForwarderEvent::HealthChanged { route: pool.route().clone(), server, health }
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

    fn open_question(
        &mut self,
        key: &RoutedQuestion,
        query_id: u16,
        origin: Origin,
        now: Instant,
    ) -> QuestionId {
        let Question { name, qtype, .. } = &key.question;
        let hash = record_key(name_hash(self.hash_seed, name.as_str().as_bytes()), (*qtype).into());
        let is_down = self.pool(&key.route).is_none_or(Pool::is_down);
        let open = OpenQuestion {
            key: key.clone(),
            schedule: Schedule::new(query_key(query_id, hash), is_down, now),
            waiters: Vec::new(),
            origin,
            slots: slots_for(key, origin),
            late_at: None,
            wakes_at: now,
        };
        self.last_id += 1;
        self.open.insert(self.last_id, open);
        self.ids.insert(key.clone(), self.last_id);
        self.last_id
    }

    /// Sends whatever attempts a question needs now, and sets its timer.
    fn advance(&mut self, id: QuestionId, now: Instant, events: &mut Events<W>) {
        let Some(open) = self.open.get_mut(&id).filter(|_| !self.limits.is_dequeued(id)) else {
            return;
        };
        let Some(pool) = find_pool(&mut self.pools, &open.key.route) else {
            return events.push(ForwarderEvent::RouteRemoved(self.close(id, false, now).1));
        };
        self.timers.remove(&(open.wakes_at, id));
        if open.late_at.take_if(|at| *at <= now).is_some() {
            events.push(ForwarderEvent::Late(open.key.clone()));
        }
        let deadline = open.schedule.deadline();
        let wakes_at = match self.limits.acquire(id, &mut open.slots, now) {
            Admission::Shed => return self.fail(id, Failure::Overload, now, events),
            Admission::Queued if now < deadline => deadline,
            Admission::Queued => return self.fail(id, Failure::Timeout, now, events),
            Admission::Admitted => loop {
                match open.schedule.next_step(pool, now) {
                    NextStep::Send { server, at, kind } => {
                        let RoutedQuestion { route, question } = open.key.clone();
                        events.push(ForwarderEvent::Send(Attempt {
                            route,
                            server,
                            question,
                            purpose: Purpose::Query(id, kind),
                            sent_at: at,
                            expires_at: deadline,
                        }));
                    }
                    NextStep::WaitUntil(at) => break at,
                    NextStep::Fail(failure) => return self.fail(id, failure, now, events),
                }
            },
        };
        open.wakes_at = open.late_at.map_or(wakes_at, |at| at.min(wakes_at));
        self.timers.insert((open.wakes_at, id));
    }

    fn fail(&mut self, id: QuestionId, failure: Failure, now: Instant, events: &mut Events<W>) {
        let (key, waiters) = self.close(id, false, now);
        events.push(ForwarderEvent::Failed { key, failure, waiters });
    }

    fn close(
        &mut self,
        id: QuestionId,
        was_answered: bool,
        now: Instant,
    ) -> (RoutedQuestion, Vec<W>) {
        let open = self.open.remove(&id).expect("only an open question is closed");
        self.ids.remove(&open.key);
        self.timers.remove(&(open.wakes_at, id));
        self.limits.release(id, open.slots, was_answered, now);
        (open.key, self.waiters.release(open.waiters))
    }
}

fn find_pool<'a>(pools: &'a mut [Pool], route: &Route) -> Option<&'a mut Pool> {
    pools.iter_mut().find(|pool| pool.route() == route)
}

/// Where a zone begins cannot be known without asking, so a name's parent counts as its zone.
fn slots_for(key: &RoutedQuestion, origin: Origin) -> Slots {
    Slots::new(origin, key.route.stub_zone().cloned().unwrap_or_else(|| key.question.name.parent()))
}
