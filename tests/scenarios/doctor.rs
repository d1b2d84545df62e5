//! `dns-agent doctor`, before an install and beside an agent.

use aya::programs::LinkOrder;
use reflex_lab::{
    agent::{self, CommandOutput},
    api,
    backend::set_black_hole,
    cluster::Cluster,
    objects,
};
use serde_json::{Value, json};

use crate::{checks::assert_contains, dataplanes::attach_firewall};

const STOCK: &str = include_str!("../../dns-agent/core/tests/fixtures/corefile/kubeadm.Corefile");

#[test]
fn it_passes_a_sound_node_and_names_each_flaw_with_its_fix() {
    let cluster = Cluster::start("");
    let node = &cluster.node;
    let api = &cluster.api;
    let corefile = |text: &str| {
        api.apply(&objects::config_map("kube-system/coredns", json!({"Corefile": text})))
    };
    let doctor =
        |flags: &str| agent::run_command(node, &format!("doctor {}", cluster.agent_flags(flags)));
    corefile(STOCK);
    node.write("etc/resolv.conf", "nameserver 192.0.2.1\n");
    assert_contains(
        &doctor("").expect_success(),
        &["none is running", "1 for pods, 1 for other hosts", "Problems: 0. Warnings: 0."],
    );
    assert!(!node.root.join("state").exists() && !node.run("ip -details link").contains("xdp"));
    let agent = cluster.start_agent("");
    assert_contains(
        &doctor("").expect_success(),
        &["running and ready", "Problems: 0. Warnings: 0."],
    );

    let _firewall = attach_firewall(node, &cluster.pod, LinkOrder::last);
    set_black_hole(&cluster.backends[0], true);
    corefile(&STOCK.replace("errors", "mystery"));
    node.write("etc/resolv.conf", "nameserver 127.0.0.53\n");
    let silent = format!("do not reply: {}", cluster.backends[0].port(53));
    let shared = format!("attached to {}.", cluster.pod.veth);
    assert_contains(
        &doctor("--upstream 10.96.0.10").expect_success(),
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
    let report: Value = serde_json::from_str(&doctor("--json").expect_success()).unwrap();
    assert_contains(&report.to_string(), &["shop/client: no NetworkPolicy plainly lets it"]);
    for finding in report["findings"].as_array().unwrap() {
        assert_eq!(
            finding["level"] == "ok",
            finding["fix"].as_str().is_none_or(str::is_empty),
            "{finding}"
        );
    }
    assert_contains(&doctor("--node-name other").expect_success(), &["Check --node-name"]);
    assert_contains(
        &doctor("--dns-service shop/none").expect_failure(),
        &["Name it with --dns-service"],
    );

    let mut unprivileged = node.command("setpriv");
    unprivileged
        .args(["--bounding-set=-all", &agent::program(), "doctor"])
        .args(cluster.agent_flags("").split_whitespace());
    assert_contains(
        &CommandOutput::capture(&mut unprivileged).expect_failure(),
        &["lacks CAP_BPF", "to fix: Run it as root", "accepts the credentials"],
    );
    api.revoke_permission("services");
    assert_contains(
        &doctor("").expect_failure(),
        &["may not list and watch services, so it never turns ready"],
    );
    let closed = api::url(cluster.pod.address);
    assert_contains(
        &doctor(&format!("--api-server {closed}")).expect_failure(),
        &["does not work", "--api-server"],
    );
}
