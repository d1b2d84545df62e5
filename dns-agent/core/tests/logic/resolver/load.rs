//! Backends that are slow or busy get little more than the clients send, and clients lose nothing.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use hickory_proto::op::ResponseCode::{NoError, Refused, ServFail};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reflex_core::{
    forwarder::{Health, Purpose},
    routes::Arrival,
};

use super::simulation::{NO_REPLY, Simulation, error, found, healthy, ms, silent};
use crate::builders::name;

/// Makes a host serve `rate` queries a second, in order, except during a pause.
fn serve_in_order(simulation: &mut Simulation, host: u8, rate: u32, pause: [Instant; 2]) {
    let clock = simulation.clock.clone();
    let free_at = Cell::new(simulation.now);
    simulation.set(host, move |question| {
        let begins_at = free_at.get().max(clock.get());
        let begins_at =
            if (pause[0]..pause[1]).contains(&begins_at) { pause[1] } else { begins_at };
        free_at.set(begins_at + ms(1000) / rate);
        Some((begins_at + ms(1) - clock.get(), found(question, 60)))
    });
}

/// Makes both backends take this long for the names of `a.example`.
fn slow_domain(delay: Duration) -> Simulation {
    let mut simulation = Simulation::with_backends(&[1, 2]);
    for host in [1, 2] {
        simulation.set(host, move |question| match question.name.within(&name("a.example")) {
            Some(_) => Some((delay, found(question, 60))),
            None => healthy(question),
        });
    }
    simulation
}

fn queries(simulation: &Simulation) -> usize {
    simulation.sent.iter().filter(|sent| matches!(sent.purpose, Purpose::Query(..))).count()
}

#[test]
fn busy_backends_are_not_pushed_over_their_capacity() {
    let cases = [
        (140, [1000, 1000]),
        (140, [1000, 1010]),
        (140, [1000, 0]),
        (180, [0, 0]),
        (170, [100, 300]),
    ];
    let clusters = [Simulation::with_backends, Simulation::dual_stack];
    for ((rate, pauses), start) in cases.into_iter().flat_map(|case| clusters.map(|it| (case, it)))
    {
        let mut simulation = start(&[1, 2]);
        let at = simulation.now + ms(3000);
        for (host, pause) in (1..).zip(pauses) {
            serve_in_order(&mut simulation, host, 100, [at, at + ms(pause)]);
        }
        let names = rate as usize * 12;
        for number in 0..names {
            simulation.send(1, &format!("n{number}.a.example"));
            simulation.pass(ms(1000) / rate);
        }
        simulation.pass(ms(3000));
        let replies = || simulation.replies.iter().map(|(_, reply)| reply);
        let handed_back = replies().filter(|reply| reply.source.is_none()).count();
        let answered = replies().filter(|reply| reply.code == NoError);
        let mut times = Vec::from_iter(answered.map(|reply| reply.took));
        times.sort();
        let (median, worst) = (times[times.len() / 2], times[times.len() - 1]);
        let packets = simulation.sent.len() + handed_back;
        let case = format!("{rate} {pauses:?}: {packets} packets, {median:?}, {worst:?}");
        assert_eq!(times.len() + handed_back, names, "{case}");
        assert!(packets < names * 115 / 100 && median < ms(150) && worst < ms(1500), "{case}");
    }
}

#[test]
fn a_dead_backend_costs_no_more_for_being_listed_in_both_families() {
    let mut simulation = Simulation::dual_stack(&[1, 2]);
    simulation.worst_of(10, "example");
    simulation.set(1, silent);
    (0..300).for_each(|pod| simulation.send(pod, &format!("a.zone-{pod}")));
    simulation.pass(ms(30));
    assert_eq!(simulation.replies.iter().filter(|(_, reply)| reply.code == NoError).count(), 310);
}

#[test]
fn a_slow_domain_is_asked_little_more_than_once_for_each_name() {
    for gap in [0, 10, 100, 500, 1300] {
        let mut simulation = slow_domain(ms(1200));
        simulation.worst_of(20, "example");
        let before = queries(&simulation);
        for number in 0..8 {
            simulation.send(1, &format!("n{number}.a.example"));
            simulation.pass(ms(gap));
        }
        simulation.pass(ms(1200));
        assert_eq!(simulation.replies.len(), 28);
        assert!(queries(&simulation) - before <= 11, "{gap} ms apart");
    }
}

#[test]
fn a_backend_that_dies_amid_slow_names_is_still_bypassed_at_once() {
    let mut simulation = slow_domain(ms(1200));
    for number in 0..200 {
        simulation.send(1, &format!("n{number}.a.example"));
        simulation.pass(ms(200));
    }
    simulation.set(1, silent);
    assert!(simulation.worst_of(100, "example") <= ms(50));
    assert!(simulation.worst_of(10, "a.example") <= ms(1250));
}

#[test]
fn a_reply_after_the_deadline_still_reaches_a_client_that_could_have_had_it() {
    let mut simulation = slow_domain(ms(6000));
    simulation.send(1, "x.a.example");
    simulation.send(1, "x.hang");
    simulation.arrival = Arrival::Direct;
    simulation.send(1, "x.a.example");
    simulation.pass(ms(10_000));
    assert_eq!(
        Vec::from_iter(simulation.replies.iter().map(|(_, reply)| (reply.code, reply.took))),
        [(ServFail, ms(4500)), (NoError, ms(6000)), (NO_REPLY, ms(10_000))]
    );
}

#[test]
fn a_client_that_asks_again_gets_a_packet_even_with_the_budget_spent() {
    let mut simulation = Simulation::with_backends(&[1]);
    let is_first = Cell::new(true);
    simulation.set(1, move |question| {
        healthy(question).filter(|_| question.name != name("lost.example") || !is_first.take())
    });
    for number in 0..3000 {
        simulation.send(1, &format!("a.n{number}.hang"));
        if number == 1000 || number == 2000 {
            simulation.send(2, "lost.example");
        }
        simulation.pass(ms(3));
    }
    let answered = simulation.replies.iter().filter(|(_, reply)| reply.code == NoError);
    assert_eq!(answered.count(), 2);
}

#[test]
fn a_backend_that_answers_only_probes_leaves_the_rotation() {
    for failure in [None, Some((ms(1), error(ServFail))), Some((ms(1), error(Refused)))] {
        let mut simulation = Simulation::with_backends(&[1, 2]);
        simulation.set(1, move |question| match question.name.within(&name("example")) {
            Some(_) => failure.clone(),
            None => healthy(question),
        });
        assert!(simulation.worst_of(3000, "example") <= ms(50));
        assert!(simulation.health.iter().any(|change| change.1 == Health::Degraded));
        assert!(simulation.queries_to(1) < 100, "{}", simulation.queries_to(1));
    }
}

#[test]
fn whatever_names_do_the_extra_packets_stay_within_the_budget() {
    for seed in 0..20 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut simulation = Simulation::with_backends(&[1, 2, 3]);
        let outcomes = Vec::from_iter((0..4).map(|_| random.random_range(0..8)));
        for host in 1..=3 {
            let outcomes = outcomes.clone();
            simulation.set(host, move |question| {
                let label = question.name.labels().next_back()?;
                let Ok(zone) = label.parse::<usize>() else { return healthy(question) };
                match outcomes[zone] {
                    0 => None,
                    1 => Some((ms(1), error(ServFail))),
                    2 => Some((ms(1), error(Refused))),
                    slow => Some((ms(3_u64.pow(slow)), found(question, 60))),
                }
            });
        }
        let rate = random.random_range(5..300);
        for number in 0..rate * 10 {
            let domain = random.random_range(0..50);
            simulation.send(1, &format!("n{number}.d{domain}.{}", domain % 4));
            simulation.pass(ms(1000) / rate);
        }
        let extra = simulation.sent.len() as u32 - rate * 10;
        assert!(extra <= rate + 30 + 80, "seed {seed}: {extra} beside {}", rate * 10);
    }
}

#[test]
fn a_burst_that_meets_a_short_pause_is_not_sent_twice() {
    for pauses in [[60, 0], [60, 60], [40, 90]] {
        let mut simulation = Simulation::dual_stack(&[1, 2]);
        simulation.worst_of(10, "example");
        let now = simulation.now;
        for (host, pause) in (1..).zip(pauses) {
            serve_in_order(&mut simulation, host, 20_000, [now, now + ms(pause)]);
        }
        (0..1500).for_each(|number| simulation.send(1, &format!("n{number}.com")));
        simulation.pass(ms(200));
        assert_eq!(simulation.replies.iter().filter(|(_, it)| it.code == NoError).count(), 1510);
        assert!(simulation.sent.len() < 1500 * 5 / 4, "{pauses:?}: {}", simulation.sent.len());
    }
}
