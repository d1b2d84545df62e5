//! The engine's loop: it waits for queries, replies, commands and timers, and carries out the
//! resolver's effects. It also renews the lease, so if it stops or is starved, the kernel stops
//! relying on it.

use std::{
    collections::HashMap,
    io, iter,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use dns_common::maps::{MISSES_AS_CLIENT, MISSES_BY_ZONE};
use reflex_core::{
    forwarder::{Attempt, AttemptResult, DEADLINE, Origin, Pool, Purpose},
    permits::check_question,
    promptness::Promptness,
    records::RecordTable,
    resolver::{Asker, Effect, Resolver, Sender, Shortcuts},
    routes::{Arrival, Route},
    streams::Segment,
};
use reflex_kernel::{
    AsyncRing, BpfRecordMaps, Conntrack, Controls, Exchanges, Flows, Lease, PermitMap, ReadyRing,
    Ring, SearchMap, Senders, StreamMap,
};
use tokio::{
    sync::{mpsc, oneshot},
    task::{JoinSet, yield_now},
    time::sleep_until,
};
use tracing::warn;

use super::{
    checker::Checker,
    command::{Command, EngineView},
    log,
    reach::ReachFinder,
    responder::{ReplyPath, Responder},
    trial::RunningTrial,
};
use crate::{
    control::Flushed,
    observe::{Observed, Telemetry},
    sockets::{Exchanged, Listener, ReceivedQuery, close_idle_connections, exchange},
};

const LEASE: Duration = Duration::from_millis(600);
/// Each holds a socket, and may outlast its question.
const MAX_EXCHANGES: usize = 4096;
/// A backend is probed once it has left a steered query unanswered for this long.
const MAX_SILENCE: Duration = Duration::from_millis(20);
/// The most punts, or scopes of the zone, that are handled before anything else gets a turn.
const BATCH: usize = 64;
/// After the lease has ended, queries that were punted or steered just before get this long to arrive.
const LINGER: Duration = Duration::from_millis(100);

/// `None` for an attempt that has had no result in time.
type Finished = Option<(Attempt, Exchanged)>;
type KernelResult = Result<(), reflex_kernel::Error>;

/// The parts of the datapath that the engine owns.
pub struct EngineMaps {
    pub records: RecordTable<BpfRecordMaps>,
    pub controls: Controls,
    pub lease: Lease,
    pub permits: PermitMap,
    pub exchanges: Exchanges,
    pub senders: Senders,
    pub streams: StreamMap,
    pub search: SearchMap,
    pub flows: Flows,
}

pub struct Engine {
    pub(super) resolver: Resolver<Asker<ReplyPath>>,
    pub(super) shortcuts: Shortcuts<ReplyPath>,
    pub(super) search: SearchMap,
    pub(super) records: RecordTable<BpfRecordMaps>,
    pub(super) controls: Controls,
    steered_backends: Vec<SocketAddr>,
    has_client_rules: bool,
    lease: Lease,
    flows: Flows,
    promptness: Promptness,
    pub(super) responder: Responder,
    pub(super) checker: Checker,
    pub(super) reach: ReachFinder,
    exchanges: JoinSet<Finished>,
    waiting_for_sync: Vec<oneshot::Sender<()>>,
    waiting_for_checks: Vec<oneshot::Sender<()>>,
    /// With the time from which no more punts are expected.
    waiting_for_drain: Option<(Instant, oneshot::Sender<()>)>,
    pub(super) conntrack: Option<Conntrack>,
    /// By link, those that wait for a check.
    pub(super) held_syns: HashMap<u32, Vec<Segment>>,
    pub(super) is_stopping: bool,
    pub(super) trial: Option<RunningTrial>,
    pub(super) telemetry: Arc<Telemetry>,
}

impl Engine {
    pub fn new(
        resolver: Resolver<Asker<ReplyPath>>,
        maps: EngineMaps,
        conntrack: Option<Conntrack>,
        telemetry: Arc<Telemetry>,
    ) -> io::Result<Self> {
        let EngineMaps {
            records,
            controls,
            lease,
            permits,
            exchanges,
            senders,
            streams,
            search,
            flows,
        } = maps;
        let question = check_question(resolver.routes().zone().domain());
        let mut engine = Self {
            resolver,
            shortcuts: Shortcuts::default(),
            search,
            records,
            controls,
            steered_backends: Vec::new(),
            has_client_rules: false,
            lease,
            flows,
            promptness: Promptness::default(),
            responder: Responder::new(senders, streams, telemetry.clone())?,
            checker: Checker::new(permits, exchanges.clone(), question, telemetry.clone()),
            reach: ReachFinder::new(exchanges, telemetry.clone()),
            exchanges: JoinSet::new(),
            waiting_for_sync: Vec::new(),
            waiting_for_checks: Vec::new(),
            waiting_for_drain: None,
            conntrack,
            held_syns: HashMap::new(),
            is_stopping: false,
            trial: None,
            telemetry,
        };
        engine.update_controls().map_err(io::Error::other)?;
        engine.update_tracing(Instant::now()).map_err(io::Error::other)?;
        Ok(engine)
    }

    /// When `commands` closes, it takes no more queries, finishes those that it holds, and returns.
    pub async fn run(
        mut self,
        punts: Ring,
        listeners: Vec<Listener>,
        mut commands: mpsc::Receiver<Command>,
        mut observed: mpsc::Receiver<Observed>,
    ) -> io::Result<()> {
        let mut punts = AsyncRing::new(punts)?;
        let (sender, mut received) = mpsc::channel(BATCH);
        let mut listening = JoinSet::new();
        listeners.into_iter().try_for_each(|listener| listener.start(&sender, &mut listening))?;
        let mut tick_at = Instant::now();
        let mut ends_at = None;
        let mut timer = std::pin::pin!(sleep_until(tick_at.into()));
        while ends_at.is_none_or(|at| self.is_draining(at)) {
            let has_work =
                !self.records.is_synced() || self.responder.tcp.streams.may_have_queries();
            tokio::select! {
                ready = punts.ready() => {
                    if !self.read_punts(ready?) {
                        yield_now().await;
                    }
                }
                Some(ReceivedQuery { message, channel }) = received.recv() => {
                    let (source, _) = channel.addresses();
                    self.handle_query(&message, Origin::Host(source), Arrival::Direct, channel, false);
                }
                Some(finished) = self.exchanges.join_next() => self.handle_exchanges(finished?)?,
                command = commands.recv(), if ends_at.is_none() => match command {
                    Some(command) => self.handle_command(command).map_err(io::Error::other)?,
                    None => {
                        self.lease.end().map_err(io::Error::other)?;
                        listening.abort_all();
                        received.close();
                        self.is_stopping = true;
                        ends_at = Some(Instant::now() + LINGER);
                    }
                },
                Some(batch) = observed.recv() => self.handle_observed(batch),
                () = self.checker.next() => self.checker.poll(&mut self.responder.injector, Instant::now()),
                () = self.responder.tcp.next(|| self.resolver.spend_budget(Instant::now())) => {}
                () = yield_now(), if has_work => {}
                () = &mut timer => {}
            }
            let now = Instant::now();
            self.send_replies(now);
            if now >= tick_at {
                self.tick(tick_at, now).map_err(io::Error::other)?;
                tick_at = now + self.promptness.tick_interval(now);
            }
            self.do_due_work(now).map_err(io::Error::other)?;
            let timers = [
                self.resolver.wakes_at(),
                self.shortcuts.wakes_at(),
                self.records.wakes_at(),
                self.checker.wakes_at,
                self.responder.tcp.streams.wakes_at(),
            ];
            let wakes_at = timers.into_iter().flatten().fold(tick_at, Instant::min);
            if timer.is_elapsed() || wakes_at < timer.deadline().into_std() {
                timer.as_mut().reset(wakes_at.into());
            }
        }
        self.reset_connections(Instant::now());
        Ok(())
    }

    fn reset_connections(&mut self, now: Instant) {
        self.responder.tcp.streams.reset_all();
        self.send_replies(now);
    }

    /// A query that has waited beyond the deadline has been sent again, by the ordinary path.
    fn is_draining(&self, ends_at: Instant) -> bool {
        let now = Instant::now();
        let holds_queries = self.resolver.waiting() > 0
            || self.checker.holds_queries()
            || !self.held_syns.is_empty()
            || self.responder.tcp.streams.count() > 0;
        // Without its hook, the reply to a steered query would come from the wrong address.
        let is_busy = || holds_queries || self.flows.has_younger_than(DEADLINE);
        now < ends_at || now < ends_at + DEADLINE && is_busy()
    }

    /// Without its hook a connection could not even be reset, so those that are left end here.
    fn finish_drain(&mut self, now: Instant) {
        if self.waiting_for_drain.as_ref().is_some_and(|&(at, _)| !self.is_draining(at))
            && let Some((_, notify)) = self.waiting_for_drain.take()
            && !notify.is_closed()
        {
            self.reset_connections(now);
            let _ = notify.send(());
        }
    }

    /// Returns whether the ring is empty now.
    fn read_punts(&mut self, ring: ReadyRing) -> bool {
        // A pod's first name must not leave in clear either.
        self.update_sender(Instant::now());
        self.resolver.set_node_addresses(&self.telemetry.hooks.borrow().node_addresses);
        let mut bytes = 0;
        let is_empty = ring.read(BATCH, |item| {
            bytes += item.len();
            self.handle_punt(item);
        });
        let now = Instant::now();
        self.promptness.note_punts(bytes, is_empty, now);
        self.resolver.set_behind(self.promptness.is_behind(now));
        is_empty
    }

    /// Takes along the others that have finished, so that a client that waits for two replies is woken
    /// once.
    fn handle_exchanges(&mut self, first: Finished) -> io::Result<()> {
        let now = Instant::now();
        let others = iter::from_fn(|| self.exchanges.try_join_next()).take(BATCH);
        let finished = iter::once(Ok(first)).chain(others).collect::<Result<Vec<_>, _>>()?;
        let mut sockets = Vec::new();
        for (attempt, exchanged) in finished.into_iter().flatten() {
            if attempt.route == Route::ClusterDns && exchanged.is_success() {
                self.checker.note_answer(attempt.as_pod, now);
            }
            self.resolver.report(&attempt, exchanged.result, now);
            self.apply_effects(now);
            sockets.extend(exchanged.socket);
        }
        // Releasing a socket takes time, so the clients get their replies first.
        self.send_replies(now);
        sockets.into_iter().for_each(|socket| socket.release());
        Ok(())
    }

    fn handle_command(&mut self, command: Command) -> KernelResult {
        let now = Instant::now();
        match command {
            Command::ApplyChanges(changes) => {
                for change in changes {
                    let scopes = self.resolver.apply(change);
                    if let Some(trial) = &mut self.trial {
                        trial.shadow.note_changes(&scopes, self.resolver.routes(), now);
                    }
                    self.records.invalidate(scopes);
                }
            }
            Command::SetFreshness(freshness) => {
                self.resolver.set_freshness(freshness);
                log::freshness(freshness);
            }
            Command::SetClusterDns(cluster_dns) => {
                self.resolver.set_cluster_dns(cluster_dns, now);
                self.update_steered_backends(now);
            }
            Command::SetRules(rules, zone) => {
                self.resolver.set_rules(rules, zone, now);
                self.trial.iter_mut().for_each(|trial| trial.shadow.clear_cache());
                self.checker.set_question(check_question(self.resolver.routes().zone().domain()));
                self.update_controls()?;
            }
            Command::SetObserving(only_observes) => {
                if !only_observes {
                    self.end_trial();
                }
                self.controls.set_observing(only_observes)?;
            }
            Command::SetUpstreams(servers) => self.resolver.set_upstreams(servers, now),
            Command::SetSearchLists(lists) => {
                if let Err(error) = self.search.set(lists) {
                    warn!("some pods do not get the search shortcut: {error}");
                }
            }
            Command::Flush(names, reply) => {
                let dropped = self.resolver.flush(&names);
                self.trial.iter_mut().for_each(|trial| trial.shadow.clear_cache());
                let kernel =
                    self.records.remove_hot(|name, uses_zone| dropped.may_cover(name, uses_zone));
                let _ = reply.send(Flushed { agent: dropped.count, kernel });
            }
            Command::ReportTrial(reply) => {
                self.update_tracing(now)?;
                let _ = reply.send(self.trial.as_ref().map(|trial| trial.report(now)));
            }
            Command::NotifyWhenApplied(notify) => _ = notify.send(()),
            Command::NotifyWhenSynced(notify) => self.waiting_for_sync.push(notify),
            Command::NotifyWhenChecked(notify) => {
                // A trial has begun by the time that the agent is ready.
                self.update_tracing(now)?;
                self.checker.poll(&mut self.responder.injector, now);
                self.waiting_for_checks.push(notify);
            }
            Command::NotifyWhenDrained(notify) => {
                self.waiting_for_drain = Some((now + LINGER, notify))
            }
            Command::Inspect(inspect) => {
                // `trace` relies on this to know that tracing has begun.
                self.update_tracing(now)?;
                let (resolver, records) = (&self.resolver, &self.records);
                inspect(EngineView { resolver, records, shortcuts: self.shortcuts.counts });
            }
        }
        Ok(())
    }

    fn tick(&mut self, due_at: Instant, now: Instant) -> KernelResult {
        let was_starved = self.promptness.is_starved();
        self.promptness.note_tick(due_at, now);
        let is_starved = self.promptness.is_starved();
        if is_starved != was_starved {
            log::starvation(is_starved);
        }
        self.resolver.set_behind(self.promptness.is_behind(now));
        for result in self.controls.take_steering_results(MAX_SILENCE) {
            if result.has_replied {
                self.resolver.note_steered_reply(result.backend, now);
            }
            if let Some(silence) = result.silence {
                self.resolver.suspect(result.backend, now - silence, now);
            }
        }
        self.update_steered_backends(now);
        self.tick_pods(now);
        self.finish_drain(now);
        if !self.is_stopping {
            let steps_aside = is_starved && self.resolver.can_be_bypassed();
            self.lease.renew(if steps_aside { Duration::ZERO } else { LEASE })?;
        }
        self.telemetry.vitals.note_progress();
        self.resolver.poll_audit(|| self.telemetry.zone_answers(), now);
        if let Some((trial, backends)) = self.trial.as_mut().zip(self.resolver.backends()) {
            trial.shadow.note_backends(backends, now);
        }
        self.update_tracing(now)
    }

    fn tick_pods(&mut self, now: Instant) {
        let injector = &mut self.responder.injector;
        self.checker.tick(now);
        self.checker.poll(injector, now);
        self.reach.poll(self.resolver.backends(), self.checker.question(), injector, now);
        injector.close_idle(now);
        close_idle_connections(now);
        self.update_sender(now);
        self.review_streams(now);
        self.telemetry.metrics.set_connections(self.responder.tcp.streams.count());
    }

    /// Decides under whose address cluster DNS is asked.
    fn update_sender(&mut self, now: Instant) {
        let sender = match self.telemetry.hooks.borrow().encrypts_only_pods {
            _ if self.reach.is_blocked() => Sender::PodForReach,
            true => Sender::PodForSecrecy,
            false => Sender::Node,
        };
        self.checker.set_asking_as_pod(self.has_client_rules || sender != Sender::Node);
        if sender != self.resolver.sender() {
            log::sender(sender);
            self.resolver.set_sender(sender, now);
        }
    }

    /// Does whatever the passing of time, or the last event, has made due.
    fn do_due_work(&mut self, now: Instant) -> KernelResult {
        self.records.sync(self.resolver.routes(), BATCH)?;
        if let Some(overflow) = self.records.take_overflow() {
            warn!("{overflow}");
        }
        if self.records.is_synced() {
            self.waiting_for_sync.drain(..).for_each(|notify| _ = notify.send(()));
        }
        if self.checker.wakes_at.is_some_and(|at| now >= at) {
            self.checker.poll(&mut self.responder.injector, now);
        }
        if !self.waiting_for_checks.is_empty() && self.checker.permits().is_settled() {
            self.waiting_for_checks.drain(..).for_each(|notify| _ = notify.send(()));
        }
        for (question, search) in self.records.poll(now) {
            match (search, &mut self.trial) {
                (Some(list), _) => {
                    self.shortcuts.refresh(&mut self.resolver, &question.name, &list, now)
                }
                (None, Some(trial)) => {
                    let hot = trial.shadow.refresh(&question, self.resolver.routes(), now);
                    hot.into_iter().for_each(|hot| self.records.insert_hot(hot, now));
                }
                (None, None) => self.resolver.refresh(&question, now),
            }
        }
        self.resolver.poll(now);
        self.shortcuts.poll(&mut self.resolver, now);
        self.apply_effects(now);
        self.release_syns(now);
        self.send_replies(now);
        Ok(())
    }

    /// Connections are served first, because their frames join the batch.
    fn send_replies(&mut self, now: Instant) {
        self.serve_streams(now);
        self.responder.flush();
    }

    pub(super) fn apply_effects(&mut self, now: Instant) {
        while let Some(effect) = self.shortcuts.next_effect(&mut self.resolver, now) {
            match effect {
                Effect::Reply(client, reply) => {
                    let (routes, origin) = (self.resolver.routes(), client.origin);
                    let question = &client.query.question;
                    let max_reply = routes.rules().block_of(&question.name).max_reply;
                    let is_private = routes.has_private_zones() && routes.is_private(question);
                    let is_truncated = self.responder.reply(client, reply, max_reply);
                    if is_truncated && is_private && matches!(origin, Origin::Pod(_)) {
                        self.responder.tcp.expect_private_query(origin, now);
                    }
                }
                Effect::HandBack(client) => self.responder.hand_back(client),
                Effect::NoReply(client) => self.responder.give_up(&client),
                Effect::Send(attempt) => self.send(attempt, now),
                Effect::InsertKernelRecord(question, local) => {
                    self.records.insert_on_demand(question, local);
                }
                Effect::InsertHotReply(hot) => self.records.insert_hot(hot, now),
                Effect::RemoveShortcut(name, list) => self.records.remove_shortcut(&name, &list),
                Effect::HealthChanged { route, server, health } => {
                    log::health(&route, server, health);
                    self.update_steered_backends(now);
                }
                Effect::Audit(notice) => log::audit(&notice),
            }
        }
    }

    fn send(&mut self, attempt: Attempt, now: Instant) {
        // The agent's own questions borrow any pod's address. A probe gives no name away.
        let (wants_pod, needs_pod) = match (attempt.purpose, self.resolver.sender()) {
            _ if attempt.as_pod.is_some() => (true, true),
            _ if attempt.route != Route::ClusterDns => (false, false),
            (Purpose::Query(..), _) | (_, Sender::Node) => (false, false),
            (purpose, sender) => (true, purpose == Purpose::Audit || sender == Sender::PodForReach),
        };
        let server = attempt.server.address.ip();
        let pod = wants_pod.then(|| self.checker.sender(attempt.as_pod, server)).flatten();
        if needs_pod && pod.is_none() || self.exchanges.len() >= MAX_EXCHANGES {
            return self.resolver.report(&attempt, AttemptResult::NotSent, now);
        }
        self.telemetry.metrics.count_attempt(attempt.purpose);
        self.responder.note_attempt(&attempt);
        self.exchanges.spawn(async move {
            exchange(&attempt, pod).await.map(|exchanged| (attempt, exchanged))
        });
    }

    fn update_steered_backends(&mut self, now: Instant) {
        self.checker.set_backends(self.resolver.backends().map_or(&[], Pool::members));
        let backends = self.resolver.steered_backends(now);
        if backends != self.steered_backends
            && let Err(error) = self.controls.set_backends(&backends)
        {
            return warn!("cannot tell the kernel about the backends: {error}");
        }
        self.steered_backends = backends;
    }

    /// The kernel's settings that depend on the rules.
    fn update_controls(&mut self) -> KernelResult {
        let routes = self.resolver.routes();
        let zones = routes.miss_zones();
        let misses = routes.miss_handling(&zones);
        self.has_client_rules = matches!(misses, MISSES_AS_CLIENT | MISSES_BY_ZONE);
        self.controls.set_steering(misses, zones)
    }
}
