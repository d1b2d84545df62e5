//! Which connection a query to a `tcp://` or `tls://` server gets.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use reflex_core::forwarder::{Connection, ConnectionId, ConnectionPool, MAX_PIPELINED, Origin};

use crate::builders::name;

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Opening,
    Open,
    Closed,
}

#[derive(Clone, Default)]
struct Fake(Rc<Cell<State>>);

impl Connection for Fake {
    fn is_opening(&self) -> bool {
        self.0.get() == State::Opening
    }

    fn has_closed(&self) -> bool {
        self.0.get() == State::Closed
    }
}

struct Lab {
    pool: ConnectionPool<Fake>,
    now: Instant,
}

impl Lab {
    fn new() -> Self {
        Self { pool: ConnectionPool::default(), now: Instant::now() }
    }

    fn take(&mut self, pod: u32, text: &str) -> Option<(ConnectionId, Fake)> {
        self.pool.take(Origin::Pod(pod), &name(text), self.now)
    }

    /// Its connection opens at once.
    fn ask(&mut self, pod: u32, text: &str) -> ConnectionId {
        let (id, connection) = self.take(pod, text).unwrap();
        connection.0.set(State::Open);
        id
    }

    fn ask_many(&mut self, pod: u32, domain: &str, count: usize) -> BTreeSet<ConnectionId> {
        (0..count).map(|number| self.ask(pod, &format!("n{number}.{domain}"))).collect()
    }

    fn answer(&mut self, id: ConnectionId) {
        self.pool.give_back(id, true, self.now);
    }

    fn pass(&mut self, millis: u64) {
        self.now += Duration::from_millis(millis);
    }
}

#[test]
fn a_connection_is_used_again_unless_it_is_old_closed_or_has_left_a_query_unanswered() {
    for (idle_for, state, was_answered, is_reused) in [
        (9999, State::Open, true, true),
        (10_000, State::Open, true, false),
        (0, State::Closed, true, false),
        (0, State::Open, false, false),
    ] {
        let mut lab = Lab::new();
        let (first, connection) = lab.take(1, "a.example").unwrap();
        connection.0.set(state);
        lab.pool.give_back(first, was_answered, lab.now);
        lab.pass(idle_for);
        assert_eq!(lab.ask(2, "b.test") == first, is_reused, "{idle_for} {was_answered}");
        let is_kept = Rc::strong_count(&connection.0) > 1;
        assert_eq!(is_kept, is_reused);
    }
}

#[test]
fn a_slow_query_closes_the_connections_that_have_answered_nothing_since() {
    let mut lab = Lab::new();
    let [doubted, proven, slow] = [(); 3].map(|()| lab.ask(1, "a.example"));
    [doubted, slow].into_iter().for_each(|id| lab.answer(id));
    lab.pass(10);
    assert_eq!(lab.ask(1, "slow.example"), slow);
    lab.pass(10);
    lab.answer(proven);
    lab.pass(190);
    assert_eq!(lab.ask(1, "b.example"), proven);
    assert!(lab.ask(1, "c.example") > slow);
}

#[test]
fn a_burst_shares_the_connections_that_its_own_client_is_opening() {
    let mut lab = Lab::new();
    let mut burst = |pod, count, text: fn(usize) -> String| {
        BTreeSet::from_iter((0..count).map(|number| lab.take(pod, &text(number)).unwrap().0))
    };
    let in_one_domain = burst(1, 64, |number| format!("n{number}.one.example"));
    let in_many = burst(2, 256, |number| format!("www.n{number}.example"));
    let neighbours = burst(3, 1, |_| "www.one.example".to_owned());
    assert_eq!([in_one_domain.len(), in_many.len()], [8, 32]);
    assert!(neighbours.is_disjoint(&in_one_domain) && neighbours.is_disjoint(&in_many));
}

#[test]
fn a_domain_that_hangs_leaves_room_for_its_client_and_its_neighbours() {
    let mut lab = Lab::new();
    let hanging = lab.ask_many(1, "hang.example", 171 * MAX_PIPELINED);
    assert_eq!(hanging.len(), 171);
    assert!(lab.take(1, "more.hang.example").is_none());
    let [own, neighbours] =
        [(1, "well.example"), (2, "hang.example")].map(|(pod, it)| lab.ask_many(pod, it, 50));
    assert_eq!([own.len(), neighbours.len()], [50, 50]);
    assert!(own.is_disjoint(&hanging) && neighbours.is_disjoint(&hanging));
}

#[test]
fn with_every_connection_busy_a_new_client_is_put_behind_the_quickest() {
    let mut lab = Lab::new();
    (0..511).for_each(|pod| _ = lab.ask(pod, "hang.example"));
    lab.pass(200);
    let quick = lab.ask(511, "a.example");
    assert_eq!(lab.ask(512, "b.example"), quick);
}

#[test]
fn the_bounds_hold_and_every_share_comes_back() {
    for seed in 0..4 {
        let (mut lab, mut random) = (Lab::new(), StdRng::seed_from_u64(seed));
        let mut open = Vec::new();
        for _ in 0..3000 {
            let text = format!("www.n{}.example", random.random_range(0..4));
            if let Some((id, connection)) = lab.take(random.random_range(0..40), &text) {
                assert!(!connection.has_closed(), "seed {seed}");
                connection.0.set(match random.random_range(0..20) {
                    0 => State::Closed,
                    1 => connection.0.get(),
                    _ => State::Open,
                });
                open.push(id);
            }
            if random.random() && !open.is_empty() {
                let id = open.swap_remove(random.random_range(0..open.len()));
                lab.pool.give_back(id, random.random_ratio(9, 10), lab.now);
            }
            lab.pass(random.random_range(0..5));
        }
        let mut depths = BTreeMap::<_, usize>::new();
        open.iter().for_each(|id| *depths.entry(id).or_default() += 1);
        assert!((400..=512).contains(&depths.len()), "seed {seed}: {}", depths.len());
        assert!(depths.values().all(|&depth| depth <= MAX_PIPELINED), "seed {seed}");
        open.into_iter().for_each(|id| lab.answer(id));
        assert_eq!(lab.ask_many(1, "hang.example", 500).len(), 171, "seed {seed}");
    }
}
