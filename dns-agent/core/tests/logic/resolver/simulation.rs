//! A resolver among simulated servers, with a clock that jumps from one event to the next.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use hickory_proto::{
    op::ResponseCode,
    rr::{Name, RData, Record, RecordType, rdata},
};
use reflex_core::{
    forwarder::{Attempt, AttemptResult, Health, Origin, Purpose},
    resolver::{Client, Effect, Reply, ReplySource, Resolver},
    routes::{Arrival, ClusterDns, Freshness, RouteSettings},
    upstream::Upstream,
    wire::{Answer, Query, Question, Sections},
    zone::ZoneSettings,
};

use crate::builders::{rules_of, server, zone_under};

/// The code of a `Received` for a query that the agent has left unanswered.
pub const NO_REPLY: ResponseCode = ResponseCode::Unknown(u16::MAX);

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// After how long, and with what, a server answers a question. `None` is silence.
pub type Behaviour = Box<dyn Fn(&Question) -> Option<(Duration, AttemptResult)>>;

pub fn found(question: &Question, ttl: u32) -> AttemptResult {
    let answers =
        vec![Record::from_rdata(question.name.to_wire(), ttl, IpAddr::from([192, 0, 2, 1]).into())];
    AttemptResult::Reply(Sections { answers, ..Sections::default() })
}

pub fn error(code: ResponseCode) -> AttemptResult {
    AttemptResult::Reply(Sections { flags: code.into(), ..Sections::default() })
}

pub fn denied(ttl: u32, minimum: u32) -> AttemptResult {
    let soa = RData::SOA(rdata::SOA::new(Name::root(), Name::root(), 1, 1, 1, 1, minimum));
    let authorities = vec![Record::from_rdata(Name::root(), ttl, soa)];
    AttemptResult::Reply(Sections {
        flags: ResponseCode::NXDomain.into(),
        authorities,
        ..Sections::default()
    })
}

/// Answers in a millisecond, but for names under `slow` and `hang`.
pub fn healthy(question: &Question) -> Option<(Duration, AttemptResult)> {
    let delay = match question.name.labels().next_back() {
        Some("hang") => return None,
        Some("slow") => 300,
        _ => 1,
    };
    Some((ms(delay), found(question, 60)))
}

pub fn silent(_: &Question) -> Option<(Duration, AttemptResult)> {
    None
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Received {
    pub code: ResponseCode,
    /// `None` for a query that was handed back.
    pub source: Option<ReplySource>,
    pub server: Option<Upstream>,
    pub ttl: Option<u32>,
    pub took: Duration,
}

pub struct Simulation {
    pub now: Instant,
    /// The time at which a server gets a query, for its behaviour to read.
    pub clock: Rc<Cell<Instant>>,
    /// How the next queries reach the agent.
    pub arrival: Arrival,
    pub is_over_tcp: bool,
    pub resolver: Resolver<Instant>,
    pub sent: Vec<Attempt>,
    pub replies: Vec<(Origin, Received)>,
    pub last_answer: Option<Arc<Answer>>,
    pub health: Vec<(Upstream, Health)>,
    pub hot: Vec<Question>,
    /// Sends whatever it gets back to the resolver.
    pub looping: Option<Upstream>,
    /// If set, it stands for every server's behaviour towards attempts over that transport.
    pub over_udp: Option<Behaviour>,
    pub over_tcp: Option<Behaviour>,
    behaviours: HashMap<Upstream, Behaviour>,
    arrivals: BTreeMap<(Instant, usize), (Attempt, AttemptResult)>,
    asked: u16,
}

impl Simulation {
    /// With these hosts as cluster DNS.
    pub fn new(backends: &[u8], settings: RouteSettings) -> Self {
        let now = Instant::now();
        let mut resolver = Resolver::new(ZoneSettings::default(), settings, 1, now);
        resolver.set_freshness(Freshness::Live);
        let mut simulation = Self {
            now,
            clock: Rc::new(now.into()),
            arrival: Arrival::Hook,
            is_over_tcp: false,
            resolver,
            sent: Vec::new(),
            replies: Vec::new(),
            last_answer: None,
            health: Vec::new(),
            hot: Vec::new(),
            looping: None,
            over_udp: None,
            over_tcp: None,
            behaviours: HashMap::new(),
            arrivals: BTreeMap::new(),
            asked: 0,
        };
        simulation.set_backends(backends);
        simulation
    }

    pub fn set_backends(&mut self, hosts: &[u8]) {
        let cluster_dns = match hosts {
            [] => ClusterDns::default(),
            _ => ClusterDns::Ready(Vec::from_iter(hosts.iter().copied().map(server)).into()),
        };
        self.resolver.set_cluster_dns(cluster_dns, self.now);
    }

    /// Each host is listed with an IPv6 address too.
    pub fn dual_stack(hosts: &[u8]) -> Self {
        let mut simulation = Self::with_backends(&[]);
        let twin =
            |&host: &u8| SocketAddr::from(([0xfd00, 0, 0, 0, 0, 0, 0, host.into()], 53)).into();
        let servers =
            Vec::from_iter(hosts.iter().copied().map(server).chain(hosts.iter().map(twin)));
        simulation.resolver.set_cluster_dns(ClusterDns::Ready(servers.into()), simulation.now);
        simulation
    }

    pub fn with_backends(backends: &[u8]) -> Self {
        Self::new(backends, RouteSettings::default())
    }

    pub fn with_upstreams(upstreams: &[u8], settings: RouteSettings) -> Self {
        let mut simulation = Self::new(&[], settings);
        simulation
            .resolver
            .set_upstreams(Vec::from_iter(upstreams.iter().copied().map(server)), simulation.now);
        simulation
    }

    pub fn set_corefile(&mut self, text: &str) {
        let rules = rules_of(text);
        let zone = zone_under(&rules);
        self.resolver.set_rules(rules.into(), zone, self.now);
    }

    pub fn set(
        &mut self,
        host: u8,
        behaviour: impl Fn(&Question) -> Option<(Duration, AttemptResult)> + 'static,
    ) {
        self.behaviours.insert(server(host), Box::new(behaviour));
    }

    pub fn send(&mut self, pod: u32, name: &str) {
        self.send_question(Origin::Pod(pod), &Question::new(name.parse().unwrap(), RecordType::A));
        self.pass(Duration::ZERO);
    }

    pub fn send_from_node(&mut self, name: &str) {
        self.send_question(Origin::Node, &Question::new(name.parse().unwrap(), RecordType::A));
        self.pass(Duration::ZERO);
    }

    fn send_question(&mut self, origin: Origin, question: &Question) {
        self.asked = self.asked.wrapping_add(1);
        let message = question.to_message(self.asked, false).to_vec().unwrap();
        let query =
            Query { is_over_tcp: self.is_over_tcp, ..Query::parse(&message.into()).unwrap() };
        self.resolver
            .ask(Client { query, origin, arrival: self.arrival, channel: self.now }, self.now);
    }

    /// Lets time pass until pod 0 has its reply.
    pub fn ask(&mut self, name: &str) -> Received {
        let before = self.replies.len();
        let asked_at = self.now;
        self.send(0, name);
        loop {
            if let Some((_, reply)) =
                self.replies[before..].iter().find(|(origin, _)| *origin == Origin::Pod(0))
            {
                return *reply;
            }
            assert!(
                self.now < asked_at + ms(5000),
                "every query gets a reply before its client gives up"
            );
            self.pass(ms(1));
        }
    }

    /// Asks for new names, one after another. All must be found. Returns the longest wait.
    #[track_caller]
    pub fn worst_of(&mut self, count: usize, zone: &str) -> Duration {
        let replies =
            Vec::from_iter((0..count).map(|_| self.ask(&format!("n{}.{zone}", self.asked))));
        assert!(
            replies.iter().all(|reply| (reply.code, reply.source)
                == (ResponseCode::NoError, Some(ReplySource::Backend))),
            "{replies:?}"
        );
        replies.iter().map(|reply| reply.took).max().unwrap()
    }

    pub fn pass(&mut self, time: Duration) {
        let until = self.now + time;
        loop {
            self.apply_effects();
            let arrives_at = self.arrivals.first_key_value().map(|(key, _)| key.0);
            let Some(next) = arrives_at
                .into_iter()
                .chain(self.resolver.wakes_at())
                .min()
                .filter(|&at| at <= until)
            else {
                break;
            };
            self.now = self.now.max(next);
            match self
                .arrivals
                .first_entry()
                .filter(|entry| entry.key().0 == next)
                .map(|entry| entry.remove())
            {
                Some((attempt, result)) => self.resolver.report(&attempt, result, self.now),
                None => self.resolver.poll(self.now),
            }
        }
        self.now = until;
    }

    fn apply_effects(&mut self) {
        while let Some(effect) = self.resolver.next_effect() {
            let mut receive = |client: Client<Instant>, code, source, server, ttl| {
                let took = self.now - client.channel;
                self.replies.push((client.origin, Received { code, source, server, ttl, took }));
            };
            match effect {
                Effect::Reply(client, Reply { answer, ttl, source, server }) => {
                    self.last_answer = Some(answer.clone());
                    receive(client, answer.rcode(), Some(source), server, ttl);
                }
                Effect::HandBack(client) => {
                    receive(client, ResponseCode::ServFail, None, None, None)
                }
                Effect::NoReply(client) => {
                    receive(client, NO_REPLY, Some(ReplySource::Failed), None, None)
                }
                Effect::Send(attempt) => self.transmit(attempt),
                Effect::HealthChanged { server, health, .. } => self.health.push((server, health)),
                Effect::InsertHotReply(hot) => self.hot.push(hot.question),
                Effect::InsertKernelRecord(..) | Effect::RemoveShortcut(..) | Effect::Audit(_) => {}
            }
        }
    }

    fn transmit(&mut self, attempt: Attempt) {
        self.sent.push(attempt.clone());
        self.clock.set(attempt.sent_at);
        if self.looping == Some(attempt.server) {
            return self
                .send_question(Origin::Host(attempt.server.address.ip()), &attempt.question);
        }
        let twin = match attempt.server.address.ip() {
            IpAddr::V6(address) => server(address.octets()[15]),
            _ => attempt.server,
        };
        let of_transport =
            if attempt.delivery.prefers_tcp { &self.over_tcp } else { &self.over_udp };
        let reply = of_transport
            .as_ref()
            .or(self.behaviours.get(&twin))
            .map_or_else(|| healthy(&attempt.question), |behaviour| behaviour(&attempt.question));
        if let Some((delay, result)) =
            reply.filter(|(delay, _)| attempt.sent_at + *delay < attempt.expires_at)
        {
            self.arrivals.insert((attempt.sent_at + delay, self.sent.len()), (attempt, result));
        }
    }

    pub fn queries_to(&self, host: u8) -> usize {
        self.sent
            .iter()
            .filter(|sent| {
                sent.server == server(host) && matches!(sent.purpose, Purpose::Query(..))
            })
            .count()
    }

    pub fn health_of(&self, host: u8) -> Health {
        self.health
            .iter()
            .rfind(|(other, _)| *other == server(host))
            .map_or(Health::Up, |change| change.1)
    }
}
