//! What the search shortcut asks, and what it answers.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use hickory_proto::{
    op::ResponseCode,
    rr::{Record, RecordType},
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use reflex_core::{
    forwarder::{Attempt, AttemptResult, Origin, Purpose},
    resolver::{Asker, Client, Effect, Resolver, Shortcuts},
    routes::{Arrival, CacheSettings, ClusterDns, Freshness, RouteSettings},
    search_list::SearchList,
    wire::{Query, Sections},
    zone::ZoneSettings,
};

use super::simulation::{denied, error, ms};
use crate::builders::{added, name, question, server, service};

const USUAL: [&str; 3] = ["shop.svc.cluster.local", "svc.cluster.local", "cluster.local"];
const DENIAL: &str = "Non-Existent Domain";
const NO_DATA: &str = "No Error";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Has {
    Address,
    ManyAddresses,
    NoData,
    Nothing,
    Error,
}

struct Pod {
    now: Instant,
    resolver: Resolver<Asker<()>>,
    shortcuts: Shortcuts<()>,
    list: Arc<SearchList>,
    unanswered: Vec<Attempt>,
    /// By type, the summary of the last reply.
    replies: HashMap<RecordType, String>,
    /// How many shortcuts the kernel has been given since it was told to drop them.
    hot: usize,
}

impl Pod {
    fn new(more_domains: &[&str], settings: RouteSettings) -> Self {
        let now = Instant::now();
        let mut resolver = Resolver::new(ZoneSettings::default(), settings, 1, now);
        resolver.set_freshness(Freshness::Live);
        resolver.set_cluster_dns(ClusterDns::Ready(Vec::from([1, 2, 3].map(server)).into()), now);
        let domains = USUAL.iter().chain(more_domains).map(|it| name(it)).collect();
        let list = Arc::new(SearchList { id: 1, domains, ndots: 5 });
        let (shortcuts, replies) = Default::default();
        Self { now, resolver, shortcuts, list, unanswered: Vec::new(), replies, hot: 0 }
    }

    fn with_corp() -> Self {
        Self::new(&["corp.test"], RouteSettings::default())
    }

    /// Sends the first step for a name.
    fn ask(&mut self, name: &str, types: &[&str]) {
        self.replies.clear();
        for qtype in types {
            let asked = question(&format!("{name}.{} {qtype}", USUAL[0]));
            let query = Query::parse(&asked.to_message(1, false).to_vec().unwrap().into()).unwrap();
            let client =
                Client { query, origin: Origin::Pod(1), arrival: Arrival::Hook, channel: () };
            self.shortcuts.ask(&mut self.resolver, client, Some(&self.list), self.now);
            self.apply_effects();
        }
    }

    fn apply_effects(&mut self) {
        while let Some(effect) = self.shortcuts.next_effect(&mut self.resolver, self.now) {
            match effect {
                Effect::Reply(Client { query: Query { question, .. }, .. }, reply) => {
                    self.replies
                        .insert(question.qtype, reply.answer.unpack(&question).unwrap().summary());
                }
                Effect::Send(attempt) if matches!(attempt.purpose, Purpose::Query(..)) => {
                    self.unanswered.push(attempt);
                }
                Effect::Send(probe) => self.resolver.report(&probe, denied(30, 30), self.now),
                Effect::InsertHotReply(hot) => self.hot += usize::from(hot.search.is_some()),
                Effect::RemoveShortcut(..) => self.hot = 0,
                _ => {}
            }
        }
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.shortcuts.poll(&mut self.resolver, self.now);
        self.apply_effects();
    }

    fn asked(&self) -> Vec<String> {
        self.unanswered.iter().map(|attempt| attempt.question.to_string()).collect()
    }

    fn answer(&mut self, at: usize, has: Has) {
        let attempt = self.unanswered.remove(at);
        let asked = &attempt.question;
        let address: IpAddr =
            if asked.qtype == RecordType::A { "192.0.2.1" } else { "2001:db8::1" }.parse().unwrap();
        let count = if has == Has::ManyAddresses { 28 } else { 1 };
        let answers = vec![Record::from_rdata(asked.name.to_wire(), 30, address.into()); count];
        let result = match (has, denied(30, 30)) {
            (Has::Address | Has::ManyAddresses, _) => {
                AttemptResult::Reply(Sections { answers, ..Sections::default() })
            }
            (Has::NoData, AttemptResult::Reply(soa)) => {
                AttemptResult::Reply(Sections { flags: 0, ..soa })
            }
            (Has::Error, _) => error(ResponseCode::ServFail),
            (_, denial) => denial,
        };
        self.resolver.report(&attempt, result, self.now);
        self.apply_effects();
    }

    /// Answers all that is asked. Only names under `example` exist.
    fn answer_all(&mut self) {
        while let Some(attempt) = self.unanswered.first() {
            let exists = attempt.question.name.as_str().ends_with(".example.");
            self.answer(0, if exists { Has::Address } else { Has::Nothing });
        }
    }

    fn got(&self) -> [&str; 2] {
        [RecordType::A, RecordType::AAAA].map(|it| self.replies.get(&it).map_or("", String::as_str))
    }
}

const BOTH: [&str; 2] = ["A", "AAAA"];
const SHORTCUTS: [&str; 2] = ["192.0.2.1, www.example.", "2001:db8::1, www.example."];

#[test]
fn the_steps_are_asked_together_and_only_a_repeated_lookup_reaches_the_kernel() {
    let mut pod = Pod::with_corp();
    pod.ask("www.example", &["A"]);
    assert_eq!(pod.asked(), ["www.example.corp.test. A", "www.example. A"]);
    pod.ask("www.example", &["AAAA"]);
    pod.answer_all();
    assert_eq!((pod.got(), pod.hot), (SHORTCUTS, 0));
    pod.ask("www.example", &BOTH);
    assert_eq!((pod.got(), pod.hot, pod.asked().len()), (SHORTCUTS, 2, 0));
}

#[test]
fn the_questions_of_one_lookup_go_to_one_backend_and_lookups_to_all() {
    let mut pod = Pod::with_corp();
    let mut used = HashSet::new();
    for number in 0..40 {
        pod.ask(&format!("host-{number}.example"), &BOTH);
        let servers = HashSet::<_>::from_iter(pod.unanswered.iter().map(|attempt| attempt.server));
        assert_eq!((pod.unanswered.len(), servers.len()), (4, 1));
        used.extend(servers);
        pod.answer_all();
    }
    assert_eq!(used.len(), 3);
}

#[test]
fn a_name_of_one_label_and_one_that_may_be_a_later_step_cause_no_question() {
    let mut pod = Pod::new(&["db.shop.svc.cluster.local"], RouteSettings::default());
    for name in ["intranet", "db-0.db", "a.b.c.d.e.example"] {
        pod.ask(name, &BOTH);
        assert_eq!((pod.got(), pod.asked().len()), ([DENIAL; 2], 0), "{name}");
    }
}

#[test]
fn no_name_is_sent_past_a_stub_zone_or_past_a_step_that_existed_until_that_has_failed() {
    let stub_zones = vec![(name("corp.test"), vec![server(9)])];
    let mut pod =
        Pod::new(&["corp.test"], RouteSettings { stub_zones, ..RouteSettings::default() });
    pod.ask("www.example", &["A"]);
    assert_eq!(pod.asked(), ["www.example.corp.test. A"]);
    pod.answer(0, Has::Nothing);
    assert_eq!(pod.asked(), ["www.example. A"]);

    let mut pod = Pod::with_corp();
    pod.ask("db.prod", &["A"]);
    [Has::Address, Has::Nothing].into_iter().for_each(|has| pod.answer(0, has));
    pod.pass(ms(60_000));
    pod.ask("db.prod", &["A"]);
    assert_eq!(pod.asked(), ["db.prod.corp.test. A"]);
}

#[test]
fn needless_questions_stop_when_they_have_used_up_the_budget() {
    let mut pod = Pod::with_corp();
    let mut needless = 0;
    for number in 0..200 {
        pod.ask(&format!("host-{number}.prod"), &["A"]);
        pod.answer(0, Has::Address);
        needless += pod.unanswered.len();
        pod.answer_all();
    }
    assert!((10..30).contains(&needless), "{needless}");
}

#[test]
fn a_service_that_appears_during_a_search_wins() {
    let mut pod = Pod::with_corp();
    pod.ask("www.example", &BOTH);
    pod.resolver.apply(added(service("example/www", "10.96.0.9")));
    pod.answer_all();
    assert_eq!(pod.got(), ["10.96.0.9, www.example.svc.cluster.local.", NO_DATA]);
}

#[test]
fn after_a_slow_step_both_types_take_the_long_way_for_a_while() {
    let mut pod = Pod::with_corp();
    pod.ask("www.example", &["A"]);
    pod.pass(ms(300));
    assert_eq!(pod.got(), [DENIAL, ""]);
    pod.answer_all();
    pod.ask("www.example", &["AAAA"]);
    assert_eq!(pod.got(), ["", DENIAL]);
    pod.pass(ms(5000));
    pod.ask("www.example", &BOTH);
    pod.answer_all();
    assert_eq!(pod.got(), SHORTCUTS);
}

#[test]
fn aaaa_waits_for_a_slow_server_once_a_has_had_the_shortcut() {
    let mut pod = Pod::with_corp();
    pod.ask("www.example", &["A"]);
    pod.answer_all();
    pod.ask("www.example", &BOTH);
    pod.pass(ms(1000));
    assert_eq!(pod.got(), [SHORTCUTS[0], ""]);
    pod.answer_all();
    assert_eq!(pod.got(), SHORTCUTS);
}

#[test]
fn a_late_aaaa_passes_a_silent_step_that_has_denied_a() {
    let mut pod = Pod::with_corp();
    pod.ask("www.example", &["A"]);
    pod.answer_all();
    pod.ask("www.example", &BOTH);
    assert_eq!(pod.asked(), ["www.example.corp.test. AAAA", "www.example. AAAA"]);
    pod.answer(1, Has::Address);
    pod.pass(ms(300));
    assert_eq!(pod.got(), SHORTCUTS);
}

#[test]
fn without_a_cache_a_late_aaaa_still_waits_and_no_name_goes_past_the_last_end() {
    let cache = CacheSettings { max_ttl: Some(0), ..CacheSettings::default() };
    let mut pod = Pod::new(&["corp.example"], RouteSettings { cache, ..RouteSettings::default() });
    pod.ask("db.prod", &["A"]);
    pod.answer_all();
    pod.ask("db.prod", &["AAAA"]);
    assert_eq!(pod.asked(), ["db.prod.corp.example. A", "db.prod.corp.example. AAAA"]);
    pod.pass(ms(400));
    pod.answer_all();
    assert_eq!(pod.got(), ["", "2001:db8::1, db.prod.corp.example."]);
}

#[test]
fn a_reply_that_is_too_long_for_one_type_sends_both_the_long_way_in_either_order() {
    for order in [BOTH, ["AAAA", "A"]] {
        let mut pod = Pod::with_corp();
        pod.ask("www.example", &order);
        while let Some(Attempt { question, .. }) = pod.unanswered.first() {
            let has = match question.qtype {
                _ if question.name != name("www.example") => Has::Nothing,
                RecordType::A => Has::ManyAddresses,
                _ => Has::Address,
            };
            pod.answer(0, has);
        }
        assert_eq!(pod.got(), [DENIAL; 2]);
        pod.pass(ms(6000));
        pod.ask("www.example", &order);
        assert_eq!((pod.got(), pod.asked().len()), ([DENIAL; 2], 0));
    }
}

#[test]
fn a_step_that_old_glibc_never_takes_gives_no_shortcut() {
    let mut pod =
        Pod::new(&["a.test", "b.test", "c.test", "seventh.example"], RouteSettings::default());
    pod.ask("www.example", &BOTH);
    pod.answer_all();
    assert_eq!(pod.got(), [DENIAL; 2]);
}

const STEPS: [&str; 3] = ["www.example.a.test.", "www.example.b.test.", "www.example."];

/// Answers one of the open questions. `world` says what each of `STEPS` has for A and for AAAA.
fn answer_any(pod: &mut Pod, world: [[Has; 2]; 3], random: &mut StdRng) {
    let at = random.random_range(0..pod.unanswered.len());
    let asked = &pod.unanswered[at].question;
    let step = STEPS.iter().position(|step| *step == asked.name.as_str()).unwrap();
    pod.answer(at, world[step][usize::from(asked.qtype == RecordType::AAAA)]);
}

/// Whatever the servers say, and in whatever order, either both types are denied, or every earlier step
/// was denied for both and each type gets what the last step has.
#[test]
fn both_types_take_the_same_way() {
    use Has::{Address, Error, NoData, Nothing};
    let mut shortcuts = 0;
    for seed in 0..2000 {
        let mut random = StdRng::seed_from_u64(seed);
        let choices = [Nothing, Nothing, Nothing, Address, Address, NoData, Error];
        let world = STEPS.map(|_| [(); 2].map(|()| *choices.choose(&mut random).unwrap()));
        let mut pod = Pod::new(&["a.test", "b.test"], RouteSettings::default());
        pod.ask("www.example", if random.random() { &BOTH } else { &["AAAA", "A"] });
        while !pod.unanswered.is_empty() {
            answer_any(&mut pod, world, &mut random);
        }
        let last = STEPS.iter().zip(world).find(|(_, has)| *has != [Nothing; 2]);
        let expected = match last {
            Some((step, has @ ([Address, Address | NoData] | [NoData, Address]))) => {
                shortcuts += 1;
                let reply = |has, address| {
                    if has == Address { format!("{address}, {step}") } else { NO_DATA.to_owned() }
                };
                [reply(has[0], "192.0.2.1"), reply(has[1], "2001:db8::1")]
            }
            _ => [DENIAL; 2].map(str::to_owned),
        };
        assert_eq!(pod.got(), expected, "seed {seed}: {world:?}");
    }
    assert!(shortcuts > 200);
}

/// A name that has just had the shortcut is answered type by type. Even so, A is never denied while AAAA
/// gets the addresses of a step that has both, and a reply for A that is too long is never given.
#[test]
fn a_late_pair_never_loses_its_ipv4_addresses() {
    use Has::{Address, Error, ManyAddresses, NoData, Nothing};
    let mut shortcuts = 0;
    for seed in 0..4000 {
        let mut random = StdRng::seed_from_u64(seed);
        let choices = [Nothing, Nothing, Nothing, Address, Address, ManyAddresses, NoData, Error];
        let world = STEPS.map(|_| [(); 2].map(|()| *choices.choose(&mut random).unwrap()));
        let cache = CacheSettings { max_ttl: Some(0), ..CacheSettings::default() };
        let settings = RouteSettings { cache, ..RouteSettings::default() };
        let mut pod = Pod::new(&["a.test", "b.test"], settings);
        pod.ask("www.example", &BOTH);
        pod.answer_all();
        pod.ask("www.example", if random.random() { &BOTH } else { &["AAAA", "A"] });
        while !pod.unanswered.is_empty() {
            answer_any(&mut pod, world, &mut random);
            pod.pass(ms(random.random_range(0..150)));
        }
        let [a, aaaa] = pod.got();
        let last = STEPS.iter().zip(world).find(|(_, has)| has[0] != Nothing);
        let is_right = match last {
            Some((step, [Address, _])) if a != DENIAL => {
                shortcuts += 1;
                a == format!("192.0.2.1, {step}")
            }
            Some((_, [NoData, _])) => [DENIAL, NO_DATA].contains(&a) && !aaaa.is_empty(),
            _ => [a, aaaa] == [DENIAL; 2],
        };
        assert!(is_right, "seed {seed}: {world:?} gives {a} and {aaaa}");
    }
    assert!(shortcuts > 400);
}
