//! A headless Service of 5,000 endpoints, beside one of 100.

use std::{
    net::{IpAddr, Ipv4Addr},
    thread,
    time::Duration,
};

use hickory_proto::rr::RecordType;
use reflex_lab::{
    client::{Client, query, shop_fqdn},
    eventually, millis, objects,
};
use serde_json::Value;

use crate::{
    generator::{CheckedQuery, Generator, UNIQUE_LABEL},
    meter::{Contender, MedianRange, compare},
    timing_cluster::TimingCluster,
};

const SIZES: [u32; 2] = [100, 5000];
const IN_SLICE: u32 = 100;
const EDITS_IN_ROUND: u32 = 20;
/// Several pods, because the agent answers faster than one interface is allowed to punt.
const PODS: usize = 4;

fn address(size: u32, number: u32) -> IpAddr {
    Ipv4Addr::from(0x0ac0_0000 + 8 * size + number).into()
}

/// Each revision gives the slice's first endpoint another name.
fn slice(size: u32, index: u32, revision: u32) -> Value {
    let numbers = index * IN_SLICE..(index + 1) * IN_SLICE;
    let mut endpoints = Vec::from_iter(numbers.map(|it| (format!("pod-{it}"), address(size, it))));
    endpoints[0].0 = format!("rolled-{index}-{revision}");
    let endpoints = Vec::from_iter(endpoints.iter().map(|(name, address)| (&**name, *address)));
    let mut slice = objects::slice(&format!("of-{size}"), &endpoints);
    slice["metadata"]["name"] = format!("of-{size}-{index}").into();
    slice
}

fn case(size: u32, label: &str, addresses: &[IpAddr]) -> CheckedQuery {
    CheckedQuery::new(&query(&shop_fqdn(&format!("{label}.of-{size}")), RecordType::A), addresses)
}

pub fn run(bench: &TimingCluster) {
    let (api, client) = (&bench.cluster.api, Client::new(&bench.cluster.pod));
    for size in SIZES {
        api.apply(&objects::headless(&format!("of-{size}")));
        api.apply_all(&Vec::from_iter((0..size / IN_SLICE).map(|index| slice(size, index, 0))));
        let is_known =
            |at| client.lookup(&shop_fqdn(&format!("rolled-{at}-0.of-{size}"))).starts_with("10.");
        eventually("the agent has every slice", || (0..size / IN_SLICE).all(is_known));
    }
    let pods = [(); PODS].map(|()| bench.add_served_pod());
    let asking = |cases: &[_]| Generator::new(pods.iter().map(|pod| Client::new(pod)), cases);
    let every_name = |size| {
        let numbers = (0..size).filter(|number| number % IN_SLICE != 0);
        asking(&Vec::from_iter(
            numbers.map(|it| case(size, &format!("pod-{it}"), &[address(size, it)])),
        ))
    };
    let absent = |size| asking(&[case(size, UNIQUE_LABEL, &[])]);
    let measure = |title: &str, [small, large]: [Generator; 2]| {
        let contenders = vec![("100 endpoints", small), ("5,000 endpoints", large)];
        bench.report_kernel_share(|| compare(title, bench.rounds, contenders));
    };
    measure("Every endpoint's name in turn", SIZES.map(every_name));
    measure("The name of an endpoint that is not there", SIZES.map(absent));

    // The kernel holds every name, and the edits are far enough apart that the agent cannot merge them.
    let cpu_per_edit = |size, round: u32| {
        let (mut names, mut total) = (every_name(size), Duration::ZERO);
        for revision in 1..=EDITS_IN_ROUND {
            names.warm_up();
            let before = bench.agent.cpu_time();
            api.apply(&slice(size, 0, round * EDITS_IN_ROUND + revision));
            thread::sleep(millis(30));
            total += bench.agent.cpu_time() - before;
        }
        (total / EDITS_IN_ROUND).as_secs_f64() * 1e3
    };
    let rounds = (0..bench.rounds as u32).map(|round| SIZES.map(|size| cpu_per_edit(size, round)));
    let rounds = Vec::from_iter(rounds);
    let [small, large] = [0, 1].map(|at| MedianRange::of(rounds.iter().map(|round| round[at])));
    let ratio = MedianRange::of(rounds.iter().map(|[small, large]| large / small));
    println!("\nThe agent's CPU for one edit of a slice, in ms");
    println!("  100 endpoints {small}, 5,000 endpoints {large}, ratio {ratio}");
}
