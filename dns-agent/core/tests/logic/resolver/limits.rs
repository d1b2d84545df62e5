//! One pod, or one domain, cannot use up what the others need, and only a flood is shed.

use hickory_proto::op::ResponseCode::{NoError, ServFail};
use reflex_core::{
    forwarder::{AttemptResult, Origin},
    resolver::ReplySource,
    routes::{Arrival, RouteSettings},
};

use super::simulation::{NO_REPLY, Received, Simulation, found, healthy, ms};
use crate::builders::{name, server};

fn count(simulation: &Simulation, holds: impl Fn(&Received) -> bool) -> usize {
    simulation.replies.iter().filter(|(_, reply)| holds(reply)).count()
}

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
        }
    }
    assert_eq!(simulation.ask("hot.example").source, Some(ReplySource::Cache));
    simulation.pass(ms(10_000));
    let shed = count(&simulation, |reply| reply.source == Some(ReplySource::Shed));
    let unanswered = count(&simulation, |reply| reply.code == NO_REPLY);
    let handed_back = count(&simulation, |reply| reply.source.is_none());
    assert_eq!(shed + unanswered + handed_back, 200_000);
    let reached = simulation.sent.len() + handed_back;
    assert!(shed > 180_000 && reached < most_sent, "{shed} shed, {reached} reach a backend");
    assert_eq!(simulation.health, []);
}

#[test]
fn a_flood_into_one_zone_is_shed() {
    flood(|number| (1, format!("n{number}.zone.hang")), 500);
}

#[test]
fn a_flood_across_the_zones_of_one_domain_is_shed() {
    flood(|number| (1, format!("a.n{number}.zone.hang")), 500);
}

#[test]
fn a_flood_from_many_pods_is_shed_but_for_each_pods_allowance() {
    // At 200 a second, a pod is known to be heavy after 64 queries. Then it gets 8 samples, and 4 a
    // second.
    flood(|number| (1 + number % 100, format!("n{number}.zone.hang")), 100 * (64 + 8 + 41) + 500);
}

#[test]
fn a_flood_that_comes_in_clumps_fills_no_backend() {
    let mut simulation = Simulation::with_backends(&[1]);
    for number in 1..=10_000 {
        simulation.send(1, &format!("n{number}.zone.hang"));
        if number % 300 == 0 {
            simulation.pass(ms(15));
        }
    }
    let reached = simulation.sent.len() + count(&simulation, |reply| reply.source.is_none());
    assert!(reached < 60, "{reached} reach the backend");
}

#[test]
fn a_flood_of_one_name_is_shed() {
    flood(|_| (1, "a.hang".to_owned()), 400);
}

#[test]
fn a_flood_costs_its_own_pod_no_name_beside_it_and_ends_with_the_first_answer() {
    let mut simulation = Simulation::with_backends(&[1]);
    simulation.set(1, |question| {
        healthy(question).filter(|_| !question.name.as_str().ends_with(".dead.a.example."))
    });
    let flood = |simulation: &mut Simulation, from: u32, count: u32| {
        for number in from..from + count {
            simulation.send(0, &format!("n{number}.dead.a.example"));
            simulation.pass(ms(1) / 20);
        }
    };
    flood(&mut simulation, 0, 20_000);
    assert_eq!(simulation.replies.last().unwrap().1.source, Some(ReplySource::Shed));
    simulation.send(0, "www.a.example");
    simulation.pass(ms(1));
    assert_eq!(simulation.replies.last().unwrap().1.code, NoError);
    simulation.set(1, healthy);
    flood(&mut simulation, 20_000, 6000);
    simulation.replies.clear();
    flood(&mut simulation, 30_000, 1000);
    assert!(simulation.replies.iter().all(|(_, reply)| reply.code == NoError));
}

#[test]
fn dead_names_cost_their_healthy_siblings_nothing() {
    for (parent, dead_rate) in
        [("com", 20), ("com", 5000), ("co.uk", 5000), ("in-addr.arpa", 2000), ("corp.example", 300)]
    {
        let mut simulation = Simulation::with_backends(&[1, 2]);
        for host in [1, 2] {
            simulation.set(host, |question| {
                healthy(question).filter(|_| !question.name.as_str().starts_with("dead"))
            });
        }
        for number in 0..dead_rate * 12 {
            simulation.send(0, &format!("dead{number}.{parent}"));
            simulation.pass(ms(1000) / dead_rate);
            if number % (dead_rate * 3) == 0 {
                simulation.send(1, &format!("live{number}.{parent}"));
            }
        }
        let neighbours = simulation.replies.iter().filter(|(origin, _)| *origin == Origin::Pod(1));
        let neighbours = Vec::from_iter(neighbours.map(|(_, reply)| (reply.code, reply.took)));
        assert_eq!(neighbours, [(NoError, ms(1)); 4]);
        assert_eq!(count(&simulation, |reply| reply.source == Some(ReplySource::Shed)), 0);
    }
}

/// Names that begin with `dead` are never answered, and those under `slow.example` take 2 s.
fn uneven_backend() -> Simulation {
    let mut simulation = Simulation::with_backends(&[1]);
    simulation.set(1, |question| match question.name.within(&name("slow.example")) {
        Some(_) => Some((ms(2000), found(question, 60))),
        None => healthy(question).filter(|_| !question.name.as_str().starts_with("dead")),
    });
    simulation
}

fn count_shed(simulation: &Simulation, pod: u32) -> usize {
    let own = simulation.replies.iter().filter(|(origin, _)| *origin == Origin::Pod(pod));
    own.filter(|(_, reply)| reply.source == Some(ReplySource::Shed)).count()
}

#[test]
fn queries_that_were_handed_back_are_no_evidence_against_their_domain() {
    // The pod's share of questions is full, or its share of the waiting room.
    for (dead_names, repeats) in [(1600, 1), (1000, 7)] {
        for dead_domain in ["other.corp.example", "other.example"] {
            let mut simulation = uneven_backend();
            simulation.send(1, "dead.ok.corp.example");
            for number in 0..dead_names * repeats {
                simulation.send(1, &format!("dead{}.{dead_domain}", number % dead_names));
                simulation.pass(ms(1) / 4);
            }
            for number in 0..8000 {
                simulation.send(1, &format!("n{number}.ok.corp.example"));
                simulation.pass(ms(1) / 2);
            }
            assert_eq!(count_shed(&simulation, 1), 0, "{dead_names} under {dead_domain}");
        }
    }
}

#[test]
fn a_slow_domain_is_never_shed_for_a_quiet_pod_nor_for_any_once_it_has_answered() {
    for (names, has_answered) in [(1, false), (1, true), (12_000, false), (12_000, true)] {
        let mut simulation = uneven_backend();
        if has_answered {
            simulation.ask("first.slow.example");
        }
        for number in 0..12_000 {
            simulation.send(1, &format!("n{}.slow.example", number % names));
            if number % 160 == 0 {
                simulation.send(2, &format!("n{}.slow.example", (number + 6000) % names));
            }
            simulation.pass(ms(1) / 8);
        }
        simulation.pass(ms(2000));
        assert_eq!(count_shed(&simulation, 2), 0);
        assert_eq!(count_shed(&simulation, 1) == 0, has_answered, "{names} names");
    }
}

#[test]
fn what_looks_like_a_flood_loses_nothing_that_has_room_if_its_domain_answers_in_time() {
    for (queries, names, rate) in
        [(5000, 5000, 6000), (5700, 5700, 50_000), (8000, 8000, 4000), (5700, 1, 6000)]
    {
        let mut simulation = uneven_backend();
        for number in 0..queries {
            simulation.send(1, &format!("n{}.slow.example", number % names));
            simulation.pass(ms(1000) / rate);
        }
        simulation.pass(ms(5000));
        let served = |reply: &Received| reply.code == NoError || reply.source.is_none();
        assert_eq!(count(&simulation, served), queries, "{names} names at {rate} a second");
    }
}

#[test]
fn a_burst_of_slow_names_is_neither_queued_nor_shed() {
    for (names, longest) in [(300, 1050), (4000, 1400)] {
        let mut simulation = Simulation::with_backends(&[1, 2]);
        for host in [1, 2] {
            simulation.set(host, |question| match question.name.within(&name("a.example")) {
                Some(_) => Some((ms(1000), found(question, 60))),
                None => healthy(question),
            });
        }
        (0..names).for_each(|number| simulation.send(1, &format!("n{number}.a.example")));
        simulation.pass(ms(longest));
        let served = |reply: &Received| reply.code == NoError || reply.source.is_none();
        assert_eq!(count(&simulation, served), names);
    }
}

#[test]
fn one_burst_after_another_is_held_for_a_second_at_most() {
    let mut simulation = uneven_backend();
    for number in 1..=1400 {
        simulation.send(1, &format!("n{number}.slow.example"));
        if number % 100 == 0 {
            // Each pause is too short to end the hold.
            simulation.pass(ms(15 + number / 8));
        }
    }
    simulation.pass(ms(5000));
    assert_eq!(count(&simulation, |reply| reply.code == NoError && reply.took < ms(3100)), 1400);
}

#[test]
fn a_busy_pod_whose_names_are_slow_waits_no_longer_than_they_take() {
    let mut simulation = Simulation::with_backends(&[1]);
    for number in 0..10_000 {
        simulation.send(1, &format!("n{number}.a.slow"));
        simulation.pass(ms(1));
    }
    simulation.pass(ms(300));
    assert_eq!(count(&simulation, |reply| (reply.code, reply.took) == (NoError, ms(300))), 10_000);
}

#[test]
fn a_pod_that_has_its_share_open_is_handed_back_and_its_neighbour_is_not() {
    let mut simulation = Simulation::with_backends(&[1]);
    (0..5000).for_each(|number| simulation.send(1, &format!("a.n{number}.hang")));
    assert_eq!(count(&simulation, |reply| reply.source.is_none()), 5000 - 1536);
    assert_eq!(simulation.ask("a.example").took, ms(1));
}

#[test]
fn trouble_in_the_agent_is_servfail_only_without_an_ordinary_path() {
    let stub_zones = vec![(name("corp.example"), vec![server(2)])];
    let mut simulation =
        Simulation::new(&[1], RouteSettings { stub_zones, ..RouteSettings::default() });
    simulation.ask("old.example");
    simulation.pass(ms(61_000));
    (1..=2).for_each(|host| simulation.set(host, |_| Some((ms(0), AttemptResult::NotSent))));
    for name in ["a.example", "old.example"].repeat(50) {
        assert_eq!(simulation.ask(name).source, None);
    }
    let private = simulation.ask("a.corp.example");
    simulation.arrival = Arrival::Direct;
    let direct = simulation.ask("a.example");
    for reply in [private, direct] {
        assert_eq!((reply.code, reply.source), (ServFail, Some(ReplySource::Shed)));
    }
    assert_eq!(simulation.health, []);
}

#[test]
fn an_agent_that_is_behind_forwards_only_what_has_no_ordinary_path() {
    let stub_zones = vec![(name("corp.example"), vec![server(2)])];
    let mut simulation =
        Simulation::new(&[1], RouteSettings { stub_zones, ..RouteSettings::default() });
    simulation.ask("cached.example");
    simulation.resolver.set_behind(true);
    assert_eq!(
        ["a.example", "cached.example", "a.corp.example"].map(|name| simulation.ask(name).source),
        [None, Some(ReplySource::Cache), Some(ReplySource::Backend)]
    );
    assert!(simulation.resolver.can_be_bypassed());
    assert!(!Simulation::with_backends(&[]).resolver.can_be_bypassed());
}
