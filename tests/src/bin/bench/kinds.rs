//! Other kinds of query that the kernel answers, and two pods at once.

use std::{net::IpAddr, thread};

use hickory_proto::rr::{RecordType, rdata::opt::EdnsOption};
use reflex_lab::{
    client::{Client, query, shop_fqdn, with_edns},
    eventually,
    node::{DNS, DNS6, Pod},
    objects,
    scripted::address_of,
};

use crate::{
    generator::{CheckedQuery, Generator, UNIQUE_LABEL},
    meter::{MedianRange, compare, saturate},
    peers::Reflector,
    services::{self, SERVICES},
    timing_cluster::TimingCluster,
};

const HEADLESS: usize = 100;
const COOKIE: u16 = 10;

fn cases(count: usize, name_of: impl Fn(usize) -> (String, Vec<IpAddr>)) -> Vec<CheckedQuery> {
    let case = |(name, addresses): (String, Vec<_>)| {
        CheckedQuery::new(&query(&name, RecordType::A), &addresses)
    };
    (0..count).map(name_of).map(case).collect()
}

pub fn run(bench: &TimingCluster) {
    measure_queries(bench);
    measure_two_cores(bench);
}

fn measure_queries(bench: &TimingCluster) {
    let group = |number| (format!("group-{number}"), services::endpoints(number, 16));
    let groups = (0..HEADLESS).map(group);
    let objects =
        groups.flat_map(|(name, all)| [objects::headless(&name), services::slice(&name, &all)]);
    bench.cluster.api.apply_all(&Vec::from_iter(objects));
    let client = Client::new(&bench.cluster.pod);
    eventually("the groups resolve", || {
        (0..HEADLESS)
            .all(|number| client.lookup(&shop_fqdn(&group(number).0)).split(' ').count() == 16)
    });
    let with_cookie = |(name, address): &(String, IpAddr)| {
        let mut query = with_edns(query(name, RecordType::A), 1232);
        let options = query.edns.as_mut().unwrap().options_mut();
        options.insert(EdnsOption::Unknown(COOKIE, vec![7; 8]));
        CheckedQuery::new(&query, &[*address])
    };
    let outside = |number| {
        let name = format!("www.site-{number}.example");
        (name.clone(), vec![address_of(&name)])
    };
    for (title, server, cases) in [
        (
            "A search-list miss",
            DNS,
            cases(1, |_| (shop_fqdn(&format!("{UNIQUE_LABEL}.example.com")), vec![])),
        ),
        (
            "16 addresses",
            DNS,
            cases(HEADLESS, |number| (shop_fqdn(&group(number).0), group(number).1)),
        ),
        ("A hot outside name", DNS, cases(SERVICES, outside)),
        ("EDNS with a cookie", DNS, bench.zone.iter().map(with_cookie).collect()),
        ("IPv6", DNS6, bench.hot.clone()),
    ] {
        let [reflector, reflex] = [&bench.reflector.pod, &bench.cluster.pod]
            .map(|pod| Generator::new([Client::connect(pod, (server, 53))], &cases));
        let contenders = vec![("the floor", reflector.reflected()), ("Reflex", reflex)];
        bench.report_kernel_share(|| compare(title, bench.rounds, contenders));
    }
}

fn measure_two_cores(bench: &TimingCluster) {
    let second = bench.add_served_pod();
    let second_reflector = Reflector::at_tc(&bench.cluster.node);
    let asking = |pod: &Pod| Generator::new([Client::new(pod)], &bench.hot);
    let mut pairs = [
        [&bench.reflector.pod, &second_reflector.pod].map(|pod| asking(pod).reflected()),
        [&bench.cluster.pod, &second].map(asking),
    ];
    let gain = |[one, other]: &mut [Generator; 2]| {
        let alone = saturate(one);
        let together = thread::scope(|scope| {
            let other = scope.spawn(|| saturate(other));
            saturate(one) + other.join().unwrap()
        });
        together as f64 / alone as f64
    };
    let rounds = Vec::from_iter((0..3 * bench.rounds).map(|_| pairs.each_mut().map(gain)));
    let [reflector, reflex] =
        [0, 1].map(|at| MedianRange::of(rounds.iter().map(|round| round[at])));
    println!("\nAnswers to two pods on two cores, as a multiple of those to one");
    println!("  the floor {reflector}, Reflex {reflex}");
}
