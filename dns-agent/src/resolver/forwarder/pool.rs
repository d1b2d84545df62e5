//! The servers for some names, and the choice among them.

use std::{
    num::NonZeroU32,
    time::{Duration, Instant},
};

use dns_common::rank::backend_for;
use hickory_proto::{op::ResponseCode, rr::RecordType};
use rand::{Rng, rngs::StdRng};

use super::{
    Attempt, Outcome, Purpose, Server,
    budget::Budget,
    loops::Loops,
    member::{Health, Member},
};
use crate::wire::{Name, Question};

const MIN_HEDGE_DELAY: Duration = Duration::from_millis(3);
const MIN_PATIENCE: Duration = Duration::from_millis(20);
/// A query that a packet budget would hold for longer is shed.
const MAX_PACING: Duration = Duration::from_secs(1);
const MAX_RANKED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The DNS Service's endpoints: equals, which are raced.
    Cluster,
    /// General upstreams. They may hold different data, so they are tried in order.
    Upstream,
    /// One zone's own servers: equals too.
    Stub,
}

pub struct Pool {
    pub kind: Kind,
    /// The cluster's zone, the root or the stub zone.
    pub zone: Name,
    pub members: Vec<Member>,
    pub budget: Budget,
    pub packet_rate: Option<NonZeroU32>,
    loops: Loops,
    /// A question that was answered lately, and so needs no recursion.
    known_good: Option<Question>,
    probes_sent: usize,
}

impl Pool {
    pub fn new(kind: Kind, zone: Name, packet_rate: Option<NonZeroU32>, now: Instant) -> Self {
        Self {
            kind,
            zone,
            members: Vec::new(),
            budget: Budget::new(now),
            packet_rate,
            loops: Loops::default(),
            known_good: None,
            probes_sent: 0,
        }
    }

    /// A server that stays keeps its history.
    pub fn set_servers(&mut self, servers: &[Server]) {
        let mut old = std::mem::take(&mut self.members);
        for &server in servers {
            if self.member(server).is_none() {
                let known = old.extract_if(.., |member| member.server == server).next();
                self.members.push(known.unwrap_or_else(|| Member::new(server)));
            }
        }
        self.loops.keep_only(servers);
    }

    pub fn label(&self) -> String {
        match self.kind {
            Kind::Cluster => "cluster".to_owned(),
            Kind::Upstream => "upstream".to_owned(),
            Kind::Stub => self.zone.to_string(),
        }
    }

    pub fn races(&self) -> bool {
        self.kind != Kind::Upstream
    }

    fn member(&mut self, server: Server) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| member.server == server)
    }

    pub fn best_health(&self) -> Option<Health> {
        self.members.iter().map(|member| member.health).min()
    }

    pub fn is_down(&self) -> bool {
        self.best_health().is_none_or(|health| health >= Health::Down)
    }

    /// The healthiest servers, leaving some aside.
    pub fn rotation(&self, worst: Health, except: &[Server]) -> Vec<Server> {
        let usable =
            || self.members.iter().filter(|it| it.health <= worst && !except.contains(&it.server));
        let best = usable().map(|member| member.health).min();
        usable().filter(|it| Some(it.health) == best).map(|member| member.server).collect()
    }

    /// The server in `rotation` for a query's next attempt, given those that it has been to.
    pub fn choose(&self, rotation: &[Server], query_key: u64, tried: &[Server]) -> Option<Server> {
        if !self.races() {
            return rotation.first().copied();
        }
        let address_of = |index: usize| rotation[index].address.ip().into();
        let ranked = |rank| {
            backend_for::<MAX_RANKED>(query_key, rank, || rotation.len(), address_of)
                .map(|at| rotation[at])
        };
        let untried = (0..rotation.len()).filter_map(ranked).find(|server| !tried.contains(server));
        untried.or_else(|| ranked(tried.len()))
    }

    /// How long a probe may take before its server counts as slow.
    fn patience(&self) -> Duration {
        let alive = self.members.iter().filter(|member| member.health < Health::Down);
        alive
            .filter_map(Member::least_rtt)
            .min()
            .map_or(MIN_PATIENCE, |rtt| MIN_PATIENCE.max(4 * rtt))
    }

    pub fn hedge_delay(&self, server: Server) -> Duration {
        let usual =
            self.members.iter().find(|it| it.server == server).and_then(Member::usual_limit);
        usual.unwrap_or(MIN_PATIENCE).clamp(MIN_HEDGE_DELAY, self.patience() / 2)
    }

    /// When the next query may go to `server`, unless its packet budget is spent for long.
    pub fn pace(&mut self, server: Server, now: Instant) -> Option<Instant> {
        let Some(rate) = self.packet_rate else { return Some(now) };
        let member = self.member(server)?;
        let send_at = member.free_at.map_or(now, |at| at.max(now));
        (send_at <= now + MAX_PACING).then(|| {
            member.free_at = Some(send_at + Duration::from_secs(1) / rate.get());
            send_at
        })
    }

    pub fn suspect(&mut self, server: Server, sent_at: Instant, now: Instant) {
        if let Some(member) = self.member(server) {
            member.suspect(sent_at, now);
        }
    }

    /// Whether `question` is one of the agent's own, come back round a loop.
    pub fn catch_loop(&mut self, question: &Question, now: Instant) -> bool {
        let member = self.loops.catch(question).and_then(|server| self.member(server));
        member.map(|member| member.settle(Health::Looping, now)).is_some()
    }

    pub fn observe(&mut self, attempt: &Attempt, outcome: &Outcome, now: Instant) {
        let rcode = match outcome {
            Outcome::Reply(sections) => Some(sections.rcode()),
            Outcome::Garbled | Outcome::Unreachable => None,
            Outcome::NotSent => return,
        };
        if rcode == Some(ResponseCode::NoError) && attempt.purpose != Purpose::Probe {
            self.known_good = Some(attempt.question.clone());
        }
        if matches!(rcode, Some(ResponseCode::NoError | ResponseCode::NXDomain)) {
            self.budget.earn();
        }
        let (races, patience) = (self.races(), self.patience());
        let is_loop_open =
            attempt.purpose == Purpose::Tracer && !self.loops.came_back(attempt.server);
        let Some(member) = self.member(attempt.server) else { return };
        if member.health == Health::Looping && !is_loop_open {
            return;
        }
        if *outcome == Outcome::Unreachable {
            if member.health != Health::Down {
                member.settle(Health::Down, now);
            }
            return;
        }
        let is_failure = matches!(rcode, Some(ResponseCode::Refused | ResponseCode::ServFail));
        if races && is_failure {
            member.suspect(attempt.sent_at, now);
        } else {
            member.measure(attempt.sent_at, now);
        }
        let is_poor = races && (is_failure || now > attempt.sent_at + patience);
        if !races || attempt.purpose == Purpose::Probe || member.health >= Health::Down {
            member.settle(if is_poor { Health::Degraded } else { Health::Up }, now);
        }
    }

    pub fn wakes_at(&self) -> Option<Instant> {
        let wakes_at = |member: &Member| match member.health {
            Health::Looping => self.loops.due_at(member.server),
            _ => member.wakes_at(),
        };
        self.members.iter().filter_map(wakes_at).min()
    }

    /// The probes that are due.
    pub fn poll(&mut self, random: &mut StdRng, now: Instant) -> Vec<(Server, Purpose, Question)> {
        let patience = self.races().then(|| self.patience());
        let mut due = Vec::new();
        for index in 0..self.members.len() {
            let member = &mut self.members[index];
            let (server, is_looping) = (member.server, member.health == Health::Looping);
            let is_probed = member.poll(patience, &mut self.budget, now);
            if is_probed {
                due.push((server, Purpose::Probe, self.probe()));
            }
            if self.kind != Kind::Cluster && (is_probed || is_looping) {
                let tracer = self.loops.trace(server, &self.zone, random.next_u64(), now);
                due.extend(tracer.map(|question| (server, Purpose::Tracer, question)));
            }
        }
        // Probes go at once, and the queries behind them wait.
        due.iter().for_each(|&(server, ..)| _ = self.pace(server, now));
        due
    }

    /// A question that a working server answers without asking anyone else.
    fn probe(&mut self) -> Question {
        self.probes_sent += 1;
        let under =
            |labels, qtype| Question::new(self.zone.under(labels).unwrap_or_default(), qtype);
        match (self.kind, self.probes_sent % 3, &self.known_good) {
            (Kind::Cluster, ..) => under("kubernetes.default.svc", RecordType::A),
            (Kind::Stub, 0, Some(known)) | (Kind::Upstream, 1, Some(known)) => known.clone(),
            (Kind::Stub, ..) => Question::new(self.zone.clone(), RecordType::SOA),
            (Kind::Upstream, 0, _) => under("localhost", RecordType::A),
            (Kind::Upstream, ..) => Question::new(Name::default(), RecordType::NS),
        }
    }
}
