//! The one task that answers queries. It owns the resolver and the kernel's records, and holds the
//! lease: if it stops turning, the kernel stops trusting it.

mod figures;
mod replies;
mod report;

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use aya::maps::{MapData, RingBuf};
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::{mpsc, oneshot, watch},
    task::{JoinSet, yield_now},
    time::sleep_until,
};
use tracing::warn;

use self::replies::Caller;
use super::sockets::{
    exchange::{Spent, exchange},
    listener::{Arrival, Listener},
};
use crate::{
    cluster::{
        rules::Rules,
        store::Change,
        zone::{self, State},
    },
    kernel::{self, Controls, Counters, Injector, Table, hooks::Hooked},
    observe::{Metrics, Tracer, Vitals},
    resolver::{
        Attempt, CLUSTER, Effect, Health, Origin, Outcome, Purpose, Resolver, Server, Source,
        audit::{Audit, Finding},
    },
};

const LEASE: Duration = Duration::from_millis(600);
const TICK: Duration = Duration::from_millis(100);
/// A steered query that has waited this long casts suspicion on its backend.
const SILENCE: Duration = Duration::from_millis(20);
/// Of queries or scopes, between looks at everything else.
const BATCH: usize = 64;
/// Lets queries that the kernel punted or steered just before the end come through.
const LINGER: Duration = Duration::from_millis(100);

pub enum Command {
    Change(Vec<Change>),
    Zone(State),
    Backends {
        endpoints: Vec<Server>,
        service: Vec<Server>,
    },
    Rules {
        rules: Box<Rules>,
        zone: zone::Settings,
        steers_misses: bool,
    },
    Observe(bool),
    Upstreams(Vec<Server>),
    /// Answered once all that came before is in the maps.
    Settle(oneshot::Sender<()>),
    Look(Box<dyn FnOnce(&Engine) + Send>),
}

pub struct Engine {
    pub resolver: Resolver<Caller>,
    pub table: Table,
    pub controls: Controls,
    pub injector: Injector,
    pub counters: Counters,
    pub audit: Audit,
    pub hooked: watch::Receiver<Hooked>,
    pub metrics: Metrics,
    pub vitals: Arc<Vitals>,
    pub tracer: Arc<Tracer>,
    pub attempts: JoinSet<Option<(Attempt, (Outcome, Spent))>>,
    pub settling: Vec<oneshot::Sender<()>>,
    pub warned_at: Option<Instant>,
}

impl Engine {
    /// When `commands` closes, it takes no more queries, finishes those that it holds, and returns.
    pub async fn run(
        mut self,
        punts: RingBuf<MapData>,
        listeners: Vec<Listener>,
        mut commands: mpsc::Receiver<Command>,
    ) -> io::Result<()> {
        // SAFETY: the ring owns its descriptor, and is never replaced.
        let mut punts = unsafe { AsyncFd::register_with_interest(punts, Interest::READABLE)? };
        let ((sender, mut arrivals), mut listening) = (mpsc::channel(BATCH), JoinSet::new());
        listeners.into_iter().try_for_each(|listener| listener.start(&sender, &mut listening))?;
        let (mut tick_at, mut ends_at) = (Instant::now(), None);
        let mut timer = std::pin::pin!(sleep_until(tick_at.into()));
        while ends_at.is_none_or(|at| Instant::now() < at || self.resolver.waiting() > 0) {
            tokio::select! {
                ready = punts.readable_mut() => {
                    let mut ready = ready?;
                    if self.drain(ready.get_inner_mut()) {
                        ready.clear_ready();
                    } else {
                        yield_now().await;
                    }
                }
                Some(Arrival { message, source, channel }) = arrivals.recv() => self.take(&message, Origin::Host(source), channel),
                Some(done) = self.attempts.join_next() => {
                    if let Some((attempt, (outcome, _spent))) = done? {
                        self.report(&attempt, outcome).map_err(io::Error::other)?;
                        self.act(Instant::now());
                        // Here, so that the reply does not wait for the spent socket to close.
                        self.injector.flush();
                    }
                }
                command = commands.recv(), if ends_at.is_none() => match command {
                    Some(command) => self.obey(command).map_err(io::Error::other)?,
                    None => {
                        self.controls.end_lease().map_err(io::Error::other)?;
                        listening.abort_all();
                        arrivals.close();
                        ends_at = Some(Instant::now() + LINGER);
                    }
                },
                () = yield_now(), if !self.table.is_in_step() => {}
                () = &mut timer => {}
            }
            let now = Instant::now();
            self.injector.flush();
            if now >= tick_at {
                tick_at = now + TICK;
                self.tick(ends_at.is_none(), now).map_err(io::Error::other)?;
            }
            self.catch_up(now).map_err(io::Error::other)?;
            let wakes_at = self
                .resolver
                .wakes_at()
                .into_iter()
                .chain(self.table.wakes_at())
                .fold(tick_at, Instant::min);
            if timer.is_elapsed() || wakes_at < timer.deadline().into_std() {
                timer.as_mut().reset(wakes_at.into());
            }
        }
        Ok(())
    }

    fn report(&mut self, attempt: &Attempt, outcome: Outcome) -> Result<(), kernel::Error> {
        if attempt.purpose != Purpose::Audit {
            self.resolver.report(attempt, outcome, Instant::now());
        } else if let Some(finding) =
            self.audit.report(attempt, &outcome, self.resolver.authority(), Instant::now())
        {
            report::audit(&finding);
            self.resolver.set_disputed(finding != Finding::Agreement);
            self.table.reinstate();
            self.controls.set_zone_live(false)?;
        }
        Ok(())
    }

    fn start(&mut self, attempt: Attempt) {
        report::attempt(&attempt, &self.metrics);
        self.attempts
            .spawn(async move { exchange(&attempt).await.map(|outcome| (attempt, outcome)) });
    }

    fn obey(&mut self, command: Command) -> Result<(), kernel::Error> {
        let now = Instant::now();
        match command {
            Command::Change(changes) => {
                changes.into_iter().for_each(|it| self.table.invalidate(self.resolver.apply(it)))
            }
            Command::Zone(state) => {
                self.resolver.set_state(state);
                self.table.reinstate();
                self.controls.set_zone_live(false)?;
                report::zone_state(state);
            }
            Command::Backends { endpoints, service } => {
                self.resolver.set_backends(&endpoints, &service, now);
                self.publish_backends();
            }
            Command::Rules { rules, zone, steers_misses } => {
                self.controls.set_zone_live(false)?;
                self.controls.configure(&zone.domain, steers_misses || rules.steps_aside())?;
                self.audit.restart(zone.ttl, now);
                self.table.invalidate(self.resolver.set_rules(*rules, zone, now));
                self.table.configure(self.resolver.authority());
                self.publish_backends();
            }
            Command::Observe(only_observes) => self.controls.set_observing(only_observes)?,
            Command::Upstreams(servers) => {
                self.resolver.set_upstreams(&servers, now);
                self.table.forget_hot();
                self.publish_backends();
            }
            Command::Settle(done) => self.settling.push(done),
            Command::Look(look) => {
                self.controls.set_tracing(self.tracer.is_on())?;
                look(self);
            }
        }
        Ok(())
    }

    fn tick(&mut self, is_serving: bool, now: Instant) -> Result<(), kernel::Error> {
        if is_serving {
            self.controls.renew_lease(LEASE)?;
        }
        self.vitals.beat();
        for (address, silence) in self.controls.take_silent(SILENCE) {
            let members = self.resolver.pools()[CLUSTER].members.iter();
            if let Some(backend) =
                members.map(|member| member.server).find(|it| it.address == address)
            {
                self.resolver.suspect(backend, now - silence, now);
            }
        }
        let answers =
            || self.counters.zone_answers() + self.metrics.by_source[Source::Zone as usize].get();
        if let Some(attempt) = self.audit.poll(&self.resolver, answers, now) {
            self.start(attempt);
        }
        self.controls.set_tracing(self.tracer.is_on())?;
        Ok(())
    }

    /// Does what time, or the last event, has made due.
    fn catch_up(&mut self, now: Instant) -> Result<(), kernel::Error> {
        if !self.table.is_in_step() {
            self.table.catch_up(self.resolver.authority(), BATCH);
        }
        if self.table.is_in_step() {
            if self.resolver.authority().is_trusted() && !self.controls.is_zone_live() {
                self.controls.set_zone_live(true)?;
            }
            self.settling.drain(..).for_each(|done| _ = done.send(()));
        }
        self.table.poll(now).iter().for_each(|question| self.resolver.refresh(question, now));
        self.resolver.poll(now);
        self.act(now);
        self.injector.flush();
        Ok(())
    }

    fn act(&mut self, now: Instant) {
        while let Some(effect) = self.resolver.next_effect(now) {
            match effect {
                Effect::Reply { client, answer, ttl, source } => {
                    self.reply(client, &answer, ttl, source)
                }
                Effect::HandBack(client) => self.hand_back(client),
                Effect::Send(attempt) => self.start(attempt),
                Effect::Load(question, own) => self.table.load(question, own),
                Effect::Promote(hot) => self.table.promote(hot, now),
                Effect::Health { pool, server, health } => {
                    report::health(&self.resolver.pools()[pool], server, health);
                    self.publish_backends();
                }
            }
        }
    }

    fn publish_backends(&mut self) {
        let mut rotation = self.resolver.pools()[CLUSTER].rotation(Health::Degraded, &[]);
        // The Service's own address may be standing in for its endpoints.
        rotation.retain(|_| self.resolver.authority().has_backends);
        if let Err(error) =
            self.controls.set_backends(&Vec::from_iter(rotation.iter().map(|it| it.address)))
        {
            warn!("cannot tell the kernel about the backends: {error}");
        }
    }
}
