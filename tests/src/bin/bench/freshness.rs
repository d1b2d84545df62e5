//! How soon a name follows its Service.

use std::{thread, time::Instant};

use reflex_lab::{
    client::{Client, in_shop},
    cluster::Cluster,
    eventually, objects,
    outages::Report,
};
use serde_json::json;

use crate::meter::summary;

pub fn run() -> Report {
    let cluster = Cluster::start("cache 30");
    let agent = cluster.agent("");
    let plain = cluster.node.pod();
    let mut report = Report::default();
    for (who, pod, first, count) in
        [("Reflex", &cluster.pod, 0, 50), ("CoreDNS with `cache 30`", &plain, 100, 3)]
    {
        let client = Client::new(pod);
        let follow = |number| {
            let name = format!("new-{number}");
            let address = format!("10.96.9.{}", number + 1);
            let service = objects::service(&name, &[&address]);
            let name = in_shop(&name);
            let time = |change: &(dyn Fn() + Sync), gist: &str| {
                assert_ne!(client.lookup(&name), gist);
                let started = Instant::now();
                thread::scope(|scope| {
                    scope.spawn(change);
                    eventually("the name follows", || client.lookup(&name) == gist);
                    started.elapsed()
                })
            };
            (
                time(&|| cluster.api.apply(&service), &address),
                time(&|| cluster.api.delete(&service), "NXDOMAIN"),
            )
        };
        let (created, deleted) = (first..first + count).map(follow).unzip();
        report.0.push((format!("{who}, a Service is created"), summary(created)));
        report.0.push((format!("{who}, it is deleted"), summary(deleted)));
    }
    let client = Client::new(&cluster.pod);
    let is_taken = || {
        let before = agent.queries(&["answer"]);
        client.lookup(&in_shop("web"));
        agent.queries(&["answer"]) > before
    };
    let deny =
        objects::network_policy("deny", json!({"podSelector": {}, "policyTypes": ["Egress"]}));
    let off = objects::config_map("kube-system/reflex", json!({"mode": "off"}));
    for (what, object) in
        [("Reflex, a policy cuts the pod off", deny), ("Reflex, the mode is set to off", off)]
    {
        let step_aside = |_| {
            let started = Instant::now();
            cluster.api.apply(&object);
            eventually("the pod passes", || !is_taken());
            let took = started.elapsed();
            cluster.api.delete(&object);
            eventually("it is served again", is_taken);
            took
        };
        report.0.push((what.to_owned(), summary((0..10).map(step_aside).collect())));
    }
    report
}
