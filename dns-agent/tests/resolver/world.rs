//! A resolver among imaginary servers, with a clock that jumps from one event to the next.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    time::{Duration, Instant},
};

use dns_agent::{
    cluster::zone::{self, Endpoints, State, Zone},
    resolver::{
        Attempt, Client, Effect, Health, Origin, Outcome, Purpose, Resolver, Server, Settings,
        Source,
    },
    wire::{Query, Question, Sections},
};
use hickory_proto::{
    op::ResponseCode,
    rr::{Name, RData, Record, RecordType, rdata},
};

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn server(host: u8) -> Server {
    SocketAddr::from(([10, 0, 0, host], 53)).into()
}

/// After how long, and with what, a server answers a question. `None` is silence.
pub type Habit = Box<dyn Fn(&Question) -> Option<(Duration, Outcome)>>;

pub fn found(question: &Question, ttl: u32) -> Outcome {
    let answers = vec![Record::from_rdata(
        question.name.to_wire(),
        ttl,
        std::net::IpAddr::from([192, 0, 2, 1]).into(),
    )];
    Outcome::Reply(Sections { answers, ..Sections::default() })
}

pub fn error(code: ResponseCode) -> Outcome {
    Outcome::Reply(Sections { flags: code.into(), ..Sections::default() })
}

pub fn denied(ttl: u32, minimum: u32) -> Outcome {
    let soa = RData::SOA(rdata::SOA::new(Name::root(), Name::root(), 1, 1, 1, 1, minimum));
    let authorities = vec![Record::from_rdata(Name::root(), ttl, soa)];
    Outcome::Reply(Sections {
        flags: ResponseCode::NXDomain.into(),
        authorities,
        ..Sections::default()
    })
}

/// Answers in a millisecond, but for names under `slow` and `hang`.
pub fn healthy(question: &Question) -> Option<(Duration, Outcome)> {
    let delay = match question.name.labels().next_back() {
        Some("hang") => return None,
        Some("slow") => 300,
        _ => 1,
    };
    Some((ms(delay), found(question, 60)))
}

pub fn silent(_: &Question) -> Option<(Duration, Outcome)> {
    None
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reply {
    pub code: ResponseCode,
    /// `None` for a query that was handed back.
    pub source: Option<Source>,
    pub ttl: Option<u32>,
    pub took: Duration,
}

pub struct World {
    pub now: Instant,
    pub resolver: Resolver<Instant>,
    pub sent: Vec<Attempt>,
    pub replies: Vec<(Origin, Reply)>,
    pub health: Vec<(Server, Health)>,
    pub promoted: Vec<Question>,
    /// Sends whatever it gets back to the resolver.
    pub looping: Option<Server>,
    habits: HashMap<Server, Habit>,
    arrivals: BTreeMap<(Instant, usize), (Attempt, Outcome)>,
    asked: u16,
}

impl World {
    /// With these hosts as cluster DNS.
    pub fn new(backends: &[u8], settings: Settings) -> Self {
        let domain = "cluster.local".parse().unwrap();
        let (zone, now) = (
            Zone::new(zone::Settings {
                domain,
                ttl: 5,
                pod_names: Default::default(),
                endpoints: Endpoints::Headless,
                sees_unlabelled: false,
            }),
            Instant::now(),
        );
        let mut resolver = Resolver::new(zone, settings, 1, now);
        resolver.set_state(State::Live);
        resolver.set_backends(&Vec::from_iter(backends.iter().copied().map(server)), &[], now);
        let (sent, replies, health, promoted, habits, arrivals) = Default::default();
        Self {
            now,
            resolver,
            sent,
            replies,
            health,
            promoted,
            looping: None,
            habits,
            arrivals,
            asked: 0,
        }
    }

    pub fn with_backends(backends: &[u8]) -> Self {
        Self::new(backends, Settings::default())
    }

    pub fn with_upstreams(upstreams: &[u8], settings: Settings) -> Self {
        let mut world = Self::new(&[], settings);
        world
            .resolver
            .set_upstreams(&Vec::from_iter(upstreams.iter().copied().map(server)), world.now);
        world
    }

    pub fn set(
        &mut self,
        host: u8,
        habit: impl Fn(&Question) -> Option<(Duration, Outcome)> + 'static,
    ) {
        self.habits.insert(server(host), Box::new(habit));
    }

    pub fn send(&mut self, pod: u32, name: &str) {
        self.send_question(Origin::Pod(pod), &Question::new(name.parse().unwrap(), RecordType::A));
        self.pass(Duration::ZERO);
    }

    fn send_question(&mut self, origin: Origin, question: &Question) {
        self.asked = self.asked.wrapping_add(1);
        let query =
            Query::parse(&question.to_message(self.asked, false).to_vec().unwrap().into()).unwrap();
        self.resolver.ask(Client { query, origin, channel: self.now }, self.now);
    }

    /// Lets time pass until pod 0 has its reply.
    pub fn ask(&mut self, name: &str) -> Reply {
        let (before, asked_at) = (self.replies.len(), self.now);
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
            replies
                .iter()
                .all(|it| (it.code, it.source) == (ResponseCode::NoError, Some(Source::Backend))),
            "{replies:?}"
        );
        replies.iter().map(|reply| reply.took).max().unwrap()
    }

    pub fn pass(&mut self, time: Duration) {
        let until = self.now + time;
        loop {
            self.act();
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
                Some((attempt, outcome)) => self.resolver.report(&attempt, outcome, self.now),
                None => self.resolver.poll(self.now),
            }
        }
        self.now = until;
    }

    fn act(&mut self) {
        while let Some(effect) = self.resolver.next_effect(self.now) {
            let mut note = |client: Client<Instant>, code, source, ttl| {
                self.replies.push((
                    client.origin,
                    Reply { code, source, ttl, took: self.now - client.channel },
                ));
            };
            match effect {
                Effect::Reply { client, answer, ttl, source } => {
                    note(client, answer.rcode(), Some(source), ttl)
                }
                Effect::HandBack(client) => note(client, ResponseCode::ServFail, None, None),
                Effect::Send(attempt) => self.transmit(attempt),
                Effect::Health { server, health, .. } => self.health.push((server, health)),
                Effect::Promote(hot) => self.promoted.push(hot.question),
                Effect::Load(..) => {}
            }
        }
    }

    fn transmit(&mut self, attempt: Attempt) {
        self.sent.push(attempt.clone());
        if self.looping == Some(attempt.server) {
            return self
                .send_question(Origin::Host(attempt.server.address.ip()), &attempt.question);
        }
        let reply = self
            .habits
            .get(&attempt.server)
            .map_or_else(|| healthy(&attempt.question), |habit| habit(&attempt.question));
        if let Some((delay, outcome)) =
            reply.filter(|(delay, _)| attempt.sent_at + *delay < attempt.expires_at)
        {
            self.arrivals.insert((attempt.sent_at + delay, self.sent.len()), (attempt, outcome));
        }
    }

    pub fn queries_to(&self, host: u8) -> usize {
        self.sent
            .iter()
            .filter(|it| it.server == server(host) && matches!(it.purpose, Purpose::Query(..)))
            .count()
    }

    pub fn health_of(&self, host: u8) -> Health {
        self.health
            .iter()
            .rfind(|(other, _)| *other == server(host))
            .map_or(Health::Up, |change| change.1)
    }
}
