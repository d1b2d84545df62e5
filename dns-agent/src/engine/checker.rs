//! Carries out the checks of pods and of the node, and holds the queries that wait for one.
//!
//! It runs on the engine's thread, which renews the lease. So while permits cannot be made to expire,
//! the datapath answers nobody.

use std::{
    collections::{BTreeMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use dns_common::{maps::PERMIT_ASSUMED, verdict::Outcome, wire::PORT};
use rand::seq::IteratorRandom;
use reflex_core::{
    desired::DesiredState,
    forwarder::{Health, Member},
    hooks::{HookStatus, TrustedClients},
    permits::{
        Basis, CheckResult, HeldQueries, PermitEvent, Permits, PodAddress, Probe, ProbeResult,
        Progress, Release, Targets, TcpPermits, TcpStanding,
    },
    streams::StreamRoute,
    wire::{Question, frame::Datagram},
};
use reflex_kernel::{Exchanges, Injector, PermitMap};
use tokio::{sync::watch, task::JoinSet};
use tracing::{debug, info, warn};

use super::probes::{self, Prober};
use crate::{observe::Telemetry, sockets::PodSender};

/// What has come of a probe.
struct Probed {
    probe: Probe,
    /// Whether it was for a check of TCP.
    is_for_tcp: bool,
    result: ProbeResult,
    took: Duration,
}

pub struct Checker {
    permits: Permits,
    tcp: TcpPermits,
    /// The links of the pods that are not checked, and that no NetworkPolicy lets use TCP.
    links_without_tcp: HashSet<u32>,
    map: PermitMap,
    exchanges: Exchanges,
    held: HeldQueries<(u32, Datagram)>,
    probes: JoinSet<Option<Probed>>,
    question: Question,
    service: Vec<SocketAddr>,
    backends: Vec<(SocketAddr, bool)>,
    backend_addresses: Arc<[IpAddr]>,
    are_asked_as_pod: bool,
    /// The link of the pod that cluster DNS has answered last.
    last_answered: Option<u32>,
    hooks: watch::Receiver<HookStatus>,
    desired: watch::Receiver<Arc<DesiredState>>,
    /// `None` while no check is under way.
    pub wakes_at: Option<Instant>,
    telemetry: Arc<Telemetry>,
}

impl Checker {
    pub fn new(
        map: PermitMap,
        exchanges: Exchanges,
        question: Question,
        telemetry: Arc<Telemetry>,
    ) -> Self {
        Self {
            permits: Permits::new(rand::random(), Instant::now()),
            tcp: TcpPermits::new(rand::random(), Instant::now()),
            links_without_tcp: HashSet::new(),
            map,
            exchanges,
            held: HeldQueries::default(),
            probes: JoinSet::new(),
            question,
            service: Vec::new(),
            backends: Vec::new(),
            backend_addresses: Arc::default(),
            are_asked_as_pod: false,
            last_answered: None,
            hooks: telemetry.hooks.clone(),
            desired: telemetry.desired.clone(),
            wakes_at: None,
            telemetry,
        }
    }

    pub fn permits(&self) -> &Permits {
        &self.permits
    }

    pub fn holds_queries(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn question(&self) -> &Question {
        &self.question
    }

    pub fn set_question(&mut self, question: Question) {
        self.question = question;
    }

    pub fn set_backends(&mut self, members: &[Member]) {
        let backends = members.iter().map(|it| (it.server.address, it.health == Health::Up));
        if !backends.clone().eq(self.backends.iter().copied()) {
            self.backends = backends.collect();
            self.backend_addresses = self.backends.iter().map(|(it, _)| it.ip()).collect();
            self.update_targets();
        }
    }

    pub fn set_asking_as_pod(&mut self, is_so: bool) {
        if std::mem::replace(&mut self.are_asked_as_pod, is_so) != is_so {
            self.update_targets();
        }
    }

    /// Cluster DNS has answered one of the resolver's queries.
    pub fn note_answer(&mut self, as_pod: Option<u32>, now: Instant) {
        self.last_answered = as_pod.or(self.last_answered);
        self.permits.note_answer(now);
    }

    /// Waits for a probe's result or a change to the pods, and takes it. `poll` must follow.
    pub async fn next(&mut self) {
        tokio::select! {
            Some(finished) = self.probes.join_next() => {
                if let Ok(Some(Probed { probe, is_for_tcp, result, took })) = finished {
                    let permits = if is_for_tcp { &mut self.tcp.checks } else { &mut self.permits };
                    permits.report(&probe, result, took, Instant::now());
                }
            }
            Ok(()) = self.hooks.changed() => self.hooks.mark_changed(),
            Ok(()) = self.desired.changed() => self.desired.mark_changed(),
            else => std::future::pending().await,
        }
    }

    /// Starts the checks that are due. `poll` must follow.
    pub fn tick(&mut self, now: Instant) {
        self.permits.poll(|own| self.map.take_asked(own), now);
        self.tcp.poll(now);
    }

    /// A client has opened a connection, or used one. Its checks start at `wakes_at`.
    pub fn note_tcp_use(&mut self, own: PodAddress, now: Instant) {
        self.follow_pods(now);
        self.tcp.note_use(own, &mut self.permits, now);
        if self.tcp.checks.has_events() || self.permits.has_events() {
            self.wakes_at = Some(now);
        }
    }

    pub fn tcp_standing(&self, route: StreamRoute) -> TcpStanding {
        let own = PodAddress::of(route.link, route.client.ip());
        let hooks = self.hooks.borrow();
        let Some(attached) = hooks.interfaces.get(&route.link) else {
            return TcpStanding::NotServed;
        };
        let is_assumable = match self.tcp.checks.entry(own) {
            _ if !attached.trusted.is_checked() => !self.links_without_tcp.contains(&route.link),
            Some(permit) => permit.is_assumable != 0 && hooks.extra.contains(&route.server.ip()),
            None => false,
        };
        if is_assumable { TcpStanding::Assumed } else { self.tcp.standing(own, &self.permits) }
    }

    /// Keeps a query of a pod that is not served now, until its check ends.
    pub fn hold(&mut self, link: u32, query: Datagram, is_private: bool, injector: &mut Injector) {
        let (own, now) = (PodAddress::of(link, query.from.socket.ip()), Instant::now());
        self.follow_pods(now);
        if self.permits.awaits_check(own) {
            self.permits.hurry(own, now);
        }
        if let Some(refused) = self.held.hold(own, (link, query), is_private, now) {
            return release(injector, &self.telemetry, &refused, Release::HandBack);
        }
        self.poll(injector, now);
    }

    pub fn poll(&mut self, injector: &mut Injector, now: Instant) {
        self.follow_pods(now);
        self.permits.poll_checks(now);
        let mut has_changed = false;
        for event in self.permits.take_events() {
            match event {
                PermitEvent::Changed(own, entry) => {
                    has_changed = true;
                    if let Err(error) = self.map.set(own, entry) {
                        warn!("the queries of {} go through the agent: {error}", own.address);
                    }
                }
                PermitEvent::Send(probe) => self.send(probe, false),
                PermitEvent::Checked(own, result) => self.note_result(own, result),
            }
        }
        self.poll_tcp(now);
        if has_changed {
            self.telemetry.bases.send_replace(self.permits.bases());
        }
        // The datapath's own entry decides, or a query that is brought to it again could loop.
        let progress = |own| match self.map.get(own) {
            Some(permit) if permit.state >= PERMIT_ASSUMED => Progress::Served,
            _ if self.permits.is_checking(own) => Progress::Checking,
            _ if self.permits.awaits_check(own) => Progress::Delayed,
            _ => Progress::NotServed,
        };
        self.held.poll(progress, now, |query, how| release(injector, &self.telemetry, query, how));
        let of_checks = [&self.permits, &self.tcp.checks].map(|permits| permits.wakes_at(now));
        self.wakes_at = of_checks.into_iter().chain([self.held.wakes_at()]).flatten().min();
    }

    fn poll_tcp(&mut self, now: Instant) {
        self.tcp.checks.poll_checks(now);
        for event in self.tcp.checks.take_events() {
            match event {
                PermitEvent::Changed(..) => {}
                PermitEvent::Send(probe) => self.send(probe, true),
                PermitEvent::Checked(own, result) => {
                    self.telemetry.metrics.count_check(result);
                    debug!("the check of {} over TCP ends: {result:?}", self.name_of(own));
                }
            }
        }
    }

    /// A pod from which `server` can be asked: the one at `link`, or else any. The one that was answered
    /// last is the least likely to have been denied since its check.
    pub fn sender(&self, link: Option<u32>, server: IpAddr) -> Option<PodSender> {
        let among = |links| self.permits.permitted(links, server).choose(&mut rand::rng());
        let chosen = link.or(self.last_answered).and_then(|link| among(link..=link));
        self.sender_at(chosen.or_else(|| link.is_none().then(|| among(0..=u32::MAX))?)?)
    }

    fn sender_at(&self, own: PodAddress) -> Option<PodSender> {
        let hooks = self.hooks.borrow();
        let namespace = hooks.interfaces.get(&own.link)?.pod_side.as_ref()?.namespace.clone();
        let (exchanges, backends) = (self.exchanges.clone(), self.backend_addresses.clone());
        Some(PodSender { own, namespace, exchanges, backends })
    }

    fn follow_pods(&mut self, now: Instant) {
        if ![self.hooks.has_changed(), self.desired.has_changed()]
            .into_iter()
            .flatten()
            .any(|it| it)
        {
            return;
        }
        let desired = self.desired.borrow_and_update().clone();
        let verdicts = desired.verdicts.pods().map(|(pod, verdict)| (&pod.key, verdict));
        let verdicts = BTreeMap::from_iter(verdicts);
        let hooks = self.hooks.borrow_and_update();
        let mut pods = BTreeMap::new();
        self.links_without_tcp.clear();
        for (&link, attached) in &hooks.interfaces {
            let verdict = attached.trusted.pod().and_then(|key| verdicts.get(key));
            match (&attached.trusted, verdict) {
                (TrustedClients::Node { no_check: None }, _) => {
                    let verdict = Some(desired.verdicts.node).filter(|it| it.obstacle.is_none());
                    pods.extend(PodAddress::NODE.into_iter().filter_map(|it| Some((it, verdict?))));
                }
                (TrustedClients::Pod { addresses, no_check: None, .. }, Some(&verdict))
                    if verdict.obstacle.is_none() =>
                {
                    let owners = addresses.iter().map(|&address| PodAddress { link, address });
                    pods.extend(owners.map(|own| (own, verdict)));
                }
                (_, Some(verdict)) if verdict.needs_tcp_permit => {
                    self.links_without_tcp.insert(link);
                }
                _ => {}
            }
        }
        // The answer of a node cache that has taken over the address would show nothing.
        let served = desired.hooks.service.iter().filter(|it| hooks.served.contains(it));
        self.service = served.map(|&address| SocketAddr::new(address, PORT)).collect();
        drop(hooks);
        self.update_targets();
        self.permits.set_pods(&pods, now);
        self.tcp.set_pods(&pods, now);
    }

    fn update_targets(&mut self) {
        let (service, backends) = (self.service.clone(), self.backends.clone());
        let targets = Targets { service, backends, are_asked_as_pod: false };
        self.tcp.checks.set_targets(targets.clone());
        self.permits.set_targets(Targets { are_asked_as_pod: self.are_asked_as_pod, ..targets });
    }

    /// In a check of TCP, the client's own UDP shows whether cluster DNS answers at all.
    fn send(&mut self, probe: Probe, is_for_tcp: bool) {
        self.telemetry.metrics.count_check_probe();
        let from = match probe.from.or(is_for_tcp.then_some(probe.subject)) {
            Some(own) if !own.is_node() => self.sender_at(own).map_or(Prober::Gone, Prober::Pod),
            _ => Prober::Node,
        };
        let (question, is_over_tcp) = (self.question.clone(), is_for_tcp && probe.from.is_some());
        self.probes.spawn(async move {
            let sent_at = Instant::now();
            let result = probes::probe(from, probe.to, is_over_tcp, &question).await?;
            Some(Probed { probe, is_for_tcp, result, took: sent_at.elapsed() })
        });
    }

    fn note_result(&self, own: PodAddress, result: CheckResult) {
        self.telemetry.metrics.count_check(result);
        let was_denied = self.telemetry.bases.borrow().get(&own) == Some(&Basis::Denied);
        if result == CheckResult::Denied && !was_denied {
            info!(
                "{} takes the ordinary path from {}: check_failed",
                self.name_of(own),
                own.address
            );
        }
        debug!("the check of {} from {} ends: {result:?}", self.name_of(own), own.address);
    }

    fn name_of(&self, own: PodAddress) -> String {
        let pod = self.hooks.borrow().pod_on(own.link).cloned().unwrap_or_default();
        if own.is_node() { "the node".to_owned() } else { format!("the pod {pod}") }
    }
}

/// A query that cannot be put back counts as a lost packet, which its client sends again.
fn release(
    injector: &mut Injector,
    telemetry: &Telemetry,
    (link, query): &(u32, Datagram),
    how: Release,
) {
    if how == Release::HandBack {
        telemetry.tracer.hand_back_unread(*link, query, Outcome::PassNoPermit);
    }
    let frame = if how == Release::Serve { query.repeat() } else { query.hand_back() };
    frame.into_iter().for_each(|frame| _ = injector.hand_back(*link, &frame));
}
