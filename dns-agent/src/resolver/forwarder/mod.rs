//! Gets questions answered by other servers. Equal questions merge into one flight.

mod budget;
mod flight;
mod gates;
mod loops;
mod member;
mod pool;
mod types;

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::{Duration, Instant},
};

use dns_common::{
    hash::{name_hash, record_key},
    rank::query_key,
};
use rand::{Rng, SeedableRng, rngs::StdRng};

pub use self::{
    flight::Reason,
    member::Health,
    pool::{Kind, Pool},
    types::{Attempt, Event, Failure, FlightId, Origin, Outcome, PoolId, Purpose, Server},
};
use self::{
    flight::{DEADLINE, Flight, Step},
    gates::{Admission, GateKey, Gates},
};
use crate::wire::{Name, Question, Sections};

/// RFC 8767's client response timer.
const LATE: Duration = Duration::from_millis(1800);
const MAX_WAITERS_PER_ORIGIN: usize = 4096;
const MAX_WAITERS: usize = 32768;

struct Entry<W> {
    question: Question,
    pool: PoolId,
    flight: Flight,
    waiters: Vec<(Origin, W)>,
    origin: Origin,
    gates: [GateKey; 4],
    /// How many of the gates it holds a place in.
    passed: usize,
    is_queued: bool,
    late_at: Option<Instant>,
    wakes_at: Instant,
}

pub struct Forwarder<W> {
    pools: Vec<Pool>,
    /// Each member's health, as last reported.
    reported: HashMap<(PoolId, Server), Health>,
    entries: HashMap<FlightId, Entry<W>>,
    by_question: HashMap<Question, FlightId>,
    timers: BTreeSet<(Instant, FlightId)>,
    gates: Gates,
    waiting: HashMap<Origin, usize>,
    waiting_in_all: usize,
    /// Flights that a gate has let through or shed, and that have yet to act on it.
    moved: VecDeque<(FlightId, Admission)>,
    last_id: FlightId,
    seed: u64,
    random: StdRng,
    pub events: VecDeque<Event<W>>,
}

impl<W> Forwarder<W> {
    pub fn new(pools: Vec<Pool>, seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        Self {
            pools,
            reported: HashMap::new(),
            entries: HashMap::new(),
            by_question: HashMap::new(),
            timers: BTreeSet::new(),
            gates: Gates::default(),
            waiting: HashMap::new(),
            waiting_in_all: 0,
            moved: VecDeque::new(),
            last_id: 0,
            seed: random.next_u64(),
            random,
            events: VecDeque::new(),
        }
    }

    pub fn pools(&self) -> &[Pool] {
        &self.pools
    }

    pub fn waiting(&self) -> usize {
        self.waiting_in_all
    }

    /// Gives a pool its zone. One past the last is a new stub zone, paced like the one before.
    pub fn rename(&mut self, pool: PoolId, zone: Name, now: Instant) {
        match self.pools.get_mut(pool) {
            Some(pool) => pool.zone = zone,
            None => {
                self.pools.push(Pool::new(Kind::Stub, zone, self.pools[pool - 1].packet_rate, now))
            }
        }
    }

    pub fn set_servers(&mut self, pool: PoolId, servers: &[Server], now: Instant) {
        self.pools[pool].set_servers(servers);
        self.reported.retain(|(other, server), _| *other != pool || servers.contains(server));
        self.advance_pool(pool, now);
        self.poll(now);
    }

    /// A query that the kernel steered at `sent_at` is overdue.
    pub fn suspect(&mut self, pool: PoolId, server: Server, sent_at: Instant, now: Instant) {
        self.pools[pool].suspect(server, sent_at, now);
        self.poll(now);
    }

    /// Whether `question` is one of the agent's own, come back round a loop.
    pub fn catch_loop(&mut self, question: &Question, now: Instant) -> bool {
        let is_caught = self.pools.iter_mut().any(|pool| pool.catch_loop(question, now));
        if is_caught {
            self.poll(now);
        }
        is_caught
    }

    /// Asks with nobody waiting, if the pool's budget allows.
    pub fn refresh(&mut self, question: &Question, pool: PoolId, now: Instant) {
        if !self.by_question.contains_key(question) && self.pools[pool].budget.spend(now) {
            let query_id = self.random.next_u32() as u16;
            let id = self.open(question, pool, query_id, Origin::Agent, now);
            self.advance(id, now);
            self.poll(now);
        }
    }

    /// Gives the waiter back if its origin, or the node, has too many.
    pub fn join(&mut self, request: Request, waiter: W, now: Instant) -> Result<(), W> {
        let Request { question, pool, query_id, origin } = request;
        let own = self.waiting.get(&origin).copied().unwrap_or(0);
        // As the node's room runs out, the origins that hold most of it are refused first.
        if own >= MAX_WAITERS_PER_ORIGIN.min(MAX_WAITERS - self.waiting_in_all) {
            return Err(waiter);
        }
        self.waiting.insert(origin, own + 1);
        self.waiting_in_all += 1;
        let known = self.by_question.get(question).copied();
        let id = known.unwrap_or_else(|| self.open(question, pool, query_id, origin, now));
        let entry = self.entries.get_mut(&id).expect("indexed flights are open");
        entry.waiters.push((origin, waiter));
        entry.late_at.get_or_insert(now + LATE);
        // A pod must not wait in its neighbour's queue.
        if entry.is_queued && entry.origin != origin && entry.passed < 2 {
            let moved = entry.leave_gates(id, &mut self.gates, false, now);
            self.moved.extend(moved);
            entry.gates = gates_for(question, &self.pools[pool], origin);
            entry.origin = origin;
        }
        self.advance(id, now);
        self.poll(now);
        Ok(())
    }

    /// Removes those who wait for `question` and can be served in another way.
    pub fn take_waiters(&mut self, question: &Question, can_leave: impl Fn(&W) -> bool) -> Vec<W> {
        let entry = self.by_question.get(question).and_then(|id| self.entries.get_mut(id));
        let leaving =
            entry.map(|it| it.waiters.extract_if(.., |(_, waiter)| can_leave(waiter)).collect());
        self.discharge(leaving.unwrap_or_default())
    }

    pub fn report(&mut self, attempt: &Attempt, outcome: Outcome, now: Instant) {
        self.pools[attempt.pool].observe(attempt, &outcome, now);
        if let Purpose::Query(id, _) = attempt.purpose
            && let Some(entry) = self.entries.get_mut(&id)
        {
            match entry.flight.take(attempt, outcome) {
                Some(reply) => self.finish(id, Ok(reply), now),
                None => self.advance(id, now),
            }
        }
        self.poll(now);
    }

    pub fn wakes_at(&self) -> Option<Instant> {
        self.pools
            .iter()
            .filter_map(Pool::wakes_at)
            .chain(self.timers.first().map(|timer| timer.0))
            .min()
    }

    /// Does all that is due.
    pub fn poll(&mut self, now: Instant) {
        loop {
            if let Some((id, admission)) = self.moved.pop_front() {
                self.resume(id, &admission, now);
            } else if let Some(&(_, id)) = self.timers.first().filter(|timer| timer.0 <= now) {
                self.advance(id, now);
            } else if let Some(pool) = (0..self.pools.len()).find(|&pool| self.poll_pool(pool, now))
            {
                self.advance_pool(pool, now);
            } else {
                return;
            }
        }
    }

    /// Returns whether a member's health has changed.
    fn poll_pool(&mut self, pool: PoolId, now: Instant) -> bool {
        for (server, purpose, question) in self.pools[pool].poll(&mut self.random, now) {
            let attempt = Attempt {
                pool,
                server,
                question,
                purpose,
                sent_at: now,
                expires_at: now + DEADLINE,
            };
            self.events.push_back(Event::Send(attempt));
        }
        let mut has_changed = false;
        for member in &self.pools[pool].members {
            let (server, health) = (member.server, member.health);
            if self.reported.insert((pool, server), health).unwrap_or(Health::Up) != health {
                self.events.push_back(Event::Health { pool, server, health });
                has_changed = true;
            }
        }
        has_changed
    }

    fn advance_pool(&mut self, pool: PoolId, now: Instant) {
        let of_pool =
            self.timers.iter().map(|timer| timer.1).filter(|id| self.entries[id].pool == pool);
        for id in Vec::from_iter(of_pool) {
            self.advance(id, now);
        }
    }

    fn open(
        &mut self,
        question: &Question,
        pool: PoolId,
        query_id: u16,
        origin: Origin,
        now: Instant,
    ) -> FlightId {
        self.last_id += 1;
        let key = record_key(
            name_hash(self.seed, question.name.as_str().as_bytes()),
            question.qtype.into(),
        );
        let entry = Entry {
            question: question.clone(),
            pool,
            flight: Flight::new(query_key(query_id, key), &self.pools[pool], now),
            waiters: Vec::new(),
            origin,
            gates: gates_for(question, &self.pools[pool], origin),
            passed: 0,
            is_queued: false,
            late_at: None,
            wakes_at: now,
        };
        self.entries.insert(self.last_id, entry);
        self.by_question.insert(question.clone(), self.last_id);
        self.last_id
    }

    /// A gate has taken the flight off its queue.
    fn resume(&mut self, id: FlightId, admission: &Admission, now: Instant) {
        let entry = self.entries.get_mut(&id).expect("a flight stays open until it has resumed");
        entry.is_queued = false;
        if *admission == Admission::Shed {
            return self.finish(id, Err(Failure::Overload), now);
        }
        entry.passed += 1;
        self.advance(id, now);
    }

    fn advance(&mut self, id: FlightId, now: Instant) {
        if self.moved.iter().any(|moved| moved.0 == id) {
            return;
        }
        let Some(entry) = self.entries.get_mut(&id) else { return };
        self.timers.remove(&(entry.wakes_at, id));
        if entry.late_at.take_if(|at| *at <= now).is_some() {
            self.events.push_back(Event::Late(entry.question.clone()));
        }
        while !entry.is_queued && entry.passed < entry.gates.len() {
            match self.gates.enter(&entry.gates[entry.passed], id, now) {
                Admission::Passed => entry.passed += 1,
                Admission::Queued => entry.is_queued = true,
                Admission::Shed => return self.finish(id, Err(Failure::Overload), now),
            }
        }
        let wakes_at = loop {
            if entry.is_queued && now < entry.flight.deadline {
                break entry.flight.deadline;
            }
            match entry.flight.step(&mut self.pools[entry.pool], now) {
                Step::Send { server, at, reason } => self.events.push_back(Event::Send(Attempt {
                    pool: entry.pool,
                    server,
                    question: entry.question.clone(),
                    purpose: Purpose::Query(id, reason),
                    sent_at: at,
                    expires_at: entry.flight.deadline,
                })),
                Step::Wait(at) => break at,
                Step::Fail(failure) => return self.finish(id, Err(failure), now),
            }
        };
        entry.wakes_at = entry.late_at.map_or(wakes_at, |at| at.min(wakes_at));
        self.timers.insert((entry.wakes_at, id));
    }

    fn finish(&mut self, id: FlightId, result: Result<Sections, Failure>, now: Instant) {
        let Some(mut entry) = self.entries.remove(&id) else { return };
        self.by_question.remove(&entry.question);
        self.timers.remove(&(entry.wakes_at, id));

        self.moved.extend(entry.leave_gates(id, &mut self.gates, result.is_ok(), now));
        let waiters = self.discharge(entry.waiters);
        self.events.push_back(Event::Finished {
            question: entry.question,
            result,
            waiters,
            origin: entry.origin,
        });
    }

    fn discharge(&mut self, waiters: Vec<(Origin, W)>) -> Vec<W> {
        self.waiting_in_all -= waiters.len();
        for (origin, _) in &waiters {
            match self.waiting.get_mut(origin) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.waiting.remove(origin),
            }
        }
        waiters.into_iter().map(|(_, waiter)| waiter).collect()
    }
}

pub struct Request<'a> {
    pub question: &'a Question,
    pub pool: PoolId,
    pub query_id: u16,
    pub origin: Origin,
}

impl<W> Entry<W> {
    fn leave_gates(
        &mut self,
        id: FlightId,
        gates: &mut Gates,
        was_answered: bool,
        now: Instant,
    ) -> Vec<(FlightId, Admission)> {
        if std::mem::take(&mut self.is_queued) {
            gates.leave_queue(&self.gates[self.passed], id);
        }
        let held = &self.gates[..std::mem::take(&mut self.passed)];
        held.iter().flat_map(|key| gates.release(key, was_answered, now)).collect()
    }
}

/// Where one zone ends is unknown without asking, so a name's parent stands in for it.
fn gates_for(question: &Question, pool: &Pool, origin: Origin) -> [GateKey; 4] {
    let zone = if pool.kind == Kind::Stub { pool.zone.clone() } else { question.name.parent() };
    GateKey::chain(origin, zone)
}
