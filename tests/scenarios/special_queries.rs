//! Queries with DO, CD or a client subnet, and the one answer that a stub zone has for all of them.

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{
        Name, RData, Record,
        RecordType::{A, AXFR, RRSIG},
        rdata::{
            NULL,
            opt::{ClientSubnet, EdnsCode, EdnsOption},
        },
    },
};
use reflex_lab::{
    backend::set_black_hole,
    client::{Client, ReplyExt, query, with_edns},
    cluster::ManifestCluster,
    connection::Connection,
    scripted::{ScriptedServer, answer, answer_as_internet},
    stub::{Libc, StubResolver},
};

type Edit = fn(&mut Message);

const KINDS: [Edit; 5] = [
    |_| {},
    |query| _ = query.edns.as_mut().unwrap().set_dnssec_ok(true),
    |query| query.metadata.checking_disabled = true,
    |query| add_option(query, EdnsOption::Subnet(ClientSubnet::new([7, 0, 0, 0].into(), 8, 0))),
    |query| add_option(query, EdnsOption::Subnet(ClientSubnet::new([9, 0, 0, 0].into(), 8, 0))),
];

fn add_option(query: &mut Message, option: EdnsOption) {
    query.edns.as_mut().unwrap().options_mut().insert(option);
}

fn edited(name: &str, edit: Edit) -> Message {
    let mut query = with_edns(query(name, A), 1232);
    edit(&mut query);
    query
}

fn subnet(message: &Message) -> Option<ClientSubnet> {
    match message.edns.as_ref()?.option(EdnsCode::Subnet)? {
        EdnsOption::Subnet(subnet) => Some(*subnet),
        _ => None,
    }
}

/// An address that shows the bits and the subnet that a query has.
fn address_for(query: &Message) -> std::net::IpAddr {
    let dnssec_ok = query.edns.as_ref().is_some_and(|edns| edns.flags().dnssec_ok);
    let network = subnet(query).map_or(0, |it| it.addr().to_string().as_bytes()[0]);
    [198, dnssec_ok.into(), query.metadata.checking_disabled.into(), network].into()
}

#[test]
fn each_is_forwarded_with_its_bits_and_never_gets_anothers_reply() {
    let cluster = ManifestCluster::default();
    for server in &cluster.servers {
        server.set_script(|received| {
            let query = &received.query;
            let mut reply =
                with_edns(answer(query, ResponseCode::NoError, &[address_for(query)], 60), 1232);
            reply.metadata.authentic_data = true;
            if let Some(mut subnet) = subnet(query) {
                subnet.set_scope_prefix(6);
                add_option(&mut reply, EdnsOption::Subnet(subnet));
            }
            vec![reply]
        });
    }
    let agent = cluster.start_agent("");
    set_black_hole(&cluster.backends[0], true);
    for (name, kinds) in [
        ("up.example", KINDS),
        ("down.example", {
            let mut it = KINDS;
            it.reverse();
            it
        }),
    ] {
        for edit in kinds {
            let query = edited(name, edit);
            let scope = subnet(&query).map(|it| ClientSubnet::new(it.addr(), 8, 6));
            let over_udp = [&*cluster.pod, &cluster.node, &cluster.node.host]
                .map(|it| Client::new(it).exchange(&query));
            for reply in
                over_udp.into_iter().chain([Connection::new(&cluster.pod).exchange(&query)])
            {
                let reply = reply.expect("a dead backend is bypassed");
                let dnssec_ok = query.edns.as_ref().unwrap().flags().dnssec_ok;
                assert_eq!(reply.metadata.authentic_data, dnssec_ok);
                assert_eq!((reply.addresses(), subnet(&reply)), (vec![address_for(&query)], scope));
            }
        }
        assert_eq!(cluster.count_backend_queries(&format!("{name}.")), KINDS.len());
    }
    assert_eq!(agent.queries(&["hot"]), 2, "the plain query's third time");
}

/// The proof of a wildcard is there, and a validator rejects an answer without it.
#[test]
fn with_do_the_authority_section_is_never_left_out_without_tc() {
    let cluster = ManifestCluster::default();
    for server in &cluster.servers {
        server.set_script(|received| {
            let mut reply = answer_as_internet(received).remove(0);
            let data = RData::Unknown { code: RRSIG, rdata: NULL::with(vec![1; 600]) };
            reply.authorities.push(Record::from_rdata(Name::root(), 60, data));
            vec![reply]
        });
    }
    let _agent = cluster.start_agent("");
    let ask = |size, dnssec_ok| {
        let mut query = with_edns(query("wildcard.example", A), size);
        query.edns.as_mut().unwrap().set_dnssec_ok(dnssec_ok);
        let reply = Client::new(&cluster.pod).exchange(&query).unwrap();
        (reply.metadata.truncation, reply.authorities.len())
    };
    assert_eq!([ask(512, true), ask(1232, true)], [(true, 0), (false, 1)]);
    assert_eq!(ask(512, false), (false, 0));
}

#[test]
fn a_stub_zone_has_one_answer_and_none_of_its_names_reaches_cluster_dns() {
    let cluster = ManifestCluster::default();
    let stub_pod = cluster.node.add_pod();
    let _stub = ScriptedServer::start(&stub_pod, 53);
    let agent = cluster.start_agent(&format!(
        "--stub-zone corp.example={} --nxdomain gone.example",
        stub_pod.address
    ));
    cluster.node.write("etc/resolv.conf", "nameserver 10.96.0.10\n");
    let glibc = StubResolver::build(Libc::Glibc);
    let unknown_option: Edit = |query| add_option(query, EdnsOption::Unknown(3, Vec::new()));
    let unknown_flag: Edit = |query| query.metadata.authoritative = true;
    for client in [&*cluster.pod, &cluster.node] {
        assert_eq!(glibc.addresses(client, "many-40.corp.example.").split(' ').count(), 40);
        for edit in KINDS.into_iter().chain([unknown_option, unknown_flag]) {
            for (name, count) in [("many-40.corp.example", 40), ("a.gone.example", 0)] {
                let query = edited(name, edit);
                let replies = [
                    Client::new(client).exchange(&query),
                    Connection::new(client).exchange(&query),
                ];
                assert_eq!(
                    replies.map(|reply| reply.unwrap().answers.len()),
                    [count; 2],
                    "{query}"
                );
            }
        }
        let transfer = Connection::new(client).exchange(&query("corp.example", AXFR));
        assert_eq!(transfer.unwrap().code(), ResponseCode::Refused);
    }
    let before = agent.metric("truncated_replies_total", &[]);
    assert!(Client::new(&cluster.pod).ask("many-40.corp.example", A).metadata.truncation);
    assert_eq!(agent.metric("truncated_replies_total", &[]), before + 1);
    agent.terminate();

    // This pod has no permit to be relayed by, so its other connections take the ordinary path.
    let _agent = cluster
        .start_agent(&format!("--stub-zone corp.example={} --misses steer", stub_pod.address));
    assert_eq!(glibc.addresses(&cluster.pod, "many-40.corp.example.").split(' ').count(), 40);
    assert_eq!(cluster.count_backend_queries("example."), 0);
}
