//! The metrics of the engine's state. The engine reads them at each scrape, so they are never behind.

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};
use reflex_core::{
    forwarder::{Health, Pool},
    resolver::AuditCounts,
    routes::{Freshness, RouteTable},
};
use strum::VariantArray;
use tokio::time::timeout;

use super::inspector::Inspector;
use crate::{
    engine::EngineView,
    observe::{Label, PREFIX, labelled_gauges},
};

/// This is well within the ten seconds that Prometheus waits, so a stalled engine does not cost the
/// scrape its other metrics.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(3);

type ServerLabels = [(&'static str, String); 2];

pub async fn engine_metrics(inspector: Arc<Inspector>) -> Option<Registry> {
    timeout(SCRAPE_TIMEOUT, inspector.read_engine(registry)).await.ok()?.ok()
}

fn registry(EngineView { resolver, records, shortcuts }: EngineView) -> Registry {
    let mut registry = Registry::with_prefix(PREFIX);
    let waiting = ConstGauge::new(resolver.waiting() as i64);
    registry.register("resolver_waiting", "Queries that the agent holds", waiting);
    register_servers(resolver.pools(), &mut registry);
    register_outside_domains(resolver.pools(), &mut registry);
    register_zone(resolver.routes(), &mut registry);
    register_audits(resolver.audit_counts(), &mut registry);
    let searches = Family::<Label, Counter>::default();
    for (result, count) in [("taken", shortcuts.taken), ("declined", shortcuts.declined)] {
        searches.get_or_create(&[("result", result)]).inc_by(count);
    }
    let help = "First queries of a search that the agent has dealt with, by result";
    registry.register("search_shortcuts", help, searches);

    let count = ConstGauge::new(records.record_count() as i64);
    registry.register("kernel_records", "Replies that the kernel holds", count);
    let entries = labelled_gauges("map", records.usage().map(|usage| (usage.map, usage.entries)));
    registry.register("map_entries", "Entries in a map", entries);
    let capacity = labelled_gauges("map", records.usage().map(|usage| (usage.map, usage.capacity)));
    registry.register("map_capacity", "The most entries that a map takes", capacity);
    registry
}

fn register_servers(pools: &[Pool], registry: &mut Registry) {
    let up = Family::<ServerLabels, Gauge>::default();
    let round_trip = Family::<ServerLabels, Gauge<f64, AtomicU64>>::default();
    let down = Family::<[(&'static str, String); 1], Gauge>::default();
    // Under `onlyDns`, cluster DNS has no servers and is not missed.
    for pool in pools.iter().filter(|pool| !pool.members().is_empty()) {
        let is_down = pool.has_no_working_server(Instant::now());
        down.get_or_create(&[("pool", pool.route().label())]).set(is_down.into());
        for member in pool.members() {
            let labels = [("pool", pool.route().label()), ("server", member.server.to_string())];
            up.get_or_create(&labels).set((member.health == Health::Up).into());
            if let Some(rtt) = member.smoothed_rtt() {
                round_trip.get_or_create(&labels).set(rtt.as_secs_f64());
            }
        }
    }
    registry.register("backend_up", "Whether a server is in good health", up);
    registry.register("backend_rtt_seconds", "A server's smoothed round-trip time", round_trip);
    registry.register("pool_down", "Whether every server of a pool is down or looping", down);
}

fn register_outside_domains(pools: &[Pool], registry: &mut Registry) {
    let counts = Vec::from_iter(pools.iter().map(|pool| pool.outside_domains(Instant::now())));
    let results = [
        ("answered", counts.iter().map(|counts| counts.answered).sum()),
        ("failed", counts.iter().map(|counts| counts.failed).sum()),
    ];
    let help = "Outside domains that were asked about in the last 2 minutes, by the latest result";
    registry.register("outside_domains", help, labelled_gauges("result", results));
}

fn register_zone(routes: &RouteTable, registry: &mut Registry) {
    let states = Freshness::VARIANTS
        .iter()
        .map(|&state| (state.label(), (state == routes.freshness()).into()));
    let help = "Which state the cluster zone is in";
    registry.register("zone_state", help, labelled_gauges("state", states));
    let deferred = ConstGauge::new(i64::from(routes.rules().deferral.is_some()));
    let help = "Whether the Corefile sends every name to cluster DNS";
    registry.register("zone_deferred", help, deferred);
    let help = "Whether the audit has found that cluster DNS disagrees";
    registry.register("zone_disputed", help, ConstGauge::new(i64::from(routes.is_disputed())));
}

fn register_audits(counts: AuditCounts, registry: &mut Registry) {
    let audits = Family::<Label, Counter>::default();
    for (result, count) in [("agrees", counts.agreed), ("differs", counts.differed)] {
        audits.get_or_create(&[("result", result)]).inc_by(count);
    }
    registry.register("audits", "Answers that were compared with a backend's, by result", audits);
}
