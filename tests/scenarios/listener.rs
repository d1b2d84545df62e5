//! `--listen`.

use std::net::{SocketAddr, TcpStream};

use hickory_proto::{
    op::{Message, OpCode, ResponseCode},
    rr::RecordType::{A, PTR},
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use reflex_lab::{
    cases::{self, Answerer},
    client::{Client, ReplyExt, query, read_framed, shop_fqdn, with_edns, write_framed},
    cluster::{ManifestCluster, WEB},
    millis,
    node::GATEWAY,
    objects,
};
use socket2::{Domain, Socket, Type};

#[test]
fn each_case_of_the_table_comes_out_over_udp_and_tcp() {
    let cluster = ManifestCluster::default();
    cluster.write_manifest("web", &[]);
    std::fs::copy(cases::MANIFEST, cluster.manifests.join("cases.yaml")).unwrap();
    let _agent = cluster.start_agent("--listen 127.0.0.1:5353 --listen [::1]:5353");
    for server in ["127.0.0.1:5353", "[::1]:5353"] {
        let client = Client::connect(&cluster.node, server.parse::<SocketAddr>().unwrap());
        for case in cases::all() {
            for query in [case.query(), with_edns(case.query(), 1232)] {
                let replies = [client.exchange(&query).unwrap(), client.exchange_over_tcp(&query)];
                replies
                    .iter()
                    .filter(|_| case.answerer != Answerer::ClusterDns)
                    .for_each(|reply| case.check(&query, reply));
            }
            let mut received =
                cluster.servers.iter().flat_map(|server| server.received(&case.name));
            assert_eq!(
                received.any(|received| received.query.queries == case.query().queries),
                case.answerer == Answerer::ClusterDns,
                "{case:?}"
            );
        }
    }
}

#[test]
fn it_serves_allowed_sources_from_the_address_that_they_asked() {
    let cluster = ManifestCluster::default();
    let agent = cluster.start_agent("--listen [::]:53");
    // Both queries reach one socket in order, so the second reply shows that the first was read.
    let denied = Client::connect(&cluster.pod, (GATEWAY, 53)).with_timeout(millis(300));
    denied.send(&query(&shop_fqdn("web"), A));
    assert_eq!(Client::connect(&cluster.node, ([127, 0, 0, 9], 53)).lookup(&shop_fqdn("web")), WEB);
    assert_eq!(denied.receive(), None);
    agent.terminate();
    let _agent = cluster
        .start_agent("--listen 0.0.0.0:53 --listen [::]:53 --allow-from 10.244.0.0/16,fd00::/8");
    for server in ["192.168.50.1:53", "10.244.1.1:53", "[fd50::1]:53"] {
        assert_eq!(
            Client::connect(&cluster.pod, server.parse::<SocketAddr>().unwrap())
                .lookup(&shop_fqdn("web")),
            WEB
        );
    }
}

#[test]
fn a_slow_query_holds_up_no_other_on_its_connection() {
    let cluster = ManifestCluster::default();
    let _agent = cluster.start_agent("--listen 127.0.0.1:53");
    let mut stream = cluster.node.enter(|| TcpStream::connect("127.0.0.1:53")).unwrap();
    let mut update = query("a.example", A);
    update.metadata.op_code = OpCode::Update;
    for query in [query("a.hang.example", A), query(&shop_fqdn("web"), A), update] {
        write_framed(&mut stream, &query.to_vec().unwrap());
    }
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    let codes = std::iter::from_fn(|| read_framed(&mut stream))
        .map(|reply| Message::from_vec(&reply).unwrap().code());
    assert_eq!(
        Vec::from_iter(codes),
        [ResponseCode::NoError, ResponseCode::NotImp, ResponseCode::ServFail]
    );
}

#[test]
fn as_the_only_dns_it_meets_the_specification_and_asks_no_other_agent() {
    let cluster = ManifestCluster::default();
    let mut dns = objects::dns_service(&cluster.backends.each_ref(), 53);
    dns[1]["endpoints"][0]["addresses"][0] = GATEWAY.to_string().into();
    cluster.write_manifest("dns", &dns);
    cluster.write_manifest("web", &[]);
    std::fs::copy(cases::MANIFEST, cluster.manifests.join("cases.yaml")).unwrap();
    let _agent = cluster
        .start_agent(&format!("--listen 0.0.0.0:53 --upstream {}", cluster.backends[0].address));
    let client = Client::connect(&cluster.node, ([127, 0, 0, 1], 53));
    for case in cases::all().into_iter().filter(|case| case.answerer != Answerer::ClusterDns) {
        let query = case.query();
        [client.exchange(&query).unwrap(), client.exchange_over_tcp(&query)]
            .iter()
            .for_each(|reply| case.check(&query, reply));
    }
    for (name, qtype, summary) in [
        ("1.7.244.10.in-addr.arpa", PTR, shop_fqdn("db-0.db")),
        ("2.7.244.10.in-addr.arpa", PTR, shop_fqdn("10-244-7-2.db")),
        (
            "1.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.7.0.0.0.0.0.d.f.ip6.arpa",
            PTR,
            shop_fqdn("db-0.db"),
        ),
        (&shop_fqdn("10-0-0-1.web"), A, "NXDOMAIN".to_owned()),
        (&shop_fqdn("pay"), A, reflex_lab::scripted::address_of("pay.example").to_string()),
    ] {
        let replies = [
            Client::new(&cluster.pod).ask(name, qtype),
            client.exchange_over_tcp(&query(name, qtype)),
        ];
        assert_eq!(replies.map(|reply| reply.summary()), [summary.as_str(); 2]);
    }
    assert_eq!(cluster.count_backend_queries("cluster.local."), 0);
}

#[test]
fn connections_that_are_held_open_lock_nobody_out_and_cost_little() {
    let cluster = ManifestCluster::default();
    let endpoints =
        (0..1000).map(|number| ("", [10, 200, (number / 250) as u8, number as u8].into()));
    let big = [objects::headless("big"), objects::slice("big", &Vec::from_iter(endpoints))];
    cluster.write_manifest("big", &big);
    let agent = cluster.start_agent("--listen 127.0.0.1:53");
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let client = Client::connect(&cluster.node, ([127, 0, 0, 1], 53));
    let large = query(&shop_fqdn("big"), A).to_vec().unwrap();
    let unread = [&(large.len() as u16).to_be_bytes(), &large[..]].concat().repeat(30);
    let unfinished = format!("GET /metrics HTTP/1.1\r\nx: {}", "x".repeat(8000));
    let before = agent.memory("VmHWM");
    let hold = |address, bytes: &[u8]| {
        let stream = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        stream.set_recv_buffer_size(1024).unwrap();
        stream.connect(&SocketAddr::from(address).into()).unwrap();
        let _ = stream.send(bytes);
        stream
    };
    let _held = cluster.node.enter(|| {
        let both = |_| {
            [
                hold(([127, 0, 0, 1], 53), &unread),
                hold(([127, 0, 0, 1], 9453), unfinished.as_bytes()),
            ]
        };
        Vec::from_iter((0..800).map(both))
    });
    assert_eq!(agent.http_status("/healthz"), Some(200));
    assert_eq!(client.exchange_over_tcp(&query(&shop_fqdn("web"), A)).summary(), WEB);
    assert!(agent.descriptors() < 512 + 64 + 200, "{}", agent.descriptors());
    let grown = agent.memory("VmHWM") - before;
    assert!(grown < 16 << 10, "{grown} KiB");
}
