//! Other kinds of query that the kernel answers, whole lookups through libc, and two at once.

use std::{net::IpAddr, thread};

use hickory_proto::rr::{RecordType, rdata::opt::EdnsOption};
use reflex_lab::{
    client::{Client, in_shop, query, with_edns},
    eventually,
    node::{DNS, DNS6, Pod},
    objects,
    scripted::address_of,
    stub::{Libc, Stub},
};

use crate::{
    generator::{Case, FRESH, Generator},
    meter::{Spread, compare, percentiles, saturate},
    peers::Reflector,
    stage::{self, SERVICES, Stage},
};

const HEADLESS: usize = 100;
const COOKIE: u16 = 10;

fn cases(count: usize, name_of: impl Fn(usize) -> (String, Vec<IpAddr>)) -> Vec<Case> {
    let case =
        |(name, addresses): (String, Vec<_>)| Case::new(&query(&name, RecordType::A), &addresses);
    (0..count).map(name_of).map(case).collect()
}

pub fn run(stage: &Stage) {
    queries(stage);
    println!("\ngetaddrinfo of an outside name with ndots:5 and four search domains, median µs");
    [Libc::Glibc, Libc::Musl].into_iter().for_each(|libc| lookups(stage, libc));
    two_cores(stage);
}

fn queries(stage: &Stage) {
    let group = |number| (format!("group-{number}"), stage::endpoints(number, 16));
    let groups = (0..HEADLESS).map(group);
    let objects =
        groups.flat_map(|(name, all)| [objects::headless(&name), stage::slice(&name, &all)]);
    stage.cluster.api.apply_all(&Vec::from_iter(objects));
    let client = Client::new(&stage.cluster.pod);
    eventually("the groups resolve", || {
        (0..HEADLESS)
            .all(|number| client.lookup(&in_shop(&group(number).0)).split(' ').count() == 16)
    });
    let with_cookie = |(name, address): &(String, IpAddr)| {
        let mut query = with_edns(query(name, RecordType::A), 1232);
        let options = query.edns.as_mut().unwrap().options_mut();
        options.insert(EdnsOption::Unknown(COOKIE, vec![7; 8]));
        Case::new(&query, &[*address])
    };
    let outside = |number| {
        let name = format!("www.site-{number}.example");
        (name.clone(), vec![address_of(&name)])
    };
    for (title, server, cases) in [
        (
            "A search-list miss",
            DNS,
            cases(1, |_| (in_shop(&format!("{FRESH}.example.com")), vec![])),
        ),
        (
            "16 addresses",
            DNS,
            cases(HEADLESS, |number| (in_shop(&group(number).0), group(number).1)),
        ),
        ("A hot outside name", DNS, cases(SERVICES, outside)),
        ("EDNS with a cookie", DNS, stage.zone.iter().map(with_cookie).collect()),
        ("IPv6", DNS6, stage.hot.clone()),
    ] {
        let [floor, reflex] = [&stage.floor.pod, &stage.cluster.pod]
            .map(|pod| Generator::new([Client::of(pod, (server, 53))], &cases));
        let contenders = vec![("the floor", floor.reflected()), ("Reflex", reflex)];
        stage.kernel_share(|| compare(title, stage.rounds, contenders));
    }
}

fn lookups(stage: &Stage, libc: Libc) {
    let stub = Stub::build(libc);
    let name = "api.payments.example".to_owned();
    let pods = [&*stage.cluster.pod, &*stage.plain];
    for pod in pods {
        pod.write(
            "etc/resolv.conf",
            format!(
                "nameserver {DNS}\nsearch shop.svc.cluster.local svc.cluster.local cluster.local \
                 corp.test\noptions ndots:5\n"
            ),
        );
    }
    let median = |pod| {
        let lookups = stub.in_turn(pod, &vec![name.clone(); 1000]);
        assert!(lookups.iter().all(|lookup| lookup.addresses == [address_of(&name)]));
        percentiles(lookups.iter().map(|lookup| lookup.took).collect())[0].as_secs_f64() * 1e6
    };
    let rounds = stage.kernel_share(|| Vec::from_iter((0..stage.rounds).map(|_| pods.map(median))));
    let [reflex, coredns] = [0, 1].map(|at| Spread::of(rounds.iter().map(|round| round[at])));
    let ratio = Spread::of(rounds.iter().map(|round| round[1] / round[0]));
    println!("  {libc:?}: Reflex {reflex:.0}, CoreDNS {coredns:.0}: {ratio:.1} times as fast");
}

fn two_cores(stage: &Stage) {
    let second = stage.served_pod();
    let second_floor = Reflector::at_tc(&stage.cluster.node);
    let asking = |pod: &Pod| Generator::new([Client::new(pod)], &stage.hot);
    let mut pairs = [
        [&stage.floor.pod, &second_floor.pod].map(|pod| asking(pod).reflected()),
        [&stage.cluster.pod, &second].map(asking),
    ];
    let gain = |[one, other]: &mut [Generator; 2]| {
        let alone = saturate(one);
        let together = thread::scope(|scope| {
            let other = scope.spawn(|| saturate(other));
            saturate(one) + other.join().unwrap()
        });
        together as f64 / alone as f64
    };
    let rounds = Vec::from_iter((0..3 * stage.rounds).map(|_| pairs.each_mut().map(gain)));
    let [floor, reflex] = [0, 1].map(|at| Spread::of(rounds.iter().map(|round| round[at])));
    println!("\nAnswers to two pods on two cores, as a multiple of those to one");
    println!("  the floor {floor}, Reflex {reflex}");
}
