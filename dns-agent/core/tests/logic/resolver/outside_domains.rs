//! The count of outside domains that resolve and that fail, which tells an outage from a broken name.

use hickory_proto::op::ResponseCode::ServFail;

use super::simulation::{Simulation, denied, error, healthy, ms, silent};

/// How many are answered, and how many fail.
fn counts(simulation: &Simulation) -> (usize, usize) {
    let counts = simulation.resolver.pools()[0].outside_domains(simulation.now);
    (counts.answered, counts.failed)
}

fn failing_cluster() -> Simulation {
    let mut simulation = Simulation::with_backends(&[1]);
    simulation.set(1, |_| Some((ms(1), error(ServFail))));
    simulation
}

#[test]
fn a_domain_counts_once_by_its_latest_result_for_two_minutes() {
    let mut simulation = failing_cluster();
    for name in ["example.com", "a.example.com", "b.c.example.com", "one.co.uk", "two.co.uk"] {
        simulation.ask(name);
    }
    assert_eq!(counts(&simulation), (0, 3));
    simulation.pass(ms(60_000));
    simulation.set(1, healthy);
    simulation.ask("new.example.com");
    assert_eq!(counts(&simulation), (1, 2));
    simulation.pass(ms(61_000));
    assert_eq!(counts(&simulation), (1, 0));
}

#[test]
fn cluster_names_reverse_names_and_denials_do_not_count() {
    let mut simulation = failing_cluster();
    for name in ["web.shop.svc.cluster.local", "5.0.1.10.in-addr.arpa", "single", "a.example.com"] {
        simulation.ask(name);
    }
    assert_eq!(counts(&simulation), (0, 1));
    simulation.set(1, |_| Some((ms(1), denied(5, 5))));
    simulation.ask("a.example.com.node.internal");
    assert_eq!(counts(&simulation), (0, 1));
    simulation.ask("b.example.com");
    assert_eq!(counts(&simulation), (0, 0), "the domain's servers answer again");
}

#[test]
fn silence_counts_as_failure_even_behind_a_stale_reply() {
    let mut simulation = Simulation::with_backends(&[1]);
    simulation.ask("a.example.com");
    simulation.pass(ms(3_600_000));
    simulation.set(1, |question| match question.name.as_str() {
        "a.example.com." => silent(question),
        _ => healthy(question),
    });
    assert_eq!(simulation.ask("a.example.com").source.map(|source| source.label()), Some("stale"));
    simulation.pass(ms(5000));
    assert_eq!(counts(&simulation), (0, 1));
}

#[test]
fn the_count_is_bounded() {
    let mut simulation = Simulation::with_backends(&[1]);
    for number in 0..2000 {
        simulation.ask(&format!("www.n{number}.com"));
    }
    assert!((256..=512).contains(&counts(&simulation).0));
}
