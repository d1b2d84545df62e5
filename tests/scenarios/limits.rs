//! Objects that are too large or too many, against a real API server and a real memory limit.

use std::net::{IpAddr, Ipv4Addr};

use http::Method;
use reflex_lab::{
    agent,
    client::{Client, shop_fqdn},
    cluster::{Cluster, WEB},
    objects,
};
use serde_json::{Value, json};

use crate::checks::assert_contains;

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

/// `apply` is slow with thousands of ports.
fn create_service(cluster: &Cluster, service: &Value) {
    let namespace = service["metadata"]["namespace"].as_str().unwrap();
    let path = format!("/api/v1/namespaces/{namespace}/services");
    cluster.api.request(Method::POST, &path, &service.to_string()).unwrap();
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

    create_service(&cluster, &wide_service("wide", "10.96.0.40", 6000));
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
