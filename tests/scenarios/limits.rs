//! Objects that are too large or too many, against a real API server and a real memory limit.

use std::net::{IpAddr, Ipv4Addr};

use reflex_lab::{
    agent::{self, Agent},
    client::{Client, shop_fqdn},
    cluster::{Cluster, WEB},
    container::Container,
    eventually, millis, objects,
};
use serde_json::{Value, json};

use crate::checks::assert_contains;

/// What the agent may take for all but its queries and its connections.
const MAX_MIB: u64 = 80;

fn address(number: u32) -> IpAddr {
    Ipv4Addr::from(0x0a80_0000 + number).into()
}

/// It isolates the pods with the label `app: db`. 15,000 blocks make 500 kB.
fn large_policy(name: &str, blocks: u32) -> Value {
    let block = |number| json!({"ipBlock": {"cidr": format!("{}/32", address(number))}});
    let rule = json!({"to": Vec::from_iter((0..blocks).map(block))});
    let selector = json!({"matchLabels": {"app": "db"}});
    objects::network_policy(
        name,
        json!({"podSelector": selector, "policyTypes": ["Egress"], "egress": [rule]}),
    )
}

fn wide_service(name: &str, address: &str, ports: u16) -> Value {
    let port = |number| json!({"name": format!("p{number}"), "port": number});
    objects::service_with(
        name,
        json!({"clusterIP": address, "ports": Vec::from_iter((1..=ports).map(port))}),
    )
}

#[test]
fn an_object_that_is_too_large_defers_only_what_it_could_affect_until_it_shrinks() {
    let cluster = Cluster::start("");
    let db = cluster.node.add_pod();
    let mut labelled = objects::pod("db", &db);
    labelled["metadata"]["labels"] = json!({"app": "db"});
    cluster.api.apply(&labelled);
    let agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    let [web, wide] = ["web", "wide"].map(shop_fqdn);

    cluster.api.create_all(&[wide_service("wide", "10.96.0.40", 10_000)]);
    agent.await_log("shop/wide (services): too large to store");
    agent.await_lookup(&["punt"], &client, &wide, "10.96.0.40");
    let explained = agent::run_command(&cluster.node, &format!("explain {wide}")).expect_success();
    assert_contains(&explained, &["shop/wide (services): too large to store"]);

    cluster.api.apply(&large_policy("huge", 15_000));
    agent.await_log("shop/huge (networkpolicies): too large to store");
    agent.await_metric("passed_pods", &["egress_policy"], 1);
    assert_eq!(agent.lookup_and_count(&["answer"], &client, &web), (WEB.to_owned(), 1));
    let absent = agent.lookup_and_count(&["answer"], &client, &shop_fqdn("gone"));
    assert_eq!(absent, ("NXDOMAIN".to_owned(), 1));

    cluster.api.replace(&wide_service("wide", "10.96.0.40", 2));
    agent.await_lookup(&["answer"], &client, &wide, "10.96.0.40");
    cluster.api.delete(&large_policy("huge", 0));
    agent.await_lookup(&["answer"], &Client::new(&db), &web, WEB);
}

fn cluster_ip(number: usize) -> String {
    format!("10.96.{}.{}", 1 + number / 250, 1 + number % 250)
}

/// A headless Service in `greedy`, and its slice of 1,000 endpoints.
fn large_service(number: u32) -> [Value; 2] {
    let name = format!("greedy/big-{number:03}");
    let endpoints = Vec::from_iter((0..1000).map(|own| ("pod", address(number * 1000 + own))));
    let mut slice = objects::slice(&name, &endpoints);
    slice["endpoints"][0]["hostname"] = json!("first");
    [objects::headless(&name), slice]
}

/// There is no cluster DNS, so a name that the agent leaves to it gets no address.
#[test]
fn ten_thousand_services_and_a_greedy_tenant_fit_under_a_memory_limit() {
    let mut cluster = Cluster::start("");
    cluster.coredns.clear();
    let manifest = include_str!("../../deploy/reflex.yaml");
    assert_contains(manifest, &["memory: 256Mi"]);
    cluster.api.apply_yaml(&manifest.replace("memory: 256Mi", &format!("memory: {MAX_MIB}Mi")));
    let start = || Container::start(&cluster.node, &cluster.api, "kube-system");
    let service = |number| objects::service(&format!("s{number}"), &[&cluster_ip(number)]);
    cluster.api.create_all(&Vec::from_iter((0..9850).map(service)));
    cluster.api.apply_all(&[objects::namespace("greedy"), objects::headless("db")]);
    cluster.api.apply(&objects::slice("db", &[("db-0", address(0))]));
    let container = start();

    let large = Vec::from_iter((0..100).map(large_service));
    cluster.api.create_all(large.as_flattened());
    let policy =
        |number| large_policy(&format!("greedy/p{number}"), if number < 16 { 15_000 } else { 600 });
    cluster.api.create_all(&Vec::from_iter((0..60).map(policy)));
    let wide = |number: usize| {
        wide_service(&format!("greedy/wide-{number}"), &cluster_ip(9900 + number), 3000)
    };
    cluster.api.create_all(&Vec::from_iter((0..10).map(wide)));
    container.await_log("(endpointslices): no room in the agent's memory");

    let client = Client::new(&cluster.pod);
    // Which slices have room depends on the order in which they arrive, and on the snapshot.
    let count_deferred = |first: u32| {
        let is_deferred = |number: &u32| {
            let name = format!("first.big-{number:03}.greedy.svc.cluster.local");
            let summary = Client::new(&cluster.pod).with_timeout(millis(200)).lookup(&name);
            let is_deferred = ["no reply", "SERVFAIL"].contains(&summary.as_str());
            assert!(
                is_deferred || summary == address(number * 1000).to_string(),
                "{name}: {summary}"
            );
            is_deferred
        };
        (first..100).filter(is_deferred).count()
    };
    let assert_served = |agent: &Agent| {
        agent.await_zone("live");
        for number in (0..9850).step_by(50) {
            let found =
                agent.lookup_and_count(&["answer"], &client, &shop_fqdn(&format!("s{number}")));
            assert_eq!(found, (cluster_ip(number), 1));
        }
        assert_eq!(client.lookup(&shop_fqdn("db-0.db")), address(0).to_string());
        assert!(count_deferred(0) > 0);
    };
    assert_served(&container);
    container.terminate();
    let container = start();
    assert_contains(&container.log(), &["loaded the snapshot"]);
    assert_served(&container);
    container.terminate();

    // A cgroup is not charged for the program's own file if another has read that first.
    let agent = cluster.start_agent("");
    assert_served(&agent);
    let peak = (agent.memory("VmHWM") * 1024 + agent.maps().values().sum::<u64>()) >> 20;
    println!("{peak} MiB at the peak, maps included");
    assert!(peak < MAX_MIB);

    large[..85].iter().for_each(|[_, slice]| cluster.api.delete(slice));
    eventually("the slices are listed again", || count_deferred(85) == 0);
}
