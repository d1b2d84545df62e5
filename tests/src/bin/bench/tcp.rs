//! Hot Service names over TCP, from the agent and from CoreDNS as a node cache.

use std::net::SocketAddr;

use reflex_lab::node::DNS;

use crate::{
    meter::compare,
    tcp_generator::{Style, TcpGenerator},
    timing_cluster::TimingCluster,
};

/// Several pods, because one could open connections faster than its interface is allowed to punt.
const PODS: usize = 4;

pub fn run(bench: &TimingCluster) {
    let coredns = bench.node_local().coredns();
    let pods = [(); PODS].map(|()| bench.add_served_pod());
    // The client closes first, and TIME-WAIT would take all its ports within seconds.
    pods.iter().for_each(|pod| pod.sysctl("ipv4/tcp_max_tw_buckets", "0"));
    for (title, style) in [
        ("TCP, with a connection for each lookup", Style::ConnectionPerLookup),
        ("TCP, pipelined", Style::Pipelined),
    ] {
        let asking =
            |server| TcpGenerator::new(&pods, SocketAddr::new(server, 53), style, &bench.hot);
        let contenders = vec![(&*coredns.title, asking(coredns.address)), ("Reflex", asking(DNS))];
        // A connection that the agent does not take is answered by the backends.
        bench.report_share_of("tcp_syns_total", "connections accepted", &["accepted"], || {
            // This gives the generators a thread of their own to move.
            pods[0].enter(|| compare(title, bench.rounds, contenders))
        });
    }
}
