//! Gathers the metrics that do not need the engine.

use std::{collections::BTreeMap, fmt, sync::Arc};

use dns_common::verdict::{AnyHook, Outcome, Tally};
use prometheus_client::{
    collector::Collector,
    encoding::DescriptorEncoder,
    metrics::{MetricType, gauge::ConstGauge, info::Info},
    registry::Registry,
};
use reflex_core::{
    desired::{BypassReason, DesiredState, Mode, PodStanding},
    model::Key,
    search_list::NoShortcut,
};
use reflex_kernel::Counters;
use strum::VariantArray;

use super::{
    metrics::{Label, PREFIX, labelled_gauges},
    telemetry::{ShortcutStandings, Telemetry},
};

/// The values are those of this moment, so a registry is made for each scrape.
pub fn registry(telemetry: &Telemetry) -> Registry {
    let mut registry = Registry::with_prefix(PREFIX);
    telemetry.metrics.register(&mut registry);
    telemetry.trial.register(&mut registry);
    telemetry.tracer.log.iter().for_each(|log| log.register(&mut registry));
    telemetry
        .metrics
        .register_transports(telemetry.counters.tally(Tally::PassedSyn), &mut registry);
    let desired = Arc::clone(&telemetry.desired.borrow());
    register_pods(&desired, &telemetry.standings(), &mut registry);
    register_shortcuts(&telemetry.shortcuts.borrow(), &mut registry);
    let help = "Whether the kernel lacks what the agent needs, so that it serves nothing";
    registry.register("unsupported", help, ConstGauge::new(0i64));
    let version = Info::new([("version", env!("CARGO_PKG_VERSION"))]);
    registry.register("build", "The agent's version", version);

    let hooks = telemetry.hooks.borrow();
    let count = |hook| hooks.interfaces.values().filter(|attached| attached.hook == hook).count();
    let hooked =
        labelled_gauges("hook", AnyHook::ALL.iter().map(|&hook| (hook.label(), count(hook))));
    registry.register("hooked_interfaces", "Interfaces that are served, by hook", hooked);

    let ready = ConstGauge::new(f64::from(telemetry.vitals.is_ready()));
    registry.register("ready", "Whether /readyz says 200", ready);
    if let Some(age) = telemetry.vitals.zone_age() {
        let help = "Since an API server last showed that the zone is current";
        registry.register("watch_lag_seconds", help, ConstGauge::new(age.as_secs_f64()));
    }
    registry.register_collector(Box::new(KernelCounts(telemetry.counters.clone())));
    registry
}

fn register_pods(
    desired: &DesiredState,
    pods: &BTreeMap<Key, PodStanding>,
    registry: &mut Registry,
) {
    let modes = Mode::VARIANTS.iter().map(|&mode| (mode.label(), (mode == desired.mode).into()));
    registry.register("mode", "Which mode is in force", labelled_gauges("mode", modes));
    let count = |reason| pods.values().filter(|pod| pod.reason == Some(reason)).count();
    let with_address = ConstGauge::new((pods.len() - count(BypassReason::NoAddress)) as i64);
    let help = "Pods of this node that have an address of their own";
    registry.register("node_pods", help, with_address);
    let passed = BypassReason::COUNTED.map(|reason| (reason.label(), count(reason)));
    let help = "Pods that are left to the ordinary path, by reason";
    registry.register("passed_pods", help, labelled_gauges("reason", passed));
}

fn register_shortcuts(pods: &ShortcutStandings, registry: &mut Registry) {
    let count = |state| pods.values().filter(|it| it.as_ref().err() == state).count();
    let others = NoShortcut::VARIANTS.iter().map(|reason| (reason.into(), count(Some(reason))));
    let states = labelled_gauges("state", [("on", count(None))].into_iter().chain(others));
    let help =
        "Pods for which the search shortcut is turned on, by whether they have it or why not";
    registry.register("search_shortcut_pods", help, states);
}

struct KernelCounts(Counters);

impl fmt::Debug for KernelCounts {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("KernelCounts")
    }
}

impl Collector for KernelCounts {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let help = "DNS queries that the kernel has seen.";
        let mut family = encoder.encode_descriptor("queries", help, None, MetricType::Counter)?;
        for &hook in AnyHook::ALL {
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

        let help = "The kernel's answers, by response code.";
        let mut family =
            encoder.encode_descriptor("kernel_rcodes", help, None, MetricType::Counter)?;
        for (rcode, tally) in [("NOERROR", Tally::Affirmed), ("NXDOMAIN", Tally::Denied)] {
            let count = self.0.tally(tally);
            family
                .encode_family(&[("rcode", rcode)])?
                .encode_counter::<Label, _, u64>(&count, None)?;
        }
        Ok(())
    }
}
