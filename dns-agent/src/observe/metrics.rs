//! The metrics. No label ever holds a name from the wire or a pod's identity.

use std::fmt;

use dns_common::verdict::{Hook, Outcome};
use prometheus_client::{
    collector::Collector,
    encoding::DescriptorEncoder,
    metrics::{MetricType, counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::kernel::Counters;

type Label = [(&'static str, &'static str); 1];

#[derive(Clone, Default)]
pub struct Metrics {
    pub replies: Family<Label, Counter>,
    pub attempts: Family<Label, Counter>,
    pub backend_up: Family<[(&'static str, String); 2], Gauge>,
    pub zone_state: Family<Label, Gauge>,
    pub hooked: Family<Label, Gauge>,
    pub passed_pods: Family<Label, Gauge>,
    pub disputed: Gauge,
    pub records: Gauge,
    pub waiting: Gauge,
}

impl Metrics {
    pub fn registry(&self, counters: Counters) -> Registry {
        let Self {
            replies,
            attempts,
            backend_up,
            zone_state,
            hooked,
            passed_pods,
            disputed,
            records,
            waiting,
        } = self.clone();
        let mut registry = Registry::with_prefix("reflex");
        registry.register(
            "resolver_replies",
            "Queries that the agent has dealt with, by source",
            replies,
        );
        registry.register(
            "resolver_attempts",
            "Packets that the agent has sent to servers, by kind",
            attempts,
        );
        registry.register("resolver_waiting", "Queries that the agent holds", waiting);
        registry.register("backend_up", "Whether a server is in good health", backend_up);
        registry.register("zone_state", "Which state the cluster zone is in", zone_state);
        registry.register("hooked_interfaces", "Interfaces that are served, by hook", hooked);
        registry.register("kernel_records", "Replies that the kernel holds", records);
        registry.register(
            "passed_pods",
            "Pods that are left to the ordinary path, by reason",
            passed_pods,
        );
        registry.register(
            "zone_disputed",
            "Whether the audit has found that cluster DNS disagrees",
            disputed,
        );
        registry.register_collector(Box::new(Queries(counters)));
        registry
    }
}

/// Read from the kernel at each scrape.
struct Queries(Counters);

impl fmt::Debug for Queries {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Queries")
    }
}

impl Collector for Queries {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut family = encoder.encode_descriptor(
            "queries",
            "DNS queries that the kernel has seen.",
            None,
            MetricType::Counter,
        )?;
        for hook in Hook::ALL {
            for &outcome in Outcome::ALL {
                let count = self.0.get(hook, outcome).map_err(|_| fmt::Error)?;
                let labels = [
                    ("hook", hook.label()),
                    ("verdict", outcome.verdict().label()),
                    ("reason", outcome.reason()),
                ];
                family.encode_family(&labels)?.encode_counter::<Label, _, u64>(&count, None)?;
            }
        }
        Ok(())
    }
}
