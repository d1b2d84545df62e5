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
    attempt::{Attempt, AttemptKind, AttemptResult, Failure, Purpose},
    budget::{Budget, Priority},
    loops::LoopDetector,
    member::{Health, Member, Patience},
    outside_domains::{DomainCounts, OutsideDomains},
};
use crate::{
    routes::{Route, RouteServers},
    upstream::Upstream,
    wire::{Name, Question, Sections},
};

const MIN_OVERDUE_AFTER: Duration = Duration::from_millis(3);
const MIN_SLOW_AFTER: Duration = Duration::from_millis(20);
/// A query that a server's packet rate would hold back for longer than this is not sent.
const MAX_PACING: Duration = Duration::from_secs(1);
/// For this long after a TCP client's hedge or retry has won, such clients' queries do not risk UDP.
const DATAGRAM_LOSS_MEMORY: Duration = Duration::from_secs(10);
/// For this long after its last reply, a standby is taken to work.
const STANDBY_MEMORY: Duration = Duration::from_secs(60);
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
    /// When a TCP client's hedge or retry was last the answer.
    rescued_at: Option<Instant>,
    outside_domains: OutsideDomains,
}

impl Pool {
    pub(super) fn new(route: Route, hash_seed: u64, now: Instant) -> Self {
        Self {
            route,
            zone: Name::default(),
            members: Vec::new(),
            budget: Budget::new(now),
            packet_rate: None,
            loops: LoopDetector::default(),
            known_good: None,
            probes_sent: 0,
            rescued_at: None,
            outside_domains: OutsideDomains::new(hash_seed),
        }
    }

    /// A server that stays keeps its history.
    pub(super) fn configure(
        &mut self,
        RouteServers { zone, servers, distances, packet_rate, .. }: RouteServers,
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
        // A dual-stack Service lists each pod twice. With both in use, a pod's share of the load
        // would depend on two verdicts about it.
        let ipv6 = self.members.iter().filter(|member| member.server.address.is_ipv6()).count();
        let prefers_ipv6 = 2 * ipv6 > self.members.len();
        for member in &mut self.members {
            member.distance = distances.get(&member.server).copied().unwrap_or(0);
            member.is_standby =
                self.route == Route::ClusterDns && member.server.address.is_ipv6() != prefers_ipv6;
        }
        self.loops.retain(&servers);
    }

    pub fn route(&self) -> &Route {
        &self.route
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    pub(super) fn member(&self, server: Upstream) -> Option<&Member> {
        self.members.iter().find(|member| member.server == server)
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

    /// As `is_down`, but a standby has to have replied lately to count as up. Nothing asks one while
    /// the kernel steers every miss, so its health may be only the default.
    pub fn has_no_working_server(&self, now: Instant) -> bool {
        self.members.iter().all(|member| {
            member.health >= Health::Down
                || member.is_standby && !member.was_heard_within(STANDBY_MEMORY, now)
        })
    }

    /// Whether no server is answering, even if that is too recent for them to be down.
    pub fn is_failing(&self) -> bool {
        self.members.iter().all(Member::is_failing)
    }

    /// The domains that its servers have lately been asked about, less the cluster's and stub zones.
    pub fn outside_domains(&self, now: Instant) -> DomainCounts {
        self.outside_domains.counts(now)
    }

    /// Records how a question has ended.
    pub(super) fn note_outcome(
        &mut self,
        name: &Name,
        outcome: Result<ResponseCode, &Failure>,
        now: Instant,
    ) {
        // Reverse zones are so often broken that they say nothing about the servers.
        if name.is_reverse() || !self.zone.is_root() && name.within(&self.zone).is_some() {
            return;
        }
        match outcome {
            Ok(rcode) => self.outside_domains.note_reply(name, rcode, now),
            Err(failure) => self.outside_domains.note_failure(name, failure, now),
        }
    }

    pub(super) fn reset_health(&mut self, now: Instant) {
        self.members.iter_mut().for_each(|member| member.set_health(Health::Up, now));
    }

    /// The servers to use, among those no worse than `worst` and not in `except`: the healthiest,
    /// and any that is merely slow if those are about as slow now. So load that is too much for the
    /// healthiest alone is shared out again.
    pub fn healthiest(&self, worst: Health, except: &[Upstream]) -> Vec<Upstream> {
        let place = |member: &Member| (member.is_standby, member.distance);
        let nearest = self.members.iter().filter(|member| !member.is_failing()).map(place).min();
        let is_usable = |member: &&Member| {
            member.health <= worst
                && !except.contains(&member.server)
                && nearest.is_none_or(|nearest| place(member) <= nearest)
        };
        let usable = || self.members.iter().filter(is_usable);
        let best = usable().map(|member| (member.rank(), member.recent_rtt())).min();
        let Some((best_rank, best_rtt)) = best else { return Vec::new() };
        let is_as_good = |member: &&Member| {
            let is_merely_slow = member.rank() == (Health::Degraded, false);
            member.rank() == best_rank
                || is_merely_slow
                    && best_rtt >= MIN_SLOW_AFTER
                    && member.recent_rtt() <= 2 * best_rtt
        };
        usable().filter(is_as_good).map(|member| member.server).collect()
    }

    /// The servers for a sender that cannot see their queues, and so must not leave out slow or
    /// overloaded ones: in each family the nearest that are not broken, or else those that are not down.
    pub fn working(&self, now: Instant) -> Vec<SocketAddr> {
        let is_broken = |member: &Member| member.is_failing() && !member.seems_overloaded(now);
        let is_working = |member: &&Member| {
            let is_ipv6 = member.server.address.is_ipv6();
            let family = self.members.iter().filter(|it| it.server.address.is_ipv6() == is_ipv6);
            match family.filter(|it| !is_broken(it)).map(|it| it.distance).min() {
                Some(nearest) => !is_broken(member) && member.distance == nearest,
                None => member.health < Health::Down,
            }
        };
        self.members.iter().filter(is_working).map(|member| member.server.address).collect()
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
    pub(super) fn slow_after(&self) -> Duration {
        let alive = self.members.iter().filter(|member| member.health < Health::Down);
        let least_rtt = alive.filter_map(Member::least_rtt).min();
        least_rtt.map_or(MIN_SLOW_AFTER, |rtt| MIN_SLOW_AFTER.max(4 * rtt))
    }

    /// How long a reply may take before the server is suspected.
    pub(super) fn overdue_after(&self, server: Upstream) -> Duration {
        overdue_after(self.member(server), self.slow_after())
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

    /// The server has replied to somebody else.
    pub(super) fn hear(&mut self, address: SocketAddr, now: Instant) {
        let slow_after = self.slow_after();
        for member in self.members.iter_mut().filter(|member| member.server.address == address) {
            member.hear(Some(slow_after), now);
        }
    }

    pub(super) fn suspect(&mut self, address: SocketAddr, sent_at: Instant, now: Instant) {
        for member in self.members.iter_mut().filter(|member| member.server.address == address) {
            member.suspect(sent_at, now);
        }
    }

    /// Another server has answered a query that `server` was asked first.
    pub(super) fn note_lost_race(&mut self, server: Upstream, has_failed: bool, now: Instant) {
        let grace = if has_failed { Duration::ZERO } else { self.slow_after() };
        if self.route.has_equal_servers()
            && let Some(member) = self.member_mut(server)
        {
            member.lose_race(grace, now);
        }
    }

    /// Whether datagrams have lately been lost, at a server that is overloaded or beyond it.
    pub(super) fn loses_datagrams(&self, now: Instant) -> bool {
        self.rescued_at.is_some_and(|at| now < at + DATAGRAM_LOSS_MEMORY)
    }

    /// This attempt's reply has answered its question.
    pub(super) fn note_winner(&mut self, attempt: &Attempt, now: Instant) {
        let is_extra = matches!(attempt.purpose, Purpose::Query(_, kind) if kind.is_extra());
        if is_extra && attempt.delivery.prefers_tcp {
            self.rescued_at = Some(now);
        }
    }

    pub(super) fn catch_loop(&mut self, question: &Question, now: Instant) -> bool {
        let member = self.loops.catch(question).and_then(|server| self.member_mut(server));
        member.map(|member| member.set_health(Health::Looping, now)).is_some()
    }

    /// Updates a server's health and round-trip time from the result of an attempt.
    pub(super) fn observe(&mut self, attempt: &Attempt, result: &AttemptResult, now: Instant) {
        use ResponseCode::{NXDomain, NoError, Refused, ServFail};
        let is_probe = attempt.purpose == Purpose::HealthProbe;
        let reply = match result {
            AttemptResult::Reply(reply) => Some(reply),
            AttemptResult::Garbled | AttemptResult::Unreachable => None,
            AttemptResult::NotSent => {
                let probed = self.member_mut(attempt.server).filter(|_| is_probe);
                return probed.into_iter().for_each(|member| member.forget_probe(now));
            }
        };
        let rcode = reply.map(Sections::rcode);
        if rcode == Some(NoError) && !is_probe {
            self.known_good = Some(attempt.question.clone());
        }
        let is_first = matches!(attempt.purpose, Purpose::Query(_, AttemptKind::First));
        if is_first && matches!(rcode, Some(NoError | NXDomain)) {
            self.budget.earn();
        }
        let is_raced = self.route.has_equal_servers();
        let slow_after = self.slow_after();
        let is_slow = now > attempt.sent_at + slow_after;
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
        member.hear(is_raced.then_some(slow_after), now);
        let is_error = matches!(rcode, Some(Refused | ServFail));
        if !(is_raced && is_error) {
            member.measure(attempt.sent_at, is_probe, now);
        } else if !is_probe && member.health == Health::Up {
            member.suspect(attempt.sent_at, now);
        }
        if !is_raced {
            member.set_health(Health::Up, now);
        } else if is_probe || member.health >= Health::Down {
            if is_error { member.set_failing(now) } else { member.set_working(is_slow, now) }
        }
    }

    /// The servers that open questions have to look at again, each with its health if that has
    /// changed since the last call.
    pub(super) fn take_changes(&mut self) -> Vec<(Upstream, Option<Health>)> {
        let may_move = self.members.iter().any(|it| it.is_failing() && it.health < Health::Down);
        let take = |member: &mut Member| {
            let new = (member.rank(), may_move && !member.is_failing() && member.is_being_probed());
            let old @ ((old_health, _), _) = std::mem::replace(&mut member.reported, new);
            let health = (old_health != member.health).then_some(member.health);
            (old != new).then_some((member.server, health))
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
        let slow_after = self.slow_after();
        let mut due = Vec::new();
        for index in 0..self.members.len() {
            let member = &mut self.members[index];
            let server = member.server;
            let is_looping = member.health == Health::Looping;
            let patience = Patience {
                quiet: overdue_after(Some(member), slow_after),
                slow_after: self.route.has_equal_servers().then_some(slow_after),
            };
            let is_probed = member.poll(patience, &mut self.budget, now);
            if is_probed {
                due.push((server, Purpose::HealthProbe, self.next_health_probe()));
            }
            if self.route != Route::ClusterDns && (is_probed || is_looping) {
                let probe = self.loops.next_probe(server, &self.zone, random.next_u64(), now);
                let probe = probe.filter(|_| self.budget.spend(Priority::UrgentProbe, now));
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

fn overdue_after(member: Option<&Member>, slow_after: Duration) -> Duration {
    let usual = member.and_then(Member::usual_max_rtt).unwrap_or(MIN_SLOW_AFTER);
    usual.clamp(MIN_OVERDUE_AFTER, slow_after / 2)
}
