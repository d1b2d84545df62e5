//! Fresh and stale replies, and the zone as a last resort.

use hickory_proto::op::ResponseCode::{NXDomain, NoError, ServFail};
use reflex_core::{
    resolver::{FlushedNames, ReplySource::*},
    routes::{Freshness, RouteSettings},
};

use super::simulation::{Simulation, denied, error, found, healthy, ms, silent};

fn simulation() -> Simulation {
    Simulation::with_upstreams(&[1], RouteSettings::default())
}

#[test]
fn a_reply_is_kept_for_as_long_as_it_says_within_limits() {
    let a = crate::builders::question("a.example");
    let cases = [
        (found(&a, 60), 60),
        (found(&a, 86400), 3600),
        (found(&a, 0), 0),
        (found(&a, 1 << 31), 0),
        (denied(10, 20), 10),
        (denied(9000, 9000), 900),
        (error(NXDomain), 0),
    ];
    for (result, seconds) in cases {
        let mut simulation = simulation();
        simulation.set(1, move |_| Some((ms(0), result.clone())));
        simulation.ask("a.example");
        if seconds > 0 {
            simulation.pass(ms(seconds * 1000 - 1500));
            let reply = simulation.ask("a.example");
            assert_eq!((reply.source, reply.ttl), (Some(Cache), Some(2)));
            simulation.pass(ms(1500));
        }
        assert_eq!(simulation.ask("a.example").source, Some(Backend), "{seconds}");
    }
}

#[test]
fn only_a_name_that_is_asked_for_again_becomes_hot() {
    let mut simulation = simulation();
    ["once.example", "twice.example", "twice.example"]
        .into_iter()
        .for_each(|name| _ = simulation.ask(name));
    assert_eq!(
        Vec::from_iter(simulation.hot.iter().map(ToString::to_string)),
        ["twice.example. A"]
    );
    simulation.pass(ms(59_500));
    simulation.resolver.refresh(&simulation.hot[0].clone(), simulation.now);
    simulation.pass(ms(1000));
    assert_eq!((simulation.hot.len(), simulation.ask("twice.example").source), (2, Some(Cache)));
}

#[test]
fn a_reply_that_was_on_its_way_at_a_flush_reaches_only_those_who_had_asked() {
    let flush = |simulation: &mut Simulation| {
        simulation
            .resolver
            .flush(&FlushedNames { name: "a.slow".parse().unwrap(), is_zone: false });
    };
    let mut simulation = simulation();
    simulation.send(1, "a.slow");
    simulation.send(2, "a.slow");
    flush(&mut simulation);
    simulation.pass(ms(300));
    assert_eq!((simulation.replies.len(), simulation.hot.len()), (2, 0));
    assert_eq!(simulation.ask("a.slow").source, Some(Backend));

    simulation.resolver.refresh(&crate::builders::question("a.slow"), simulation.now);
    simulation.pass(ms(200));
    flush(&mut simulation);
    assert_eq!(simulation.ask("a.slow").took, ms(300), "it does not join the refresh");
    assert_eq!((simulation.hot.len(), simulation.ask("a.slow").source), (0, Some(Cache)));
}

#[test]
fn a_stale_reply_comes_only_after_asking_and_for_a_day_at_most() {
    let mut simulation = simulation();
    simulation.ask("a.example");
    simulation.pass(ms(61_000));
    simulation
        .set(1, |question| healthy(question).filter(|_| question.name.as_str() != "a.example."));
    let [first, second] = [(); 2].map(|()| simulation.ask("a.example"));
    assert_eq!((first.source, first.ttl, first.took), (Some(Stale), Some(2), ms(1800)));
    assert_eq!((second.source, second.took), (Some(Stale), ms(0)));
    simulation.pass(ms(86_400_000));
    assert_eq!(simulation.ask("a.example").code, ServFail);
}

#[test]
fn a_fresh_denial_replaces_stale_data_and_is_served_stale_if_it_could_be_kept() {
    for (denial, later) in [(denied(5, 5), NXDomain), (error(NXDomain), ServFail)] {
        let mut simulation = simulation();
        simulation.ask("a.example");
        simulation.pass(ms(61_000));
        simulation.set(1, |_| Some((ms(1), error(ServFail))));
        assert_eq!(simulation.ask("a.example").source, Some(Stale));
        simulation.set(1, move |_| Some((ms(1), denial.clone())));
        simulation.pass(ms(5000));
        simulation.ask("a.example");
        simulation.pass(ms(1));
        assert_eq!(simulation.ask("a.example").code, NXDomain);
        simulation.set(1, silent);
        simulation.pass(ms(6000));
        assert_eq!(simulation.ask("a.example").code, later);
    }
}

#[test]
fn a_cluster_name_that_was_asked_for_is_kept_for_a_second() {
    let mut simulation = Simulation::with_backends(&[1]);
    let name = "1-2-3-4.shop.pod.cluster.local";
    let replies = [0, 900, 100].map(|pause| {
        simulation.pass(ms(pause));
        simulation.ask(name)
    });
    assert_eq!(
        replies.map(|reply| (reply.source, reply.ttl)),
        [Backend, Cache, Backend].map(|source| (Some(source), Some(60)))
    );
}

#[test]
fn who_answers_a_cluster_name_depends_on_the_zone() {
    for (state, with_backend, without) in [
        (Freshness::Live, (NXDomain, Some(Zone)), (NXDomain, Some(Zone))),
        (Freshness::Stale, (NoError, Some(Backend)), (NXDomain, Some(Stale))),
        (Freshness::Empty, (NoError, Some(Backend)), (ServFail, Some(Failed))),
    ] {
        for (backends, expected) in [(&[1][..], with_backend), (&[], without)] {
            let mut simulation = Simulation::with_backends(backends);
            simulation.resolver.set_freshness(state);
            let reply = simulation.ask("web.shop.svc.cluster.local");
            assert_eq!((reply.code, reply.source), expected, "{state:?}");
        }
    }
}

#[test]
fn a_denial_is_kept_no_longer_than_the_minimum_of_its_soa() {
    let mut simulation = simulation();
    simulation.set(1, |_| Some((ms(0), denied(300, 20))));
    let replies = [0, 19_000, 1000].map(|pause| {
        simulation.pass(ms(pause));
        simulation.ask("a.example")
    });
    let expected = [(Backend, 300), (Cache, 281), (Backend, 300)];
    assert_eq!(replies.map(|it| (it.source.unwrap(), it.ttl.unwrap())), expected);
}
