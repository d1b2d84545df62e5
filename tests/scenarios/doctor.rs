//! `dns-agent doctor`, before an install and beside an agent.

use aya::programs::LinkOrder;
use reflex_lab::{
    agent::{self, Outcome},
    api,
    backend::black_hole,
    cluster::Cluster,
    objects,
};
use serde_json::{Value, json};

use crate::{dataplanes::attach_firewall, looking::assert_says};

const STOCK: &str = include_str!("../../dns-agent/tests/fixtures/corefile/kubeadm.Corefile");

#[test]
fn it_passes_a_sound_node_and_names_each_flaw_with_its_fix() {
    let cluster = Cluster::start("");
    let node = &cluster.node;
    let api = &cluster.api;
    let corefile = |text: &str| {
        api.apply(&objects::config_map("kube-system/coredns", json!({"Corefile": text})))
    };
    let doctor = |flags: &str| agent::look(node, &format!("doctor {}", cluster.flags(flags)));
    corefile(STOCK);
    node.write("etc/resolv.conf", "nameserver 192.0.2.1\n");
    assert_says(
        &doctor("").succeeded(),
        &["none is running", "1 for pods, 1 for other hosts", "Problems: 0. Warnings: 0."],
    );
    assert!(!node.root.join("state").exists() && !node.run("ip -details link").contains("xdp"));
    let agent = cluster.agent("");
    assert_says(&doctor("").succeeded(), &["running and ready", "Problems: 0. Warnings: 0."]);

    let _firewall = attach_firewall(node, &cluster.pod, LinkOrder::last);
    black_hole(&cluster.backends[0], true);
    corefile(&STOCK.replace("errors", "mystery"));
    node.write("etc/resolv.conf", "nameserver 127.0.0.53\n");
    let silent = format!("do not reply: {}", cluster.backends[0].port(53));
    let shared = format!("attached to {}.", cluster.pod.veth);
    assert_says(
        &doctor("--upstream 10.96.0.10").succeeded(),
        &[
            &silent,
            &shared,
            "Corefile line 2: \"mystery\"",
            "names 127.0.0.53",
            "10.96.0.10:53 is cluster DNS itself",
        ],
    );
    drop(agent);
    api.apply(&objects::network_policy(
        "deny",
        json!({"podSelector": {}, "policyTypes": ["Egress"]}),
    ));
    let report: Value = serde_json::from_str(&doctor("--json").succeeded()).unwrap();
    assert_says(&report.to_string(), &["shop/client: no NetworkPolicy plainly lets it"]);
    for finding in report["findings"].as_array().unwrap() {
        assert_eq!(
            finding["level"] == "ok",
            finding["fix"].as_str().is_none_or(str::is_empty),
            "{finding}"
        );
    }
    assert_says(&doctor("--node-name other").succeeded(), &["Check --node-name"]);
    assert_says(&doctor("--dns-service shop/none").failed(), &["Name it with --dns-service"]);

    let mut unprivileged = node.command("setpriv");
    unprivileged
        .args(["--bounding-set=-all", &agent::program(), "doctor"])
        .args(cluster.flags("").split_whitespace());
    assert_says(
        &Outcome::of(&mut unprivileged).failed(),
        &["lacks CAP_BPF", "to fix: Run it as root", "accepts the credentials"],
    );
    api.withhold("services");
    assert_says(
        &doctor("").failed(),
        &["may not list and watch services, so it never turns ready"],
    );
    let closed = api::url(cluster.pod.address);
    assert_says(
        &doctor(&format!("--api-server {closed}")).failed(),
        &["does not work", "--api-server"],
    );
}
