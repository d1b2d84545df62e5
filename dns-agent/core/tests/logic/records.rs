//! Which records the kernel holds, with plain collections in place of its maps.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use dns_common::verdict::Outcome;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reflex_core::{
    forwarder::Origin,
    model::{Change, Object, WatchKind},
    records::{Capacity, KernelRecord, RecordMaps, RecordTable, SizeClass},
    resolver::HotReply,
    routes::{Action, Arrival, ClusterDns, Freshness, RouteSettings, RouteTable},
    wire::{Answer, Sections},
    zone::ZoneSettings,
};

use crate::builders::{
    added, deleted, external_name, headless, name, numbered_slice, question, route_table,
    rules_with, service, stand_in,
};

const WEB: &str = "web.shop.svc.cluster.local";
const GONE: &str = "gone.shop.svc.cluster.local";

#[derive(Default)]
struct FakeMaps {
    capacity: Capacity,
    records: HashMap<(SizeClass, u64), KernelRecord>,
    counts: [usize; 3],
    names: HashSet<u64>,
    is_zone_live: bool,
    all_were_asked: bool,
    writes: usize,
    removals: usize,
}

impl RecordMaps for FakeMaps {
    type Error = &'static str;

    fn insert_record(&mut self, record: &KernelRecord) -> Result<(), Self::Error> {
        let place = (record.size, record.key);
        let count = &mut self.counts[record.size as usize];
        if *count == self.capacity.records(record.size) && !self.records.contains_key(&place) {
            return Err("the map is full");
        }
        self.writes += 1;
        *count += usize::from(self.records.insert(place, record.clone()).is_none());
        Ok(())
    }

    fn remove_record(&mut self, key: u64, size: SizeClass) {
        self.removals += 1;
        self.counts[size as usize] -= usize::from(self.records.remove(&(size, key)).is_some());
    }

    fn was_asked(&self, _: u64, _: SizeClass) -> bool {
        self.all_were_asked
    }

    fn insert_name(&mut self, hash: u64) -> Result<bool, Self::Error> {
        if !self.names.contains(&hash) && self.names.len() == self.capacity.names() {
            return Err("the map is full");
        }
        Ok(self.names.insert(hash))
    }

    fn remove_name(&mut self, hash: u64) -> bool {
        self.names.remove(&hash)
    }

    fn has_name(&self, hash: u64) -> bool {
        self.names.contains(&hash)
    }

    fn set_zone(&mut self, labels: u8, is_live: bool) -> Result<(), Self::Error> {
        assert_eq!(labels, 2);
        self.is_zone_live = is_live;
        Ok(())
    }

    fn clock_ns(&self, _: Instant) -> u64 {
        1
    }
}

struct Node {
    routes: RouteTable,
    records: RecordTable<FakeMaps>,
    now: Instant,
}

impl Node {
    fn new(maps: FakeMaps) -> Self {
        let capacity = maps.capacity;
        let routes = route_table(RouteSettings::default(), &[]);
        let mut node =
            Self { routes, records: RecordTable::new(maps, capacity, 7), now: Instant::now() };
        node.apply([added(service("shop/web", "10.96.0.20"))]);
        node
    }

    fn sync(&mut self) {
        self.records.sync(&self.routes, usize::MAX).unwrap();
    }

    fn apply(&mut self, changes: impl IntoIterator<Item = Change>) {
        for change in changes {
            self.records.invalidate(self.routes.apply(change));
        }
        self.sync();
    }

    fn set_rules(&mut self, plugins: &str) {
        self.routes.set_rules(rules_with(plugins), ZoneSettings::default());
    }

    fn insert_hot(&mut self, asked: &str, seconds: u64) {
        let question = question(asked);
        let answer = Arc::new(Answer::pack(&question, Sections::default()));
        let expires_at = self.now + Duration::from_secs(seconds);
        let scopes =
            self.routes.zone().lookup(&question).map_or(Vec::new(), |lookup| lookup.scopes);
        let hot = HotReply {
            search: None,
            question,
            answer,
            expires_at,
            ttl_surplus: 0,
            scopes,
            origin: Origin::Pod(1),
        };
        self.records.insert_hot(hot, self.now);
    }

    fn outcome(&self, asked: &str) -> Option<Outcome> {
        self.records.outcome(&question(asked), &self.routes)
    }

    /// Every record in the maps, as `question: answers`.
    fn contents(&self) -> Vec<String> {
        let decoded = self.records.maps().records.values().map(|record| record.decode(0).unwrap());
        let mut lines = Vec::from_iter(
            decoded.map(|(asked, reply, _)| format!("{asked}: {}", reply.summary())),
        );
        lines.sort();
        lines
    }

    fn holds(&self, line: &str) -> bool {
        self.contents().iter().any(|held| held == line)
    }
}

fn numbered(number: u16) -> Object {
    let [high, low] = number.to_be_bytes();
    service(&format!("shop/s{number}"), &format!("10.97.{high}.{low}"))
}

#[test]
fn records_follow_their_service_and_an_unchanged_one_is_not_written_again() {
    let mut node = Node::new(FakeMaps::default());
    assert!(node.holds("web.shop.svc.cluster.local. A: 10.96.0.20"));
    assert!(node.holds("20.0.96.10.in-addr.arpa. PTR: web.shop.svc.cluster.local."));
    assert_eq!(
        [WEB, GONE].map(|asked| node.outcome(asked)),
        [Outcome::AnswerRecord, Outcome::AnswerProof].map(Some)
    );

    let writes = node.records.maps().writes;
    node.apply([
        deleted(service("shop/web", "10.96.0.20")),
        added(service("shop/web", "10.96.0.20")),
    ]);
    assert_eq!(node.records.maps().writes, writes);

    node.apply([added(external_name("shop/alias", WEB))]);
    node.apply([
        deleted(service("shop/web", "10.96.0.20")),
        added(service("shop/web", "10.96.0.21")),
    ]);
    assert!(node.holds("alias.shop.svc.cluster.local. A: 10.96.0.21, web.shop.svc.cluster.local."));
    assert!(!node.contents().concat().contains("20"), "{:?}", node.contents());
}

#[test]
fn the_zone_is_served_only_while_it_is_trusted_and_its_records_are_current() {
    let mut node = Node::new(FakeMaps::default());
    let is_live = |node: &Node| node.records.maps().is_zone_live;
    for is_disputed in [true, false] {
        node.routes.set_disputed(is_disputed);
        node.sync();
        assert_eq!((is_live(&node), node.outcome(WEB).is_some()), (!is_disputed, !is_disputed));
    }

    for number in 0..10 {
        node.records.invalidate(node.routes.apply(added(numbered(number))));
    }
    node.records.sync(&node.routes, 1).unwrap();
    assert!(is_live(&node) && !node.records.is_synced(), "new Services do not interrupt it");

    node.set_rules(&format!("rewrite name {WEB} other.example"));
    while !node.records.is_synced() {
        node.records.sync(&node.routes, 1).unwrap();
        assert_eq!(is_live(&node), node.records.is_synced());
    }
    assert_eq!([WEB, GONE].map(|asked| node.outcome(asked)), [None, Some(Outcome::AnswerProof)]);
    assert_eq!(node.outcome("s1.shop.svc.cluster.local"), Some(Outcome::AnswerRecord));
}

#[test]
fn a_backends_reply_gives_way_when_the_zone_is_live_again() {
    let mut node = Node::new(FakeMaps::default());
    node.routes.set_freshness(Freshness::Stale);
    node.sync();
    node.insert_hot(WEB, 60);
    node.sync();
    assert_eq!(node.outcome(WEB), Some(Outcome::AnswerHot));
    node.routes.set_freshness(Freshness::Live);
    node.sync();
    assert!(
        node.outcome(WEB) == Some(Outcome::AnswerRecord)
            && node.holds(&format!("{WEB}. A: 10.96.0.20"))
    );
}

#[test]
fn hot_replies_go_when_the_routes_change() {
    let mut node = Node::new(FakeMaps::default());
    let before = node.contents();
    node.insert_hot("www.example", 60);
    assert_eq!(node.outcome("www.example"), Some(Outcome::AnswerHot));
    node.routes.set_cluster_dns(ClusterDns::ReflexOnly);
    node.records.sync(&node.routes, 0).unwrap();
    assert!(node.contents() == before && node.records.maps().is_zone_live);
}

#[test]
fn a_hot_reply_is_refreshed_only_if_it_was_asked_for_and_goes_when_it_expires() {
    for all_were_asked in [false, true] {
        let mut node = Node::new(FakeMaps { all_were_asked, ..FakeMaps::default() });
        let before = node.contents();
        node.insert_hot("www.example", 60);
        let mut refreshed_at =
            |millis| node.records.poll(node.now + Duration::from_millis(millis)).len();
        assert_eq!([59_000, 59_600, 60_000].map(&mut refreshed_at), [0, all_were_asked.into(), 0]);
        assert_eq!((node.contents(), node.records.wakes_at()), (before, None));
    }
}

#[test]
fn nothing_is_denied_while_a_name_does_not_fit_in_the_index() {
    let mut node = Node::new(FakeMaps { capacity: Capacity(64), ..FakeMaps::default() });
    node.apply((0..40).map(numbered).map(added));
    assert!(node.records.take_overflow().unwrap().to_string().contains("Raise --max-records"));
    assert!(node.outcome(GONE).is_none() && !node.contents().concat().contains("Non-Existent"));
    node.apply((0..20).map(numbered).map(deleted));
    assert_eq!(
        (node.outcome(GONE), node.records.take_overflow().is_none()),
        (Some(Outcome::AnswerProof), true)
    );
    assert!(node.contents().concat().contains("Non-Existent"));
}

#[test]
fn after_any_changes_the_maps_equal_those_of_a_new_agent() {
    for seed in 0..20 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut node = Node::new(FakeMaps::default());
        let mut objects = HashMap::new();
        for _ in 0..150 {
            let number = random.random_range(0..12);
            let new = match random.random_range(0..3) {
                0 => None,
                1 => Some(numbered(number)),
                _ => Some(external_name(&format!("shop/s{number}"), WEB)),
            };
            let old = objects.remove(&number);
            objects.extend(new.clone().map(|object| (number, object)));
            node.records.invalidate(node.routes.apply(Change { old, new }));
            node.routes.set_freshness(if random.random_bool(0.8) {
                Freshness::Live
            } else {
                Freshness::Stale
            });
            node.records.sync(&node.routes, random.random_range(0..4)).unwrap();
        }
        node.routes.set_freshness(Freshness::Live);
        node.sync();
        let mut fresh = Node::new(FakeMaps::default());
        fresh.apply(objects.into_values().map(added));
        assert_eq!(node.contents(), fresh.contents(), "seed {seed}");
        assert_eq!(node.records.maps().names, fresh.records.maps().names, "seed {seed}");
        assert_eq!(node.records.record_count() + 1, node.contents().len(), "seed {seed}");
    }
}

impl Node {
    /// Asks the agent, which puts its answer in the kernel.
    fn ask(&mut self, asked: &str) {
        let Action::Answer(local) = self.routes.decide(&question(asked), Arrival::Hook).action
        else {
            panic!("{asked} is not answered")
        };
        self.records.insert_on_demand(question(asked), local);
    }

    /// The most writes and removals in one call of `sync`.
    fn sync_in_steps(&mut self) -> usize {
        let calls = |node: &Self| node.records.maps().writes + node.records.maps().removals;
        let mut most = 0;
        loop {
            let before = calls(self);
            self.records.sync(&self.routes, 64).unwrap();
            most = most.max(calls(self) - before);
            if self.records.is_synced() {
                return most;
            }
        }
    }
}

#[test]
fn an_edit_touches_few_records_however_many_names_depend_on_its_service() {
    let mut node = Node::new(FakeMaps::default());
    node.apply([added(headless("shop/big", 1))]);
    node.apply((0..50).map(|part| added(numbered_slice("shop/big", part, 100, 1))));
    let alias = |number| external_name(&format!("shop/alias-{number}"), WEB);
    node.apply((0..2000).map(alias).map(added));
    let pod = |number| format!("pod-{number}.big.shop.svc.cluster.local");
    (0..5000).for_each(|number| node.ask(&pod(number)));
    assert_eq!(node.outcome(&pod(7)), Some(Outcome::AnswerRecord));

    for gone in [numbered_slice("shop/big", 0, 100, 1), service("shop/web", "10.96.0.20")] {
        node.records.invalidate(node.routes.apply(deleted(gone)));
        assert!(node.sync_in_steps() < 600);
    }
    assert_eq!(node.outcome(&pod(7)), None);
    assert!(!node.contents().concat().contains("10.96.0.20"));
    assert_eq!(node.outcome("big.shop.svc.cluster.local AAAA"), Some(Outcome::AnswerRecord));
}

#[test]
fn a_slice_edit_removes_only_the_names_that_it_changes_and_a_deleted_service_all() {
    let mut node = Node::new(FakeMaps::default());
    node.apply([added(headless("shop/big", 1))]);
    node.apply((0..50).map(|part| added(numbered_slice("shop/big", part, 100, 1))));
    let names = (0..5000).map(|number| format!("pod-{number}.big.shop.svc.cluster.local"));
    let names = Vec::from_iter(names.flat_map(|name| [format!("{name} AAAA"), name]));
    let held = |node: &Node| names.iter().filter(|name| node.outcome(name).is_some()).count();
    names.iter().for_each(|name| node.ask(name));
    assert_eq!(held(&node), 10_000);

    let [old, new] = [100, 99].map(|size| Some(numbered_slice("shop/big", 0, size, 1)));
    node.apply([Change { old, new }]);
    assert_eq!(held(&node), 9998);
    node.records.invalidate(node.routes.apply(deleted(headless("shop/big", 1))));
    assert!(node.sync_in_steps() < 600);
    assert!(!node.contents().concat().contains("big"));
}

#[test]
fn after_any_changes_to_slices_every_record_is_what_the_zone_says() {
    for seed in 0..30 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut node = Node::new(FakeMaps::default());
        let mut objects = HashMap::new();
        for _ in 0..100 {
            let part = random.random_range(0..4);
            let new = match (part, random.random_range(0..8)) {
                (_, 0) => None,
                (0, 1) => Some(service("shop/db", "10.96.0.9")),
                (0, _) => Some(headless("shop/db", 1)),
                (_, 1) => Some(stand_in(WatchKind::Slices, &format!("shop/db-{part}"), Some("db"))),
                _ => Some(random_slice(part, &mut random)),
            };
            let old = objects.remove(&part);
            objects.extend(new.clone().map(|object| (part, object)));
            node.apply([Change { old, new }]);
            for record in node.records.maps().records.values() {
                let (asked, reply, _) = record.decode(0).unwrap();
                if asked.name.as_str().contains("db") {
                    let current =
                        node.routes.zone_answer(&asked).and_then(|it| it.answer.unpack(&asked));
                    assert_eq!(
                        Some(reply.summary()),
                        current.map(|it| it.summary()),
                        "seed {seed}"
                    );
                }
            }
            for (label, qtype) in (0..4).flat_map(|at| ["A", "AAAA", "SRV"].map(|it| (at, it))) {
                let asked = question(&format!("pod-{label}.db.shop.svc.cluster.local {qtype}"));
                if let Some(local) = node.routes.zone_answer(&asked) {
                    node.records.insert_on_demand(asked, local);
                }
            }
        }
    }
}

fn random_slice(part: u16, random: &mut StdRng) -> Object {
    let mut object =
        numbered_slice("shop/db", part, random.random_range(0..4), random.random_range(0..3));
    let Object::Slice(slice) = &mut object else { unreachable!() };
    let slice = Arc::make_mut(slice);
    slice.service = if random.random_ratio(1, 8) { "other" } else { "db" }.to_owned();
    for endpoint in &mut slice.endpoints {
        let prefix = if random.random_ratio(1, 4) { "fd00::" } else { "10.8.0." };
        endpoint.address = format!("{prefix}{}", random.random_range(1..3)).parse().unwrap();
        endpoint.hostname = Some(format!("pod-{}", random.random_range(0..4)).into());
    }
    object
}

#[test]
fn a_large_zone_preloads_every_address_and_other_records_when_they_are_asked_for() {
    let mut node = Node::new(FakeMaps::default());
    node.apply((0..5000).map(numbered).map(added));
    let is_held = |node: &Node, asked: &str| node.outcome(asked) == Some(Outcome::AnswerRecord);
    assert!((0..5000).all(|at| is_held(&node, &format!("s{at}.shop.svc.cluster.local"))));
    let reverse = |at: u16| format!("{}.{}.97.10.in-addr.arpa PTR", at % 256, at / 256);
    let empty = |at: u16| format!("s{at}.shop.svc.cluster.local AAAA");
    for all in [Vec::from_iter((0..5000).map(reverse)), (0..5000).map(empty).collect()] {
        let waiting = Vec::from_iter(all.iter().filter(|asked| !is_held(&node, asked)));
        assert!(waiting.len() > 2500);
        node.ask(waiting[0]);
        assert!(is_held(&node, waiting[0]));
    }
}

#[test]
fn only_the_first_ports_of_a_service_are_preloaded() {
    let mut node = Node::new(FakeMaps::default());
    let before = node.records.record_count();
    node.apply([headless("shop/wide", 3000), numbered_slice("shop/wide", 0, 2, 3000)].map(added));
    assert!((3..=10).contains(&(node.records.record_count() - before)));
    let last = "_p2999._tcp.wide.shop.svc.cluster.local SRV";
    assert_eq!(node.outcome(last), None);
    node.ask(last);
    assert_eq!(node.outcome(last), Some(Outcome::AnswerRecord));
}

#[test]
fn a_new_domain_replaces_every_record_in_small_steps() {
    let in_domain = |node: &mut Node| {
        let zone = ZoneSettings { domain: name("k8s.corp"), ..ZoneSettings::default() };
        node.routes.set_rules(Arc::default(), zone);
        node.sync_in_steps()
    };
    let [mut node, mut fresh] = [(); 2].map(|()| Node::new(FakeMaps::default()));
    in_domain(&mut fresh);
    for node in [&mut node, &mut fresh] {
        node.apply((0..500).map(numbered).map(added));
    }
    assert!(in_domain(&mut node) < 200);
    assert_eq!(node.contents(), fresh.contents());
    assert_eq!(node.records.maps().names, fresh.records.maps().names);
    assert_eq!(node.outcome("s499.shop.svc.k8s.corp"), Some(Outcome::AnswerRecord));
}

#[test]
fn the_kernel_denies_no_name_that_a_stand_in_may_have() {
    let mut node = Node::new(FakeMaps::default());
    let denies = |node: &Node| node.contents().concat().contains("Non-Existent");
    let names = node.records.maps().names.len();
    node.apply([added(stand_in(WatchKind::Services, "shop/huge", None))]);
    assert!(denies(&node) && node.records.maps().names.len() == names + 1);
    assert!(!node.contents().concat().contains("huge"));

    node.apply([added(stand_in(WatchKind::Services, "shop/", None))]);
    assert!(!denies(&node) && node.outcome(WEB) == Some(Outcome::AnswerRecord));
    node.apply([deleted(stand_in(WatchKind::Services, "shop/", None))]);
    assert!(denies(&node));

    let db = "db.shop.svc.cluster.local";
    node.apply([headless("shop/db", 1), numbered_slice("shop/db", 0, 2, 1)].map(added));
    assert_eq!(node.outcome(db), Some(Outcome::AnswerRecord));
    node.apply([added(stand_in(WatchKind::Slices, "shop/", None))]);
    assert!(denies(&node) && node.outcome(db).is_none());
}

#[test]
fn large_records_of_every_kind_together_stay_within_their_memory() {
    let mut node = Node::new(FakeMaps::default());
    let with_slice = |number| {
        let name = format!("shop/h{number}");
        [headless(&name, 1), numbered_slice(&name, 0, 30, 1)]
    };
    node.apply((0..10_000).flat_map(with_slice).map(added));
    let host = |number| format!("h{number}.shop.svc.cluster.local");
    (0..10_000).for_each(|number| node.ask(&host(number)));
    let answer = node.routes.zone_answer(&question(&host(0))).unwrap().answer;
    for number in 0..10_000 {
        let hot = HotReply {
            search: None,
            question: question(&format!("n{number}.example")),
            answer: answer.clone(),
            expires_at: node.now + Duration::from_secs(60),
            ttl_surplus: 0,
            scopes: Vec::new(),
            origin: Origin::Pod(number / 2000),
        };
        node.records.insert_hot(hot, node.now);
    }
    let hot = ["n0.example", "n1999.example", "n2000.example"].map(|asked| node.outcome(asked));
    assert_eq!(hot, [Some(Outcome::AnswerHot), None, Some(Outcome::AnswerHot)]);
    assert_eq!(node.outcome(&host(9999)), Some(Outcome::AnswerRecord));
    let sizes =
        node.records.maps().records.keys().map(|(size, _)| [256, 512, 2048][*size as usize]);
    assert!((20 << 20..27 << 20).contains(&sizes.sum::<usize>()));
}
