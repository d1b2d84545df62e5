//! Answers about Services that are very large, or whose objects are not stored.

use hickory_proto::op::ResponseCode;
use reflex_core::{
    model::{Change, Object, WatchKind},
    routes::{Action, Arrival, ClusterDns, Reason, RouteSettings, RouteTable},
    zone::{WatchedEndpoints, ZoneSettings},
};

use crate::builders::{
    added, deleted, external_name, headless, numbered_slice, question, route_table, service,
    stand_in,
};

fn table(objects: impl IntoIterator<Item = Object>) -> RouteTable {
    let mut routes = route_table(RouteSettings::default(), &Vec::from_iter(objects));
    let zone = ZoneSettings { endpoints: WatchedEndpoints::All, ..ZoneSettings::default() };
    routes.set_rules(Default::default(), zone);
    routes
}

/// `shop/big`, with 5,000 endpoints.
fn big() -> RouteTable {
    let slices = (0..50).map(|part| numbered_slice("shop/big", part, 100, 1));
    table(slices.chain([headless("shop/big", 1)]))
}

/// The number of records that the agent answers with, its response code, or why it asks.
fn result(routes: &RouteTable, asked: &str) -> Result<(ResponseCode, u16), Reason> {
    let asked = question(&asked.replace('@', "svc.cluster.local"));
    let decision = routes.decide(&asked, Arrival::Hook);
    match decision.action {
        Action::Answer(local) => Ok((local.answer.rcode(), local.answer.counts()[0])),
        _ => Err(decision.reason),
    }
}

fn records(count: u16) -> Result<(ResponseCode, u16), Reason> {
    Ok((ResponseCode::NoError, count))
}

const DENIED: Result<(ResponseCode, u16), Reason> = Ok((ResponseCode::NXDomain, 0));

fn last_known(routes: &RouteTable, asked: &str) -> Option<usize> {
    let asked = question(&asked.replace('@', "svc.cluster.local"));
    routes.last_known_answer(&asked).map(|reply| reply.answers.len())
}

#[test]
fn only_the_large_answers_of_a_large_service_are_left_to_cluster_dns() {
    let mut routes = big();
    routes.apply(added(external_name("shop/alias", "big.shop.svc.cluster.local")));
    for (asked, expected) in [
        ("big.shop.@", Err(Reason::TooLarge)),
        ("alias.shop.@", Err(Reason::TooLarge)),
        ("_p0._tcp.big.shop.@ SRV", Err(Reason::TooLarge)),
        ("big.shop.@ AAAA", records(0)),
        ("big.shop.@ MX", records(0)),
        ("pod-4999.big.shop.@", records(1)),
        ("pod-4999.big.shop.@ AAAA", records(0)),
        ("pod-4999.big.shop.@ SRV", records(1)),
        ("2.1.8.10.in-addr.arpa PTR", records(1)),
        ("pod-5000.big.shop.@", DENIED),
        ("_other._tcp.big.shop.@ SRV", DENIED),
    ] {
        assert_eq!(result(&routes, asked), expected, "{asked}");
    }
    assert!(routes.zone().objects_behind(&question("big.shop.svc.cluster.local").name).len() < 20);
}

#[test]
fn a_large_answer_is_given_in_part_if_cluster_dns_cannot_give_it() {
    let mut routes = big();
    assert_eq!(last_known(&routes, "big.shop.@"), Some(1000));
    routes.set_cluster_dns(ClusterDns::ReflexOnly);
    assert_eq!(result(&routes, "big.shop.@"), records(1000));
    assert_eq!(result(&routes, "big.shop.@ SRV"), records(250));
    assert!(routes.zone_answer(&question("big.shop.svc.cluster.local")).is_none());
}

#[test]
fn answers_follow_a_service_as_it_shrinks() {
    let mut routes = big();
    for part in 10..50 {
        assert_eq!(result(&routes, "big.shop.@"), Err(Reason::TooLarge));
        routes.apply(deleted(numbered_slice("shop/big", part, 100, 1)));
    }
    assert_eq!(result(&routes, "big.shop.@"), records(1000));
    let [old, new] = [100, 40].map(|size| Some(numbered_slice("shop/big", 0, size, 1)));
    routes.apply(Change { old, new });
    assert_eq!(result(&routes, "big.shop.@"), records(940));
    assert_eq!(result(&routes, "pod-39.big.shop.@"), records(1));
    assert_eq!(result(&routes, "pod-40.big.shop.@"), DENIED);
}

#[test]
fn a_search_that_stops_early_denies_nothing() {
    let slices = (0..4).map(|part| numbered_slice("shop/wide", part, 25, 3000));
    let mut routes = table(slices.chain([headless("shop/wide", 3000)]));
    assert_eq!(result(&routes, "wide.shop.@"), records(100));
    assert_eq!(result(&routes, "_p7._tcp.wide.shop.@"), records(100));
    routes.set_cluster_dns(ClusterDns::ReflexOnly);
    assert_eq!(result(&routes, "_none._tcp.wide.shop.@ SRV"), Err(Reason::TooLarge));
    assert_eq!(last_known(&routes, "_none._tcp.wide.shop.@ SRV"), None);
    assert_eq!(result(&routes, "_p2999._tcp.wide.shop.@ SRV"), records(50));
}

#[test]
fn an_address_in_thousands_of_slices_is_left_to_cluster_dns() {
    let with_slice = |number| {
        let name = format!("shop/s{number}");
        [headless(&name, 1), numbered_slice(&name, 0, 1, 1)]
    };
    let routes = table((0..2000).flat_map(with_slice));
    assert_eq!(result(&routes, "0.0.8.10.in-addr.arpa PTR"), Err(Reason::TooLarge));
    assert_eq!(last_known(&routes, "0.0.8.10.in-addr.arpa PTR"), Some(250));
    assert_eq!(result(&routes, "pod-0.s1999.shop.@"), records(1));
}

#[test]
fn a_stand_in_defers_only_the_names_that_its_object_could_affect() {
    use WatchKind::{Namespaces, Services, Slices};
    let names =
        ["web.shop.@", "db.shop.@", "pod-9.db.shop.@", "new.shop.@", "new.bank.@", "bank.@"];
    for (stand_in, deferred) in [
        (stand_in(Services, "shop/new", None), &["new.shop.@"][..]),
        (stand_in(Services, "shop/", None), &["new.shop.@"]),
        (stand_in(Services, "/", None), &["new.shop.@", "new.bank.@", "bank.@"]),
        (stand_in(Slices, "shop/other-1", Some("other")), &[]),
        (stand_in(Slices, "shop/db-1", Some("db")), &["db.shop.@", "pod-9.db.shop.@"]),
        (stand_in(Slices, "shop/any", None), &["db.shop.@", "pod-9.db.shop.@"]),
        (stand_in(Slices, "bank/", None), &[]),
        (stand_in(Namespaces, "/", None), &["bank.@"]),
    ] {
        let web = service("shop/web", "10.96.0.20");
        let mut routes = table([web, headless("shop/db", 1), numbered_slice("shop/db", 0, 2, 1)]);
        routes.set_cluster_dns(ClusterDns::ReflexOnly);
        let before = names.map(|name| result(&routes, name));
        routes.apply(added(stand_in.clone()));
        for (name, before) in names.iter().zip(before.clone()) {
            if deferred.contains(name) {
                assert_eq!(result(&routes, name), Err(Reason::ObjectOmitted), "{stand_in:?}");
                assert_ne!(last_known(&routes, name), Some(0), "{name} is denied in an outage");
            } else {
                assert_eq!(result(&routes, name), before, "{name}, {stand_in:?}");
            }
        }
        routes.apply(deleted(stand_in));
        assert_eq!(names.map(|name| result(&routes, name)), before);
    }
}
