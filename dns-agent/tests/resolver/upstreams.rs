//! Servers that are tried in order, that loop, or that have a packet budget.

use dns_agent::resolver::{Health, Outcome, Settings, Source};
use hickory_proto::op::ResponseCode::{NXDomain, NoError, Refused, ServFail};

use crate::world::{World, denied, error, found, healthy, ms, server, silent};

#[test]
fn the_first_is_left_only_if_it_is_dead_or_refuses() {
    let cases = [
        (Some((ms(450), denied(5, 5))), NXDomain, 450),
        (Some((ms(1), error(ServFail))), ServFail, 1),
        (Some((ms(1), error(Refused))), NoError, 2),
        (Some((ms(1), Outcome::Unreachable)), NoError, 2),
        (None, NoError, 611),
    ];
    for (first, code, took) in cases {
        let mut world = World::with_upstreams(&[1, 2], Settings::default());
        world.set(1, move |_| first.clone());
        let reply = world.ask("a.example");
        assert_eq!(
            (reply.code, reply.took, world.queries_to(2)),
            (code, ms(took), usize::from(code == NoError))
        );
    }
}

#[test]
fn a_dead_first_costs_later_queries_nothing_and_takes_its_place_back() {
    let mut world = World::with_upstreams(&[1, 2], Settings::default());
    world.set(1, silent);
    world.ask("a.example");
    assert_eq!(world.worst_of(100, "example"), ms(1));
    world.set(1, healthy);
    world.pass(ms(2100));
    let to_second = world.queries_to(2);
    assert_eq!((world.worst_of(100, "example"), world.queries_to(2)), (ms(1), to_second));
}

#[test]
fn a_looping_upstream_is_named_once_and_tried_again_later() {
    let mut world = World::with_upstreams(&[1, 2], Settings::default());
    world.looping = Some(server(1));
    assert!(world.worst_of(100, "example") <= ms(11));
    world.pass(ms(300_000));
    assert_eq!(world.health, [(server(1), Health::Looping)]);
    assert!(world.sent.len() < 100 + 20);
    world.looping = None;
    world.pass(ms(31_000));
    assert_eq!(world.health_of(1), Health::Up);
}

#[test]
fn distant_servers_of_a_stub_zone_are_raced_but_not_taken_for_slow() {
    let stub_zones = vec![("corp.example".parse().unwrap(), vec![server(1), server(2)])];
    let mut world = World::new(&[9], Settings { stub_zones, ..Settings::default() });
    (1..=2).for_each(|host| world.set(host, |question| Some((ms(80), found(question, 60)))));
    assert_eq!(world.worst_of(100, "corp.example"), ms(80));
    assert!(world.sent.len() < 125 && [1, 2].map(|host| world.health_of(host)) == [Health::Up; 2]);
    world.set(1, silent);
    assert!(world.worst_of(100, "corp.example") <= ms(240));
    world.set(2, silent);
    assert_eq!(
        (world.ask("a.corp.example").source, world.queries_to(9)),
        (Some(Source::Failed), 0)
    );
}

#[test]
fn a_packet_budget_paces_all_that_is_sent() {
    let mut world = World::with_upstreams(
        &[1],
        Settings { packet_rate: 1000.try_into().ok(), ..Settings::default() },
    );
    for number in 0..15_000 {
        world.send(number % 3, &format!("n{number}.example"));
        world.pass(ms(1) / 3);
    }
    world.pass(ms(5000));
    let mut times = Vec::from_iter(world.sent.iter().map(|attempt| attempt.sent_at));
    times.sort();
    assert!(times.windows(1025).all(|window| window[1024] - window[0] >= ms(1000)));
    let answered = world.replies.iter().filter(|(_, reply)| reply.code == NoError).count();
    assert!(
        answered > 4900 && world.replies.len() == 15_000 && world.health.is_empty(),
        "{answered}"
    );
}
