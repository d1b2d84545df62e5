//! The kernel's records at their limits.

use std::{net::Ipv4Addr, sync::Arc, time::Instant};

use dns_agent::{
    cluster::{
        objects::{Key, Object, Service, ServiceKind},
        store::Change,
    },
    resolver::Origin,
};
use dns_common::{
    limits::RECORDS,
    verdict::{Hook, Outcome},
};
use hickory_proto::rr::{
    Name,
    RecordType::{A, PTR},
};
use reflex_lab::{
    client::{in_shop, query},
    millis,
};

use crate::{
    answers::promote,
    rig::{Family, Rig, assert_replies},
};

/// As many as `reflex_present` holds, and so too many with their namespaces.
const SERVICES: usize = RECORDS / 2;

fn outcome(rig: &mut Rig, name: &str) -> Outcome {
    rig.run(Hook::Pod, &Family::V4.query(&query(name, A))).outcome.unwrap()
}

fn address(number: usize) -> Ipv4Addr {
    Ipv4Addr::from(0x0b00_0000 + number as u32)
}

fn set_services(rig: &mut Rig, numbers: std::ops::Range<usize>, exist: bool) {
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
        rig.datapath.table.invalidate(rig.resolver.apply(change));
    }
    rig.datapath.table.catch_up(rig.resolver.authority(), usize::MAX);
}

#[test]
fn full_maps_deny_nothing_and_drop_hot_replies_first() {
    let mut rig = Rig::new();
    promote(&mut rig, &query("a.example", A), millis(600_000), Origin::Agent);
    set_services(&mut rig, 0..SERVICES, true);
    for number in (0..SERVICES).step_by(97).chain(9_980..10_000) {
        assert_ne!(outcome(&mut rig, &in_shop(&format!("s{number}"))), Outcome::AnswerProof);
    }
    assert_eq!(outcome(&mut rig, &in_shop("gone")), Outcome::PuntMiss);
    // Those that found no room come in when they are asked for, and then go on making room.
    let reverse = |number| Name::from(address(number)).to_string();
    let both = |number| [query(&in_shop(&format!("s{number}")), A), query(&reverse(number), PTR)];
    for question in (0..SERVICES).step_by(7).flat_map(both) {
        let frame = Family::V4.query(&question);
        let (query, answer) = rig.resolve(&frame).unwrap();
        assert_replies(&rig.run(Hook::Pod, &frame).frame, &frame, &query, &answer, None);
    }
    assert_eq!(outcome(&mut rig, "a.example"), Outcome::PuntMiss);
    assert_eq!(outcome(&mut rig, &in_shop("web")), Outcome::AnswerRecord);
    set_services(&mut rig, 0..1000, false);
    assert_eq!(outcome(&mut rig, &in_shop("gone")), Outcome::AnswerProof);
    assert_ne!(outcome(&mut rig, &in_shop("s9999")), Outcome::AnswerProof);
}

#[test]
fn one_pod_cannot_displace_the_hot_replies_of_another() {
    let mut rig = Rig::new();
    let mut heat = |name: &str, pod| {
        drop(promote(&mut rig, &query(name, A), millis(600_000), Origin::Pod(pod)))
    };
    heat("before.example", 1);
    (0..20_000).for_each(|number| heat(&format!("flood-{number}.example"), 2));
    heat("after.example", 1);
    assert_eq!(
        ["before.example", "after.example"].map(|name| outcome(&mut rig, name)),
        [Outcome::AnswerHot; 2]
    );
}

#[test]
fn only_hot_replies_that_were_asked_for_are_refreshed() {
    let mut rig = Rig::new();
    let records = rig.datapath.table.records();
    for name in ["asked.example", "forgotten.example"] {
        promote(&mut rig, &query(name, A), millis(60_000), Origin::Agent);
    }
    let promoted_at = Instant::now();
    assert_eq!(outcome(&mut rig, "asked.example"), Outcome::AnswerHot);
    let mut due = |after| {
        Vec::from_iter(
            rig.datapath.table.poll(promoted_at + millis(after)).iter().map(ToString::to_string),
        )
    };
    assert_eq!([due(30_000), due(59_600), due(60_100)], [vec![], vec!["asked.example. A"], vec![]]);
    assert_eq!(rig.datapath.table.records(), records);
}
