//! The agent on a node whose kernel refuses the datapath. It hooks nothing, and stays up to say why.
//!
//! Starting again would not help, and a pod that keeps crashing would hold up the rollout to every
//! other node.

use std::{
    io,
    time::{Duration, Instant},
};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use prometheus_client::{encoding::text::encode, metrics::gauge::ConstGauge, registry::Registry};
use reflex_core::{
    desired::{Mode, ModeSource},
    routes::Freshness,
    rules::DnsRules,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tracing::{error, info};

use crate::{
    agent::Error,
    config::{Config, SocketSettings},
    control::{Request, Status, ZoneStatus},
    lock,
    observe::PREFIX,
    sockets::{Connections, Sockets},
    threads,
};

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST: usize = 16 << 10;
/// For one request and its response.
const TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Returns after SIGTERM or SIGINT.
pub fn run(config: &Config, cause: &reflex_kernel::Error) -> Result<(), Error> {
    let why = format!("this node is not supported, so nothing is served: {cause}");
    error!("{why}");
    threads::block_on(serve(config, why))?
}

async fn serve(config: &Config, why: String) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let _lock = lock::acquire(&config.state_dir)?;
    let without_dns = SocketSettings { listen: Vec::new(), ..config.sockets.clone() };
    let sockets = Sockets::open(&without_dns, &config.state_dir)?;
    let status = Status {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        node: config.cluster.node.clone(),
        // Clients of `--listen` have no ordinary path, so no Service may send them here.
        ready: config.sockets.listen.is_empty(),
        mode: Mode::Off.label().to_owned(),
        zone: ZoneStatus {
            domain: config.cluster.zone(&DnsRules::default()).domain.to_string(),
            state: Freshness::Empty.label().to_owned(),
            ..ZoneStatus::default()
        },
        problems: vec![format!("{}{}.", why[..1].to_uppercase(), &why[1..])],
        mode_source: ModeSource::Flag.label().to_owned(),
        warnings: vec![why],
        ..Status::default()
    };
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        result = serve_http(sockets.http, status.ready) => result?,
        _ = serve_control(sockets.control, &status) => {}
    }
    info!("stopping");
    Ok(())
}

async fn serve_http(listener: TcpListener, is_ready: bool) -> io::Result<()> {
    let mut registry = Registry::with_prefix(PREFIX);
    let help = "1 if the kernel refuses the datapath, so that the agent serves nothing";
    registry.register("unsupported", help, ConstGauge::new(1));
    let mut metrics = String::new();
    encode(&mut metrics, &registry).map_err(io::Error::other)?;
    let readiness = match is_ready {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "this node is not supported: see the log\n"),
    };
    let router = Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(([(CONTENT_TYPE, OPEN_METRICS)], metrics)));
    let mut connections = Connections::new(MAX_CONNECTIONS);
    loop {
        let (stream, source) = Connections::accept(&listener).await;
        let serving = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
        connections.spawn(source, timeout(TIMEOUT, serving)).await;
    }
}

/// Every response is immediate, so it takes one client at a time.
async fn serve_control(listener: Option<UnixListener>, status: &Status) {
    let Some(listener) = listener else { return std::future::pending().await };
    let started_at = Instant::now();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let status = Status { uptime_seconds: started_at.elapsed().as_secs(), ..status.clone() };
        let _ = timeout(TIMEOUT, respond(stream, &status)).await;
    }
}

async fn respond(mut stream: UnixStream, status: &Status) -> io::Result<()> {
    let mut line = String::new();
    BufReader::new((&mut stream).take(MAX_REQUEST as u64)).read_line(&mut line).await?;
    let response = match serde_json::from_str(&line) {
        Ok(Request::Status) => Ok(status),
        _ => Err(status.warnings.concat()),
    };
    stream.write_all((serde_json::to_string(&response)? + "\n").as_bytes()).await
}
