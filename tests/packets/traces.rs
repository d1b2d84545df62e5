//! What the kernel reports about each query while tracing is on.

use std::net::SocketAddr;

use dns_common::{
    maps::MISSES_STEER,
    verdict::{Hook, Outcome},
};
use hickory_proto::{op::Message, rr::RecordType::A};
use reflex_core::{
    traces::{PacketKind, TracedPacket},
    wire::frame::Datagram,
};
use reflex_kernel::{TraceClock, read_trace};
use reflex_lab::client::{query, shop_fqdn};

use crate::harness::{Family, Harness};

fn next_trace(harness: &mut Harness) -> Option<TracedPacket> {
    harness.datapath.traces.next().map(|item| read_trace(&item, TraceClock::now()).unwrap())
}

#[test]
fn a_trace_has_the_source_and_the_original_destination() {
    let mut harness = Harness::new();
    let backends: [SocketAddr; 2] =
        ["10.244.9.1:5353", "[fd00:9::1]:5353"].map(|backend| backend.parse().unwrap());
    harness.datapath.controls.set_steering(MISSES_STEER, Default::default()).unwrap();
    harness.datapath.controls.set_backends(&backends).unwrap();
    harness.datapath.controls.set_tracing(true).unwrap();
    let mut unsupported = query(&shop_fqdn("web"), A);
    unsupported.metadata.truncation = true;
    for family in Family::BOTH {
        let pod = family.pod().socket;
        let service = family.service().socket;
        // Answering and steering both rewrite the packet's destination. The trace must not follow.
        for (query, outcome, rewritten_destination) in [
            (query(&shop_fqdn("web"), A), Outcome::AnswerRecord, pod),
            (unsupported.clone(), Outcome::PassUnsupported, service),
            (query("a.example", A), Outcome::SteerMiss, backends[family as usize]),
        ] {
            let output = harness.run(Hook::Pod, &family.query(&query));
            assert_eq!(output.outcome, Some(outcome));
            assert_eq!(Datagram::parse(&output.frame).unwrap().to.socket, rewritten_destination);

            let traced = next_trace(&mut harness).expect("the query is traced");
            assert_eq!((traced.client, traced.server), (pod, service), "{family:?} {outcome:?}");
            assert_eq!(traced.kind, PacketKind::Query(outcome));
            let message = Message::from_vec(&traced.payload).unwrap();
            assert_eq!(message.queries, query.queries);
            assert_eq!(message.answers.len(), usize::from(outcome == Outcome::AnswerRecord));
            assert!(harness.datapath.traces.next().is_none(), "a query is traced once");
        }
    }
}
