//! `/healthz`, `/readyz` and `/metrics`.

use std::{io, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use prometheus_client::{
    encoding::text::{encode_eof, encode_registry},
    registry::Registry,
};
use tokio::{net::TcpListener, time::timeout};

use super::{scrape, telemetry::Telemetry};
use crate::sockets::Connections;

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST: usize = 16 << 10;
/// A connection carries one request, which with its response must take no longer than this.
const TIMEOUT: Duration = Duration::from_secs(10);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

fn probe_reply(is_good: bool, otherwise: &'static str) -> (StatusCode, &'static str) {
    if is_good { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, otherwise) }
}

/// `engine_metrics` gives `None` if the engine does not respond.
pub async fn serve<F: Future<Output = Option<Registry>> + Send>(
    listener: TcpListener,
    telemetry: Arc<Telemetry>,
    engine_metrics: impl Fn() -> F + Clone + Send + Sync + 'static,
) -> io::Result<()> {
    let health = async |State(telemetry): State<Arc<Telemetry>>| {
        probe_reply(telemetry.vitals.is_healthy(), "the resolver has stalled\n")
    };
    let readiness = async |State(telemetry): State<Arc<Telemetry>>| {
        probe_reply(telemetry.vitals.is_ready(), "not synced yet, or stopping: see the log\n")
    };
    let metrics = async move |State(telemetry): State<Arc<Telemetry>>| {
        let of_engine = engine_metrics().await;
        let mut text = String::new();
        (of_engine.iter().chain([&scrape::registry(&telemetry)]))
            .try_for_each(|registry| encode_registry(&mut text, registry))
            .and_then(|()| encode_eof(&mut text))
            .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        Ok::<_, StatusCode>(([(CONTENT_TYPE, OPEN_METRICS)], text))
    };
    let router = Router::new()
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .with_state(telemetry);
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
