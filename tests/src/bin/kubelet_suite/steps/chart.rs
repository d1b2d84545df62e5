//! Installing, changing and removing the release.

use std::collections::BTreeSet;

use serde_json::json;

use crate::{
    cluster::{CLIENT, Cluster, OPTED_OUT},
    load::without_failed_lookup,
    release::{CHART, PODS, RELEASED_CHART},
    wait::wait_until,
};

const UNPRIVILEGED: &str = "--set privileged=false,seccompProfile.type=RuntimeDefault";
/// `BPF`, `PERFMON`, `NET_RAW` and `NET_ADMIN`, by their numbers.
const FOUR_CAPABILITIES: u64 = 1 << 39 | 1 << 38 | 1 << 13 | 1 << 12;
const SYS_ADMIN_AND_SYS_PTRACE: u64 = 1 << 21 | 1 << 19;

pub fn observe_then_serve(cluster: &Cluster) {
    cluster.install("--set mode=observe");
    cluster.assert_ordinary(CLIENT);
    assert!(cluster.metric("queries_total", &["observed_hit"]) > 0, "no hit was observed");
    assert_eq!(cluster.metric("queries_total", &["answer"]), 0, "answers while observing");

    cluster.roll_out(&format!("upgrade reflex {CHART} --reuse-values --set mode=serve"));
    cluster.await_served(CLIENT);
    assert!(cluster.metric("queries_total", &["answer"]) > 0, "the kernel answered nothing");
    cluster.assert_ordinary(OPTED_OUT);
    assert_eq!(cluster.basis(CLIENT), "permit");
    assert!(cluster.metric("checks_total", &[]) > 0, "no check was counted");
}

pub fn query_log_on_stdout_and_in_a_file(cluster: &Cluster) {
    const FILE: &str = "/var/lib/reflex/queries.log";
    let await_entries = |read: &dyn Fn() -> String| {
        cluster.await_served(CLIENT);
        cluster.assert_ordinary(OPTED_OUT);
        wait_until("the log has both pods' queries", || {
            let log = read();
            [CLIENT, OPTED_OUT].iter().all(|pod| log.contains(&format!("\"pod\":\"shop/{pod}\"")))
        });
    };
    cluster.install("--set flags.query-log=-");
    await_entries(&|| cluster.api.run("kubectl -n kube-system logs ds/reflex --tail 100"));
    cluster
        .roll_out(&format!("upgrade reflex {CHART} --reuse-values --set flags.query-log={FILE}"));
    await_entries(&|| cluster.node.run(&format!("cat {FILE}")));
}

#[track_caller]
fn assert_confined(cluster: &Cluster, capabilities: u64) {
    let status = cluster.node.run("cat /proc/$(pidof dns-agent)/status");
    for line in ["Seccomp:\t2".to_owned(), format!("CapEff:\t{capabilities:016x}")] {
        assert!(status.contains(&line), "the agent lacks {line:?}:\n{status}");
    }
}

pub fn four_capabilities_under_seccomp(cluster: &Cluster) {
    cluster.install(UNPRIVILEGED);
    assert_confined(cluster, FOUR_CAPABILITIES);
    cluster.await_served(CLIENT);
    cluster.agent_command("doctor");
    assert_eq!(cluster.basis(CLIENT), "fallback");
}

pub fn six_capabilities_under_seccomp(cluster: &Cluster) {
    let more = "--set securityContext.capabilities.add={SYS_ADMIN,SYS_PTRACE}";
    cluster.install(&format!("{UNPRIVILEGED} {more}"));
    assert_confined(cluster, FOUR_CAPABILITIES | SYS_ADMIN_AND_SYS_PTRACE);
    cluster.await_served(CLIENT);
    assert_eq!(cluster.basis(CLIENT), "permit");
    super::clients::await_search_shortcut(cluster);
}

/// The last node is an ordinary one, and shows that the controller has seen the others.
pub fn not_scheduled_on_virtual_nodes(cluster: &Cluster) {
    cluster.install("");
    for (name, key, value) in [
        ("fargate", "eks.amazonaws.com/compute-type", "fargate"),
        ("virtual", "type", "virtual-kubelet"),
        ("plain", "type", "plain"),
    ] {
        let labels = json!({"kubernetes.io/os": "linux", "made-up": "true", key: value});
        let metadata = json!({"name": name, "labels": labels});
        cluster.api.apply(&[json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata})]);
    }
    // A made-up node has no room, so its pod names it only in the affinity that the controller adds.
    let nodes_with_a_pod = || {
        let path = "{.items[*].spec.affinity..matchFields[0].values[0]}";
        let names = cluster.api.run(&format!("kubectl get {PODS} -o jsonpath={path}"));
        BTreeSet::from_iter(names.split_whitespace().map(str::to_owned))
    };
    wait_until("the ordinary node has a pod", || nodes_with_a_pod().contains("plain"));
    let nodes = nodes_with_a_pod();
    cluster.api.run("kubectl delete nodes -l made-up");
    cluster.api.run(&format!("kubectl delete {PODS} --field-selector spec.nodeName="));
    assert_eq!(Vec::from_iter(nodes), ["guest", "plain"], "the nodes that have a pod");
}

pub fn upgrade_rollback_and_uninstall_under_load(cluster: &Cluster) {
    cluster.install_chart(RELEASED_CHART, "");
    cluster.await_served(CLIENT);
    assert!(count_loaded_programs(cluster) > 0, "the kernel lists no program of Reflex");
    without_failed_lookup(cluster, || {
        let upgrade = format!("upgrade reflex {CHART} --reuse-values --set image.tag=next");
        for (arguments, tag, basis) in [
            (upgrade.as_str(), ":next", "permit"),
            // The released chart does not mount the pods' namespaces.
            ("rollback reflex", concat!(":", env!("CARGO_PKG_VERSION")), "fallback"),
        ] {
            cluster.roll_out(arguments);
            let image = cluster.agent_pod()["spec"]["containers"][0]["image"].take();
            assert!(image.as_str().unwrap().ends_with(tag), "the agent runs {image}");
            cluster.await_served(CLIENT);
            assert_eq!(cluster.basis(CLIENT), basis, "after `helm {arguments}`");
        }
        cluster.uninstall();
        cluster.assert_ordinary(CLIENT);
    });
    wait_until("no program of Reflex is loaded", || count_loaded_programs(cluster) == 0);
}

/// The kernel lists each loaded program among its symbols.
fn count_loaded_programs(cluster: &Cluster) -> u32 {
    cluster.node.run("grep -c '_reflex_.*bpf]' /proc/kallsyms || true").parse().unwrap()
}
