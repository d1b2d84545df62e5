//! Hot Service names for the node's own clients, beside a pod's.

use reflex_lab::client::Client;

use crate::{generator::Generator, meter::compare, timing_cluster::TimingCluster};

pub fn run(bench: &TimingCluster) {
    let coredns = bench.node_local().coredns();
    let node = &bench.cluster.node;
    let contenders = [
        ("Reflex, from a pod", Client::new(&bench.cluster.pod)),
        ("Reflex, from the node", Client::new(node)),
        ("CoreDNS as a node cache, from the node", Client::connect(node, (coredns.address, 53))),
    ]
    .map(|(title, client)| (title, Generator::new([client], &bench.hot)));
    bench.report_share("answered by the node's hook", &["node", "answer"], || {
        bench.report_kernel_share(|| {
            compare("The node's own hits, on a connected socket", bench.rounds, contenders.into())
        })
    });
}
