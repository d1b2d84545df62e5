//! One pod, or one zone, cannot use up what the others need.

use dns_agent::resolver::{Origin, Source};
use hickory_proto::op::ResponseCode::{NoError, ServFail};

use crate::world::{World, ms};

/// Floods for ten seconds at 20,000 a second, while pod 0 asks for a few names.
fn flood(query: impl Fn(u32) -> (u32, String), most_sent: usize) {
    let mut world = World::with_backends(&[1, 2]);
    (0..2).for_each(|_| _ = world.ask("hot.example"));
    for number in 0..200_000 {
        let (pod, name) = query(number);
        world.send(pod, &name);
        world.pass(ms(1) / 20);
        if number % 1000 == 0 {
            assert_eq!(world.worst_of(1, "example"), ms(1));
            assert!(world.resolver.waiting() < 32768);
        }
    }
    assert_eq!(world.ask("hot.example").source, Some(Source::Cache));
    world.pass(ms(5000));
    let of_flood = world.replies.iter().filter(|(origin, _)| *origin != Origin::Pod(0));
    assert_eq!(
        of_flood
            .filter(|(_, reply)| (reply.code, reply.source.is_some()) == (ServFail, true))
            .count(),
        200_000
    );
    assert!(world.sent.len() < most_sent && world.health.is_empty(), "{} sent", world.sent.len());
}

#[test]
fn a_flood_into_one_zone_is_shed() {
    flood(|number| (1, format!("n{number}.hang")), 1000);
}

#[test]
fn a_flood_across_zones_is_shed() {
    flood(|number| (1, format!("a.n{number}.hang")), 2500);
}

#[test]
fn a_flood_from_many_pods_is_shed() {
    flood(|number| (1 + number % 100, format!("n{number}.hang")), 4500);
}

#[test]
fn a_flood_of_one_name_is_shed() {
    flood(|_| (1, "a.hang".to_owned()), 300);
}

#[test]
fn a_pod_does_not_wait_in_its_neighbours_queue() {
    let mut world = World::with_backends(&[1]);
    (0..200).for_each(|number| world.send(1, &format!("a.n{number}.hang")));
    world.send(1, "shared.example");
    assert_eq!(world.ask("shared.example").took, ms(1));
}

#[test]
fn limits_grow_while_answers_come() {
    let mut world = World::with_backends(&[1]);
    for number in 0..10_000 {
        world.send(1, &format!("n{number}.slow"));
        world.pass(ms(1));
    }
    world.pass(ms(5000));
    assert!(world.replies.iter().all(|(_, reply)| reply.code == NoError));
    assert!(world.replies[5000..].iter().all(|(_, reply)| reply.took == ms(300)));
}
