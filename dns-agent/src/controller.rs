//! Passes each change in the cluster on to the engine and the hooks.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use reflex_cluster::{Delta, Informer};
use reflex_core::{
    desired::{BypassReason, ClusterSettings, DesiredState, Mode, ModeSource},
    model::{Change, Key, Object, Store, WatchKind},
    policy::PolicyObstacle,
};
use reflex_kernel::hooks::HookRequest;
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::{JoinSet, yield_now},
    time::{Instant, sleep_until, timeout},
};
use tracing::{info, warn};

use crate::{config::Config, engine::Command, heap, observe::Telemetry, sockets::own_sockets};

/// The engine takes changes to objects of about this size at a time, and answers queries in between.
const BYTES_PER_COMMAND: usize = 64 << 10;
/// After changes of this size the controller waits for the engine, which bounds what is queued there.
const BYTES_IN_FLIGHT: usize = 1 << 20;
/// In a burst of updates, the desired state is computed no more often than this, and for no more
/// than a quarter of the time.
const MIN_RECONCILE_PAUSE: Duration = Duration::from_millis(10);
/// The mode `off` removes the hooks after this long, even if the engine has stalled.
const MAX_DRAIN: Duration = Duration::from_secs(5);
/// After a restart, the snapshot's mode holds if an API server has neither given the present one
/// nor failed within this time. A busy one may queue a request for 15 s.
const MAX_MODE_WAIT: Duration = Duration::from_secs(20);
/// The same, where some queries have no ordinary path to take meanwhile.
const SHORT_MODE_WAIT: Duration = Duration::from_secs(1);

pub struct Controller {
    settings: ClusterSettings,
    listen: Vec<SocketAddr>,
    has_plain_upstreams: bool,
    /// Whether flags name zones or addresses that only the agent serves.
    serves_more_than_cluster_dns: bool,
    /// When the wait for the mode began. `None` once it has been given up.
    awaits_mode_since: Option<Instant>,
    engine: mpsc::Sender<Command>,
    hooks: watch::Sender<HookRequest>,
    desired: watch::Sender<Arc<DesiredState>>,
    telemetry: Arc<Telemetry>,
    /// The size of the changes that were sent since the engine was last waited for.
    bytes_in_flight: usize,
    needs_reconcile: bool,
    may_reconcile_at: Instant,
    /// It is dropped with the controller, so that a stopping agent never turns ready.
    readiness: JoinSet<()>,
    /// While this has a task, the mode is `off` but the hooks stay, for the replies that are due.
    draining: JoinSet<()>,
}

impl Controller {
    pub fn new(
        config: &Config,
        engine: mpsc::Sender<Command>,
        hooks: watch::Sender<HookRequest>,
        desired: watch::Sender<Arc<DesiredState>>,
        telemetry: Arc<Telemetry>,
    ) -> Self {
        let settings = config.cluster.clone();
        let listen = config.sockets.listen.clone();
        Self {
            settings,
            listen,
            has_plain_upstreams: config.upstreams.are_plain(),
            serves_more_than_cluster_dns: config.routes.private_zones().next().is_some()
                || !config.cluster.extra_addresses.is_empty(),
            awaits_mode_since: Some(Instant::now()),
            engine,
            hooks,
            desired,
            telemetry,
            bytes_in_flight: 0,
            needs_reconcile: false,
            may_reconcile_at: Instant::now(),
            readiness: JoinSet::new(),
            draining: JoinSet::new(),
        }
    }

    /// Runs for as long as it is polled.
    pub async fn run(mut self, informer: &mut Informer, first: Delta) {
        self.apply(first, informer).await;
        while !informer.is_synced() {
            self.take_next(informer).await;
        }
        self.reconcile(informer.store()).await;
        self.become_ready().await;
        loop {
            self.take_next(informer).await;
        }
    }

    async fn take_next(&mut self, informer: &mut Informer) {
        let mode_wait = self.mode_wait(informer.store());
        let gives_up_at = self.awaits_mode_since.zip(mode_wait).map(|(since, wait)| since + wait);
        tokio::select! {
            () = sleep_until(gives_up_at.unwrap_or_else(Instant::now)), if gives_up_at.is_some() => {
                self.awaits_mode_since = None;
                if informer.use_saved_mode() {
                    let wait = mode_wait.unwrap_or_default();
                    info!("the mode has not been read within {wait:?}, so the last known one holds until it is");
                    self.needs_reconcile = true;
                }
            }
            delta = informer.next() => self.apply(delta, informer).await,
            () = sleep_until(self.may_reconcile_at), if self.needs_reconcile => {
                self.reconcile(informer.store()).await;
            }
            Some(_) = self.draining.join_next() => self.update_hooks(),
        }
        // Updates may always be waiting, and signals and HTTP share this thread.
        yield_now().await;
    }

    /// For how long pods may pass for want of the mode. `None` once it is known.
    fn mode_wait(&self, store: &Store) -> Option<Duration> {
        let desired = self.desired.borrow();
        let knows_backends = store.has_listed(WatchKind::Services)
            && store.has_listed(WatchKind::ServerSlices)
            && !self.needs_reconcile;
        let is_needed =
            self.serves_more_than_cluster_dns || knows_backends && !desired.cluster_dns.is_ready();
        (!desired.knows_mode).then_some(if is_needed { SHORT_MODE_WAIT } else { MAX_MODE_WAIT })
    }

    async fn apply(&mut self, delta: Delta, informer: &Informer) {
        self.send_changes(delta.zone_changes).await;
        self.needs_reconcile |= delta.affects_desired_state;
        // The zone must not turn live under old rules.
        let is_due = delta.freshness.is_some() || Instant::now() >= self.may_reconcile_at;
        if self.needs_reconcile && is_due {
            self.reconcile(informer.store()).await;
        }
        if let Some(at) = informer.confirmed_at() {
            self.telemetry.vitals.confirm_zone(at);
        }
        if let Some(freshness) = delta.freshness {
            self.send(Command::SetFreshness(freshness)).await;
        }
        if delta.is_from_large_list {
            heap::trim();
        }
    }

    async fn send_changes(&mut self, changes: Vec<Change>) {
        let mut changes = changes.into_iter().peekable();
        while changes.peek().is_some() {
            let mut batch = Vec::new();
            let mut bytes = 0;
            while let Some(change) = changes.next_if(|_| bytes < BYTES_PER_COMMAND) {
                bytes += change.objects().map(Object::bytes).sum::<usize>();
                batch.push(change);
            }
            self.send(Command::ApplyChanges(batch)).await;
            self.bytes_in_flight += bytes;
            if self.bytes_in_flight >= BYTES_IN_FLIGHT {
                self.wait_for_engine(Command::NotifyWhenSynced).await;
                self.bytes_in_flight = 0;
            }
        }
    }

    /// A failure means that the engine has ended, and then the process is about to end too.
    async fn send(&self, command: Command) {
        let _ = self.engine.send(command).await;
    }

    async fn wait_for_engine(&self, command: fn(oneshot::Sender<()>) -> Command) {
        let (notify, notified) = oneshot::channel();
        self.send(command(notify)).await;
        let _ = notified.await;
    }

    async fn reconcile(&mut self, store: &Store) {
        let started_at = Instant::now();
        let old = self.desired.borrow().clone();
        let new = DesiredState::compute(store, &self.settings, &own_sockets(&self.listen), &old);
        log_changes(&old, &new, &self.settings);
        self.needs_reconcile = false;
        self.may_reconcile_at = Instant::now() + MIN_RECONCILE_PAUSE.max(3 * started_at.elapsed());
        if new.cluster_dns != old.cluster_dns {
            self.send(Command::SetClusterDns(new.cluster_dns.clone())).await;
        }
        let rules = &new.dns_config.rules;
        if *rules != old.dns_config.rules {
            self.send(Command::SetRules(rules.clone(), self.settings.zone(rules))).await;
        }
        if self.has_plain_upstreams
            && rules.forwards_over_tls
            && !old.dns_config.rules.forwards_over_tls
        {
            warn!(
                "the Corefile forwards over TLS, but the agent sends outside names in plain text. \
                 Give --upstream tls:// servers, or leave it and --resolv-conf out"
            );
        }
        if new.mode != old.mode {
            self.send(Command::SetObserving(new.mode != Mode::Serve)).await;
        }
        // The engine reads queries between commands, so a new hook's could meet old rules, an old
        // mode or no backend. Other changes do not wait, so that they take effect even if the engine
        // has stalled.
        let gains_servers = new.cluster_dns != old.cluster_dns && !old.cluster_dns.is_ready();
        let gains_hooks = new.hooks.is_on && !old.hooks.is_on;
        if gains_servers || gains_hooks || *rules != old.dns_config.rules {
            self.wait_for_engine(Command::NotifyWhenApplied).await;
        }
        if new.hooks.is_on {
            self.draining = JoinSet::new();
        } else if old.hooks.is_on {
            let (notify, drained) = oneshot::channel();
            self.send(Command::NotifyWhenDrained(notify)).await;
            self.draining.spawn(async { _ = timeout(MAX_DRAIN, drained).await });
        }
        self.desired.send_replace(new.into());
        self.update_hooks();
    }

    fn update_hooks(&self) {
        let goal = &self.desired.borrow().hooks;
        if self.draining.is_empty() && *goal != self.hooks.borrow().goal {
            self.hooks.send_modify(|request| request.goal = goal.clone());
        }
    }

    /// The first sync is complete. The agent is ready once that has reached the maps and the hooks,
    /// and the pods have been checked.
    async fn become_ready(&mut self) {
        if self.hooks.borrow().goal.served.is_empty() {
            let names = Vec::from_iter(self.settings.dns_services().iter().map(Key::to_string));
            warn!(
                "there is no Service {} with a cluster IP, so the hooks have no address to serve. \
                 Name one with --dns-service or --cluster-dns",
                names.join(" or ")
            );
        }
        let (notify, maps_synced) = oneshot::channel();
        self.send(Command::NotifyWhenSynced(notify)).await;
        self.hooks.send_modify(|request| request.generation += 1);
        let generation = self.hooks.borrow().generation;
        let (telemetry, engine) = (self.telemetry.clone(), self.engine.clone());
        let (notify, pods_checked) = oneshot::channel();
        self.readiness.spawn(async move {
            let mut hooks = telemetry.hooks.clone();
            if maps_synced.await.is_ok()
                && hooks.wait_for(|status| status.generation >= generation).await.is_ok()
                && engine.send(Command::NotifyWhenChecked(notify)).await.is_ok()
                && pods_checked.await.is_ok()
            {
                heap::trim();
                telemetry.vitals.set_ready(true);
                info!("ready, with {} interfaces hooked", hooks.borrow().interfaces.len());
            }
        });
    }
}

fn place_of(source: ModeSource, settings: &ClusterSettings) -> String {
    match source {
        ModeSource::Flag => "--mode".to_owned(),
        ModeSource::Label => format!("the label reflex.dns/mode of the Node {}", settings.node),
        ModeSource::ConfigMap => format!("the ConfigMap {}", settings.mode_config_map),
    }
}

fn log_changes(old: &DesiredState, new: &DesiredState, settings: &ClusterSettings) {
    let service = &new.dns_service;
    if let Some(key) =
        service.key.as_ref().filter(|_| service.addresses != old.dns_service.addresses)
    {
        info!("serving {:?}, the addresses of {key}", service.addresses);
    }
    if new.dns_config != old.dns_config {
        log_dns_config(old, new);
    }
    if let Some(word) = new.unknown_mode.as_ref().filter(|_| new.unknown_mode != old.unknown_mode) {
        warn!(
            "{}: the mode {word:?} is unknown, so queries are only observed. Write serve, observe \
             or off",
            place_of(new.mode_source, settings)
        );
    }
    let known = |state: &DesiredState| state.knows_mode.then_some((state.mode, state.mode_source));
    if let Some((mode, source)) = known(new).filter(|_| known(new) != known(old)) {
        info!("the mode is {}, as set by {}", mode.label(), place_of(source, settings));
    }
    for (pod, reason) in new.pods.iter().filter(|(pod, reason)| old.pods.get(pod) != Some(reason)) {
        match reason {
            None | Some(BypassReason::NoAddress | BypassReason::Policy(PolicyObstacle::Unread)) => {
            }
            Some(reason) => info!("the pod {pod} takes the ordinary path: {}", reason.label()),
        }
    }
}

fn log_dns_config(
    old: &DesiredState,
    DesiredState { config_sources, dns_config, .. }: &DesiredState,
) {
    let corefile = &config_sources.corefile;
    if let Some(mistake) = &dns_config.kube_dns_mistake {
        let config_map = config_sources.config_map(WatchKind::KubeDns).unwrap_or_default();
        let mistake = mistake.escape_debug();
        warn!("{config_map}: {mistake}; keeping its last good settings until that is fixed");
    }
    match &dns_config.rules.deferral {
        _ if dns_config.rules == old.dns_config.rules => {}
        None if dns_config.rules.domain.is_some() => info!("following the Corefile in {corefile}"),
        None => {}
        Some(why) if dns_config.rules.all_need_client() => warn!(
            "{corefile}: {why}. So every query goes on to cluster DNS, under the pod's own address"
        ),
        Some(why) => warn!("{corefile}: {why}. So cluster DNS is asked for every name"),
    }
}
