//! `/healthz`, `/readyz` and `/metrics`.

use std::{io, sync::Arc};

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::net::TcpListener;

use super::Vitals;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

fn verdict(is_good: bool, otherwise: &'static str) -> (StatusCode, &'static str) {
    if is_good { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, otherwise) }
}

pub async fn serve(
    listener: TcpListener,
    vitals: Arc<Vitals>,
    registry: Registry,
) -> io::Result<()> {
    let (for_health, registry) = (vitals.clone(), Arc::new(registry));
    let health = async move || verdict(for_health.is_healthy(), "the resolver has stalled\n");
    let readiness =
        async move || verdict(vitals.is_ready(), "not synced yet, or stopping: see the log\n");
    let metrics = async move || {
        let mut text = String::new();
        encode(&mut text, &registry).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        Ok::<_, StatusCode>(([(CONTENT_TYPE, OPEN_METRICS)], text))
    };
    let routes = Router::new()
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics));
    axum::serve(listener, routes).await
}
