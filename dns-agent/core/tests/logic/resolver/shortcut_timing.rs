//! Several pods look up one name at random times, through a model of the kernel and slow servers.

use std::{
    collections::{HashMap, VecDeque},
    net::IpAddr,
    sync::Arc,
    time::Instant,
};

use hickory_proto::rr::{Record, RecordType};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use reflex_core::{
    forwarder::{Attempt, AttemptResult, Origin, Purpose},
    resolver::{Asker, Client, Effect, Resolver, Shortcuts},
    routes::{Arrival, ClusterDns, Freshness, RouteSettings},
    search_list::SearchList,
    wire::{Query, Sections},
    zone::ZoneSettings,
};

use super::simulation::{denied, ms};
use crate::builders::{name, question, server};

const DOMAINS: [&str; 4] =
    ["shop.svc.cluster.local", "svc.cluster.local", "cluster.local", "corp.test"];
const A: RecordType = RecordType::A;
const AAAA: RecordType = RecordType::AAAA;
const TTL: u32 = 3;

/// The types that a resolver sends at once, and the one that it sends when it has a reply.
type Style = (&'static [RecordType], Option<RecordType>);
const STYLES: [Style; 4] =
    [(&[A, AAAA], None), (&[AAAA, A], None), (&[A], Some(AAAA)), (&[A], None)];

struct Lookup {
    pod: u32,
    style: Style,
    started_at: Instant,
    /// For each reply, whether it had an address, and when it came.
    replies: Vec<(bool, Instant)>,
}

struct Node {
    now: Instant,
    random: StdRng,
    resolver: Resolver<Asker<usize>>,
    shortcuts: Shortcuts<usize>,
    list: Arc<SearchList>,
    /// The longest that a server takes for A, and for AAAA, in milliseconds.
    delays: [u64; 2],
    attempts: Vec<(Instant, Attempt)>,
    /// When each type's shortcut expires in the kernel.
    kernel: HashMap<RecordType, Instant>,
    lookups: Vec<Lookup>,
    unsent: VecDeque<(usize, RecordType)>,
}

impl Node {
    fn new(seed: u64, delays: [u64; 2]) -> Self {
        let now = Instant::now();
        let mut resolver = Resolver::new(ZoneSettings::default(), RouteSettings::default(), 1, now);
        resolver.set_freshness(Freshness::Live);
        resolver.set_cluster_dns(ClusterDns::Ready(vec![server(1)].into()), now);
        let list = Arc::new(SearchList { id: 1, domains: DOMAINS.map(name).into(), ndots: 5 });
        let (shortcuts, attempts, kernel, lookups, unsent) = Default::default();
        let random = StdRng::seed_from_u64(seed);
        Self { now, random, resolver, shortcuts, list, delays, attempts, kernel, lookups, unsent }
    }

    /// Lookups begin for 10 s. Each millisecond has one kind of event, because a change of way that
    /// falls between a lookup's two queries is a stated limit.
    fn run(mut self) -> Vec<Lookup> {
        for tick in 0..5000 {
            self.now += ms(1);
            if tick < 3300 && self.random.random_ratio(1, 60) {
                self.start_lookup();
            }
            self.settle();
            self.now += ms(1);
            self.shortcuts.poll(&mut self.resolver, self.now);
            self.settle();
            self.now += ms(1);
            while let Some(at) = self.attempts.iter().position(|(due, _)| *due <= self.now) {
                let (_, attempt) = self.attempts.remove(at);
                self.resolver.report(&attempt, result_of(&attempt), self.now);
                self.settle();
            }
        }
        self.lookups
    }

    fn start_lookup(&mut self) {
        let (pod, style) = (self.random.random_range(1..4), STYLES.choose(&mut self.random));
        let style = *style.unwrap();
        self.unsent.extend(style.0.iter().map(|&qtype| (self.lookups.len(), qtype)));
        self.lookups.push(Lookup { pod, style, started_at: self.now, replies: Vec::new() });
    }

    fn settle(&mut self) {
        self.apply_effects();
        while let Some((channel, qtype)) = self.unsent.pop_front() {
            if self.kernel.get(&qtype).is_some_and(|&until| self.now < until) {
                self.receive(channel, true);
                continue;
            }
            let asked = question(&format!("www.example.{} {qtype}", DOMAINS[0]));
            let query = Query::parse(&asked.to_message(1, false).to_vec().unwrap().into()).unwrap();
            let origin = Origin::Pod(self.lookups[channel].pod);
            let client = Client { query, origin, arrival: Arrival::Hook, channel };
            self.shortcuts.ask(&mut self.resolver, client, Some(&self.list), self.now);
            self.apply_effects();
        }
    }

    fn apply_effects(&mut self) {
        while let Some(effect) = self.shortcuts.next_effect(&mut self.resolver, self.now) {
            match effect {
                Effect::Reply(client, reply) => {
                    self.receive(client.channel, reply.answer.is_positive());
                }
                Effect::Send(attempt) if matches!(attempt.purpose, Purpose::Query(..)) => {
                    let longest = self.delays[usize::from(attempt.question.qtype == AAAA)];
                    let delay = ms(self.random.random_range(0..=longest));
                    self.attempts.push((self.now + delay, attempt));
                }
                Effect::Send(probe) => self.resolver.report(&probe, denied(TTL, TTL), self.now),
                Effect::InsertHotReply(hot) if hot.search.is_some() => {
                    self.kernel.insert(hot.question.qtype, hot.expires_at);
                }
                Effect::RemoveShortcut(..) => self.kernel.clear(),
                _ => {}
            }
        }
    }

    fn receive(&mut self, at: usize, has_address: bool) {
        let lookup = &mut self.lookups[at];
        lookup.replies.push((has_address, self.now));
        let next = lookup.style.1.filter(|_| lookup.replies.len() == 1);
        self.unsent.extend(next.map(|qtype| (at, qtype)));
    }
}

fn result_of(Attempt { question, .. }: &Attempt) -> AttemptResult {
    if question.name != name("www.example") {
        return denied(TTL, TTL);
    }
    let address = if question.qtype == A { "192.0.2.1" } else { "2001:db8::1" };
    let data = address.parse::<IpAddr>().unwrap().into();
    let answers = vec![Record::from_rdata(question.name.to_wire(), TTL, data)];
    AttemptResult::Reply(Sections { answers, ..Sections::default() })
}

#[test]
fn no_slow_server_and_no_other_lookup_costs_a_lookup_one_familys_addresses() {
    let mut ways = [0; 2];
    for seed in 0..1000 {
        let delays = [[900, 900], [50, 1500], [1500, 50]][seed as usize % 3];
        for (at, Lookup { style, replies, .. }) in Node::new(seed, delays).run().iter().enumerate()
        {
            let got = Vec::from_iter(replies.iter().map(|&(has_address, _)| has_address));
            let queries = style.0.len() + style.1.iter().len();
            let is_whole = got == vec![true; queries] || got == vec![false; queries];
            assert!(is_whole, "seed {seed}, lookup {at}: {style:?} got {got:?}");
            ways[usize::from(got[0])] += 1;
        }
    }
    assert!(ways.iter().all(|&count| count > 1000), "{ways:?}");
}

#[test]
fn a_lookup_of_a_alone_waits_for_no_slow_aaaa_beyond_the_agents_patience() {
    for seed in 0..100 {
        let lookups = Node::new(seed, [20, 4000]).run();
        let alone = lookups.iter().filter(|lookup| lookup.style == STYLES[3]);
        let slowest = alone.map(|lookup| lookup.replies[0].1 - lookup.started_at).max().unwrap();
        assert!(slowest < ms(350), "seed {seed}: {slowest:?}");
    }
}
