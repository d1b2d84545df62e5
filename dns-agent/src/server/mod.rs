//! The running agent: three threads, started and stopped in order.
//!
//! The main thread follows the cluster and serves HTTP, the engine answers queries, and the third
//! attaches programs. Neither a large list nor a slow verifier can hold a query up.

mod engine;
mod heap;
mod inspect;
mod lock;
mod mirror;
mod sockets;
mod threads;
mod upstreams;

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc, time::Instant};

use aya_log::EbpfLogger;
use tokio::{
    io::{Interest, unix::AsyncFd},
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
    task::JoinSet,
};
use tracing::info;

use self::{
    engine::{Command, Engine},
    inspect::Inspector,
    mirror::{Mirror, Outputs, Source},
    sockets::Sockets,
    threads::on_thread,
};
pub(crate) use self::{
    mirror::{Pass, Survey, survey},
    sockets::exchange::ask_once,
    threads::block_on,
    upstreams::{Follower, is_own, node_resolv_conf},
};
use crate::{
    cli::{Mode, Run},
    cluster::{api, manifests, rules::Rules, zone::Zone},
    kernel::{
        self, Capacity, Datapath, Injector, Sentinel,
        hooks::{Hooked, Hooks, Wanted},
        preflight,
    },
    observe::{Metrics, Scraped, Tracer, Vitals, http},
    resolver::{Resolver, audit::Audit},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Preflight(#[from] preflight::Error),
    #[error(transparent)]
    Lock(#[from] lock::Error),
    #[error(transparent)]
    Manifests(#[from] manifests::Error),
    #[error(transparent)]
    Api(#[from] api::Error),
    #[error(transparent)]
    Kernel(#[from] kernel::Error),
    #[error("cannot read {}: {}. Point --resolv-conf at a file such as /etc/resolv.conf", .0.display(), .1)]
    ResolvConf(PathBuf, io::Error),
    #[error(
        "cannot listen on {1}: {2}. Give {0} an address of this node, and a port that is free and \
         allowed"
    )]
    Bind(&'static str, SocketAddr, io::Error),
    #[error("{0}. Queries take the ordinary path until the agent is started again")]
    Io(#[from] io::Error),
}

/// Returns after SIGTERM or SIGINT.
pub fn run(run: &Run) -> Result<(), Error> {
    heap::tune();
    block_on(serve(run))?
}

/// The sentinel takes a loopback interface. Without one, the lease alone covers the agent's death.
fn load_datapath(run: &Run) -> Result<(Datapath, Option<Sentinel>), kernel::Error> {
    let mut datapath = Datapath::load(rand::random(), Capacity(run.max_records))?;
    datapath.programs.verify()?;
    datapath.controls.limit_nics(run.nic_rate)?;
    datapath.controls.set_observing(run.mode != Mode::Serve)?;
    let sentinel = Sentinel::open().ok();
    sentinel.iter().try_for_each(|sentinel| datapath.controls.watch_for(sentinel))?;
    heap::trim();
    Ok((datapath, sentinel))
}

async fn serve(run: &Run) -> Result<(), Error> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    preflight::check()?;
    let (_lock, now) = (lock::take(&run.state_dir)?, Instant::now());
    let mut source = Source::open(run).await?;
    let (follower, sockets) = (Follower::of(run)?, Sockets::open(run).await?);
    let (datapath, _sentinel) = load_datapath(run)?;
    let Datapath { programs, controls, table, permissions, counters, punts, traces, log } =
        datapath;

    let zone = Zone::new(run.zone(&Rules::default()));
    let mut resolver = Resolver::new(zone, run.resolver(), rand::random(), now);
    resolver.set_upstreams(follower.as_ref().map_or(&run.upstream, |it| &it.servers), now);
    let (metrics, vitals, tracer) = <(Metrics, Arc<Vitals>, Arc<Tracer>)>::default();
    vitals.beat();

    let (wanted, wishes) =
        watch::channel(Wanted { is_off: true, pods: Some(Vec::new()), ..Wanted::default() });
    let ((announce, hooked), standing) =
        (watch::channel(Hooked::default()), watch::Sender::default());
    let (commands, orders) = mpsc::channel::<Command>(64);
    let mut tasks = JoinSet::new();
    let registry = metrics.registry(Scraped {
        counters: counters.clone(),
        vitals: vitals.clone(),
        hooked: hooked.clone(),
    });
    tasks.spawn(relay_log(log));
    tasks.spawn(inspect::relay(traces, tracer.clone(), hooked.clone()));
    let inspector = Arc::new(Inspector {
        node: run.node(),
        started_at: now,
        engine: commands.downgrade(),
        standing: standing.subscribe(),
        hooked: hooked.clone(),
        vitals: vitals.clone(),
        tracer: tracer.clone(),
        counters: counters.clone(),
    });
    sockets.control.map(|socket| tasks.spawn(inspector.clone().serve(socket)));
    let figures = move || inspector.clone().figures();
    tasks.spawn(http::serve(sockets.http, vitals.clone(), registry, figures));

    let hooks = Hooks::new(run.hooks(), programs, permissions, announce);
    let mut hooks = on_thread("hooks", move || hooks.run(wishes))?;
    let engine = Engine {
        resolver,
        table,
        controls,
        injector: Injector::new()?,
        counters,
        audit: Audit::new(rand::random::<u32>() as usize, now),
        hooked: hooked.clone(),
        metrics: metrics.clone(),
        vitals: vitals.clone(),
        tracer,
        attempts: JoinSet::new(),
        settling: Vec::new(),
        warned_at: None,
    };
    let mut engine = on_thread("engine", move || engine.run(punts, sockets.dns, orders))?;

    let outputs = Outputs {
        engine: commands.clone(),
        wanted: wanted.clone(),
        standing,
        hooked,
        vitals: vitals.clone(),
        metrics,
    };
    let mut mirror = Mirror::new(run, outputs);
    let follow_upstreams = async move {
        match follower {
            Some(follower) => follower.follow(commands).await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        _ = async { tokio::join!(source.feed(&mut mirror), follow_upstreams) } => {}
        result = &mut engine => return Ok(result?),
        result = &mut hooks => return Ok(result?),
    }
    info!("stopping");
    vitals.set_ready(false);
    // The engine ends when nothing can command it. The hooks stay until it has sent its last reply.
    let store = mirror.into_store();
    tokio::join!(engine, source.close(&store)).0?;
    drop(wanted);
    Ok(hooks.await?)
}

/// Carries the datapath's rare events into the log.
async fn relay_log(log: EbpfLogger<&'static dyn log::Log>) -> io::Result<()> {
    // SAFETY: the logger owns its descriptor, and is never replaced.
    let mut log = unsafe { AsyncFd::register_with_interest(log, Interest::READABLE)? };
    loop {
        let mut ready = log.readable_mut().await?;
        ready.get_inner_mut().flush();
        ready.clear_ready();
    }
}
