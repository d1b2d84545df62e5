//! The running agent: its threads, started and stopped in order.
//!
//! The main thread follows the cluster, and serves HTTP and the control socket. The engine answers
//! queries. Others attach programs, read the kernel's traces and write the query log. So no large list,
//! slow verifier or slow disk can hold a query up.

use std::{io, sync::Arc, time::Instant};

use dns_common::limits::TRACE_RING_BYTES;
use reflex_cluster::{Informer, ObjectSource, OpenError};
use reflex_core::{
    desired::{DesiredState, Mode},
    resolver::Resolver,
    rules::DnsRules,
};
use reflex_kernel::{
    Conntrack, Datapath, Loader, Sentinel,
    hooks::{HookManager, HookRequest},
    preflight, relay_log,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot, watch},
    task::JoinSet,
};
use tracing::info;

use crate::{
    config::Config,
    controller::Controller,
    engine::{Engine, EngineMaps},
    heap,
    inspect::{self, Inspector},
    lock,
    observe::{TRIAL_BACKLOG, Telemetry, TraceReader, Tracer, http},
    query_log, search_lists,
    sockets::{BindError, RootsError, Sockets, set_roots},
    threads,
    upstreams::{ResolvConfError, Upstreams},
};

/// While every query is traced, the ring has to hold what comes during a short wait for the CPU.
const LARGE_TRACE_RING_BYTES: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Preflight(#[from] preflight::Error),
    #[error(transparent)]
    Lock(#[from] lock::Error),
    #[error(transparent)]
    Source(#[from] OpenError),
    #[error(transparent)]
    Kernel(#[from] reflex_kernel::Error),
    #[error(transparent)]
    ResolvConf(#[from] ResolvConfError),
    #[error(transparent)]
    Roots(#[from] RootsError),
    #[error(transparent)]
    Bind(#[from] BindError),
    #[error(transparent)]
    QueryLog(#[from] query_log::OpenError),
    #[error("{0}. Queries take the ordinary path until the agent is started again")]
    Io(#[from] io::Error),
}

/// Returns after SIGTERM or SIGINT.
pub fn run(config: &Config) -> Result<(), Error> {
    heap::tune();
    threads::block_on(serve(config, Loader::without_kernel_types()?))?
}

/// The sentinel needs a loopback interface. Without one, the lease alone covers the agent's death.
fn load_datapath(
    config: &Config,
    loader: Loader,
) -> Result<(Datapath, Option<Sentinel>), reflex_kernel::Error> {
    let traces_all = config.query_log.is_some() || config.cluster.mode == Mode::Observe;
    let ring_bytes = if traces_all { LARGE_TRACE_RING_BYTES } else { TRACE_RING_BYTES };
    let mut datapath =
        Datapath::load_with(loader, rand::random(), config.datapath.capacity, ring_bytes)?;
    datapath.programs.verify()?;
    datapath.controls.set_nic_rate(config.datapath.nic_rate)?;
    datapath.controls.set_observing(config.cluster.mode != Mode::Serve)?;
    let sentinel = Sentinel::open().ok();
    sentinel.iter().try_for_each(|sentinel| datapath.lease.tie_to(sentinel))?;
    heap::trim();
    Ok((datapath, sentinel))
}

/// The Corefile is not known yet, so the zone starts with the default rules.
fn new_resolver<C>(config: &Config, upstreams: &Upstreams, now: Instant) -> Resolver<C> {
    let zone = config.cluster.zone(&DnsRules::default());
    let mut resolver = Resolver::new(zone, config.routes.clone(), rand::random(), now);
    resolver.set_upstreams(upstreams.servers().to_vec(), now);
    resolver
}

async fn serve(config: &Config, loader: Loader) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    config.upstream_roots.as_deref().map(set_roots).transpose()?;
    preflight::check()?;
    let _lock = lock::acquire(&config.state_dir)?;
    let started_at = Instant::now();
    let source = ObjectSource::open(config.source.clone()).await?;
    let upstreams = Upstreams::open(&config.upstreams, &config.sockets.listen)?;
    let sockets = Sockets::open(&config.sockets, &config.state_dir)?;
    let query_log = config.query_log.as_ref().map(|it| query_log::start(it, &config.cluster.node));
    let (query_log, _log_writer) = query_log.transpose()?.unzip();
    let (datapath, _sentinel) = load_datapath(config, loader)?;
    let Datapath {
        programs,
        permissions,
        permits,
        exchanges,
        senders,
        streams,
        search,
        lease,
        controls,
        records,
        counters,
        flows,
        punts,
        traces,
        log,
    } = datapath;

    let (hook_requests, requested_hooks) = watch::channel(HookRequest::default());
    let hook_status = watch::Sender::default();
    let initial = DesiredState { mode: config.cluster.mode, ..DesiredState::default() };
    let desired = watch::Sender::new(Arc::new(initial));
    let (commands, engine_commands) = mpsc::channel(64);
    let (tracer, handed_back) = Tracer::new(query_log);
    let telemetry =
        Arc::new(Telemetry::new(counters, tracer, hook_status.subscribe(), desired.subscribe()));

    let mut tasks = JoinSet::new();
    tasks.spawn(relay_log(log));
    tasks.spawn(flows.clone().sweep());
    let inspector =
        Arc::new(Inspector::new(&config.cluster.node, started_at, &commands, telemetry.clone()));
    if let Some(socket) = sockets.control {
        tasks.spawn(inspect::serve(inspector.clone(), socket));
    }
    let engine_metrics = move || inspect::engine_metrics(inspector.clone());
    tasks.spawn(http::serve(sockets.http, telemetry.clone(), engine_metrics));

    let tc_mode = config.datapath.tc_mode;
    let hooks = HookManager::new(config.hooks.clone(), tc_mode, programs, permissions, hook_status);
    let is_tracing = telemetry.tracer.switch.subscribe();
    let mut hooks = threads::spawn("hooks", move || hooks.run(requested_hooks, is_tracing))?;

    let ((to_trial, observed), (stop_reader, stopping)) =
        (mpsc::channel(TRIAL_BACKLOG), oneshot::channel());
    let reader = TraceReader::new(telemetry.clone(), handed_back, to_trial);
    let reader = threads::spawn("traces", move || reader.run(traces, stopping))?;

    let resolver = new_resolver(config, &upstreams, started_at);
    let maps = EngineMaps {
        records,
        controls,
        lease,
        permits,
        exchanges,
        senders,
        streams,
        search,
        flows,
    };
    let conntrack = if config.cluster.skips_node { None } else { Conntrack::open() };
    let engine = Engine::new(resolver, maps, conntrack, telemetry.clone())?;
    let mut engine = threads::spawn("engine", move || {
        engine.run(punts, sockets.dns, engine_commands, observed)
    })?;

    let (mut informer, restored) =
        Informer::start(source, config.cluster.clone(), Some(&config.state_dir));
    let controller = Controller::new(
        config,
        commands.clone(),
        hook_requests.clone(),
        desired,
        telemetry.clone(),
    );
    let search_lists = search_lists::follow(config, &telemetry, commands.clone());
    tokio::select! {
        _ = search_lists => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        _ = async { tokio::join!(controller.run(&mut informer, restored), upstreams.follow(commands)) } => {}
        result = &mut engine => return Ok(result?),
        result = &mut hooks => return Ok(result?),
    }
    info!("stopping");
    telemetry.vitals.set_ready(false);
    // The senders of commands are gone now, so the engine finishes the queries that it holds and
    // ends. Its last replies need the hooks, so those are detached afterwards.
    tokio::join!(engine, informer.close()).0?;
    drop(hook_requests);
    hooks.await?;
    drop(stop_reader);
    Ok(reader.await?)
}
