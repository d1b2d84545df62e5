//! `--listen`.

use std::net::{SocketAddr, TcpStream};

use hickory_proto::{
    op::{Message, OpCode, ResponseCode},
    rr::RecordType::{A, PTR},
};
use reflex_lab::{
    cases::{self, Who},
    client::{Client, Reply, in_shop, query, read_framed, with_edns, write_framed},
    cluster::{Sketch, WEB},
    millis,
    node::GATEWAY,
    objects,
};

#[test]
fn each_case_of_the_table_comes_out_over_udp_and_tcp() {
    let sketch = Sketch::default();
    sketch.write("web", &[]);
    std::fs::copy(cases::MANIFEST, sketch.manifests.join("cases.yaml")).unwrap();
    let _agent = sketch.agent("--listen 127.0.0.1:5353 --listen [::1]:5353");
    for server in ["127.0.0.1:5353", "[::1]:5353"] {
        let client = Client::of(&sketch.node, server.parse::<SocketAddr>().unwrap());
        for case in cases::all() {
            for query in [case.query(), with_edns(case.query(), 1232)] {
                let replies = [client.exchange(&query).unwrap(), client.over_tcp(&query)];
                replies
                    .iter()
                    .filter(|_| case.who != Who::Asked)
                    .for_each(|reply| case.check(&query, reply));
            }
            let mut seen = sketch.servers.iter().flat_map(|server| server.seen(&case.name));
            assert_eq!(
                seen.any(|seen| seen.query.queries == case.query().queries),
                case.who == Who::Asked,
                "{case:?}"
            );
        }
    }
}

#[test]
fn it_serves_allowed_sources_from_the_address_that_they_asked() {
    let sketch = Sketch::default();
    let agent = sketch.agent("--listen [::]:53");
    assert_eq!(Client::of(&sketch.node, ([127, 0, 0, 9], 53)).lookup(&in_shop("web")), WEB);
    assert_eq!(
        Client::of(&sketch.pod, (GATEWAY, 53)).waiting(millis(300)).lookup(&in_shop("web")),
        "no reply"
    );
    agent.terminate();
    let _agent =
        sketch.agent("--listen 0.0.0.0:53 --listen [::]:53 --allow-from 10.244.0.0/16,fd00::/8");
    for server in ["192.168.50.1:53", "10.244.1.1:53", "[fd50::1]:53"] {
        assert_eq!(
            Client::of(&sketch.pod, server.parse::<SocketAddr>().unwrap()).lookup(&in_shop("web")),
            WEB
        );
    }
}

#[test]
fn a_slow_query_holds_up_no_other_on_its_connection() {
    let sketch = Sketch::default();
    let _agent = sketch.agent("--listen 127.0.0.1:53");
    let mut stream = sketch.node.enter(|| TcpStream::connect("127.0.0.1:53")).unwrap();
    let mut update = query("a.example", A);
    update.metadata.op_code = OpCode::Update;
    for query in [query("a.hang.example", A), query(&in_shop("web"), A), update] {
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
    let sketch = Sketch::default();
    let mut dns = objects::dns_service(&sketch.backends.each_ref(), 53);
    dns[1]["endpoints"][0]["addresses"][0] = GATEWAY.to_string().into();
    sketch.write("dns", &dns);
    sketch.write("web", &[]);
    std::fs::copy(cases::MANIFEST, sketch.manifests.join("cases.yaml")).unwrap();
    let _agent =
        sketch.agent(&format!("--listen 0.0.0.0:53 --upstream {}", sketch.backends[0].address));
    let client = Client::of(&sketch.node, ([127, 0, 0, 1], 53));
    for case in cases::all().into_iter().filter(|case| case.who != Who::Asked) {
        let query = case.query();
        [client.exchange(&query).unwrap(), client.over_tcp(&query)]
            .iter()
            .for_each(|reply| case.check(&query, reply));
    }
    for (name, qtype, gist) in [
        ("1.7.244.10.in-addr.arpa", PTR, in_shop("db-0.db")),
        ("2.7.244.10.in-addr.arpa", PTR, in_shop("10-244-7-2.db")),
        (
            "1.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.0.7.0.0.0.0.0.d.f.ip6.arpa",
            PTR,
            in_shop("db-0.db"),
        ),
        (&in_shop("10-0-0-1.web"), A, "NXDOMAIN".to_owned()),
        (&in_shop("pay"), A, reflex_lab::scripted::address_of("pay.example").to_string()),
    ] {
        let replies =
            [Client::new(&sketch.pod).ask(name, qtype), client.over_tcp(&query(name, qtype))];
        assert_eq!(replies.map(|reply| reply.gist()), [gist.as_str(); 2]);
    }
    assert_eq!(sketch.asked("cluster.local."), 0);
}
