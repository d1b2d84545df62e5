//! The kernel's records at their limits.

use std::{net::Ipv4Addr, sync::Arc, time::Instant};

use dns_common::verdict::{Hook, Outcome};
use hickory_proto::rr::{
    Name,
    RecordType::{A, PTR},
};
use reflex_core::{
    forwarder::Origin,
    model::{Change, Key, Object, Service, ServiceKind},
    records::Capacity,
};
use reflex_lab::{
    client::{query, shop_fqdn},
    millis,
};

use crate::{
    answers::insert_hot_reply,
    harness::{Family, Harness, assert_is_agents_reply},
};

/// With the default, on-demand records reach their limit on memory before the map is full.
const CAPACITY: Capacity = Capacity(20_000);
/// The capacity of `reflex_present`. It also holds the namespaces, so this many Services overflow
/// it.
const SERVICES: usize = CAPACITY.0 as usize / 2;

fn outcome(harness: &mut Harness, name: &str) -> Outcome {
    harness.run(Hook::Pod, &Family::V4.query(&query(name, A))).outcome.unwrap()
}

fn address(number: usize) -> Ipv4Addr {
    Ipv4Addr::from(0x0b00_0000 + number as u32)
}

fn set_services(harness: &mut Harness, numbers: std::ops::Range<usize>, exist: bool) {
    for number in numbers {
        let key = Key::new("shop", &format!("s{number}"));
        let kind = ServiceKind::ClusterIp(vec![address(number).into()]);
        let service = Some(Object::Service(Arc::new(Service {
            key,
            kind,
            ports: Vec::new(),
            external_addresses: Vec::new(),
            is_node_local: false,
            selector: None,
        })));
        let change = if exist {
            Change { old: None, new: service }
        } else {
            Change { old: service, new: None }
        };
        harness.datapath.records.invalidate(harness.resolver.apply(change));
    }
    harness.sync_records();
}

#[test]
fn full_maps_deny_nothing_and_drop_hot_replies_first() {
    let mut harness = Harness::with_capacity(CAPACITY);
    insert_hot_reply(&mut harness, &query("a.example", A), millis(600_000), Origin::Agent);
    set_services(&mut harness, 0..SERVICES, true);
    for number in (0..SERVICES).step_by(97).chain(9_980..10_000) {
        assert_ne!(outcome(&mut harness, &shop_fqdn(&format!("s{number}"))), Outcome::AnswerProof);
    }
    assert_eq!(outcome(&mut harness, &shop_fqdn("gone")), Outcome::PuntMiss);
    // A record that did not fit is loaded when it is asked for, and evicts another.
    let reverse = |number| Name::from(address(number)).to_string();
    let both = |number| [query(&shop_fqdn(&format!("s{number}")), A), query(&reverse(number), PTR)];
    for question in (0..SERVICES).flat_map(both) {
        let frame = Family::V4.query(&question);
        let (query, answer) = harness.resolve(&frame).unwrap();
        assert_is_agents_reply(
            &harness.run(Hook::Pod, &frame).frame,
            &frame,
            &query,
            &answer,
            None,
        );
    }
    assert_eq!(outcome(&mut harness, "a.example"), Outcome::PuntMiss);
    assert_eq!(outcome(&mut harness, &shop_fqdn("web")), Outcome::AnswerRecord);
    set_services(&mut harness, 0..1000, false);
    assert_eq!(outcome(&mut harness, &shop_fqdn("gone")), Outcome::AnswerProof);
    assert_ne!(outcome(&mut harness, &shop_fqdn("s9999")), Outcome::AnswerProof);
}

#[test]
fn one_pod_cannot_displace_the_hot_replies_of_another() {
    let mut harness = Harness::new();
    let mut insert = |name: &str, pod| {
        drop(insert_hot_reply(&mut harness, &query(name, A), millis(600_000), Origin::Pod(pod)))
    };
    insert("before.example", 1);
    (0..20_000).for_each(|number| insert(&format!("flood-{number}.example"), 2));
    insert("after.example", 1);
    assert_eq!(
        ["before.example", "after.example"].map(|name| outcome(&mut harness, name)),
        [Outcome::AnswerHot; 2]
    );
}

#[test]
fn only_hot_replies_that_were_asked_for_are_refreshed() {
    let mut harness = Harness::new();
    let records = harness.datapath.records.record_count();
    for name in ["asked.example", "forgotten.example"] {
        insert_hot_reply(&mut harness, &query(name, A), millis(60_000), Origin::Agent);
    }
    let promoted_at = Instant::now();
    assert_eq!(outcome(&mut harness, "asked.example"), Outcome::AnswerHot);
    let mut due = |after| {
        Vec::from_iter(
            harness
                .datapath
                .records
                .poll(promoted_at + millis(after))
                .iter()
                .map(|(question, _)| question.to_string()),
        )
    };
    assert_eq!([due(30_000), due(59_600), due(60_100)], [vec![], vec!["asked.example. A"], vec![]]);
    assert_eq!(harness.datapath.records.record_count(), records);
}
