//! `dns-agent doctor`, before an install and beside an agent.

use std::{path::Path, time::Duration};

use aya::programs::LinkOrder;
use nix::sys::signal::Signal;
use reflex_lab::{
    agent::{self, CommandOutput},
    api,
    api_front::{Action, ApiFront},
    backend::set_black_hole,
    cluster::{Cluster, ManifestCluster},
    eventually,
    node::GATEWAY,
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

#[test]
fn no_endpoint_is_a_problem_and_observing_or_being_the_only_dns_is_not() {
    let cluster = ManifestCluster::default();
    let node = &cluster.node;
    node.write("etc/resolv.conf", "nameserver 192.0.2.1\n");
    let doctor =
        |flags: &str| agent::run_command(node, &format!("doctor {}", cluster.agent_flags(flags)));
    cluster.write_manifest("corefile", &[objects::corefile(STOCK)]);
    assert_contains(
        &doctor("--mode observe").expect_success(),
        &["ok mode --mode sets it to observe", "Problems: 0. Warnings: 0."],
    );

    let mut dns = objects::dns_service(&cluster.backends.each_ref(), 53);
    cluster.write_manifest("dns", &dns[..1]);
    assert_contains(
        &doctor("").expect_failure(),
        &["PROBLEM cluster DNS kube-system/kube-dns has no ready endpoint"],
    );

    dns[1]["endpoints"][0]["addresses"][0] = GATEWAY.to_string().into();
    cluster.write_manifest("dns", &dns);
    cluster.write_manifest("corefile", &[]);
    let flags = format!("--listen 0.0.0.0:53 --upstream {}", node.add_pod().address);
    let _agent = cluster.start_agent(&flags);
    assert_contains(&doctor(&flags).expect_success(), &["ok Corefile none is needed"]);
}

#[test]
fn it_warns_that_the_logs_of_coredns_miss_queries() {
    let cluster = ManifestCluster::default();
    let doctor = |flags: &str| {
        let words = format!("doctor {}", cluster.agent_flags(flags));
        agent::run_command(&cluster.node, &words).expect_success()
    };
    cluster.write_manifest("corefile", &[objects::corefile(&STOCK.replace("errors", "log"))]);
    assert_contains(&doctor(""), &["WARNING query log", "line 2: log", "Set --query-log"]);
    assert_contains(&doctor("--query-log -"), &["ok query log --query-log has the queries"]);
    assert_contains(&doctor("--mode observe"), &["WARNING query log", "once Reflex serves"]);
}

#[test]
fn it_goes_on_after_a_frozen_agent_a_slow_list_and_a_stuck_credential_plugin() {
    let cluster = Cluster::start("");
    let node = &cluster.node;
    cluster.api.apply(&objects::corefile(STOCK));
    let agent = cluster.start_agent("");
    agent.signal(Signal::SIGSTOP);
    let server = cluster.api.address();
    let front = ApiFront::start(node, node, move |request| match &request.path {
        path if path.contains("/networkpolicies") => {
            Action::ForwardAfter(Duration::from_secs(60), server)
        }
        _ => Action::Forward(server),
    });
    let doctor = |kubeconfig: &Path, limit: &str| {
        let words = format!("doctor --timeout {limit} --kubeconfig {}", kubeconfig.display());
        agent::run_command(node, &words).expect_failure()
    };
    // On a busy machine other lists may be late too.
    let mut report = String::new();
    eventually("only the policies are late", || {
        report = doctor(&front.kubeconfig, "4s");
        report.contains("timed out while listing networkpolicies\n") && report.contains("be hooked")
    });
    assert_contains(
        &report,
        &[
            "WARNING agent timed out after 4s",
            "endpoints of kube-system/kube-dns",
            "ok Corefile",
            "could not be read: policies, pods",
            "loops",
        ],
    );

    let plugin = json!({
        "apiVersion": "client.authentication.k8s.io/v1", "command": "sleep", "args": ["5"],
    });
    let stuck = json!({
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "clusters": [{"name": "lab", "cluster": {"server": api::url(server)}}],
        "users": [{"name": "lab", "user": {"exec": plugin}}],
    });
    assert_contains(
        &doctor(&node.write("stuck", stuck.to_string()), "1s"),
        &["PROBLEM API timed out after 1s", "WARNING skipped", "loops"],
    );
}
