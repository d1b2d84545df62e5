//! Clients other than a pod that asks over UDP.

use super::faults::Repair;
use crate::{
    cluster::{CLIENT, Cluster, OPTED_OUT, PERMIT, is_right},
    wait::wait_at_most,
    workloads::{self, TIMEOUT_SECONDS, WEB},
};

const HOST_POD: &str = "on-host";
/// What goes before `lookups` for each transport.
const UDP: &str = "";
const TCP: &str = "RES_OPTIONS=use-vc";

/// Whether each name resolves as it should. Over TCP glibc has no timeout, so it is given one.
fn resolves(cluster: &Cluster, pod: &str, transport: &str, names: &[&str]) -> bool {
    let limit = TIMEOUT_SECONDS * (1 + names.len() as u64);
    let script =
        format!("echo {} | {transport} busybox timeout {limit} lookups; true", names.join(" "));
    let output = cluster.api.exec(pod, &script);
    let lookups = output.lines().filter(|line| names.iter().any(|name| line.starts_with(name)));
    lookups.filter(|line| is_right(line)).count() == names.len()
}

/// Looks up a Service and a new outside name.
fn resolves_both(cluster: &Cluster, pod: &str, transport: &str) -> bool {
    resolves(cluster, pod, transport, &[WEB, &cluster.new_outside_name()])
}

fn tcp_queries(cluster: &Cluster) -> u64 {
    cluster.metric("resolver_queries_total", &["tcp"])
}

pub fn a_pod_asks_over_tcp(cluster: &Cluster) {
    cluster.install("");
    let takes_ordinary_path = |pod| {
        let address = cluster.await_pod(pod);
        cluster.forget_ordinary_queries();
        assert!(resolves_both(cluster, pod, TCP), "a lookup over TCP failed in {pod}");
        cluster.took_ordinary_path(&address)
    };
    assert!(takes_ordinary_path(OPTED_OUT), "netfilter saw no connection of {OPTED_OUT}");
    wait_at_most(PERMIT, "the pod is served over TCP", || {
        let before = tcp_queries(cluster);
        !takes_ordinary_path(CLIENT) && tcp_queries(cluster) > before
    });
}

/// The agent reads the file that the kubelet wrote, through the processes that the runtime started.
pub fn a_pod_is_annotated_for_the_search_shortcut(cluster: &Cluster) {
    cluster.install("");
    await_search_shortcut(cluster);
}

pub fn await_search_shortcut(cluster: &Cluster) {
    let annotate =
        |change| format!("kubectl annotate pod/{CLIENT} reflex.dns/search-shortcut{change}");
    cluster.api.run(&annotate("=true"));
    wait_at_most(PERMIT, "a lookup takes the shortcut", || {
        let name = cluster.new_outside_name();
        assert!(resolves(cluster, CLIENT, UDP, &[name.trim_end_matches('.')]), "a lookup failed");
        cluster.metric("search_shortcuts_total", &["taken"]) > 0
    });
    cluster.api.run(&annotate("-"));
}

/// The node's own queries cross netfilter before the hook. So what shows that they are served,
/// beside the agent's counters, is that they are answered while no backend runs.
pub fn a_host_network_pod_asks(cluster: &Cluster) {
    cluster.install("");
    let mut spec = workloads::idle_spec();
    spec["hostNetwork"] = true.into();
    spec["dnsPolicy"] = "ClusterFirstWithHostNet".into();
    cluster.api.apply(&[workloads::pod(HOST_POD, spec)]);
    cluster.await_pod(HOST_POD);
    assert_node_is_served(cluster);

    let thaw = Repair(cluster, "kill -CONT $(pidof coredns)");
    cluster.node.run("kill -STOP $(pidof coredns)");
    assert!(resolves(cluster, HOST_POD, UDP, &[WEB]), "a lookup needed a backend");
    assert!(resolves(cluster, HOST_POD, TCP, &[WEB]), "a lookup over TCP needed a backend");
    assert_eq!(cluster.lookup(OPTED_OUT, WEB), "", "the ordinary path still works");
    drop(thaw);
    cluster.await_ordinary_path();
    cluster.api.run(&format!("kubectl delete pod/{HOST_POD} --timeout=5m"));
}

#[track_caller]
fn assert_node_is_served(cluster: &Cluster) {
    let hits = || cluster.metric("queries_total", &["node", "answer"]);
    wait_at_most(PERMIT, "the node's hook answers", || {
        let before = hits();
        assert!(resolves_both(cluster, HOST_POD, UDP), "a lookup failed on the node");
        hits() > before
    });
    wait_at_most(PERMIT, "the node is served over TCP", || {
        let before = tcp_queries(cluster);
        assert!(resolves_both(cluster, HOST_POD, TCP), "a lookup over TCP failed on the node");
        tcp_queries(cluster) > before
    });
}
