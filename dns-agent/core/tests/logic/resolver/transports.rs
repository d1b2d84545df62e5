//! CoreDNS forwards a query by the transport that it came by, and either can fail beyond it.

use std::{cell::Cell, net::IpAddr};

use hickory_proto::{
    op::ResponseCode::{NoError, Refused, ServFail},
    rr::Record,
};
use reflex_core::{
    forwarder::{AttemptResult, Origin},
    resolver::ReplySource,
    wire::Sections,
};

use super::simulation::{Behaviour, Simulation, error, found, healthy, ms};

/// Names that begin with `x` get this result after 1 ms, or none. Probes are answered.
fn failing_with(result: Option<AttemptResult>) -> Option<Behaviour> {
    Some(Box::new(move |question| match question.name.as_str().starts_with('x') {
        true => result.clone().map(|result| (ms(1), result)),
        false => healthy(question),
    }))
}

fn warmed_up(backends: &[u8]) -> Simulation {
    let mut simulation = Simulation::with_backends(backends);
    simulation.worst_of(20, "example");
    simulation
}

#[track_caller]
fn assert_answered_promptly(simulation: &mut Simulation, name: &str) {
    let reply = simulation.ask(name);
    assert_eq!((reply.code, reply.source), (NoError, Some(ReplySource::Backend)));
    assert!(reply.took < ms(450), "{reply:?}");
}

#[test]
fn a_tcp_client_waits_briefly_for_a_lost_datagram_and_a_slow_domain_is_asked_once() {
    let mut simulation = Simulation::with_backends(&[1]);
    simulation.worst_of(20, "example");
    // One such reply raises the time that the domain's replies usually take to over 2 s.
    simulation.set(1, |question| match question.name.as_str() {
        "udp.example." => Some((ms(2000), found(question, 60))),
        _ => healthy(question),
    });
    assert_eq!(simulation.ask("udp.example").took, ms(2000));
    let is_first = Cell::new(true);
    simulation.set(1, move |question| if is_first.take() { None } else { healthy(question) });
    simulation.is_over_tcp = true;
    let took = simulation.ask("tcp.example").took;
    assert!(took < ms(600) && simulation.sent.last().unwrap().delivery.prefers_tcp, "{took:?}");

    let goes_over_tcp = |simulation: &mut Simulation, is_over_tcp| {
        simulation.is_over_tcp = is_over_tcp;
        simulation.worst_of(1, "example");
        simulation.sent.last().unwrap().delivery.prefers_tcp
    };
    assert!(goes_over_tcp(&mut simulation, true) && !goes_over_tcp(&mut simulation, false));
    // A UDP client does not join their question, which would leave it no datagram.
    let before = simulation.sent.len();
    for is_over_tcp in [true, true, false] {
        simulation.is_over_tcp = is_over_tcp;
        simulation.send(1, "shared.example");
    }
    let transports = simulation.sent[before..].iter().map(|sent| sent.delivery.prefers_tcp);
    assert_eq!(Vec::from_iter(transports), [true, false]);
    simulation.pass(ms(10_000));
    assert!(!goes_over_tcp(&mut simulation, true));

    simulation.set(1, |question| match question.name.labels().next_back() {
        Some("slow") => Some((ms(1200), found(question, 60))),
        _ => healthy(question),
    });
    simulation.ask("first.slow");
    let before = simulation.queries_to(1);
    assert_eq!(
        (simulation.worst_of(10, "slow"), simulation.queries_to(1)),
        (ms(1200), before + 10)
    );
}

#[test]
fn names_that_went_unanswered_cost_no_tcp_client_its_attempt_over_tcp() {
    for (were_over_tcp, head_start) in [(false, 0), (false, 20_000), (true, 20_000)] {
        let mut simulation = warmed_up(&[1, 2]);
        (simulation.over_udp, simulation.over_tcp) = (failing_with(None), failing_with(None));
        simulation.is_over_tcp = were_over_tcp;
        (0..5).for_each(|number| simulation.send(1, &format!("x{number}.example")));
        simulation.pass(ms(head_start));
        (simulation.over_tcp, simulation.is_over_tcp) = (None, true);
        assert_answered_promptly(&mut simulation, "x.example");
    }
}

#[test]
fn a_client_of_the_other_transport_takes_no_retry_away() {
    for is_over_tcp in [true, false] {
        let mut simulation = warmed_up(&[1, 2]);
        simulation.over_tcp = if is_over_tcp { None } else { failing_with(None) };
        // A UDP client needs only its second datagram, and a TCP client gets nothing from any.
        let lost = Cell::new(0);
        simulation.over_udp = Some(Box::new(move |question| {
            let is_affected = question.name.as_str().starts_with('x');
            lost.set(lost.get() + u32::from(is_affected));
            if is_affected && (is_over_tcp || lost.get() == 1) { None } else { healthy(question) }
        }));
        for (pod, is_over_tcp) in [(1, is_over_tcp), (2, !is_over_tcp)] {
            simulation.is_over_tcp = is_over_tcp;
            simulation.send(pod, "x.example");
        }
        simulation.pass(ms(20));
        let reply = simulation.replies.iter().find(|(origin, _)| *origin == Origin::Pod(1));
        assert_eq!(reply.map(|(_, reply)| reply.code), Some(NoError), "TCP: {is_over_tcp}");
    }
}

#[test]
fn a_timeout_makes_only_its_own_transports_clients_take_a_stale_reply() {
    let mut simulation = warmed_up(&[1, 2]);
    for name in ["x1.example", "x2.example"] {
        simulation.ask(name);
    }
    simulation.pass(ms(61_000));
    for (name, is_over_tcp) in [("x1.example", false), ("x2.example", true)] {
        (simulation.over_udp, simulation.over_tcp) = (failing_with(None), failing_with(None));
        simulation.is_over_tcp = is_over_tcp;
        let waits = [(); 2].map(|()| simulation.ask(name)).map(|it| (it.source, it.took));
        assert_eq!(waits, [1800, 0].map(|took| (Some(ReplySource::Stale), ms(took))));
        simulation.pass(ms(11_000));
        (simulation.over_udp, simulation.over_tcp) = (None, None);
        simulation.is_over_tcp = !is_over_tcp;
        assert_answered_promptly(&mut simulation, name);
    }
}

#[test]
fn an_error_over_udp_is_not_a_tcp_clients_answer() {
    for (backends, code) in [(&[1][..], ServFail), (&[1, 2], ServFail), (&[1, 2], Refused)] {
        let mut simulation = warmed_up(backends);
        (simulation.over_udp, simulation.is_over_tcp) = (failing_with(Some(error(code))), true);
        for number in 0..100 {
            assert_answered_promptly(&mut simulation, &format!("x{number}.example"));
        }
    }
}

#[test]
fn udp_clients_errors_leave_a_tcp_client_its_retry() {
    let mut simulation = warmed_up(&[1, 2]);
    simulation.over_udp = failing_with(Some(error(ServFail)));
    for number in 0..100 {
        assert_eq!(simulation.ask(&format!("x{number}.example")).code, ServFail);
    }
    simulation.is_over_tcp = true;
    assert_answered_promptly(&mut simulation, "x.example");
}

#[test]
fn errors_over_both_transports_cost_cluster_dns_few_retries() {
    let mut simulation = warmed_up(&[1]);
    let failing = || failing_with(Some(error(ServFail)));
    (simulation.over_udp, simulation.over_tcp) = (failing(), failing());
    simulation.is_over_tcp = true;
    let before = simulation.queries_to(1);
    for number in 0..200 {
        assert_eq!(simulation.ask(&format!("x.n{number}.example")).code, ServFail);
    }
    assert_eq!(simulation.queries_to(1), before + 200 + 16);
}

#[test]
fn a_slow_error_is_waited_for_once() {
    let mut simulation = warmed_up(&[1]);
    simulation.set(1, |question| match question.name.as_str().starts_with('x') {
        true => Some((ms(200), error(ServFail))),
        false => healthy(question),
    });
    simulation.is_over_tcp = true;
    let before = simulation.queries_to(1);
    let reply = simulation.ask("x.example");
    assert_eq!((reply.code, reply.took, simulation.queries_to(1)), (ServFail, ms(200), before + 1));
}

#[test]
fn a_domain_that_has_failed_is_still_asked_over_udp_first() {
    let mut simulation = warmed_up(&[1, 2]);
    let failing = || failing_with(Some(error(ServFail)));
    (simulation.over_udp, simulation.over_tcp) = (failing(), failing());
    simulation.is_over_tcp = true;
    for number in 0..10 {
        assert_eq!(simulation.ask(&format!("x{number}.example")).code, ServFail);
    }
    (simulation.over_udp, simulation.over_tcp) = (None, failing_with(None));
    assert_answered_promptly(&mut simulation, "x.example");
}

#[test]
fn the_rest_of_a_truncated_stale_reply_is_not_waited_for_again() {
    let mut simulation = warmed_up(&[1]);
    simulation.set(1, |question| {
        let address = |host| IpAddr::from([192, 0, 2, host]).into();
        let record = |host| Record::from_rdata(question.name.to_wire(), 30, address(host));
        let answers = Vec::from_iter((1..=40).map(record));
        Some((ms(1), AttemptResult::Reply(Sections { answers, ..Sections::default() })))
    });
    simulation.ask("x.example");
    simulation.pass(ms(31_000));
    (simulation.over_udp, simulation.over_tcp) = (failing_with(None), failing_with(None));
    for (is_over_tcp, took) in [(false, 1800), (true, 0)] {
        simulation.is_over_tcp = is_over_tcp;
        let reply = simulation.ask("x.example");
        assert_eq!((reply.source, reply.took), (Some(ReplySource::Stale), ms(took)));
    }
}
