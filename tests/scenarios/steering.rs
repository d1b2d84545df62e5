//! Queries that the kernel sends on to a backend under the pod's own address.

use std::{io::ErrorKind, time::Instant};

use hickory_proto::rr::RecordType::A;
use nix::sys::signal::Signal;
use reflex_lab::{
    agent::Agent,
    backend::{Fault, FaultInjector, set_black_hole},
    client::{Client, query, shop_fqdn},
    cluster::{Cluster, ManifestCluster},
    eventually, millis,
    node::{DNS, DNS6},
    objects,
    stub::{Libc, StubResolver},
};
use serde_json::json;

use crate::checks::assert_resolves;

#[test]
fn coredns_sees_the_pod_and_a_silent_backend_leaves_the_list() {
    let cluster = Cluster::start("log");
    let agent = cluster.start_agent("--misses steer");
    let client = Client::new(&cluster.pod);
    (0..40).for_each(|number| assert_resolves(&client, &format!("n{number}.example")));
    assert_eq!((agent.queries(&["steer", "miss"]), agent.queries(&["punt"])), (40, 0));
    cluster
        .coredns
        .iter()
        .for_each(|server| server.await_log(&format!("[INFO] {}:", cluster.pod.address)));

    set_black_hole(&cluster.backends[0], true);
    let impatient = Client::new(&cluster.pod).with_timeout(millis(50));
    eventually("the backend is found out", || {
        impatient.lookup("any.example");
        agent.metric("backend_up", &[&cluster.backends[0].port(53).to_string()]) == 0
    });
    (0..40).for_each(|number| assert_resolves(&client, &format!("n{number}.later.example")));
    set_black_hole(&cluster.backends[0], false);
    eventually("it gets queries again", || {
        assert_resolves(&client, "again.example");
        cluster.coredns[0].log().lines().any(|line| line.contains("again.example"))
    });
}

#[test]
fn an_overloaded_backend_keeps_its_share_while_it_replies_to_pods() {
    let cluster = Cluster::start("log");
    let agent = cluster.start_agent("--misses steer");
    let client = Client::new(&cluster.pod).with_timeout(millis(60));
    let address = cluster.backends[0].port(53).to_string();
    cluster.coredns[0].signal(Signal::SIGSTOP);
    eventually("its first silence", || {
        client.lookup("any.example");
        agent.log().contains(&format!("{address} is slow"))
    });
    cluster.coredns[0].signal(Signal::SIGCONT);
    agent.await_log(&format!("{address} is up"));

    // Its queue loses every probe, and every other query.
    let rules = format!(
        "udp dport 53 ip saddr != {} counter drop\nudp dport 53 numgen inc mod 2 0 drop",
        cluster.pod.address
    );
    let chain = format!("chain input {{\ntype filter hook input priority 0\n{rules}\n}}");
    cluster.backends[0].nft("full", &chain);
    for number in 0..160 {
        client.lookup(&format!("n{number}.busy.example"));
    }
    assert!(!cluster.backends[0].run("nft list table inet full").contains("packets 0 "));
    let answered = cluster.coredns[0].log().matches(".busy.example").count();
    assert!(answered >= 20, "it has answered {answered}, where 40 are its share");
}

#[test]
fn with_the_agent_frozen_a_retry_reaches_the_other_backend() {
    let cluster = ManifestCluster::default();
    let glibc = StubResolver::build(Libc::Glibc);
    set_black_hole(&cluster.backends[0], true);
    assert!(glibc.measure_lookups(&cluster.pod, 100, millis(2)).failed > 20);
    let agent = cluster.start_agent("");
    agent.signal(Signal::SIGSTOP);
    let client = Client::new(&cluster.pod).with_timeout(millis(100));
    // Only a backend denies `web`.
    eventually("the lease lapses", || client.lookup(&shop_fqdn("web")) == "NXDOMAIN");
    assert_eq!(glibc.measure_lookups(&cluster.pod, 100, millis(2)).failed, 0);
    agent.signal(Signal::SIGCONT);
    assert!(agent.queries(&["steer", "lease_lapsed"]) >= 200);
    agent.await_log("the lease lapsed");
}

#[test]
fn the_flow_of_an_unanswered_query_is_kept_for_ten_seconds_and_then_removed() {
    let cluster = ManifestCluster::default();
    let agent = cluster.start_agent("--misses steer");
    let bpftool = |command, id| cluster.node.run(&format!("bpftool --json map {command} id {id}"));
    let flows = agent.maps().into_keys().find(|&id| bpftool("show", id).contains("reflex_flows"));
    let has_flow = || bpftool("dump", flows.unwrap()).contains("key");
    cluster.backends.iter().for_each(|backend| set_black_hole(backend, true));
    let sent_at = Instant::now();
    Client::new(&cluster.pod).send(&query("a.example", A));
    eventually("it is steered", has_flow);
    eventually("its flow is removed", || !has_flow());
    // The kernel's clock for this may be a few ticks behind.
    assert!(sent_at.elapsed() > millis(9900));
}

#[test]
fn a_closed_port_is_an_error_and_not_a_timeout() {
    let cluster = ManifestCluster::default();
    let injectors = cluster.backends.each_ref().map(FaultInjector::new);
    let agent = cluster.start_agent("--misses steer");
    injectors.iter().for_each(|injector| injector.inject(Fault::Closed));
    for server in [DNS, DNS6] {
        let client = Client::connect(&cluster.pod, (server, 53));
        client.send(&query("a.example", A));
        assert_eq!(
            client.socket.recv(&mut [0; 512]).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
    }
    assert_eq!(agent.queries(&["steer"]), 2);
}

#[test]
fn it_passes_for_a_backend_and_beside_a_foreign_filter() {
    let cluster = ManifestCluster::default();
    cluster.node.run(&format!("tc qdisc add dev {} clsact", cluster.pod.veth));
    cluster
        .node
        .run(&format!("tc filter add dev {} egress u32 match u8 0 0 flowid 1:1", cluster.pod.veth));
    let agent = cluster.start_agent("--misses steer");
    assert_resolves(&Client::new(&cluster.pod), "a.example");
    Client::new(&cluster.backends[0]).send(&query("b.example", A));
    assert_eq!((agent.queries(&["pass", "miss"]), agent.queries(&["steer"])), (2, 0));
}

#[test]
fn a_slow_reply_to_a_steered_query_arrives_although_the_agent_stops_or_is_turned_off() {
    let cluster = Cluster::start("");
    let client = Client::new(&cluster.pod).with_timeout(millis(4000));
    let ask = |agent: &Agent, name| {
        cluster.internet.set_delay(millis(1000));
        client.send(&query(name, A));
        agent.await_metric("queries_total", &["steer", "miss"], 1);
    };
    let agent = cluster.start_agent("--misses steer");
    ask(&agent, "stops.example");
    agent.terminate();
    assert!(client.receive().is_some(), "the reply is lost when the agent stops");

    let agent = cluster.start_agent("--misses steer");
    ask(&agent, "off.example");
    cluster.api.apply(&objects::config_map("kube-system/reflex", json!({"mode": "off"})));
    assert!(client.receive().is_some(), "the reply is lost when the mode is off");
}
