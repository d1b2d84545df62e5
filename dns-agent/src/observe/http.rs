//! `/healthz`, `/readyz` and `/metrics`.

use std::{io, sync::Arc};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus_client::{
    encoding::text::{encode_eof, encode_registry},
    registry::Registry,
};
use tokio::net::TcpListener;

use super::{scrape, telemetry::Telemetry};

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
    axum::serve(listener, router).await
}
