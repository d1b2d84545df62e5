//! A miss's way through the agent to cluster DNS and back.

use std::{
    collections::HashSet,
    net::{IpAddr, UdpSocket},
};

use hickory_proto::{
    op::ResponseCode,
    rr::RecordType::{A, AAAA},
};
use reflex_lab::{
    client::{Client, Reply, in_shop, query, with_edns},
    cluster::Sketch,
    eventually, load, millis,
    node::{self, DNS, DNS6, GATEWAY},
    objects,
    scripted::{self, Scripted, address_of},
};
use serde_json::json;

#[track_caller]
pub fn assert_resolves(client: &Client, name: &str) {
    assert_eq!(client.lookup(name), address_of(name).to_string(), "{name}");
}

#[test]
fn a_and_aaaa_from_a_new_socket_both_come_back_every_time() {
    let sketch = Sketch::default();
    let _agent = sketch.agent("");
    sketch.pod.enter(|| {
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
    assert_eq!(sketch.node.tracked_flows(sketch.pod.address), 0);
    assert!(
        sketch.servers.iter().all(|server| server.seen("example.").len() > 9000),
        "both backends get their share"
    );
}

#[test]
fn equal_misses_merge_and_a_name_asked_again_moves_into_the_kernel() {
    let sketch = Sketch::default();
    let agent = sketch.agent("");
    let bridged = sketch.node.bridged_pod();
    agent.await_metric("hooked_interfaces", &["tc"], 4);
    sketch.servers.iter().for_each(|server| server.delay(millis(300)));
    let fates =
        load::stream(&Client::new(&sketch.pod), 1000, millis(100), |_| "same.example".to_owned());
    assert!(fates.iter().all(|fate| fate.code == Some(ResponseCode::NoError)));
    assert!(sketch.asked("same.example.") <= 4, "one question, and its hedges");
    sketch.servers.iter().for_each(|server| server.delay(millis(0)));

    for (number, from) in [&*sketch.pod, &*bridged, &sketch.node.host].into_iter().enumerate() {
        for server in [DNS, DNS6] {
            let client = Client::of(from, (server, 53));
            let name = format!("n{number}-{}.Example", server.is_ipv6());
            let before = agent.queries(&["hot"]);
            for hot in [0, 0, 1, 2] {
                assert_resolves(&client, &name);
                assert_eq!(agent.queries(&["hot"]) - before, hot);
            }
        }
    }
    let seen = sketch.servers.iter().flat_map(|server| server.seen("example."));
    assert!(seen.into_iter().all(|seen| seen.source.ip() == GATEWAY || seen.source.is_ipv6()));
}

#[test]
fn a_connected_socket_outlives_every_backend() {
    let sketch = Sketch::default();
    let agent = sketch.agent("");
    let client = Client::new(&sketch.pod);
    assert_resolves(&client, "before.example");
    let new = sketch.node.pod();
    let server = Scripted::start(&new, 53);
    sketch.write("dns", &objects::dns_service(&[&new], 53));
    agent.await_metric("backend_up", &[&new.port(53).to_string()], 1);
    sketch.backends.into_iter().for_each(|old| sketch.node.unplug(old));
    (0..50).for_each(|number| assert_resolves(&client, &format!("n{number}.after.example")));
    assert!(server.seen("after.example.").len() >= 50);
}

#[test]
fn the_slice_gives_the_port_and_the_service_the_locality() {
    let sketch = Sketch::default();
    let servers = sketch.backends.each_ref().map(|backend| Scripted::start(backend, 5353));
    let mut dns = objects::dns_service(&sketch.backends.each_ref(), 5353);
    dns[0]["spec"]["internalTrafficPolicy"] = json!("Local");
    dns[1]["ports"] = json!([{"name": "metrics", "port": 9153}, {"name": "whatever", "protocol": "UDP", "port": 5353}]);
    dns[1]["endpoints"][0]["nodeName"] = json!("elsewhere");
    dns[1]["endpoints"][1]["nodeName"] = json!(node::NAME);
    sketch.write("dns", &dns);
    let _agent = sketch.agent("");
    let client = Client::new(&sketch.pod);
    (0..50).for_each(|number| assert_resolves(&client, &format!("n{number}.example")));
    assert_eq!((sketch.asked(""), servers[0].seen("").len()), (0, 0));
}

#[test]
fn large_replies_are_fetched_whole_and_fitted_to_each_client() {
    let sketch = Sketch::default();
    for server in &sketch.servers {
        server.script(|seen| match seen.name.as_str() {
            // Knows no EDNS, and then ignores the limit of 512 bytes.
            "many-55.example." if seen.query.edns.is_some() => {
                vec![scripted::reply_to(&seen.query, ResponseCode::FormErr)]
            }
            "many-55.example." => {
                scripted::internet(&scripted::Seen { is_tcp: true, ..seen.clone() })
            }
            "many-150.example." if seen.is_tcp => Vec::new(),
            _ => scripted::internet(seen),
        });
    }
    let _agent = sketch.agent("");
    let client = Client::new(&sketch.pod);
    let shape = |name: &str, size: Option<u16>| {
        let reply = client.exchange(&size.into_iter().fold(query(name, A), with_edns)).unwrap();
        (reply.answers.len(), reply.metadata.truncation)
    };
    for _ in 0..3 {
        assert_eq!(
            [None, Some(1232)].map(|size| shape("many-55.example", size)),
            [(29, true), (55, false)]
        );
        // The link's MTU cuts the last.
        assert_eq!(
            [None, Some(1232), Some(4096)].map(|size| shape("many-200.example", size)),
            [(29, true), (74, true), (89, true)]
        );
    }
    assert_eq!(shape("many-150.example", Some(4096)), (0, true));
    sketch.servers.iter().for_each(|server| server.script(scripted::internet));
    assert_eq!(shape("many-150.example", Some(4096)), (89, true), "the cut reply was not cached");
}

#[test]
fn a_headless_name_with_200_addresses_varies_across_all() {
    let sketch = Sketch::default();
    let endpoints = Vec::from_iter((1..=200).map(|host| ("", IpAddr::from([10, 244, 9, host]))));
    sketch.write("big", &[objects::headless("big"), objects::slice("big", &endpoints)]);
    let _agent = sketch.agent("--listen 127.0.0.1:53");
    let plain = query(&in_shop("big"), A);
    for (query, count) in [(plain.clone(), 29), (with_edns(plain.clone(), 1232), 73)] {
        let replies =
            Vec::from_iter((0..300).map(|_| Client::new(&sketch.pod).exchange(&query).unwrap()));
        assert!(
            replies.iter().all(|reply| reply.metadata.truncation && reply.answers.len() == count)
        );
        assert_eq!(
            HashSet::<IpAddr>::from_iter(replies.iter().flat_map(Reply::addresses)).len(),
            200
        );
    }
    assert_eq!(Client::of(&sketch.node, ([127, 0, 0, 1], 53)).over_tcp(&plain).answers.len(), 200);
}

#[test]
fn an_external_name_gets_its_target_and_follows_its_service() {
    let sketch = Sketch::default();
    sketch.write(
        "pay",
        &[
            objects::external_name("pay", "old.example"),
            objects::external_name("void", "missing.example"),
        ],
    );
    let agent = sketch.agent("");
    let client = Client::new(&sketch.pod);
    for _ in 0..3 {
        let reply = client.ask(&in_shop("pay"), A);
        assert_eq!(
            (reply.answers[0].data.to_string(), reply.addresses()),
            ("old.example.".to_owned(), vec![address_of("old.example")])
        );
        assert_eq!(client.lookup(&in_shop("void")), "missing.example.");
    }
    assert_eq!(agent.queries(&["hot"]), 2);
    sketch.write("pay", &[objects::external_name("pay", "new.example")]);
    eventually("the edit is loaded", || client.lookup(&in_shop("void")) == "NXDOMAIN");
    assert_eq!(client.lookup(&in_shop("pay")), address_of("new.example").to_string());
}

#[test]
fn forged_and_mismatched_replies_are_ignored() {
    let sketch = Sketch::default();
    for (server, backend) in sketch.servers.iter().zip(&sketch.backends) {
        let other_port = backend.enter(|| UdpSocket::bind("[::]:0")).unwrap();
        server.script(move |seen| {
            let poison = scripted::answer(
                &seen.query,
                ResponseCode::NoError,
                &[[203, 0, 113, 6].into()],
                3600,
            );
            other_port.send_to(&poison.to_vec().unwrap(), seen.source).unwrap();
            let mut forged = vec![poison; 5];
            forged[0].metadata.id ^= 1;
            forged[1].queries[0].name = seen.name.replace("example", "exampel").parse().unwrap();
            forged[2].queries[0].query_type = hickory_proto::rr::RecordType::MX;
            forged[3].queries.clear();
            forged[4].metadata.message_type = hickory_proto::op::MessageType::Query;
            [forged, scripted::internet(seen)].concat()
        });
    }
    let _agent = sketch.agent("");
    let client = Client::new(&sketch.pod);
    (0..150).for_each(|number| assert_resolves(&client, &format!("n{}.example", number / 3)));
    let seen = Vec::from_iter(sketch.servers.iter().flat_map(|server| server.seen("example.")));
    let ports = HashSet::<u16>::from_iter(seen.iter().map(|seen| seen.source.port()));
    assert!(
        ports.len() > 45
            && HashSet::<u16>::from_iter(seen.iter().map(|seen| seen.query.metadata.id)).len() > 45
    );
}

#[test]
fn misses_take_the_ordinary_path_when_only_the_agent_is_cut_off() {
    let sketch = Sketch::default();
    let bridged = sketch.node.bridged_pod();
    let agent = sketch.agent("");
    sketch
        .node
        .nft("firewall", "chain deny {\ntype filter hook output priority 0\nudp dport 53 drop\n}");
    for (number, from) in [&*sketch.pod, &*bridged, &sketch.node.host].into_iter().enumerate() {
        assert_resolves(&Client::new(from), &format!("n{number}.example"));
        assert_resolves(&Client::of(from, (DNS6, 53)), &format!("n{number}.six.example"));
    }
    assert_eq!(agent.metric("resolver_replies_total", &["handed_back"]), 6);
    sketch.node.nft("firewall", "");
    agent.await_metric("backend_up", &[], 4);
    assert_resolves(&Client::new(&sketch.pod), "again.example");
    assert_eq!(agent.metric("resolver_replies_total", &["backend"]), 1);
}

#[test]
fn a_busy_pod_whose_queries_are_answered_is_not_limited() {
    let sketch = Sketch::default();
    sketch.servers.iter().for_each(|server| server.delay(millis(100)));
    let _agent = sketch.agent("");
    // 150 at once, in one zone: several times the limit that holds a flood.
    let fates = load::stream(&Client::new(&sketch.pod), 1500, millis(4000), |number| {
        format!("n{number}.example")
    });
    assert_eq!(fates.iter().filter(|fate| fate.code != Some(ResponseCode::NoError)).count(), 0);
}

#[test]
fn an_idle_agent_sends_nothing() {
    let sketch = Sketch::default();
    let _agent = sketch.agent(&format!("--upstream {}", sketch.backends[0].address));
    std::thread::sleep(millis(3000));
    assert_eq!(sketch.asked(""), 0);
}
