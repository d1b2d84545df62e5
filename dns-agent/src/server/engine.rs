//! The one task that answers queries. It owns the resolver and the kernel's records, and holds the
//! lease: if it stops turning, the kernel stops trusting it.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use aya::maps::{MapData, RingBuf};
use bytes::Bytes;
use dns_common::{maps::PUNT_HEADER_LEN, verdict::Hook};
use hickory_proto::op::ResponseCode;
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::{mpsc, oneshot, watch},
    task::{JoinSet, yield_now},
    time::sleep_until,
};
use tracing::{debug, warn};

use super::{
    channel::Channel,
    exchange::exchange,
    listener::{Arrival, Listener},
    report,
};
use crate::{
    cluster::{
        rules::Rules,
        store::Change,
        zone::{self, State},
    },
    kernel::{self, Controls, Counters, Injector, Table, hooks::Hooked},
    observe::{Metrics, Status},
    resolver::{
        Attempt, CLUSTER, Client, Effect, Health, Origin, Outcome, Purpose, Resolver, Server,
        Source,
        audit::{Audit, Finding},
    },
    wire::{Answer, Query, Rejection, frame::Datagram},
};

const LEASE: Duration = Duration::from_millis(600);
const TICK: Duration = Duration::from_millis(100);
/// A steered query that has waited this long casts suspicion on its backend.
const SILENCE: Duration = Duration::from_millis(20);
/// Of queries or scopes, between looks at everything else.
const BATCH: usize = 64;
/// Between two warnings about a flood.
const QUIET: Duration = Duration::from_secs(10);
const MIN_MTU: u32 = 1280;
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
}

pub struct Engine {
    pub resolver: Resolver<Channel>,
    pub table: Table,
    pub controls: Controls,
    pub injector: Injector,
    pub counters: Counters,
    pub audit: Audit,
    pub hooked: watch::Receiver<Hooked>,
    pub metrics: Metrics,
    pub status: Arc<Status>,
    pub attempts: JoinSet<Option<(Attempt, Outcome)>>,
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
                    if let Some((attempt, outcome)) = done? {
                        self.report(&attempt, outcome).map_err(io::Error::other)?;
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

    /// Returns whether the ring is empty.
    fn drain(&mut self, ring: &mut RingBuf<MapData>) -> bool {
        for _ in 0..BATCH {
            let Some(item) = ring.next() else { return true };
            let Some((ifindex, frame)) = item.split_first_chunk::<PUNT_HEADER_LEN>() else {
                continue;
            };
            let (ifindex, Some(datagram)) = (u32::from_ne_bytes(*ifindex), Datagram::parse(frame))
            else {
                continue;
            };
            let (hook, mtu) = self
                .hooked
                .borrow()
                .interfaces
                .get(&ifindex)
                .map_or((Hook::Pod, MIN_MTU), |it| (it.hook, it.mtu));
            let origin = if hook == Hook::Pod {
                Origin::Pod(ifindex)
            } else {
                Origin::Host(datagram.from.socket.ip())
            };
            self.take(&datagram.payload.clone(), origin, Channel::Punt { ifindex, mtu, datagram });
        }
        false
    }

    fn take(&mut self, message: &Bytes, origin: Origin, channel: Channel) {
        let now = Instant::now();
        match Query::parse(message) {
            Ok(query) => self.resolver.ask(Client { query, origin, channel }, now),
            Err(_) if channel.hand_back(&self.injector) => {}
            Err(Rejection::Reply(reply)) => self.send(channel, reply),
            Err(Rejection::Ignore) => {}
        }
        self.act(now);
    }

    fn report(&mut self, attempt: &Attempt, outcome: Outcome) -> Result<(), kernel::Error> {
        if attempt.purpose != Purpose::Audit {
            self.resolver.report(attempt, outcome, Instant::now());
        } else if let Some(finding) =
            self.audit.report(attempt, &outcome, self.resolver.authority(), Instant::now())
        {
            report::audit(&finding, &self.metrics);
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
                report::zone_state(state, &self.metrics);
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
        }
        Ok(())
    }

    fn tick(&mut self, is_serving: bool, now: Instant) -> Result<(), kernel::Error> {
        if is_serving {
            self.controls.renew_lease(LEASE)?;
        }
        self.status.beat();
        for (address, silence) in self.controls.take_silent(SILENCE) {
            let members = self.resolver.pools()[CLUSTER].members.iter();
            if let Some(backend) =
                members.map(|member| member.server).find(|it| it.address == address)
            {
                self.resolver.suspect(backend, now - silence, now);
            }
        }
        let answers = || {
            self.counters.zone_answers()
                + self.metrics.replies.get_or_create(&[("source", "zone")]).get()
        };
        if let Some(attempt) = self.audit.poll(&self.resolver, answers, now) {
            self.start(attempt);
        }
        self.metrics.records.set(self.table.records() as i64);
        self.metrics.waiting.set(self.resolver.waiting() as i64);
        report::hooks(&self.hooked.borrow(), &self.metrics);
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
        Ok(())
    }

    fn act(&mut self, now: Instant) {
        while let Some(effect) = self.resolver.next_effect(now) {
            match effect {
                Effect::Reply { client, answer, ttl, source } => {
                    self.reply(client, &answer, ttl, source.label())
                }
                Effect::HandBack(client) if client.channel.hand_back(&self.injector) => {
                    self.metrics.replies.get_or_create(&[("source", "handed_back")]).inc();
                }
                Effect::HandBack(client) => {
                    self.reply(client, &Answer::empty(ResponseCode::ServFail), None, "failed")
                }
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

    fn reply(
        &mut self,
        client: Client<Channel>,
        answer: &Answer,
        ttl: Option<u32>,
        source: &'static str,
    ) {
        let Client { query, origin, channel } = client;
        let sender = || report::sender(origin, &self.hooked.borrow());
        debug!("{} from {}: {} ({source})", query.question, sender(), answer.rcode());
        if source == Source::Shed.label() && self.warned_at.is_none_or(|at| at.elapsed() >= QUIET) {
            warn!(
                "shedding queries from {}, such as {}: too many are unanswered",
                sender(),
                query.question
            );
            self.warned_at = Some(Instant::now());
        }
        self.metrics.replies.get_or_create(&[("source", source)]).inc();
        let reply = answer.render(
            &query,
            channel.limit(&query, self.resolver.authority().rules.max_reply),
            ttl,
            rand::random::<u32>() as usize,
        );
        self.send(channel, reply);
    }

    /// As a rule it fails because the pod has gone.
    fn send(&self, channel: Channel, reply: Vec<u8>) {
        if let Err(error) = channel.send(reply, &self.injector) {
            debug!("cannot send a reply: {error}");
        }
    }

    fn publish_backends(&mut self) {
        report::backends(self.resolver.pools(), &self.metrics);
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
