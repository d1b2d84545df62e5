//! What the kernel answers.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use dns_common::verdict::{Hook, Outcome};
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{RecordType::A, rdata::opt::EdnsOption},
};
use reflex_core::{
    forwarder::Origin,
    resolver::HotReply,
    wire::{Answer, Query},
};
use reflex_lab::{
    cases::{self, Answerer},
    client::{ReplyExt, query, shop_fqdn, with_edns},
    eventually, millis, scripted,
};

use crate::harness::{Family, Harness, IFINDEX, assert_is_agents_reply, hooks_and_families};

#[test]
fn each_case_of_the_table_comes_out_byte_for_byte() {
    let mut harness = Harness::new();
    for case in cases::all() {
        let first = Family::V4.query(&case.query());
        let (at_first, later) = match case.answerer {
            Answerer::KernelRecord => (Outcome::AnswerRecord, Outcome::AnswerRecord),
            Answerer::KernelProof => (Outcome::AnswerProof, Outcome::AnswerProof),
            Answerer::AgentThenKernel => (Outcome::PuntMiss, Outcome::AnswerRecord),
            Answerer::Agent | Answerer::ClusterDns => (Outcome::PuntMiss, Outcome::PuntMiss),
        };
        assert_eq!(harness.run(Hook::Pod, &first).outcome, Some(at_first), "{case:?}");
        for (hook, family) in hooks_and_families() {
            for query in [case.query(), with_edns(case.query(), 4096)] {
                let frame = family.query(&query);
                let (parsed, answer) = harness.resolve(&frame).unwrap();
                let output = harness.run(hook, &frame);
                assert_eq!(output.outcome, Some(later), "{case:?}");
                if later != Outcome::PuntMiss {
                    case.check(&query, &output.message());
                    assert_is_agents_reply(&output.frame, &frame, &parsed, &answer, None);
                }
            }
        }
    }
}

#[test]
fn names_of_every_length_and_shape_are_denied_only_within_the_zone() {
    let mut harness = Harness::new();
    for len in 1..=239 {
        for period in [2, 63] {
            let front = String::from_iter(
                (1..=len).map(|at| if at % period == 0 && at < len { '.' } else { 'X' }),
            );
            for (hook, family) in hooks_and_families() {
                let frame =
                    family.query(&with_edns(query(&format!("{front}.cluster.local"), A), 1232));
                let (parsed, answer) = harness.resolve(&frame).unwrap();
                let output = harness.run(hook, &frame);
                assert_eq!(output.outcome, Some(Outcome::AnswerProof), "{front}");
                let own = Message::from_vec(&answer.render(&parsed, 1232, None, 0)).unwrap();
                assert_eq!(output.message(), own);
                // Past 64 labels hickory stops compressing, and the kernel does not.
                if own.queries[0].name.num_labels() < 60 {
                    assert_is_agents_reply(&output.frame, &frame, &parsed, &answer, None);
                }
            }
            let outside = Family::V4.query(&query(&format!("{front}.cluster.locak"), A));
            assert_eq!(harness.run(Hook::Pod, &outside).outcome, Some(Outcome::PuntMiss));
        }
    }
}

#[test]
fn a_dot_inside_a_label_makes_another_name() {
    let mut harness = Harness::new();
    for name in [
        r"web\.shop.svc.cluster.local",
        r"web.shop.svc.cluster\.local",
        r"gone.shop.svc\.cluster.local",
    ] {
        let output = harness.run(Hook::Pod, &Family::V4.query(&query(name, A)));
        let is_in_zone = name.ends_with("svc.cluster.local");
        assert!(
            output.outcome == Some(Outcome::PuntMiss)
                || is_in_zone && output.message().summary() == "NXDOMAIN",
            "{name}"
        );
    }
}

#[test]
fn cookies_and_padding_are_ignored_and_not_echoed() {
    let mut harness = Harness::new();
    let mut query = with_edns(query(&shop_fqdn("web"), A), 1232);
    let options = query.edns.as_mut().unwrap().options_mut();
    options.insert(EdnsOption::Unknown(10, vec![7; 8]));
    options.insert(EdnsOption::Unknown(12, vec![0; 380]));
    for (hook, family) in hooks_and_families() {
        let frame = family.query(&query);
        let (parsed, answer) = harness.resolve(&frame).unwrap();
        let output = harness.run(hook, &frame);
        assert!(output.message().edns.unwrap().options().as_ref().is_empty());
        assert_is_agents_reply(&output.frame, &frame, &parsed, &answer, None);
    }
}

/// Puts the scripted Internet's answer into the kernel, and returns it.
pub fn insert_hot_reply(
    harness: &mut Harness,
    query: &Message,
    life: Duration,
    origin: Origin,
) -> (Query, Answer) {
    let name = query.queries[0].name.to_ascii().to_lowercase();
    let source = Family::V4.pod().socket;
    let received = scripted::ReceivedQuery {
        name,
        source,
        is_tcp: true,
        at: Instant::now(),
        query: query.clone(),
    };
    let parsed = Query::parse(&query.to_vec().unwrap().into()).unwrap();
    let question = parsed.question.clone();
    let answer =
        Answer::pack(&parsed.question, scripted::answer_as_internet(&received).remove(0).into());
    let hot = HotReply {
        search: None,
        question,
        answer: answer.clone().into(),
        expires_at: Instant::now() + life,
        ttl_surplus: 0,
        scopes: Vec::new(),
        origin,
    };
    harness.datapath.records.insert_hot(hot, Instant::now());
    (parsed, answer)
}

#[test]
fn a_hot_reply_counts_down_and_ends() {
    let mut harness = Harness::new();
    harness.run(Hook::Pod, &Family::V4.query(&query("warm-up.example", A)));
    let queries = [query("alias.example", A), query("missing.example", A)];
    queries
        .iter()
        .for_each(|query| _ = insert_hot_reply(&mut harness, query, millis(3000), Origin::Agent));
    let mut ttls = [Vec::new(), Vec::new()];
    eventually("both have expired", || {
        let runs = queries.each_ref().map(|query| harness.run(Hook::Pod, &Family::V4.query(query)));
        for (output, ttls) in runs
            .iter()
            .zip(&mut ttls)
            .filter(|(output, _)| output.outcome == Some(Outcome::AnswerHot))
        {
            ttls.extend(output.message().all_sections().map(|record| record.ttl));
        }
        runs.iter().all(|output| output.outcome == Some(Outcome::PuntMiss))
    });
    for mut ttls in ttls {
        ttls.dedup();
        assert_eq!(ttls, [3, 2, 1]);
    }
}

#[test]
fn addresses_take_turns_and_cnames_stay_in_front() {
    let mut harness = Harness::new();
    let query = query("alias.example", A);
    insert_hot_reply(&mut harness, &query, millis(600_000), Origin::Agent);
    let mut firsts = HashMap::<_, u32>::new();
    for _ in 0..3000 {
        let reply = harness.run(Hook::Pod, &Family::V4.query(&query)).message();
        assert_eq!(
            (reply.code(), reply.answers[0].data.to_string()),
            (ResponseCode::NoError, "many-3.example.".to_owned())
        );
        assert_eq!(reply.summary(), "198.19.0.1 198.19.0.2 198.19.0.3");
        *firsts.entry(reply.addresses()[0]).or_default() += 1;
    }
    assert!(
        firsts.len() == 3 && firsts.values().all(|count| (850..1150).contains(count)),
        "{firsts:?}"
    );
}

#[test]
fn replies_of_every_size_fit_the_client_and_the_link_or_are_punted() {
    let mut harness = Harness::new();
    for (count, mtu) in (1..=76).flat_map(|count| [(count, 1500), (count, 1000)]) {
        harness.datapath.permissions.set_link(IFINDEX, mtu, true).unwrap();
        let plain = query(&format!("many-{count}.example"), A);
        let (_, answer) = insert_hot_reply(&mut harness, &plain, millis(600_000), Origin::Agent);
        for (query, (hook, family)) in [plain.clone(), with_edns(plain, 4096)]
            .iter()
            .flat_map(|query| hooks_and_families().map(move |way| (query, way)))
        {
            let frame = family.query(query);
            let parsed = Query::parse(&query.to_vec().unwrap().into()).unwrap();
            let output = harness.run(hook, &frame);
            let len = answer.render(&parsed, usize::MAX, None, 0).len();
            let room = mtu as usize - if family == Family::V4 { 28 } else { 48 };
            if len <= parsed.udp_limit().min(1232).min(room) {
                assert_is_agents_reply(
                    &output.frame,
                    &frame,
                    &parsed,
                    &answer,
                    Some(output.message().answers[0].ttl),
                );
            } else {
                assert!(
                    matches!(output.outcome, Some(Outcome::PuntTooBig | Outcome::PuntMiss)),
                    "{count} records"
                );
            }
        }
    }
}

/// The datapath treats a checksum that equals the pseudo-header's sum as offloaded, unless it is
/// also the correct full checksum.
#[test]
fn a_whole_checksum_that_looks_unfinished_gets_a_whole_one() {
    let mut harness = Harness::new();
    for family in Family::BOTH {
        let mut message = query(&shop_fqdn("web"), A).to_vec().unwrap();
        let words = |address: IpAddr| match address {
            IpAddr::V4(v4) => v4.to_ipv6_compatible().segments(),
            IpAddr::V6(v6) => v6.segments(),
        };
        let addresses = [family.pod(), family.service()].map(|end| words(end.socket.ip()));
        let sum = addresses.as_flattened().iter().map(|&word| usize::from(word)).sum::<usize>();
        let pseudo_header = (((sum + 17 + 8 + message.len()) % 0xffff) as u16).to_be_bytes();
        let with_id = |id: u16| {
            message[..2].copy_from_slice(&id.to_be_bytes());
            let frame = family.frame(&message);
            frame[..frame.len() - message.len()].ends_with(&pseudo_header).then_some(frame)
        };
        let frame = (0..=u16::MAX).find_map(with_id).unwrap();
        let (asked, answer) = harness.resolve(&frame).unwrap();
        assert_is_agents_reply(
            &harness.run(Hook::Pod, &frame).frame,
            &frame,
            &asked,
            &answer,
            None,
        );
    }
}
