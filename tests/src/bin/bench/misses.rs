//! Queries that the kernel hands to the agent.

use hickory_proto::rr::RecordType;
use reflex_lab::{
    client::{Client, query},
    scripted::address_of,
};

use crate::{
    generator::{CheckedQuery, Generator, UNIQUE_LABEL},
    meter::{Contender, compare},
    services::{SERVICES, service_name},
    timing_cluster::TimingCluster,
};

/// Several pods, because the agent answers faster than one interface is allowed to punt.
const PODS: usize = 4;
/// The most hot replies that the kernel holds.
const HOT_REPLIES: usize = 8192;

pub fn run(bench: &mut TimingCluster) {
    // Hot replies of earlier parts would expire during this one, and leave room in the kernel.
    bench.agent.stop();
    bench.agent = bench.cluster.start_agent("");
    let pods = [(); PODS].map(|()| bench.add_served_pod());
    let asking =
        |cases: &[CheckedQuery]| Generator::new(pods.iter().map(|pod| Client::new(pod)), cases);
    let outside = |label: &str, count| {
        let case = |number| {
            let name = format!("www.{label}-{number}.example");
            CheckedQuery::new(&query(&name, RecordType::A), &[address_of(&name)])
        };
        Vec::from_iter((0..count).map(case))
    };
    // With the kernel's room for hot replies taken, further ones stay in the agent's cache.
    asking(&outside("filler", HOT_REPLIES)).warm_up();
    let mut cached = asking(&outside("cached", SERVICES));
    cached.warm_up();

    // The kernel cannot prove that a name below an existing Service is absent, so it punts these.
    let below =
        |number| query(&format!("{UNIQUE_LABEL}.a.b.{}", service_name(number)), RecordType::A);
    let denied = Vec::from_iter((0..SERVICES).map(|number| CheckedQuery::new(&below(number), &[])));
    let knot = bench.node_local().knot();
    let contenders = vec![
        ("Knot DNS, an address", bench.generator_for(knot.address, &bench.hot)),
        ("Knot DNS, a denial", bench.generator_for(knot.address, &denied)),
        ("the agent, an address from its cache", cached),
        ("the agent, a denial from its zone", asking(&denied)),
    ];
    bench.report_share("punted", &["punt"], || {
        compare("A miss that the agent answers itself", bench.rounds, contenders)
    });

    let cold = query(&format!("many-1.{UNIQUE_LABEL}.example"), RecordType::A);
    let cold = [CheckedQuery::new(&cold, &[[198, 19, 0, 1].into()])];
    let direct = |bench: &TimingCluster| {
        let backends = bench
            .cluster
            .backends
            .iter()
            .map(|backend| Client::connect(&bench.plain, backend.port(53)));
        ("CoreDNS, asked directly", Generator::new(backends, &cold))
    };
    let contenders = vec![direct(bench), ("Reflex", asking(&cold))];
    bench.report_share("punted", &["punt"], || {
        compare("A name that no cache has seen", bench.rounds, contenders)
    });

    bench.agent.stop();
    bench.agent = bench.cluster.start_agent("--misses steer");
    let contenders = vec![direct(bench), ("Reflex", asking(&cold))];
    bench.report_share("steered", &["steer"], || {
        compare("The same with --misses steer", bench.rounds, contenders)
    });
}
