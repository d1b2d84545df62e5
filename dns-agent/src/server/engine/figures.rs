//! The metrics that show the engine's state. They are read at each scrape, between two queries, so
//! that they are never behind what the engine does.

use std::sync::atomic::AtomicU64;

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};

use super::Engine;
use crate::{
    cluster::{rules::Reach, zone::State},
    kernel::{Fill, Table},
    observe::{Label, PREFIX},
    resolver::{Authority, Health, Pool},
};

type ServerLabels = [(&'static str, String); 2];

impl Engine {
    pub fn figures(&self) -> Registry {
        let mut registry = Registry::with_prefix(PREFIX);
        let waiting = ConstGauge::new(self.resolver.waiting() as i64);
        registry.register("resolver_waiting", "Queries that the agent holds", waiting);
        backends(self.resolver.pools(), &mut registry);
        zone(self.resolver.authority(), &mut registry);
        audits(self.audit.results, &mut registry);
        maps(&self.table, &mut registry);
        registry
    }
}

fn backends(pools: &[Pool], registry: &mut Registry) {
    let up = Family::<ServerLabels, Gauge>::default();
    let round_trip = Family::<ServerLabels, Gauge<f64, AtomicU64>>::default();
    for pool in pools {
        for member in &pool.members {
            let labels = [("pool", pool.label()), ("server", member.server.to_string())];
            up.get_or_create(&labels).set((member.health == Health::Up).into());
            if let Some(rtt) = member.smoothed_rtt() {
                round_trip.get_or_create(&labels).set(rtt.as_secs_f64());
            }
        }
    }
    registry.register("backend_up", "Whether a server is in good health", up);
    registry.register("backend_rtt_seconds", "A server's smoothed round-trip time", round_trip);
}

fn zone(authority: &Authority, registry: &mut Registry) {
    let states = Family::<Label, Gauge>::default();
    for state in State::ALL {
        states.get_or_create(&[("state", state.label())]).set((state == authority.state).into());
    }
    registry.register("zone_state", "Which state the cluster zone is in", states);
    registry.register(
        "zone_deferred",
        "Whether the Corefile sends every name to cluster DNS",
        ConstGauge::new(i64::from(authority.rules.reach != Reach::Own)),
    );
    registry.register(
        "zone_disputed",
        "Whether the audit has found that cluster DNS disagrees",
        ConstGauge::new(i64::from(authority.is_disputed)),
    );
}

fn audits(results: [u64; 2], registry: &mut Registry) {
    let audits = Family::<Label, Counter>::default();
    for (result, count) in ["agrees", "differs"].into_iter().zip(results) {
        audits.get_or_create(&[("result", result)]).inc_by(count);
    }
    registry.register("audits", "Answers that were compared with a backend's, by result", audits);
}

fn maps(table: &Table, registry: &mut Registry) {
    let [in_use, at_most]: [Family<Label, Gauge>; 2] = Default::default();
    for Fill { map, entries, capacity } in table.fill() {
        in_use.get_or_create(&[("map", map)]).set(entries as i64);
        at_most.get_or_create(&[("map", map)]).set(capacity as i64);
    }
    let records = ConstGauge::new(table.records() as i64);
    registry.register("kernel_records", "Replies that the kernel holds", records);
    registry.register("map_entries", "Entries in a map", in_use);
    registry.register("map_capacity", "The most entries that a map takes", at_most);
}
