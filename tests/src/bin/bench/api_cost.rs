//! What one agent costs the API server, beside what kube-proxy asks of it.

use std::thread;

use http::Method;
use reflex_lab::{api::PORT, millis, node::GATEWAY};

use crate::scalable_cluster::{self, SLICES, ScalableCluster};

const CHANGES: usize = 1000;
const QUIET_SECONDS: u64 = 60;
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
/// kube-proxy leaves headless Services out.
const NOT_HEADLESS: &str = "labelSelector=!service.kubernetes.io/headless";

/// The bytes that the API server sends to the node during `work`, TLS and TCP included.
fn count_bytes_sent<T>(cluster: &ScalableCluster, work: impl FnOnce() -> T) -> (T, u64) {
    let host = &cluster.api.servers[0].host;
    let rule = format!("ip daddr {GATEWAY} tcp sport {PORT} counter");
    host.nft("sent", &format!("chain out {{\ntype filter hook output priority 0\n{rule}\n}}"));
    let result = work();
    let listing = host.run("nft list table inet sent");
    let bytes = listing.split_once("bytes ").unwrap().1.split_whitespace().next().unwrap();
    (result, bytes.parse().unwrap())
}

fn count_open_watches(cluster: &ScalableCluster) -> u64 {
    let metrics = cluster.api.request(Method::GET, "/metrics", "").unwrap();
    let is_watch =
        |line: &&str| line.starts_with("apiserver_longrunning_requests{") && line.contains("WATCH");
    metrics
        .lines()
        .filter(is_watch)
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}

fn change_slices(cluster: &ScalableCluster, generation: usize) {
    cluster.api.apply_all(&Vec::from_iter(
        (0..CHANGES).map(|number| scalable_cluster::slice(number, generation)),
    ));
    thread::sleep(millis(500));
}

pub fn run(cluster: &ScalableCluster) {
    println!("\nWhat the API server sends to one client, with {} Services", cluster.services);
    let megabytes = |bytes| bytes as f64 / 1e6;
    for (generation, endpoints) in (1..).zip(["none", "headless", "all"]) {
        thread::sleep(millis(1000));
        let others = count_open_watches(cluster);
        let (_agent, listed) =
            count_bytes_sent(cluster, || cluster.start_agent(&format!("--endpoints {endpoints}")));
        let ((), changed) = count_bytes_sent(cluster, || change_slices(cluster, generation));
        println!(
            "  --endpoints {endpoints:<9} {} watches on {} connection, {:.1} MB to list, {} B per change to a slice",
            count_open_watches(cluster) - others,
            cluster.api.count_node_connections(),
            megabytes(listed),
            changed / CHANGES as u64
        );
        if endpoints == "headless" {
            let ((), quiet) =
                count_bytes_sent(cluster, || thread::sleep(millis(1000 * QUIET_SECONDS)));
            println!("    while nothing changes: {} B a second", quiet / QUIET_SECONDS);
        }
    }
    let size = |path: &str| {
        let mut bytes = 0;
        cluster.api.stream(path, PROTOBUF, |part| bytes += part.len());
        bytes as u64
    };
    let services = size("/api/v1/services?fieldSelector=spec.clusterIP!=None");
    let listed = services + size(&format!("{SLICES}?{NOT_HEADLESS}"));
    let path = format!("{}&{NOT_HEADLESS}", cluster.watch_path(SLICES, 20));
    let changed = thread::scope(|scope| {
        scope.spawn(|| change_slices(cluster, 4));
        size(&path)
    });
    println!(
        "  kube-proxy's requests for Services and slices: {:.1} MB to list, {} B per change",
        megabytes(listed),
        changed / CHANGES as u64
    );
}
