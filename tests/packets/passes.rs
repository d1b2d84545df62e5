//! What the kernel leaves alone. The harness checks that a pass changes no byte.

use std::time::Duration;

use dns_common::verdict::Outcome::{self, *};
use etherparse::{
    IpFragOffset, IpHeaders, IpNumber, Ipv4Header, Ipv6Extensions, Ipv6FragmentHeader, Ipv6Header,
    Ipv6RawExtHeader, PacketBuilder,
};
use hickory_proto::{
    op::{Message, MessageType, OpCode},
    rr::{
        DNSClass, Name, Record, RecordType,
        rdata::opt::{ClientSubnet, EdnsOption},
    },
};
use reflex_core::{
    routes::Freshness,
    wire::frame::{self, FrameAddress},
};
use reflex_lab::client::{query, shop_fqdn, with_edns};

use crate::harness::{Family, Harness, hooks_and_families};

fn web() -> Message {
    query(&shop_fqdn("web"), RecordType::A)
}

/// A query that would be answered, after `edit`.
fn edited(edit: fn(&mut Message)) -> Vec<u8> {
    let mut query = with_edns(web(), 1232);
    edit(&mut query);
    query.to_vec().unwrap()
}

#[test]
fn messages_that_are_not_plain_lookups_get_no_stored_reply() {
    let plain = web().to_vec().unwrap();
    let with_wire_name = |name: &[u8]| [&plain[..12], name, &[0, 1, 0, 1]].concat();
    let label = [&[63][..], &[b'a'; 63]].concat();
    let mut cases = vec![
        ("an update", edited(|query| query.metadata.op_code = OpCode::Update), PassUnsupported),
        ("a notify", edited(|query| query.metadata.op_code = OpCode::Notify), PassUnsupported),
        (
            "a reply",
            edited(|query| query.metadata.message_type = MessageType::Response),
            PassUnsupported,
        ),
        ("TC", edited(|query| query.metadata.truncation = true), PassUnsupported),
        ("CD", edited(|query| query.metadata.checking_disabled = true), PuntMiss),
        ("DO", edited(|query| _ = query.edns.as_mut().unwrap().set_dnssec_ok(true)), PuntMiss),
        (
            "EDNS 1",
            edited(|query| _ = query.edns.as_mut().unwrap().set_version(1)),
            PassUnsupported,
        ),
        ("class CH", edited(|query| query.queries[0].query_class = DNSClass::CH), PassUnsupported),
        ("AXFR", edited(|query| query.queries[0].query_type = RecordType::AXFR), PassUnsupported),
        ("no question", edited(|query| query.queries.clear()), PassUnsupported),
        (
            "two questions",
            edited(|query| query.queries.push(query.queries[0].clone())),
            PassUnsupported,
        ),
        (
            "a signature",
            edited(|query| {
                query.additionals.push(Record::update0(Name::root(), 0, RecordType::TSIG))
            }),
            PassUnsupported,
        ),
        (
            "client subnet",
            edited(|query| {
                query
                    .edns
                    .as_mut()
                    .unwrap()
                    .options_mut()
                    .insert(EdnsOption::Subnet(ClientSubnet::new([10, 0, 0, 0].into(), 8, 0)))
            }),
            PuntMiss,
        ),
        (
            "an unknown option",
            edited(|query| {
                query.edns.as_mut().unwrap().options_mut().insert(EdnsOption::Unknown(3, vec![]))
            }),
            PassUnsupported,
        ),
        (
            "over 512 bytes",
            edited(|query| {
                query
                    .edns
                    .as_mut()
                    .unwrap()
                    .options_mut()
                    .insert(EdnsOption::Unknown(12, vec![0; 500]))
            }),
            PassUnsupported,
        ),
        ("a pointer", with_wire_name(b"\x03web\xc0\x0c"), PassMalformed),
        ("a label of 64", with_wire_name(&[&[64][..], &[b'a'; 64], &[0]].concat()), PassMalformed),
        (
            "a name of 256",
            with_wire_name(&[&label.repeat(3)[..], &[62], &[b'a'; 62], &[0]].concat()),
            PassMalformed,
        ),
        ("a byte behind", [&plain[..], &[0]].concat(), PassMalformed),
    ];
    for whole in [plain.clone(), edited(|_| {})] {
        cases.extend(
            (0..whole.len()).map(|len| ("cut short", whole[..len].to_vec(), PassMalformed)),
        );
    }
    let mut harness = Harness::new();
    for (hook, family) in hooks_and_families() {
        assert_eq!(harness.run(hook, &family.frame(&edited(|_| {}))).outcome, Some(AnswerRecord));
        for (what, message, outcome) in &cases {
            assert_eq!(
                harness.run(hook, &family.frame(message)).outcome,
                Some(*outcome),
                "{what}, {} bytes",
                message.len()
            );
        }
    }
}

fn frame_with_ip(ip: IpHeaders) -> Vec<u8> {
    let mut frame = Vec::new();
    let link = PacketBuilder::ethernet2(Family::V4.pod().mac, Family::V4.service().mac);
    link.ip(ip).udp(40000, 53).write(&mut frame, &web().to_vec().unwrap()).unwrap();
    frame
}

fn with_ipv4(edit: fn(&mut Ipv4Header)) -> Vec<u8> {
    let mut header =
        Ipv4Header::new(0, 64, IpNumber::UDP, [10, 244, 0, 2], [10, 96, 0, 10]).unwrap();
    edit(&mut header);
    frame_with_ip(IpHeaders::Ipv4(header, Default::default()))
}

fn with_ipv6(extensions: Ipv6Extensions) -> Vec<u8> {
    let [source, destination] = ["fd00:244::2", "fd00:96::a"]
        .map(|address| address.parse::<std::net::Ipv6Addr>().unwrap().octets());
    frame_with_ip(IpHeaders::Ipv6(
        Ipv6Header { source, destination, hop_limit: 64, ..Ipv6Header::default() },
        extensions,
    ))
}

#[test]
fn packets_that_are_not_bare_datagrams_pass() {
    let options = Ipv6RawExtHeader::new_raw(IpNumber::UDP, &[1, 4, 0, 0, 0, 0]).unwrap();
    let fragment = Ipv6FragmentHeader::new(IpNumber::UDP, IpFragOffset::ZERO, true, 1);
    let plain = with_ipv4(|_| {});
    let with_byte = |at: usize, byte: u8| [&plain[..at], &[byte], &plain[at + 1..]].concat();
    let mut tcp = Vec::new();
    let builder = PacketBuilder::ethernet2([2; 6], [4; 6])
        .ipv4([10, 244, 0, 2], [10, 96, 0, 10], 64)
        .tcp(40000, 53, 1, 1);
    builder.write(&mut tcp, &web().to_vec().unwrap()).unwrap();
    let cases: [(&str, Vec<u8>, Option<Outcome>); _] = [
        ("bare IPv4", plain.clone(), Some(AnswerRecord)),
        ("bare IPv6", with_ipv6(Ipv6Extensions::default()), Some(AnswerRecord)),
        ("Ethernet padding", [&plain[..], &[0; 9]].concat(), Some(AnswerRecord)),
        ("TCP", tcp, None),
        ("a VLAN tag", [&plain[..12], &[0x81, 0, 0, 5], &plain[12..]].concat(), None),
        ("ARP", with_byte(13, 6), None),
        ("IP options", with_ipv4(|header| header.options = [1, 1, 1, 0].into()), None),
        ("a first fragment", with_ipv4(|header| header.more_fragments = true), None),
        (
            "a last fragment",
            with_ipv4(|header| header.fragment_offset = IpFragOffset::try_new(8).unwrap()),
            None,
        ),
        (
            "hop-by-hop options",
            with_ipv6(Ipv6Extensions {
                hop_by_hop_options: Some(options.clone()),
                ..Default::default()
            }),
            None,
        ),
        (
            "destination options",
            with_ipv6(Ipv6Extensions { destination_options: Some(options), ..Default::default() }),
            None,
        ),
        (
            "an IPv6 fragment",
            with_ipv6(Ipv6Extensions { fragment: Some(fragment), ..Default::default() }),
            None,
        ),
        ("a bad IP checksum", with_byte(24, !plain[24]), Some(PassMalformed)),
        ("a UDP length too short", with_byte(39, plain[39] - 1), Some(PassMalformed)),
        ("a frame cut short", plain[..plain.len() - 1].to_vec(), Some(PassMalformed)),
        ("a multicast MAC", with_byte(0, 1), Some(PassUnsupported)),
        (
            "an agent's own query",
            with_ipv4(|header| header.time_to_live = 255),
            Some(PassFromAgent),
        ),
    ];
    let mut harness = Harness::new();
    for hook in dns_common::verdict::Hook::ALL {
        for (what, frame, outcome) in &cases {
            assert_eq!(harness.run(hook, frame).outcome, *outcome, "{what} at {hook:?}");
        }
    }
}

#[test]
fn other_servers_ports_and_sources_pass() {
    let mut harness = Harness::new();
    for (hook, family) in hooks_and_families() {
        let pod = family.pod();
        let service = family.service();
        let at = |like: FrameAddress, sockets: [&str; 2]| FrameAddress {
            socket: sockets[family as usize].parse().unwrap(),
            ..like
        };
        let mut outcome = |from, to| {
            harness
                .run(hook, &frame::build(from, to, 64, &web().to_vec().unwrap()).unwrap())
                .outcome
        };
        assert_eq!(outcome(pod, at(service, ["10.96.0.10:5353", "[fd00:96::a]:5353"])), None);
        assert_eq!(
            outcome(pod, at(service, ["10.96.0.11:53", "[fd00:96::b]:53"])),
            Some(PassNotServed)
        );
        assert_eq!(
            outcome(at(pod, ["203.0.113.1:9", "[2001:db8::1]:9"]), service),
            Some(PassSource)
        );
        let as_neighbour =
            if hook == dns_common::verdict::Hook::Pod { PassSource } else { AnswerRecord };
        assert_eq!(
            outcome(at(pod, ["10.244.0.3:9", "[fd00:244::3]:9"]), service),
            Some(as_neighbour)
        );
    }
}

#[test]
fn nothing_is_answered_without_a_lease_or_from_a_zone_that_is_not_live() {
    let mut harness = Harness::new();
    let expect = |harness: &mut Harness, outcome| {
        for ((hook, family), name) in
            hooks_and_families().flat_map(|way| [(way, "web"), (way, "gone")])
        {
            assert_eq!(
                harness.run(hook, &family.query(&query(&shop_fqdn(name), RecordType::A))).outcome,
                Some(outcome)
            );
        }
    };
    harness.set_freshness(Freshness::Stale);
    expect(&mut harness, PuntMiss);
    harness.set_freshness(Freshness::Live);
    harness.datapath.lease.renew(Duration::ZERO).unwrap();
    // The datapath's clock lags by up to a tick.
    std::thread::sleep(reflex_lab::millis(50));
    expect(&mut harness, PassLeaseLapsed);
}
