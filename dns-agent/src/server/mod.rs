//! The running agent: three threads, started and stopped in order.
//!
//! The main thread follows the cluster and serves HTTP, the engine answers queries, and the third
//! attaches programs. Neither a large list nor a slow verifier can hold a query up.

mod channel;
mod engine;
mod exchange;
mod listener;
mod lock;
mod mirror;
mod publish;
mod report;
mod source;
mod stream;
mod upstreams;

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc, thread, time::Instant};

use aya_log::EbpfLogger;
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::TcpListener,
    runtime::{Builder, Runtime},
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot, watch},
    task::JoinSet,
};
use tracing::info;

use self::{
    engine::{Command, Engine},
    listener::Listener,
    mirror::{Mirror, Outputs},
    source::Source,
    upstreams::Follower,
};
use crate::{
    cli::{Mode, Run},
    cluster::{
        api, manifests,
        rules::Rules,
        zone::{State, Zone},
    },
    kernel::{
        self, Datapath, Injector, Sentinel,
        hooks::{Hooked, Hooks, Wanted},
        preflight,
    },
    observe::{Metrics, Status, http},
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

fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// Runs a future on a thread and a runtime of its own.
fn on_thread<F: Future<Output = io::Result<()>>>(
    name: &'static str,
    make: impl FnOnce() -> F + Send + 'static,
) -> io::Result<impl Future<Output = io::Result<()>> + Unpin> {
    let (done, result) = oneshot::channel();
    thread::Builder::new()
        .name(name.to_owned())
        .spawn(move || done.send(runtime().and_then(|it| it.block_on(make()))))?;
    Ok(Box::pin(async move {
        result
            .await
            .unwrap_or_else(|_| Err(io::Error::other(format!("the {name} thread has died"))))
    }))
}

/// Returns after SIGTERM or SIGINT.
pub fn run(run: &Run) -> Result<(), Error> {
    let runtime = runtime()?;
    let result = runtime.block_on(serve(run));
    // A lookup of the API server's name may be stuck in libc.
    runtime.shutdown_background();
    result
}

async fn serve(run: &Run) -> Result<(), Error> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    preflight::check()?;
    let _lock = lock::take(&run.state_dir)?;
    let mut source = Source::open(run).await?;
    let open = |path: &PathBuf| {
        Follower::open(path, &run.listen).map_err(|error| Error::ResolvConf(path.clone(), error))
    };
    let follower = run.resolv_conf.as_ref().map(open).transpose()?;
    let http = TcpListener::bind(run.http)
        .await
        .map_err(|error| Error::Bind("--http", run.http, error))?;
    let bind = |&address| {
        Listener::bind(address, &run.listen, &run.allowed_on_sockets())
            .map_err(|error| Error::Bind("--listen", address, error))
    };
    let listeners = run.listen.iter().map(bind).collect::<Result<Vec<_>, _>>()?;

    let Datapath { mut programs, mut controls, table, permissions, counters, punts, log } =
        Datapath::load(rand::random())?;
    programs.verify()?;
    let mut resolver = Resolver::new(
        Zone::new(run.zone(&Rules::default())),
        run.resolver(),
        rand::random(),
        Instant::now(),
    );
    resolver
        .set_upstreams(follower.as_ref().map_or(&run.upstream, |it| &it.servers), Instant::now());
    controls.limit_nics(run.nic_rate)?;
    controls.set_observing(run.mode != Mode::Serve)?;
    // It takes a loopback interface. Without one, the lease alone covers the agent's death.
    let sentinel = Sentinel::open();
    sentinel.iter().try_for_each(|sentinel| controls.watch_for(sentinel))?;
    let (metrics, status) = (Metrics::default(), Arc::new(Status::default()));
    report::zone_state(State::Empty, &metrics);
    status.beat();

    let mut tasks = JoinSet::new();
    tasks.spawn(http::serve(http, status.clone(), metrics.registry(counters.clone())));
    tasks.spawn(relay_log(log));
    let (wanted, wishes) =
        watch::channel(Wanted { is_off: true, pods: Some(Vec::new()), ..Wanted::default() });
    let (announce, hooked) = watch::channel(Hooked::default());
    let hooks = Hooks::new(run.hooks(), programs, permissions, announce);
    let mut hooks = on_thread("hooks", move || hooks.run(wishes))?;
    let (commands, orders) = mpsc::channel::<Command>(64);
    let (injector, attempts, settling) = (Injector::new()?, JoinSet::new(), Vec::new());
    let engine = Engine {
        resolver,
        table,
        controls,
        injector,
        counters,
        audit: Audit::new(rand::random::<u32>() as usize, Instant::now()),
        hooked: hooked.clone(),
        metrics: metrics.clone(),
        status: status.clone(),
        attempts,
        settling,
        warned_at: None,
    };
    let mut engine = on_thread("engine", move || engine.run(punts, listeners, orders))?;

    let mut mirror = Mirror::new(
        run,
        Outputs {
            engine: commands.clone(),
            wanted: wanted.clone(),
            hooked,
            status: status.clone(),
            metrics,
        },
    );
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
    status.set_ready(false);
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
