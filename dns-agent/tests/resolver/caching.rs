//! Fresh and stale replies, and the zone as a last resort.

use dns_agent::{
    cluster::zone::State,
    resolver::{Settings, Source::*},
};
use hickory_proto::op::ResponseCode::{NXDomain, NoError, ServFail};

use crate::world::{World, denied, error, found, healthy, ms, silent};

fn world() -> World {
    World::with_upstreams(&[1], Settings::default())
}

#[test]
fn a_reply_is_kept_for_as_long_as_it_says_within_limits() {
    let a = dns_agent::wire::Question::new(
        "a.example".parse().unwrap(),
        hickory_proto::rr::RecordType::A,
    );
    let cases = [
        (found(&a, 60), 60),
        (found(&a, 86400), 3600),
        (found(&a, 0), 0),
        (found(&a, 1 << 31), 0),
        (denied(300, 20), 20),
        (denied(10, 20), 10),
        (denied(9000, 9000), 900),
        (error(NXDomain), 0),
        (error(ServFail), 0),
    ];
    for (outcome, seconds) in cases {
        let mut world = world();
        world.set(1, move |_| Some((ms(0), outcome.clone())));
        world.ask("a.example");
        if seconds > 0 {
            world.pass(ms(seconds * 1000 - 1500));
            let reply = world.ask("a.example");
            assert_eq!((reply.source, reply.ttl), (Some(Cache), Some(2)));
            world.pass(ms(1500));
        }
        assert_eq!(world.ask("a.example").source, Some(Backend), "{seconds}");
    }
}

#[test]
fn only_a_name_that_is_asked_for_again_is_promoted() {
    let mut world = world();
    ["once.example", "twice.example", "twice.example"]
        .into_iter()
        .for_each(|name| _ = world.ask(name));
    assert_eq!(
        Vec::from_iter(world.promoted.iter().map(ToString::to_string)),
        ["twice.example. A"]
    );
    world.pass(ms(59_500));
    world.resolver.refresh(&world.promoted[0].clone(), world.now);
    world.pass(ms(1000));
    assert_eq!((world.promoted.len(), world.ask("twice.example").source), (2, Some(Cache)));
}

#[test]
fn a_stale_reply_comes_only_after_asking_and_for_a_day_at_most() {
    let mut world = world();
    world.ask("a.example");
    world.pass(ms(61_000));
    world.set(1, |question| healthy(question).filter(|_| question.name.as_str() != "a.example."));
    let [first, second] = [(); 2].map(|()| world.ask("a.example"));
    assert_eq!((first.source, first.ttl, first.took), (Some(Stale), Some(2), ms(1800)));
    assert_eq!((second.source, second.took), (Some(Stale), ms(0)));
    world.pass(ms(86_400_000));
    assert_eq!(world.ask("a.example").code, ServFail);
}

#[test]
fn a_fresh_denial_replaces_stale_data_and_is_never_served_stale_itself() {
    for denial in [denied(5, 5), error(NXDomain)] {
        let mut world = world();
        world.ask("a.example");
        world.pass(ms(61_000));
        world.set(1, |_| Some((ms(1), error(ServFail))));
        assert_eq!(world.ask("a.example").source, Some(Stale));
        world.set(1, move |_| Some((ms(1), denial.clone())));
        world.ask("a.example");
        world.pass(ms(1));
        assert_eq!(world.ask("a.example").code, NXDomain);
        world.set(1, silent);
        world.pass(ms(6000));
        assert_eq!(world.ask("a.example").code, ServFail);
    }
}

#[test]
fn a_cluster_name_that_was_asked_for_is_kept_for_a_second() {
    let (mut world, name) = (World::with_backends(&[1]), "1-2-3-4.shop.pod.cluster.local");
    let replies = [0, 900, 100].map(|pause| {
        world.pass(ms(pause));
        world.ask(name)
    });
    assert_eq!(
        replies.map(|it| (it.source, it.ttl)),
        [Backend, Cache, Backend].map(|it| (Some(it), Some(60)))
    );
}

#[test]
fn who_answers_a_cluster_name_depends_on_the_zone() {
    for (state, with_backend, without) in [
        (State::Live, (NXDomain, Some(Zone)), (NXDomain, Some(Zone))),
        (State::Stale, (NoError, Some(Backend)), (NXDomain, Some(Stale))),
        (State::Empty, (NoError, Some(Backend)), (ServFail, Some(Failed))),
    ] {
        for (backends, expected) in [(&[1][..], with_backend), (&[], without)] {
            let mut world = World::with_backends(backends);
            world.resolver.set_state(state);
            let reply = world.ask("web.shop.svc.cluster.local");
            assert_eq!((reply.code, reply.source), expected, "{state:?}");
        }
    }
}
