//! Zones of four sizes, from manifests, each on a node of its own.

use std::{thread, time::Instant};

use reflex_lab::{client::Client, cluster::ManifestCluster, millis, node::Node, objects};

use crate::{
    generator::{CheckedQuery, Generator},
    memory::Memory,
    meter::{Contender, compare},
    peers::Reflector,
    services::{SERVICES, service, service_query},
};

/// Up to `most` of a zone's names, from all over it.
fn sample(size: usize, most: usize) -> Vec<CheckedQuery> {
    (0..size).step_by(size.div_ceil(most)).map(service_query).collect()
}

pub fn run(rounds: usize) {
    println!("\nFrom manifests");
    let zones = [
        ("100 Services", 100, ""),
        ("1,000", 1000, ""),
        ("10,000", 10_000, ""),
        ("100,000 with --max-records 500000", 100_000, "--max-records 500000"),
        ("100,000 with the default", 100_000, ""),
    ];
    let nodes = zones.map(|(title, size, flags)| {
        let cluster = ManifestCluster::default();
        // List no backends. The scripted ones know no Service, so the audit would dispute the zone.
        cluster.write_manifest("dns", &objects::dns_service(&[], 53)[..1]);
        cluster.write_manifest("services", &Vec::from_iter((0..size).map(service)));
        let started = Instant::now();
        let agent = cluster.start_agent(&format!("--nic none {flags}"));
        println!("  {title:<40}ready in {:.2?}, {}", started.elapsed(), Memory::of(&agent));
        if size == 100_000 {
            cluster.write_manifest("services", &Vec::from_iter((0..=size).map(service)));
            agent.await_log("reloaded");
            thread::sleep(millis(3000));
            println!("  {:<40}{}", "  after an edit of that file", Memory::of(&agent));
        }
        (title, size, cluster, agent)
    });
    let bare = Node::default();
    let reflector = Reflector::at_tc(&bare);
    let contenders = |nodes: &[(&'static str, usize, ManifestCluster, _)], most| {
        let reflected = Generator::new([Client::new(&reflector.pod)], &sample(SERVICES, most));
        let each = nodes.iter().map(|(title, size, cluster, _)| {
            (*title, Generator::new([Client::new(&cluster.pod)], &sample(*size, most)))
        });
        Vec::from_iter([("the floor", reflected.reflected())].into_iter().chain(each))
    };
    compare("Up to 1,000 hot names in each", rounds, contenders(&nodes, SERVICES));
    compare("Every name in turn", rounds, contenders(&nodes[..4], usize::MAX));

    // One at a time, which stays within the punt budget.
    let (_, size, cluster, agent) = &nodes[4];
    let count = || ["answer", "punt"].map(|verdict| agent.queries(&[verdict]));
    let before = count();
    let mut all = Generator::new([Client::new(&cluster.pod)], &sample(*size, *size));
    (0..*size).for_each(|_| all.exchange(1));
    let [answered, punted] = [0, 1].map(|at| count()[at] - before[at]);
    println!(
        "  with the default: {answered} answered in the kernel, {punted} punted, {} lost",
        all.lost
    );
}
