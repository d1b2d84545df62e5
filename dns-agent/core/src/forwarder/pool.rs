//! The servers of one route, and the choice among them.

use std::{
    net::SocketAddr,
    num::NonZeroU32,
    time::{Duration, Instant},
};

use dns_common::rank::backend_for;
use hickory_proto::{op::ResponseCode, rr::RecordType};
use rand::{Rng, rngs::StdRng};

use super::{
    attempt::{Attempt, AttemptResult, Purpose},
    budget::Budget,
    loops::LoopDetector,
    member::{Health, Member},
};
use crate::{
    routes::{Route, RouteServers},
    upstream::Upstream,
    wire::{Name, Question, Sections},
};

const MIN_HEDGE_DELAY: Duration = Duration::from_millis(3);
const MIN_SLOW_AFTER: Duration = Duration::from_millis(20);
/// A query that a server's packet rate would hold back for longer than this is shed.
const MAX_PACING: Duration = Duration::from_secs(1);
const MAX_RANKED: usize = 1024;

pub struct Pool {
    route: Route,
    zone: Name,
    members: Vec<Member>,
    pub(super) budget: Budget,
    packet_rate: Option<NonZeroU32>,
    loops: LoopDetector,
    /// A question that was answered recently, so that a resolver has it in its cache.
    known_good: Option<Question>,
    probes_sent: usize,
}

impl Pool {
    pub(super) fn new(route: Route, now: Instant) -> Self {
        Self {
            route,
            zone: Name::default(),
            members: Vec::new(),
            budget: Budget::new(now),
            packet_rate: None,
            loops: LoopDetector::default(),
            known_good: None,
            probes_sent: 0,
        }
    }

    /// A server that stays keeps its history.
    pub(super) fn configure(
        &mut self,
        RouteServers { zone, servers, packet_rate, .. }: RouteServers,
    ) {
        self.zone = zone;
        self.packet_rate = packet_rate;
        let mut old = std::mem::take(&mut self.members);
        for &server in &servers {
            if self.member_mut(server).is_none() {
                let known = old.extract_if(.., |member| member.server == server).next();
                self.members.push(known.unwrap_or_else(|| Member::new(server)));
            }
        }
        self.loops.retain(&servers);
    }

    pub fn route(&self) -> &Route {
        &self.route
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    fn member_mut(&mut self, server: Upstream) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| member.server == server)
    }

    pub fn best_health(&self) -> Option<Health> {
        self.members.iter().map(|member| member.health).min()
    }

    pub fn is_down(&self) -> bool {
        self.best_health().is_none_or(|health| health >= Health::Down)
    }

    /// The servers that share the best health, among those no worse than `worst` and not in `except`.
    pub fn healthiest(&self, worst: Health, except: &[Upstream]) -> Vec<Upstream> {
        let is_usable =
            |member: &&Member| member.health <= worst && !except.contains(&member.server);
        let usable = || self.members.iter().filter(is_usable);
        let best = usable().map(|member| member.health).min();
        usable().filter(|member| Some(member.health) == best).map(|member| member.server).collect()
    }

    /// The server for a query's next attempt, given those that it has `tried`.
    pub(super) fn choose(
        &self,
        candidates: &[Upstream],
        query_key: u64,
        tried: &[Upstream],
    ) -> Option<Upstream> {
        if !self.route.has_equal_servers() {
            return candidates.first().copied();
        }
        let address_of = |index: usize| candidates[index].address.ip().into();
        let ranked = |rank| {
            backend_for::<MAX_RANKED>(query_key, rank, || candidates.len(), address_of)
                .map(|index| candidates[index])
        };
        let untried =
            (0..candidates.len()).filter_map(ranked).find(|server| !tried.contains(server));
        untried.or_else(|| ranked(tried.len()))
    }

    /// How long a probe may take before its server counts as slow.
    fn slow_after(&self) -> Duration {
        let alive = self.members.iter().filter(|member| member.health < Health::Down);
        let least_rtt = alive.filter_map(Member::least_rtt).min();
        least_rtt.map_or(MIN_SLOW_AFTER, |rtt| MIN_SLOW_AFTER.max(4 * rtt))
    }

    pub(super) fn hedge_delay(&self, server: Upstream) -> Duration {
        let member = self.members.iter().find(|member| member.server == server);
        let usual = member.and_then(Member::usual_max_rtt).unwrap_or(MIN_SLOW_AFTER);
        usual.clamp(MIN_HEDGE_DELAY, self.slow_after() / 2)
    }

    /// Reserves the time at which the next packet may go to `server`. `None` if that is too far off.
    pub(super) fn pace(&mut self, server: Upstream, now: Instant) -> Option<Instant> {
        let Some(rate) = self.packet_rate else { return Some(now) };
        let member = self.member_mut(server)?;
        let send_at = member.free_at.map_or(now, |at| at.max(now));
        (send_at <= now + MAX_PACING).then(|| {
            member.free_at = Some(send_at + Duration::from_secs(1) / rate.get());
            send_at
        })
    }

    pub(super) fn suspect(&mut self, address: SocketAddr, sent_at: Instant, now: Instant) {
        for member in self.members.iter_mut().filter(|member| member.server.address == address) {
            member.suspect(sent_at, now);
        }
    }

    pub(super) fn catch_loop(&mut self, question: &Question, now: Instant) -> bool {
        let member = self.loops.catch(question).and_then(|server| self.member_mut(server));
        member.map(|member| member.set_health(Health::Looping, now)).is_some()
    }

    /// Updates a server's health and round-trip time from the result of an attempt.
    pub(super) fn observe(&mut self, attempt: &Attempt, result: &AttemptResult, now: Instant) {
        use ResponseCode::{NXDomain, NoError, Refused, ServFail};
        let reply = match result {
            AttemptResult::Reply(reply) => Some(reply),
            AttemptResult::Garbled | AttemptResult::Unreachable => None,
            AttemptResult::NotSent => return,
        };
        let rcode = reply.map(Sections::rcode);
        let is_probe = attempt.purpose == Purpose::HealthProbe;
        if rcode == Some(NoError) && !is_probe {
            self.known_good = Some(attempt.question.clone());
        }
        if matches!(rcode, Some(NoError | NXDomain)) {
            self.budget.earn();
        }
        let is_raced = self.route.has_equal_servers();
        let is_slow = now > attempt.sent_at + self.slow_after();
        let disproves_loop =
            attempt.purpose == Purpose::LoopProbe && !self.loops.came_back(attempt.server);
        let Some(member) = self.member_mut(attempt.server) else { return };
        if member.health == Health::Looping && !disproves_loop {
            return;
        }
        if *result == AttemptResult::Unreachable {
            if member.health != Health::Down {
                member.set_health(Health::Down, now);
            }
            return;
        }
        let is_error = matches!(rcode, Some(Refused | ServFail));
        if is_raced && is_error {
            member.suspect(attempt.sent_at, now);
        } else {
            member.measure(attempt.sent_at, now);
        }
        if !is_raced || is_probe || member.health >= Health::Down {
            let is_degraded = is_raced && (is_error || is_slow);
            member.set_health(if is_degraded { Health::Degraded } else { Health::Up }, now);
        }
    }

    /// The servers whose health has changed since the last call.
    pub(super) fn take_health_changes(&mut self) -> Vec<(Upstream, Health)> {
        let take = |member: &mut Member| {
            let reported = std::mem::replace(&mut member.reported_health, member.health);
            (reported != member.health).then_some((member.server, member.health))
        };
        self.members.iter_mut().filter_map(take).collect()
    }

    pub(super) fn wakes_at(&self) -> Option<Instant> {
        let wakes_at = |member: &Member| match member.health {
            Health::Looping => self.loops.due_at(member.server),
            _ => member.wakes_at(),
        };
        self.members.iter().filter_map(wakes_at).min()
    }

    pub(super) fn due_probes(
        &mut self,
        random: &mut StdRng,
        now: Instant,
    ) -> Vec<(Upstream, Purpose, Question)> {
        let slow_after = self.route.has_equal_servers().then(|| self.slow_after());
        let mut due = Vec::new();
        for index in 0..self.members.len() {
            let member = &mut self.members[index];
            let server = member.server;
            let is_looping = member.health == Health::Looping;
            let is_probed = member.poll(slow_after, &mut self.budget, now);
            if is_probed {
                due.push((server, Purpose::HealthProbe, self.next_health_probe()));
            }
            if self.route != Route::ClusterDns && (is_probed || is_looping) {
                let probe = self.loops.next_probe(server, &self.zone, random.next_u64(), now);
                due.extend(probe.map(|question| (server, Purpose::LoopProbe, question)));
            }
        }
        // Probes are sent at once. They count against the packet rate, so later queries wait.
        for &(server, ..) in &due {
            self.pace(server, now);
        }
        due
    }

    /// A question that a working server answers without asking anyone else. Servers differ in which
    /// of these they accept, so the probes take turns.
    fn next_health_probe(&mut self) -> Question {
        self.probes_sent += 1;
        let under =
            |labels, qtype| Question::new(self.zone.under(labels).unwrap_or_default(), qtype);
        if self.route == Route::ClusterDns {
            return under("kubernetes.default.svc", RecordType::A);
        }
        match (self.route.stub_zone(), self.probes_sent % 3, &self.known_good) {
            (Some(_), 0, Some(known)) | (None, 1, Some(known)) => known.clone(),
            (Some(zone), ..) => Question::new(zone.clone(), RecordType::SOA),
            (None, 0, _) => under("localhost", RecordType::A),
            (None, ..) => Question::new(Name::default(), RecordType::NS),
        }
    }
}
