//! How a miss travels through the agent to cluster DNS and back.

use std::{
    collections::HashSet,
    net::{IpAddr, UdpSocket},
    thread::sleep,
    time::Duration,
};

use hickory_proto::{
    op::ResponseCode,
    rr::RecordType::{A, AAAA},
};
use reflex_lab::{
    client::{Client, ReplyExt, query, shop_fqdn, with_edns},
    cluster::{ManifestCluster, WEB},
    eventually, load, millis,
    node::{self, DNS, DNS6, GATEWAY},
    objects,
    scripted::{self, ScriptedServer, address_of},
};
use serde_json::json;

use crate::checks::assert_resolves;

#[test]
fn a_and_aaaa_from_a_new_socket_both_come_back_every_time() {
    let cluster = ManifestCluster::default();
    let _agent = cluster.start_agent("");
    cluster.pod.enter(|| {
        for number in 0..10_000 {
            let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
            let name = format!("n{number}.example");
            socket.connect((DNS, 53)).unwrap();
            socket.set_read_timeout(Some(millis(8000))).unwrap();
            for qtype in [A, AAAA] {
                socket.send(&query(&name, qtype).to_vec().unwrap()).unwrap();
            }
            (0..2).for_each(|_| _ = socket.recv(&mut [0; 512]).unwrap());
        }
    });
    assert_eq!(cluster.node.count_tracked_flows(cluster.pod.address), 0);
    assert!(
        cluster.servers.iter().all(|server| server.received("example.").len() > 9000),
        "both backends get their share"
    );
}

#[test]
fn equal_misses_merge_and_a_name_asked_again_moves_into_the_kernel() {
    let cluster = ManifestCluster::default();
    let agent = cluster.start_agent("");
    let bridged = cluster.node.add_bridged_pod();
    agent.await_metric("hooked_interfaces", &["tc"], 4);
    cluster.servers.iter().for_each(|server| server.set_delay(millis(300)));
    let results =
        load::stream(&Client::new(&cluster.pod), 1000, millis(100), |_| "same.example".to_owned());
    assert!(results.iter().all(|result| result.code == Some(ResponseCode::NoError)));
    assert!(cluster.count_backend_queries("same.example.") <= 4, "one question, and its hedges");
    cluster.servers.iter().for_each(|server| server.set_delay(millis(0)));

    for (number, from) in [&*cluster.pod, &*bridged, &cluster.node.host].into_iter().enumerate() {
        for server in [DNS, DNS6] {
            let client = Client::connect(from, (server, 53));
            let name = format!("n{number}-{}.Example", server.is_ipv6());
            let before = agent.queries(&["hot"]);
            for hot in [0, 0, 1, 2] {
                assert_resolves(&client, &name);
                assert_eq!(agent.queries(&["hot"]) - before, hot);
            }
        }
    }
    let received = cluster.servers.iter().flat_map(|server| server.received("example."));
    assert!(
        received
            .into_iter()
            .all(|received| received.source.ip() == GATEWAY || received.source.is_ipv6())
    );
}

#[test]
fn a_connected_socket_outlives_every_backend() {
    let cluster = ManifestCluster::default();
    let agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    assert_resolves(&client, "before.example");
    let new = cluster.node.add_pod();
    let server = ScriptedServer::start(&new, 53);
    cluster.write_manifest("dns", &objects::dns_service(&[&new], 53));
    agent.await_metric("backend_up", &[&new.port(53).to_string()], 1);
    cluster.backends.into_iter().for_each(|old| cluster.node.remove_pod(old));
    (0..50).for_each(|number| assert_resolves(&client, &format!("n{number}.after.example")));
    assert!(server.received("after.example.").len() >= 50);
}

#[test]
fn the_slice_gives_the_port_and_the_service_the_locality() {
    let cluster = ManifestCluster::default();
    let servers = cluster.backends.each_ref().map(|backend| ScriptedServer::start(backend, 5353));
    let mut dns = objects::dns_service(&cluster.backends.each_ref(), 5353);
    dns[0]["spec"]["internalTrafficPolicy"] = json!("Local");
    dns[1]["ports"] = json!([{"name": "metrics", "port": 9153}, {"name": "whatever", "protocol": "UDP", "port": 5353}]);
    dns[1]["endpoints"][0]["nodeName"] = json!("elsewhere");
    dns[1]["endpoints"][1]["nodeName"] = json!(node::NAME);
    cluster.write_manifest("dns", &dns);
    let _agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    (0..50).for_each(|number| assert_resolves(&client, &format!("n{number}.example")));
    assert_eq!((cluster.count_backend_queries(""), servers[0].received("").len()), (0, 0));
}

#[test]
fn large_replies_are_fetched_whole_and_fitted_to_each_client() {
    let cluster = ManifestCluster::default();
    for server in &cluster.servers {
        server.set_script(|received| match received.name.as_str() {
            // Knows no EDNS, and then ignores the limit of 512 bytes.
            "many-55.example." if received.query.edns.is_some() => {
                vec![scripted::reply_to(&received.query, ResponseCode::FormErr)]
            }
            "many-55.example." => scripted::answer_as_internet(&scripted::ReceivedQuery {
                is_tcp: true,
                ..received.clone()
            }),
            "many-150.example." if received.is_tcp => Vec::new(),
            _ => scripted::answer_as_internet(received),
        });
    }
    let _agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    let shape = |name: &str, size: Option<u16>| {
        let reply = client.exchange(&size.into_iter().fold(query(name, A), with_edns)).unwrap();
        (reply.answers.len(), reply.metadata.truncation)
    };
    for _ in 0..3 {
        assert_eq!(
            [None, Some(1232)].map(|size| shape("many-55.example", size)),
            [(29, true), (55, false)]
        );
        assert_eq!(
            [None, Some(1232), Some(4096)].map(|size| shape("many-200.example", size)),
            [(29, true), (74, true), (200, false)]
        );
    }
    assert_eq!(shape("many-150.example", Some(1232)), (0, true));
    assert_eq!(shape("many-150.example", Some(4096)), (150, false), "it is handed back");
    cluster.servers.iter().for_each(|server| server.set_script(scripted::answer_as_internet));
    assert_eq!(shape("many-150.example", Some(1232)), (74, true), "the cut reply was not cached");
}

#[test]
fn a_headless_name_with_200_addresses_varies_across_all() {
    let cluster = ManifestCluster::default();
    let endpoints = Vec::from_iter((1..=200).map(|host| ("", IpAddr::from([10, 244, 9, host]))));
    cluster.write_manifest("big", &[objects::headless("big"), objects::slice("big", &endpoints)]);
    let _agent = cluster.start_agent("--listen 127.0.0.1:53");
    let plain = query(&shop_fqdn("big"), A);
    for (query, count) in [(plain.clone(), 29), (with_edns(plain.clone(), 1232), 73)] {
        let replies =
            Vec::from_iter((0..300).map(|_| Client::new(&cluster.pod).exchange(&query).unwrap()));
        assert!(
            replies.iter().all(|reply| reply.metadata.truncation && reply.answers.len() == count)
        );
        assert_eq!(
            HashSet::<IpAddr>::from_iter(replies.iter().flat_map(ReplyExt::addresses)).len(),
            200
        );
    }
    assert_eq!(
        Client::connect(&cluster.node, ([127, 0, 0, 1], 53))
            .exchange_over_tcp(&plain)
            .answers
            .len(),
        200
    );
}

#[test]
fn an_external_name_gets_its_target_and_follows_its_service() {
    let cluster = ManifestCluster::default();
    cluster.write_manifest(
        "pay",
        &[
            objects::external_name("pay", "old.example"),
            objects::external_name("void", "missing.example"),
        ],
    );
    let agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    for _ in 0..3 {
        let reply = client.ask(&shop_fqdn("pay"), A);
        assert_eq!(
            (reply.answers[0].data.to_string(), reply.addresses()),
            ("old.example.".to_owned(), vec![address_of("old.example")])
        );
        assert_eq!(client.lookup(&shop_fqdn("void")), "missing.example.");
    }
    assert_eq!(agent.queries(&["hot"]), 2);
    cluster.write_manifest("pay", &[objects::external_name("pay", "new.example")]);
    eventually("the edit is loaded", || client.lookup(&shop_fqdn("void")) == "NXDOMAIN");
    // The engine writes the maps one name at a time, and serves a scrape only when it has done so.
    agent.metrics();
    assert_eq!(client.lookup(&shop_fqdn("pay")), address_of("new.example").to_string());
}

#[test]
fn forged_and_mismatched_replies_are_ignored() {
    let cluster = ManifestCluster::default();
    for (server, backend) in cluster.servers.iter().zip(&cluster.backends) {
        let other_port = backend.enter(|| UdpSocket::bind("[::]:0")).unwrap();
        server.set_script(move |received| {
            let poison = scripted::answer(
                &received.query,
                ResponseCode::NoError,
                &[[203, 0, 113, 6].into()],
                3600,
            );
            other_port.send_to(&poison.to_vec().unwrap(), received.source).unwrap();
            let mut forged = vec![poison; 5];
            forged[0].metadata.id ^= 1;
            forged[1].queries[0].name =
                received.name.replace("example", "exampel").parse().unwrap();
            forged[2].queries[0].query_type = hickory_proto::rr::RecordType::MX;
            forged[3].queries.clear();
            forged[4].metadata.message_type = hickory_proto::op::MessageType::Query;
            [forged, scripted::answer_as_internet(received)].concat()
        });
    }
    let _agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    (0..150).for_each(|number| assert_resolves(&client, &format!("n{}.example", number / 3)));
    let received =
        Vec::from_iter(cluster.servers.iter().flat_map(|server| server.received("example.")));
    let ports = HashSet::<u16>::from_iter(received.iter().map(|received| received.source.port()));
    assert!(
        ports.len() > 45
            && HashSet::<u16>::from_iter(
                received.iter().map(|received| received.query.metadata.id)
            )
            .len()
                > 45
    );
}

#[test]
fn misses_take_the_ordinary_path_when_only_the_agent_is_cut_off() {
    let cluster = ManifestCluster::default();
    let bridged = cluster.node.add_bridged_pod();
    let agent = cluster.start_agent("");
    cluster
        .node
        .nft("firewall", "chain deny {\ntype filter hook output priority 0\nudp dport 53 drop\n}");
    for (number, from) in [&*cluster.pod, &*bridged, &cluster.node.host].into_iter().enumerate() {
        assert_resolves(&Client::new(from), &format!("n{number}.example"));
        assert_resolves(&Client::connect(from, (DNS6, 53)), &format!("n{number}.six.example"));
    }
    assert_eq!(agent.metric("resolver_replies_total", &["handed_back"]), 6);
    cluster.node.nft("firewall", "");
    agent.await_metric("backend_up", &[], 4);
    assert_resolves(&Client::new(&cluster.pod), "again.example");
    assert_eq!(agent.metric("resolver_replies_total", &["backend"]), 1);
}

#[test]
fn a_busy_pod_whose_queries_are_answered_is_not_limited() {
    let cluster = ManifestCluster::default();
    cluster.servers.iter().for_each(|server| server.set_delay(millis(100)));
    let _agent = cluster.start_agent("");
    // This keeps 150 queries in flight for one zone, several times the limit that applies to a
    // flood.
    let results = load::stream(&Client::new(&cluster.pod), 1500, millis(4000), |number| {
        format!("n{number}.example")
    });
    assert_eq!(
        results.iter().filter(|result| result.code != Some(ResponseCode::NoError)).count(),
        0
    );
}

#[test]
fn an_idle_agent_sends_nothing() {
    // The audit is first due 10 s after the zone is configured, and then every 2 s.
    const AUDIT_DELAY: Duration = Duration::from_secs(10);
    const AUDIT_INTERVAL: Duration = Duration::from_secs(2);
    let cluster = ManifestCluster::default();
    // The audit ignores SERVFAIL. It would follow up a wrong answer even without traffic.
    for server in &cluster.servers {
        server.set_script(|received| {
            vec![scripted::reply_to(&received.query, ResponseCode::ServFail)]
        });
    }
    let agent = cluster.start_agent(&format!("--upstream {}", cluster.backends[0].address));
    let count_audits = || agent.metric("resolver_attempts_total", &["audit"]);
    agent.await_zone("live");
    sleep(AUDIT_DELAY + 2 * AUDIT_INTERVAL);
    assert_eq!(cluster.count_backend_queries(""), 0, "it sent queries before any traffic");

    // The kernel answers these lookups, so only the audit has reason to ask a backend.
    let client = Client::new(&cluster.pod);
    eventually("the audit asks a backend", || {
        assert_eq!(client.lookup(&shop_fqdn("web")), WEB);
        count_audits() > 0 && cluster.count_backend_queries("") > 0
    });

    // The audit is now known to be running. It may take one more sample for the last lookups.
    let sent = cluster.count_backend_queries("");
    sleep(4 * AUDIT_INTERVAL);
    assert!(cluster.count_backend_queries("") <= sent + 1, "it went on after the traffic ended");
}
