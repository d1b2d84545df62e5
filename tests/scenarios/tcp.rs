//! TCP to a served address ends in the agent.

use std::{
    io::Write,
    net::Shutdown,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use hickory_proto::{
    op::{OpCode, ResponseCode},
    rr::RecordType::{A, AXFR, SOA},
};
use reflex_lab::{
    agent::{self, Agent},
    backend::set_black_hole,
    client::{Client, ReplyExt, query, shop_fqdn, with_edns},
    cluster::{Cluster, ManifestCluster, WEB},
    connection::Connection,
    eventually, millis,
    namespace::Namespace,
    node::{DNS, DNS6},
    objects,
    process::Process,
    scripted::{address_of, answer, answer_as_internet},
};
use serde_json::json;

use crate::checks::{add_pods, assert_contains, new_name, parse_json_lines};

/// Asserts that the agent answers a cluster name and an outside name over TCP, in both families.
#[track_caller]
pub fn assert_served_over_tcp(agent: &Agent, from: &Namespace) {
    let before = agent.metric("resolver_queries_total", &["tcp"]);
    for server in [DNS, DNS6] {
        let mut connection = Connection::open(from, (server, 53), millis(20_000)).unwrap();
        assert_eq!(connection.lookup(&shop_fqdn("web")), WEB);
        let name = new_name();
        assert_eq!(connection.lookup(&name), address_of(&name).to_string());
    }
    assert_eq!(agent.metric("resolver_queries_total", &["tcp"]), before + 4);
}

#[test]
fn every_hook_serves_tcp_whichever_backend_is_dead() {
    let cluster = Cluster::start("");
    let node = &cluster.node;
    let others = [node.add_bridged_pod(), node.add_subinterface_pod("macvlan")];
    cluster.api.apply_all(&others.each_ref().map(|pod| objects::pod(&pod.veth, pod)));
    set_black_hole(&cluster.backends[0], true);
    for mode in ["tcx", "netlink"] {
        let agent = cluster.start_agent(&format!("--tc-mode {mode}"));
        for client in [&*cluster.pod, &others[0], &others[1], node] {
            (0..3).for_each(|_| assert_served_over_tcp(&agent, client));
        }
        assert_eq!(agent.metric("tcp_syns_total", &[]), 24);
        agent.await_metric("tcp_connections", &[], 0);
        agent.terminate();
    }
}

#[test]
fn queries_are_pipelined_and_replies_leave_when_they_are_ready() {
    let cluster = ManifestCluster::default();
    for server in &cluster.servers {
        server.set_script(|received| match received.name.as_str() {
            "huge.example." if received.is_tcp => {
                let addresses = Vec::from_iter((0..2000).map(|it: u32| it.to_be_bytes().into()));
                vec![answer(&received.query, ResponseCode::NoError, &addresses, 60)]
            }
            "huge.example." => vec![answer_as_internet(received).remove(0).truncate()],
            _ => answer_as_internet(received),
        });
    }
    let agent = cluster.start_agent("");
    let mut idle = Connection::open(&cluster.pod, (DNS, 53), millis(30_000)).unwrap();

    // Nagle's algorithm is on, so each write waits for the ACK of the last.
    let mut connection = Connection::new(&cluster.pod);
    connection.send(&query("a.hang.example", A));
    assert_eq!(connection.lookup(&shop_fqdn("web")), WEB);
    let web = query(&shop_fqdn("web"), A).to_vec().unwrap();
    for byte in [&[0, web.len() as u8], &web[..]].concat() {
        connection.0.write_all(&[byte]).unwrap();
    }
    assert_eq!(connection.receive().unwrap().summary(), WEB);
    assert_eq!(connection.exchange(&query("huge.example", A)).unwrap().answers.len(), 2000);

    let mut connection = Connection::new(&cluster.pod);
    let mut writer = Connection(connection.0.try_clone().unwrap());
    let name = |id| if id % 2 == 0 { format!("n{id}.example") } else { "many-200.example".into() };
    let mut replies = thread::scope(|scope| {
        scope.spawn(move || {
            for id in 0..1000 {
                let mut query = query(&name(id), A);
                query.metadata.id = id;
                writer.send(&query);
            }
            writer.0.shutdown(Shutdown::Write).unwrap();
        });
        let all = std::iter::from_fn(|| connection.receive());
        Vec::from_iter(all.map(|reply| (reply.metadata.id, reply.answers.len())))
    });
    replies.sort();
    assert_eq!(
        replies,
        Vec::from_iter((0..1000).map(|id| (id, if id % 2 == 0 { 1 } else { 200 })))
    );

    let mut garbled = Connection::new(&cluster.pod);
    garbled.0.write_all(&[0, 0]).unwrap();
    assert_ne!(garbled.ending(), "open");
    assert_eq!(idle.ending(), "closed");
    agent.await_metric("tcp_connections", &[], 0);
}

#[test]
fn beyond_its_share_a_pod_takes_the_ordinary_path_and_its_neighbour_does_not() {
    let cluster = Cluster::start("");
    let [neighbour] = add_pods(&cluster, ["neighbour"]);
    let mut early = Connection::new(&cluster.pod);
    let agent = thread::scope(|scope| {
        // CoreDNS closes an idle connection.
        let (stop, stopped) = std::sync::mpsc::channel::<()>();
        let early = &mut early;
        scope.spawn(move || {
            while stopped.recv_timeout(millis(1000)).is_err() {
                assert_eq!(early.lookup(&shop_fqdn("web")), WEB);
            }
        });
        let agent = cluster.start_agent("");
        stop.send(()).unwrap();
        agent
    });
    assert_eq!(early.lookup(&shop_fqdn("web")), WEB);
    assert_eq!(agent.metric("resolver_queries_total", &["tcp"]), 0, "it began before the agent");

    let open = |_| {
        let mut connection = Connection::new(&cluster.pod);
        assert_eq!(connection.lookup(&shop_fqdn("web")), WEB);
        connection
    };
    let connections = Vec::from_iter((0..300).map(open));
    let syns = |result| agent.metric("tcp_syns_total", &[result]);
    assert_eq!([syns("accepted"), syns("no_room")], [256, 44]);
    assert_served_over_tcp(&agent, &neighbour);
    drop(connections);
    agent.await_metric("tcp_connections", &[], 0);
    assert_served_over_tcp(&agent, &cluster.pod);
}

#[test]
fn tcp_has_its_own_permission() {
    let cluster = Cluster::start("");
    let node = &cluster.node;
    let [udp_only, denied] = add_pods(&cluster, ["udp-only", "denied"]);
    let rules = format!(
        "ip saddr {} tcp dport 53 drop\nip saddr {} th dport 53 drop",
        udp_only.address, denied.address
    );
    node.nft("deny", &format!("chain deny {{\ntype filter hook forward priority 0\n{rules}\n}}"));
    let connects = |pod| Connection::open(pod, (DNS, 53), millis(2000)).is_ok();
    let agent = cluster.start_agent("");
    assert_eq!([&udp_only, &denied].map(|pod| connects(pod)), [false; 2]);
    assert_eq!(agent.metric("tcp_syns_total", &["accepted"]), 0);
    crate::checks::assert_served(&agent, &udp_only);
    assert_served_over_tcp(&agent, &cluster.pod);
    cluster.silence_backends(true);
    assert_eq!(Connection::new(&cluster.pod).lookup(&shop_fqdn("web")), WEB);
    assert!(!connects(&udp_only), "a denial outlasts an outage");
    cluster.silence_backends(false);
    agent.terminate();

    // With no check to be had, NetworkPolicy decides. Nothing enforces it here.
    let allow = |protocols: &[&str]| {
        let rule = |protocol| json!({"ports": [{"protocol": protocol, "port": 53}]});
        let egress = Vec::from_iter(protocols.iter().map(rule));
        let spec = json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": egress});
        cluster.api.apply(&objects::network_policy("dns", spec));
    };
    allow(&["UDP"]);
    let agent = cluster.start_agent("--netns-dir /nowhere");
    let is_served = || {
        let before = agent.metric("resolver_queries_total", &["tcp"]);
        assert_eq!(Connection::new(&cluster.pod).lookup(&shop_fqdn("web")), WEB);
        agent.metric("resolver_queries_total", &["tcp"]) > before
    };
    assert!(!is_served());
    allow(&["UDP", "TCP"]);
    eventually("TCP is served", is_served);
    let mut open = Connection::new(&cluster.pod);
    allow(&["UDP"]);
    eventually("the open connection ends", || open.lookup(&shop_fqdn("web")) == "no reply");
    assert!(!is_served());
}

#[test]
fn what_the_agent_does_not_serve_is_relayed_under_the_clients_address() {
    let mut cluster = Cluster::start("");
    let [stranger] = add_pods(&cluster, ["stranger"]);
    let endpoints =
        Vec::from_iter((0..900_u32).map(|it| ("", (0x0af8_0001 + it).to_be_bytes().into())));
    cluster.api.apply_all(&[objects::headless("big"), objects::slice("big", &endpoints)]);
    let plugins = format!(
        "transfer cluster.local {{\nto {}\n}}\nacl example {{\nblock net {}\n}}",
        cluster.pod.address, stranger.address
    );
    cluster.deploy_corefile(&cluster.corefile(&plugins));
    let observe = |from: &Namespace| {
        let mut connection = Connection::new(from);
        connection.send(&query("cluster.local", AXFR));
        let mut records = Vec::new();
        let is_whole = |all: &[_]| all.iter().filter(|it| **it == SOA).count() == 2;
        while let Some(reply) = connection.receive().filter(|it| !it.answers.is_empty()) {
            records.extend(reply.answers.iter().map(|record| record.record_type()));
            if is_whole(&records) {
                break;
            }
        }
        let mut update = query("cluster.local", SOA);
        update.metadata.op_code = OpCode::Update;
        let code = Connection::new(from).exchange(&update).map(|reply| reply.code());
        (records.len(), code, Connection::new(from).lookup("many-200.example").len())
    };
    eventually("CoreDNS has the Service", || observe(&cluster.pod).0 > 1800);
    let without = [observe(&cluster.pod), observe(&stranger)];
    assert_eq!(without[1], (0, Some(ResponseCode::NotImp), "REFUSED".len()));

    let agent = cluster.start_agent("");
    let mut trace = Process::start(&mut agent::command(
        &cluster.node,
        "trace --json --count 1 --name cluster.local",
    ));
    trace.await_log("\n");
    set_black_hole(&cluster.backends[0], true);
    for _ in 0..3 {
        assert_eq!([observe(&cluster.pod), observe(&stranger)], without);
    }
    assert_eq!(agent.metric("resolver_queries_total", &["tcp"]), 18);
    assert!(trace.wait().success());
    // With a relayed query left unacknowledged, Nagle's algorithm would hold the next one back.
    let mut connection = Connection::new(&cluster.pod);
    let mut check = with_edns(query("cluster.local", SOA), 1232);
    check.metadata.checking_disabled = true;
    check.edns.as_mut().unwrap().set_dnssec_ok(true);
    let relayed = || agent.metric("resolver_replies_total", &["handed_back"]);
    let before = relayed();
    assert_eq!(connection.exchange(&check).unwrap().answers.len(), 1);
    let sockets =
        cluster.pod.run(&format!("ss -Htn sport = :{}", connection.0.local_addr().unwrap().port()));
    assert_contains(&sockets, &["ESTAB 0 0"]);
    assert_eq!(relayed(), before + 1, "a pod must not get the agent to answer its check");
    let traced = parse_json_lines(&trace.log()).pop().unwrap().to_string();
    assert_contains(&traced, &["\"AXFR\"", "\"tcp\"", "\"handed_back\"", "shop/client"]);
    agent.terminate();

    // The node's address must not stand in for a pod's here.
    let agent = cluster.start_agent("--netns-dir /nowhere");
    set_black_hole(&cluster.backends[0], false);
    assert_eq!([observe(&cluster.pod), observe(&stranger)], without);
    assert_eq!(agent.metric("tcp_syns_total", &["accepted"]), 0);
}

#[test]
fn a_tcp_client_is_answered_whichever_transport_is_lost_beyond_cluster_dns() {
    let cluster = Cluster::start("");
    for loses_tcp in [false, true] {
        cluster.internet.set_script(move |received| match received.is_tcp == loses_tcp {
            true => Vec::new(),
            false => answer_as_internet(received),
        });
        let agent = cluster.start_agent("");
        for client in [&*cluster.pod, &cluster.node] {
            assert_served_over_tcp(&agent, client);
        }
        assert_eq!(agent.metric("resolver_replies_total", &["backend"]), 4);
        agent.terminate();
    }
}

#[test]
fn a_tcp_client_is_answered_where_udp_is_rejected_beyond_cluster_dns() {
    let cluster = Cluster::start("");
    let chain = "chain fault {\ntype filter hook input priority 0\nudp dport 53 reject\n}";
    // Otherwise most datagrams would only be dropped.
    cluster.upstream.sysctl("ipv4/icmp_ratemask", "0");
    cluster.upstream.nft("fault", chain);
    eventually("CoreDNS fails at once over UDP", || {
        cluster.backends.iter().all(|backend| {
            let client = Client::connect(&cluster.pod, backend.port(53)).with_timeout(millis(50));
            client.lookup(&new_name()) == "SERVFAIL"
        })
    });
    let agent = cluster.start_agent("");
    assert_served_over_tcp(&agent, &cluster.pod);
    assert_eq!(agent.metric("resolver_replies_total", &["backend"]), 2);
}

#[test]
fn a_hedge_goes_over_udp_if_its_backend_takes_no_connection() {
    static ASKED: AtomicBool = AtomicBool::new(false);
    let cluster = ManifestCluster::default();
    for server in &cluster.servers {
        server.set_script(|received| match received.name.starts_with("lost") {
            true if !ASKED.swap(true, Relaxed) => Vec::new(),
            _ => answer_as_internet(received),
        });
    }
    let _agent = cluster.start_agent("");
    for verdict in ["drop", "reject with tcp reset"] {
        let rule = format!("tcp dport 53 {verdict}");
        let chain = format!("chain fault {{\ntype filter hook input priority 0\n{rule}\n}}");
        cluster.backends.iter().for_each(|backend| backend.nft("fault", &chain));
        let name = format!("lost{}.example", verdict.len());
        ASKED.store(false, Relaxed);
        assert_eq!(Connection::new(&cluster.pod).lookup(&name), address_of(&name).to_string());
    }
}

#[test]
fn names_that_hang_over_tcp_keep_no_neighbour_from_its_large_answer() {
    let cluster = ManifestCluster::default();
    let neighbour = cluster.node.add_pod();
    for server in &cluster.servers {
        server.set_script(|received| match received.is_tcp && received.name.contains("stuck") {
            true => Vec::new(),
            false => answer_as_internet(received),
        });
    }
    let _agent = cluster.start_agent("");
    let _stuck = Vec::from_iter((0..100).map(|number| {
        let mut connection = Connection::new(&cluster.pod);
        connection.send(&query(&format!("many-200.n{number}.stuck.example"), A));
        connection
    }));
    let over_tcp = |ending: &str| {
        let received = cluster.servers.iter().flat_map(|server| server.received(ending));
        received.filter(|query| query.is_tcp).count()
    };
    eventually("the pod has its share of connections", || over_tcp("stuck.example.") >= 32);
    let reply = Connection::new(&neighbour).exchange(&query("many-200.example", A));
    assert_eq!(reply.unwrap().answers.len(), 200);
    assert_eq!(over_tcp("stuck.example."), 32, "it waited until the first had been given up");
}

#[test]
fn retries_over_tcp_leave_connections_for_large_answers() {
    let cluster = ManifestCluster::default();
    let _agent = cluster.start_agent("");
    let hanging = || {
        let received = cluster.servers.iter().flat_map(|server| server.received("hang.example."));
        Vec::from_iter(received.map(|query| query.is_tcp))
    };
    // A second client for a name pays for a retry.
    let _stuck = Vec::from_iter((0..80).map(|number| {
        let mut connection = Connection::new(&cluster.pod);
        connection.send(&query(&format!("a.n{}.hang.example", number / 2), A));
        connection
    }));
    eventually("every name has been asked again", || hanging().len() >= 80);
    let reply = Connection::new(&cluster.pod).exchange(&query("many-200.example", A));
    assert_eq!(reply.unwrap().answers.len(), 200);
    let over_tcp = hanging().into_iter().filter(|&is_tcp| is_tcp).count();
    assert!((1..=16).contains(&over_tcp), "retries took {over_tcp} of the pod's 32 connections");
}

#[test]
fn a_backend_whose_tcp_is_broken_costs_no_client_its_large_answer() {
    let cluster = Cluster::start("");
    // The handshake's packets are short, so it accepts a connection and never hears the query.
    let rule = "tcp dport 53 tcp flags & psh == psh drop";
    let chain = format!("chain fault {{\ntype filter hook input priority 0\n{rule}\n}}");
    cluster.backends[0].nft("fault", &chain);
    let _agent = cluster.start_agent("");
    for count in 100..120 {
        let reply =
            Connection::new(&cluster.pod).exchange(&query(&format!("many-{count}.example"), A));
        assert_eq!(
            reply.map(|it| (it.answers.len(), it.metadata.truncation)),
            Some((count, false))
        );
    }
}
