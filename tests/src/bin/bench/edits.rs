//! What one edit costs the agent, on a quiet node and on a crowded one.

use std::{
    net::{IpAddr, Ipv4Addr},
    thread,
    time::Instant,
};

use reflex_lab::{agent::Agent, cluster::Cluster, millis, node, objects, outages::report::Report};
use serde_json::{Value, json};

/// Pods of the node, policies in their namespace, and slices of one Service.
const SIZES: [(u32, u32, u32); 2] = [(10, 10, 1), (1100, 1000, 50)];
const ENDPOINTS_PER_SLICE: u32 = 100;
const EDITS: u32 = 100;

/// Builds an object from its number and its revision.
type Builder = fn(u32, u32) -> Value;

fn address(number: u32) -> IpAddr {
    Ipv4Addr::from(0x0a80_0001 + number).into()
}

fn pod(number: u32, revision: u32) -> Value {
    let labels = json!({"app": format!("a{number}"), "revision": revision.to_string()});
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": "shop", "name": format!("p{number}"), "labels": labels},
        "spec": {"nodeName": node::NAME, "containers": [{"name": "main", "image": "none"}]},
        "status": {"phase": "Running", "podIP": address(number), "podIPs": [{"ip": address(number)}]},
    })
}

/// Every other revision cuts its pod off from DNS.
fn policy(number: u32, revision: u32) -> Value {
    let selector = json!({"matchLabels": {"app": format!("a{number}")}});
    let rule = json!({"ports": [{"protocol": "UDP", "port": 53 + revision % 2}]});
    let spec = json!({"podSelector": selector, "policyTypes": ["Egress"], "egress": [rule]});
    objects::network_policy(&format!("p{number}"), spec)
}

fn slice(number: u32, revision: u32) -> Value {
    let first = (number + 100 * (revision + 1)) * ENDPOINTS_PER_SLICE;
    let endpoints = Vec::from_iter((0..ENDPOINTS_PER_SLICE).map(|own| ("", address(first + own))));
    let mut slice = objects::slice("large", &endpoints);
    slice["metadata"]["name"] = json!(format!("large-{number}"));
    slice
}

/// The edits are far enough apart that the agent cannot merge them.
fn cpu_per_edit(cluster: &Cluster, agent: &Agent, object: Builder) -> String {
    let before = agent.cpu_time();
    for revision in 1..=EDITS {
        cluster.api.apply(&object(0, revision));
        thread::sleep(millis(50));
    }
    format!("{:.1?} of CPU", (agent.cpu_time() - before) / EDITS)
}

pub fn run() -> Report {
    let mut report = Report::default();
    for (pods, policies, slices) in SIZES {
        let cluster = Cluster::start("");
        let kinds: [(&str, u32, Builder); 3] =
            [("pods", pods, pod), ("policies", policies, policy), ("slices", slices, slice)];
        cluster.api.apply(&objects::headless("large"));
        for (_, count, object) in kinds {
            cluster.api.apply_all(&Vec::from_iter((0..count).map(|number| object(number, 0))));
        }
        let agent = cluster.start_agent("");
        thread::sleep(millis(2000));
        for (kind, count, object) in kinds {
            report
                .0
                .push((format!("one of {count} {kind}"), cpu_per_edit(&cluster, &agent, object)));
        }
        cluster.api.apply_all(&Vec::from_iter((0..pods).map(|number| pod(number, EDITS + 1))));
        let signalled_at = Instant::now();
        agent.terminate();
        let what = format!("SIGTERM, just after all {pods} pods were edited");
        report.0.push((what, format!("{:.0?}", signalled_at.elapsed())));
    }
    report
}
