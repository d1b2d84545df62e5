//! `/healthz`, `/readyz` and `/metrics`.

use std::{io, sync::Arc};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus_client::{
    encoding::text::{encode_eof, encode_registry},
    registry::Registry,
};
use tokio::net::TcpListener;

use super::Vitals;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

fn verdict(is_good: bool, otherwise: &'static str) -> (StatusCode, &'static str) {
    if is_good { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, otherwise) }
}

/// `figures` yields the metrics that have to be asked for, if they are to be had.
pub async fn serve<F: Future<Output = Option<Registry>> + Send>(
    listener: TcpListener,
    vitals: Arc<Vitals>,
    registry: Registry,
    figures: impl Fn() -> F + Clone + Send + Sync + 'static,
) -> io::Result<()> {
    let (for_health, registry) = (vitals.clone(), Arc::new(registry));
    let health = async move || verdict(for_health.is_healthy(), "the resolver has stalled\n");
    let readiness =
        async move || verdict(vitals.is_ready(), "not synced yet, or stopping: see the log\n");
    let metrics = async move || {
        let (figures, mut text) = (figures().await, String::new());
        (figures.iter().chain([&*registry]))
            .try_for_each(|registry| encode_registry(&mut text, registry))
            .and_then(|()| encode_eof(&mut text))
            .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        Ok::<_, StatusCode>(([(CONTENT_TYPE, OPEN_METRICS)], text))
    };
    let routes = Router::new()
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics));
    axum::serve(listener, routes).await
}
