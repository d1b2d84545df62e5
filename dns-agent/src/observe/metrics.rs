//! The metrics that the agent keeps. No label ever holds a name from the wire or a pod's identity.

use dns_common::wire::flag::RCODE;
use hickory_proto::op::ResponseCode;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram, info::Info},
    registry::Registry,
};

use super::Scraped;
use crate::{resolver::Source, wire::text};

pub type Label = [(&'static str, &'static str); 1];

pub const PREFIX: &str = "reflex";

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
    pub mode: Family<Label, Gauge>,
    pub passed_pods: Family<Label, Gauge>,
    pub node_pods: Gauge,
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
            mode: Family::default(),
            passed_pods: Family::default(),
            node_pods: Gauge::default(),
        }
    }
}

impl Metrics {
    pub fn registry(&self, scraped: Scraped) -> Registry {
        let mut registry = Registry::with_prefix(PREFIX);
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
            mode as "mode" "Which mode is in force",
            node_pods as "node_pods" "Pods of this node that have an address of their own",
            passed_pods as "passed_pods" "Pods that are left to the ordinary path, by reason",
        }
        let version = Info::new([("version", env!("CARGO_PKG_VERSION"))]);
        registry.register("build", "The agent's version", version);
        registry.register_collector(Box::new(scraped));
        registry
    }
}
