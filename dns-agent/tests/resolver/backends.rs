//! Hedging, suspicion, probes and recovery among equals.

use dns_agent::resolver::{Health, Outcome, Source};
use hickory_proto::op::ResponseCode::{NoError, Refused, ServFail};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::world::{Habit, World, error, found, healthy, ms, silent};

fn faults() -> [Habit; 4] {
    [
        Box::new(silent),
        Box::new(|_| Some((ms(1), Outcome::Unreachable))),
        Box::new(|_| Some((ms(1), error(Refused)))),
        Box::new(|question| Some((ms(900), found(question, 60)))),
    ]
}

#[test]
fn healthy_backends_share_the_queries_and_get_nothing_else() {
    let mut world = World::with_backends(&[1, 2, 3]);
    assert_eq!(world.worst_of(900, "example"), ms(1));
    world.pass(ms(3_600_000));
    assert_eq!((world.sent.len(), world.resolver.wakes_at()), (900, None));
    assert!([1, 2, 3].iter().all(|&host| (240..360).contains(&world.queries_to(host))));
}

#[test]
fn a_failed_backend_costs_one_hedge_delay_leaves_and_returns_by_itself() {
    for fault in faults() {
        let mut world = World::with_backends(&[1, 2]);
        world.set(1, fault);
        assert!(world.worst_of(200, "example") <= ms(11));
        let queries = world.queries_to(1);
        world.pass(ms(60_000));
        assert_eq!((world.worst_of(200, "example"), world.queries_to(1)), (ms(1), queries));
        assert!(world.sent.len() < 400 + 60, "probes back off");
        world.set(1, healthy);
        world.pass(ms(2100));
        assert_eq!(world.health_of(1), Health::Up);
    }
}

#[test]
fn with_the_hedges_spent_a_probe_still_moves_the_queries() {
    let mut world = World::with_backends(&[1, 2]);
    world.worst_of(10, "example");
    world.set(1, silent);
    (0..300).for_each(|pod| world.send(pod, &format!("a.zone-{pod}")));
    world.pass(ms(30));
    assert!(
        world.replies.len() == 310 && world.replies.iter().all(|(_, reply)| reply.code == NoError)
    );
}

#[test]
fn slow_and_hanging_names_eject_nobody_and_are_hedged_within_the_budget() {
    let mut world = World::with_backends(&[1, 2]);
    for number in 0..3000 {
        world.send(1, &format!("n{number}.slow"));
        if number % 500 == 0 {
            world.send(2, &format!("n{number}.hang"));
        }
        world.pass(ms(2));
    }
    world.pass(ms(5000));
    assert_eq!((world.health.len(), world.replies.len()), (0, 3006));
    assert!(world.sent.len() < 3000 * 120 / 100, "{}", world.sent.len());
}

#[test]
fn errors_from_every_backend_are_relayed_and_not_amplified() {
    for (code, most) in [(ServFail, 1100), (Refused, 2100)] {
        let mut world = World::with_backends(&[1, 2, 3, 4, 5]);
        (1..=5).for_each(|host| world.set(host, move |_| Some((ms(1), error(code)))));
        assert!((0..1000).all(|number| world.ask(&format!("n{number}.example")).code == code));
        assert!(world.sent.len() < most, "{}", world.sent.len());
    }
}

#[test]
fn a_lost_packet_is_sent_again() {
    let (mut world, is_first) = (World::with_backends(&[1]), std::cell::Cell::new(true));
    world.set(1, move |question| healthy(question).filter(|_| !is_first.replace(false)));
    assert_eq!((world.worst_of(1, "example"), world.health.len()), (ms(401), 0));
}

#[test]
fn with_every_backend_dead_or_unreadable_queries_are_handed_back() {
    let mut world = World::with_backends(&[1, 2]);
    (1..=2).for_each(|host| world.set(host, |_| Some((ms(1), Outcome::Garbled))));
    assert_eq!(world.ask("odd.example").source, None);
    (1..=2).for_each(|host| world.set(host, silent));
    let [first, second] = ["a.example", "b.example"].map(|name| world.ask(name));
    assert!(first.source.is_none() && first.took < ms(700));
    assert_eq!((second.source, second.took), (None, ms(0)));
}

#[test]
fn whatever_the_backends_do_each_query_gets_exactly_one_timely_reply() {
    for seed in 0..30 {
        let (mut world, mut random, mut asked) =
            (World::with_backends(&[1, 2, 3]), StdRng::seed_from_u64(seed), 0);
        for _ in 0..300 {
            let host = random.random_range(1..=3);
            match random.random_range(0..12) {
                fault @ 0..4 => world.set(host, faults().into_iter().nth(fault).unwrap()),
                4..8 => world.set(host, healthy),
                8 => world.resolver.set_backends(
                    &Vec::from_iter((1..=host).map(crate::world::server)),
                    &[],
                    world.now,
                ),
                _ => {
                    let zone = ["example", "slow", "hang"][random.random_range(0..3)];
                    for _ in 0..random.random_range(1..200) {
                        world.send(
                            random.random_range(0..4),
                            &format!("n{}.{zone}", random.random_range(0..500)),
                        );
                        asked += 1;
                    }
                }
            }
            world.pass(ms(random.random_range(0..300)));
        }
        world.pass(ms(5000));
        assert_eq!((world.replies.len(), world.resolver.waiting()), (asked, 0), "seed {seed}");
        assert!(world.replies.iter().all(|(_, reply)| reply.took < ms(5000)));
        (1..=3).for_each(|host| world.set(host, healthy));
        world.pass(ms(10_000));
        assert_eq!(
            (world.ask("last.example").source, world.resolver.wakes_at()),
            (Some(Source::Backend), None),
            "seed {seed}"
        );
    }
}
