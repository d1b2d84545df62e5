//! Servers that are tried in order, that loop, or that have a packet budget.

use dns_common::wire::flag;
use hickory_proto::op::ResponseCode::{NXDomain, NoError, Refused, ServFail};
use reflex_core::{
    forwarder::{AttemptResult, Health},
    resolver::ReplySource,
    routes::RouteSettings,
    wire::Sections,
};

use super::simulation::{Simulation, denied, error, found, healthy, ms, silent};
use crate::builders::{name, server};

#[test]
fn the_first_is_left_only_if_it_is_dead_or_refuses() {
    let cases = [
        (Some((ms(450), denied(5, 5))), NXDomain, 450),
        (Some((ms(1), error(ServFail))), ServFail, 1),
        (Some((ms(1), error(Refused))), NoError, 2),
        (Some((ms(1), AttemptResult::Unreachable)), NoError, 2),
        (None, NoError, 611),
    ];
    for (first, code, took) in cases {
        let mut simulation = Simulation::with_upstreams(&[1, 2], RouteSettings::default());
        simulation.set(1, move |_| first.clone());
        let reply = simulation.ask("a.example");
        assert_eq!(
            (reply.code, reply.took, simulation.queries_to(2)),
            (code, ms(took), usize::from(code == NoError))
        );
    }
}

#[test]
fn a_dead_first_costs_later_queries_nothing_and_takes_its_place_back() {
    let mut simulation = Simulation::with_upstreams(&[1, 2], RouteSettings::default());
    simulation.set(1, silent);
    simulation.ask("a.example");
    assert_eq!(simulation.worst_of(100, "example"), ms(1));
    simulation.set(1, healthy);
    while simulation.health_of(1) != Health::Up {
        simulation.pass(ms(1));
    }
    let to_second = simulation.queries_to(2);
    assert_eq!((simulation.worst_of(100, "example"), simulation.queries_to(2)), (ms(1), to_second));
}

#[test]
fn a_looping_upstream_is_named_once_and_tried_again_later() {
    let mut simulation = Simulation::with_upstreams(&[1, 2], RouteSettings::default());
    simulation.looping = Some(server(1));
    assert!(simulation.worst_of(100, "example") <= ms(11));
    simulation.pass(ms(300_000));
    assert_eq!(simulation.health, [(server(1), Health::Looping)]);
    assert!(simulation.sent.len() < 100 + 20);
    simulation.looping = None;
    simulation.pass(ms(31_000));
    assert_eq!(simulation.health_of(1), Health::Up);
}

#[test]
fn distant_servers_of_a_stub_zone_are_raced_but_not_taken_for_slow() {
    let stub_zones = vec![("corp.example".parse().unwrap(), vec![server(1), server(2)])];
    let mut simulation =
        Simulation::new(&[9], RouteSettings { stub_zones, ..RouteSettings::default() });
    (1..=2).for_each(|host| simulation.set(host, |question| Some((ms(80), found(question, 60)))));
    assert_eq!(simulation.worst_of(100, "corp.example"), ms(80));
    assert!(
        simulation.sent.len() < 125
            && [1, 2].map(|host| simulation.health_of(host)) == [Health::Up; 2]
    );
    simulation.set(1, silent);
    assert!(simulation.worst_of(100, "corp.example") <= ms(240));
    simulation.set(2, silent);
    assert_eq!(
        (simulation.ask("a.corp.example").source, simulation.queries_to(9)),
        (Some(ReplySource::Failed), 0)
    );
}

#[test]
fn a_packet_budget_paces_all_that_is_sent() {
    let mut simulation = Simulation::with_upstreams(
        &[1],
        RouteSettings { packet_rate: 1000.try_into().ok(), ..RouteSettings::default() },
    );
    for number in 0..15_000 {
        simulation.send(number % 3, &format!("n{number}.example"));
        simulation.pass(ms(1) / 3);
    }
    simulation.pass(ms(5000));
    let mut times = Vec::from_iter(simulation.sent.iter().map(|attempt| attempt.sent_at));
    times.sort();
    assert!(times.windows(1025).all(|window| window[1024] - window[0] >= ms(1000)));
    let answered = simulation.replies.iter().filter(|(_, reply)| reply.code == NoError).count();
    assert!(
        answered > 4900 && simulation.replies.len() == 15_000 && simulation.health.is_empty(),
        "{answered}"
    );
}

#[test]
fn a_tcp_client_gets_servfail_for_a_stub_zones_reply_that_stays_truncated() {
    let stub_zones = vec![(name("corp.example"), vec![server(9)])];
    let mut simulation = Simulation::new(&[1], RouteSettings { stub_zones, ..Default::default() });
    let truncated = Sections { flags: flag::TRUNCATED, ..Sections::default() };
    simulation.set(9, move |_| Some((ms(1), AttemptResult::Reply(truncated.clone()))));
    for (is_over_tcp, code) in [(false, NoError), (true, ServFail)] {
        simulation.is_over_tcp = is_over_tcp;
        assert_eq!(simulation.ask("wide.corp.example").code, code);
    }
}
