//! The metrics that the agent keeps. No label ever holds a name from the wire or a pod's identity.

use std::sync::atomic::AtomicU64;

use dns_common::wire::flag::RCODE;
use hickory_proto::op::ResponseCode;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram, info::Info},
    registry::Registry,
};

use super::Scraped;
use crate::{resolver::Source, wire::text};

pub type Label = [(&'static str, &'static str); 1];
type ServerLabels = [(&'static str, String); 2];

/// From the agent's own cache to a client's timeout.
const MISS_BUCKETS: [f64; 12] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0];

#[derive(Clone)]
pub struct Metrics {
    replies: Family<Label, Counter>,
    rcodes: Family<Label, Counter>,
    /// The same counters, by `Source` and by code, without a lookup for each reply.
    pub by_source: [Counter; Source::ALL.len()],
    pub by_rcode: [Counter; RCODE as usize + 1],
    pub miss_duration: Histogram,
    pub attempts: Family<Label, Counter>,
    pub audits: Family<Label, Counter>,
    pub backend_up: Family<ServerLabels, Gauge>,
    pub backend_rtt: Family<ServerLabels, Gauge<f64, AtomicU64>>,
    pub zone_state: Family<Label, Gauge>,
    pub mode: Family<Label, Gauge>,
    pub passed_pods: Family<Label, Gauge>,
    pub map_entries: Family<Label, Gauge>,
    pub map_capacity: Family<Label, Gauge>,
    pub node_pods: Gauge,
    pub deferred: Gauge,
    pub disputed: Gauge,
    pub records: Gauge,
    pub waiting: Gauge,
}

impl Default for Metrics {
    fn default() -> Self {
        let [replies, rcodes]: [Family<Label, Counter>; 2] = Default::default();
        let rcode = |code| text::rcode(ResponseCode::from_low(code as u8));
        Self {
            by_source: Source::ALL.map(|it| replies.get_or_create_owned(&[("source", it.label())])),
            by_rcode: std::array::from_fn(|it| rcodes.get_or_create_owned(&[("rcode", rcode(it))])),
            replies,
            rcodes,
            miss_duration: Histogram::new(MISS_BUCKETS),
            attempts: Family::default(),
            audits: Family::default(),
            backend_up: Family::default(),
            backend_rtt: Family::default(),
            zone_state: Family::default(),
            mode: Family::default(),
            passed_pods: Family::default(),
            map_entries: Family::default(),
            map_capacity: Family::default(),
            node_pods: Gauge::default(),
            deferred: Gauge::default(),
            disputed: Gauge::default(),
            records: Gauge::default(),
            waiting: Gauge::default(),
        }
    }
}

impl Metrics {
    pub fn registry(&self, scraped: Scraped) -> Registry {
        let mut registry = Registry::with_prefix("reflex");
        macro_rules! register {
            ($($field:ident as $name:literal $help:literal,)*) => {
                $(registry.register($name, $help, self.$field.clone());)*
            };
        }
        register! {
            replies as "resolver_replies" "Queries that the agent has dealt with, by source",
            rcodes as "resolver_rcodes" "The agent's replies, by response code",
            miss_duration as "miss_duration_seconds" "How long the agent held a query",
            attempts as "resolver_attempts" "Packets that the agent has sent to servers, by kind",
            waiting as "resolver_waiting" "Queries that the agent holds",
            backend_up as "backend_up" "Whether a server is in good health",
            backend_rtt as "backend_rtt_seconds" "A server's smoothed round-trip time",
            zone_state as "zone_state" "Which state the cluster zone is in",
            deferred as "zone_deferred" "Whether the Corefile sends every name to cluster DNS",
            disputed as "zone_disputed" "Whether the audit has found that cluster DNS disagrees",
            audits as "audits" "Answers that were compared with a backend's, by result",
            mode as "mode" "Which mode is in force",
            node_pods as "node_pods" "Pods of this node that have an address of their own",
            passed_pods as "passed_pods" "Pods that are left to the ordinary path, by reason",
            records as "kernel_records" "Replies that the kernel holds",
            map_entries as "map_entries" "Entries in a map",
            map_capacity as "map_capacity" "The most entries that a map takes",
        }
        let version = Info::new([("version", env!("CARGO_PKG_VERSION"))]);
        registry.register("build", "The agent's version", version);
        registry.register_collector(Box::new(scraped));
        registry
    }
}
