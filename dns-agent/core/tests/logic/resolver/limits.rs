//! One pod, or one zone, cannot use up what the others need.

use hickory_proto::op::ResponseCode::{NoError, ServFail};
use reflex_core::{forwarder::Origin, resolver::ReplySource};

use super::simulation::{Simulation, ms};

/// Floods for ten seconds at 20,000 a second, while pod 0 asks for a few names.
fn flood(query: impl Fn(u32) -> (u32, String), most_sent: usize) {
    let mut simulation = Simulation::with_backends(&[1, 2]);
    (0..2).for_each(|_| _ = simulation.ask("hot.example"));
    for number in 0..200_000 {
        let (pod, name) = query(number);
        simulation.send(pod, &name);
        simulation.pass(ms(1) / 20);
        if number % 1000 == 0 {
            assert_eq!(simulation.worst_of(1, "example"), ms(1));
            assert!(simulation.resolver.waiting() < 32768);
        }
    }
    assert_eq!(simulation.ask("hot.example").source, Some(ReplySource::Cache));
    simulation.pass(ms(5000));
    let of_flood = simulation.replies.iter().filter(|(origin, _)| *origin != Origin::Pod(0));
    assert_eq!(
        of_flood
            .filter(|(_, reply)| (reply.code, reply.source.is_some()) == (ServFail, true))
            .count(),
        200_000
    );
    assert!(
        simulation.sent.len() < most_sent && simulation.health.is_empty(),
        "{} sent",
        simulation.sent.len()
    );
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
    let mut simulation = Simulation::with_backends(&[1]);
    (0..200).for_each(|number| simulation.send(1, &format!("a.n{number}.hang")));
    simulation.send(1, "shared.example");
    assert_eq!(simulation.ask("shared.example").took, ms(1));
}

#[test]
fn limits_grow_while_answers_come() {
    let mut simulation = Simulation::with_backends(&[1]);
    for number in 0..10_000 {
        simulation.send(1, &format!("n{number}.slow"));
        simulation.pass(ms(1));
    }
    simulation.pass(ms(5000));
    assert!(simulation.replies.iter().all(|(_, reply)| reply.code == NoError));
    assert!(simulation.replies[5000..].iter().all(|(_, reply)| reply.took == ms(300)));
}
