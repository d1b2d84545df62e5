//! How soon a name follows its Service.

use std::{thread, time::Instant};

use reflex_lab::{
    client::{Client, shop_fqdn},
    cluster::Cluster,
    eventually, objects,
    outages::report::Report,
};
use serde_json::json;

use crate::meter::summarize_times;

pub fn run() -> Report {
    let cluster = Cluster::start("cache 30");
    let agent = cluster.start_agent("");
    let plain = cluster.node.add_pod();
    let mut report = Report::default();
    for (who, pod, first, count) in
        [("Reflex", &cluster.pod, 0, 50), ("CoreDNS with `cache 30`", &plain, 100, 3)]
    {
        let client = Client::new(pod);
        let follow = |number| {
            let name = format!("new-{number}");
            let address = format!("10.96.9.{}", number + 1);
            let service = objects::service(&name, &[&address]);
            let name = shop_fqdn(&name);
            let time = |change: &(dyn Fn() + Sync), summary: &str| {
                assert_ne!(client.lookup(&name), summary);
                let started = Instant::now();
                thread::scope(|scope| {
                    scope.spawn(change);
                    eventually("the name follows", || client.lookup(&name) == summary);
                    started.elapsed()
                })
            };
            (
                time(&|| cluster.api.apply(&service), &address),
                time(&|| cluster.api.delete(&service), "NXDOMAIN"),
            )
        };
        let (created, deleted) = (first..first + count).map(follow).unzip();
        report.0.push((format!("{who}, a Service is created"), summarize_times(created)));
        report.0.push((format!("{who}, it is deleted"), summarize_times(deleted)));
    }
    let client = Client::new(&cluster.pod);
    let is_taken = || {
        let before = agent.queries(&["answer"]);
        client.lookup(&shop_fqdn("web"));
        agent.queries(&["answer"]) > before
    };
    let deny =
        objects::network_policy("deny", json!({"podSelector": {}, "policyTypes": ["Egress"]}));
    let off = objects::config_map("kube-system/reflex", json!({"mode": "off"}));
    for (what, object) in
        [("Reflex, a policy cuts the pod off", deny), ("Reflex, the mode is set to off", off)]
    {
        let time_bypass = |_| {
            let started = Instant::now();
            cluster.api.apply(&object);
            eventually("the pod passes", || !is_taken());
            let took = started.elapsed();
            cluster.api.delete(&object);
            eventually("it is served again", is_taken);
            took
        };
        report.0.push((what.to_owned(), summarize_times((0..10).map(time_bypass).collect())));
    }
    report
}
