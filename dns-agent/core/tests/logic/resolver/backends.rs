//! Hedging, suspicion, probes and recovery among equals.

use std::cell::Cell;

use dns_common::wire::flag;
use hickory_proto::op::ResponseCode::{NoError, Refused, ServFail};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reflex_core::{
    forwarder::{AttemptResult, Health},
    resolver::ReplySource,
    routes::{Arrival, Backends, ClusterDns},
    wire::Sections,
};

use super::simulation::{Behaviour, Received, Simulation, error, found, healthy, ms, silent};
use crate::builders::server;

fn faults() -> [Behaviour; 4] {
    [
        Box::new(silent),
        Box::new(|_| Some((ms(1), AttemptResult::Unreachable))),
        Box::new(|_| Some((ms(1), error(Refused)))),
        Box::new(|question| Some((ms(900), found(question, 60)))),
    ]
}

#[test]
fn healthy_backends_share_the_queries_and_get_nothing_else() {
    let mut simulation = Simulation::with_backends(&[1, 2, 3]);
    assert_eq!(simulation.worst_of(900, "example"), ms(1));
    simulation.pass(ms(3_600_000));
    assert_eq!((simulation.sent.len(), simulation.resolver.wakes_at()), (900, None));
    assert!([1, 2, 3].iter().all(|&host| (240..360).contains(&simulation.queries_to(host))));
}

#[test]
fn a_failed_backend_costs_one_hedge_delay_leaves_and_returns_by_itself() {
    for fault in faults() {
        let mut simulation = Simulation::with_backends(&[1, 2]);
        simulation.set(1, fault);
        assert!(simulation.worst_of(200, "example") <= ms(11));
        let queries = simulation.queries_to(1);
        simulation.pass(ms(60_000));
        assert_eq!(
            (simulation.worst_of(200, "example"), simulation.queries_to(1)),
            (ms(1), queries)
        );
        assert!(simulation.sent.len() < 400 + 60, "probes back off");
        simulation.set(1, healthy);
        simulation.pass(ms(2100));
        assert_eq!(simulation.health_of(1), Health::Up);
    }
}

#[test]
fn with_the_hedges_spent_a_probe_still_moves_the_queries() {
    let mut simulation = Simulation::with_backends(&[1, 2]);
    simulation.worst_of(10, "example");
    simulation.set(1, silent);
    (0..300).for_each(|pod| simulation.send(pod, &format!("a.zone-{pod}")));
    simulation.pass(ms(30));
    assert!(
        simulation.replies.len() == 310
            && simulation.replies.iter().all(|(_, reply)| reply.code == NoError)
    );
}

#[test]
fn slow_and_hanging_names_eject_nobody_and_are_hedged_within_the_budget() {
    let mut simulation = Simulation::with_backends(&[1, 2]);
    for number in 0..3000 {
        simulation.send(1, &format!("n{number}.slow"));
        if number % 500 == 0 {
            simulation.send(2, &format!("n{number}.hang"));
        }
        simulation.pass(ms(2));
    }
    simulation.pass(ms(10_000));
    assert_eq!((simulation.health.len(), simulation.replies.len()), (0, 3006));
    assert!(simulation.sent.len() < 3000 * 120 / 100, "{}", simulation.sent.len());
}

#[test]
fn errors_from_every_backend_are_relayed_and_not_amplified() {
    for (code, most) in [(ServFail, 1100), (Refused, 1100)] {
        let mut simulation = Simulation::with_backends(&[1, 2, 3, 4, 5]);
        (1..=5).for_each(|host| simulation.set(host, move |_| Some((ms(1), error(code)))));
        assert!((0..1000).all(|number| simulation.ask(&format!("n{number}.example")).code == code));
        assert!(simulation.sent.len() < most, "{}", simulation.sent.len());
    }
}

#[test]
fn a_lost_packet_is_sent_again() {
    let mut simulation = Simulation::with_backends(&[1]);
    let is_first = Cell::new(true);
    simulation.set(1, move |question| healthy(question).filter(|_| !is_first.replace(false)));
    assert_eq!((simulation.worst_of(1, "example"), simulation.health.len()), (ms(401), 0));
}

#[test]
fn with_every_backend_dead_or_unreadable_queries_are_handed_back() {
    let mut simulation = Simulation::with_backends(&[1, 2]);
    (1..=2).for_each(|host| simulation.set(host, |_| Some((ms(1), AttemptResult::Garbled))));
    assert_eq!(simulation.ask("odd.example").source, None);
    (1..=2).for_each(|host| simulation.set(host, silent));
    let [first, second] = ["a.example", "b.example"].map(|name| simulation.ask(name));
    assert!(first.source.is_none() && first.took < ms(700));
    assert_eq!((second.source, second.took), (None, ms(0)));
}

#[test]
fn whatever_the_backends_do_each_query_ends_exactly_once() {
    for seed in 0..30 {
        let mut simulation = Simulation::with_backends(&[1, 2, 3]);
        let mut random = StdRng::seed_from_u64(seed);
        let mut asked = 0;
        for _ in 0..300 {
            let host = random.random_range(1..=3);
            match random.random_range(0..12) {
                fault @ 0..4 => simulation.set(host, faults().into_iter().nth(fault).unwrap()),
                4..8 => simulation.set(host, healthy),
                8 => simulation.set_backends(&Vec::from_iter(1..=host)),
                _ => {
                    let zone = ["example", "slow", "hang"][random.random_range(0..3)];
                    for _ in 0..random.random_range(1..200) {
                        simulation.send(
                            random.random_range(0..4),
                            &format!("n{}.{zone}", random.random_range(0..500)),
                        );
                        asked += 1;
                    }
                }
            }
            simulation.pass(ms(random.random_range(0..300)));
        }
        simulation.pass(ms(10_100));
        assert_eq!(
            (simulation.replies.len(), simulation.resolver.waiting()),
            (asked, 0),
            "seed {seed}"
        );
        // Only a reply that the ordinary path would have given too may come after the deadline.
        let is_timely = |reply: &Received| {
            reply.took < ms(5000)
                || (reply.code, reply.source) != (ServFail, Some(ReplySource::Failed))
        };
        assert!(simulation.replies.iter().all(|(_, reply)| is_timely(reply)));
        (1..=3).for_each(|host| simulation.set(host, healthy));
        simulation.pass(ms(10_000));
        assert_eq!(
            (simulation.ask("last.example").source, simulation.resolver.wakes_at()),
            (Some(ReplySource::Backend), None),
            "seed {seed}"
        );
    }
}

#[test]
fn distant_backends_are_asked_only_while_the_nearer_ones_fail() {
    let mut simulation = Simulation::with_backends(&[]);
    let distances = [(server(2), 1), (server(3), 2)].into();
    let backends = Backends { servers: [1, 2, 3].map(server).into(), distances };
    simulation.resolver.set_cluster_dns(ClusterDns::Ready(backends), simulation.now);
    let asked = |simulation: &mut Simulation| {
        let before = [1, 2, 3].map(|host| simulation.queries_to(host));
        simulation.worst_of(100, "example");
        let steered = simulation.resolver.steered_backends(simulation.now);
        ([1, 2, 3].map(|host| simulation.queries_to(host) - before[usize::from(host) - 1]), steered)
    };
    simulation.worst_of(3, "slow");
    assert_eq!((simulation.queries_to(2), simulation.queries_to(3)), (0, 0));
    assert_eq!(asked(&mut simulation), ([100, 0, 0], vec![server(1).address]));
    simulation.set(1, silent);
    assert!(simulation.worst_of(10, "example") <= ms(50));
    assert_eq!(asked(&mut simulation), ([0, 100, 0], vec![server(2).address]));
    simulation.set(1, healthy);
    simulation.pass(ms(3000));
    assert_eq!(asked(&mut simulation), ([100, 0, 0], vec![server(1).address]));
}

#[test]
fn a_client_with_no_other_path_gets_the_whole_reply_from_another_backend() {
    let mut simulation = Simulation::with_backends(&[1, 2]);
    simulation.arrival = Arrival::Direct;
    let truncated = Sections { flags: flag::TRUNCATED, ..Sections::default() };
    simulation.set(1, move |_| Some((ms(1), AttemptResult::Reply(truncated.clone()))));
    for number in 0..20 {
        assert_eq!(simulation.ask(&format!("n{number}.example")).server, Some(server(2)));
    }
    assert!(simulation.queries_to(1) > 0);
}

#[test]
fn such_a_client_waits_for_a_slow_reply_although_no_more_can_be_sent() {
    let mut simulation = Simulation::with_backends(&[1]);
    simulation.arrival = Arrival::Direct;
    simulation.set(1, |question| {
        let is_slow = question.name.as_str().ends_with("slow.example.");
        Some((ms(if is_slow { 1200 } else { 1 }), found(question, 30)))
    });
    simulation.ask("first.slow.example");
    simulation.send(1, "second.slow.example");
    simulation.pass(ms(100));
    simulation.set(1, |_| Some((ms(0), AttemptResult::Unreachable)));
    assert_eq!(simulation.ask("other.example").source, Some(ReplySource::Failed));
    simulation.pass(ms(2000));
    assert_eq!(simulation.replies.last().unwrap().1.source, Some(ReplySource::Backend));
}

#[test]
fn an_error_that_comes_after_the_deadline_is_the_answer() {
    let mut simulation = Simulation::with_backends(&[1, 2]);
    for host in [1, 2] {
        simulation.set(host, |question| match question.name.labels().next_back() {
            Some("hang") => Some((ms(6000), error(ServFail))),
            _ => healthy(question),
        });
    }
    (0..8).for_each(|number| simulation.send(0, &format!("n{number}.hang")));
    simulation.pass(ms(11_000));
    let replies = Vec::from_iter(simulation.replies.iter().map(|(_, it)| (it.code, it.took)));
    assert_eq!(replies, [(ServFail, ms(6000)); 8]);
}
