//! The cluster in which answers are timed.

use std::net::IpAddr;

use reflex_lab::{
    agent::{self, Agent},
    client::Client,
    cluster::Cluster,
    eventually,
    node::Pod,
    objects,
};

use crate::{
    generator::{CheckedQuery, Generator},
    peers::{NodeLocal, Reflector},
    services::{SERVICES, service, service_address, service_name, service_query},
};

/// With a long TTL, no cache has to ask again while it is being timed.
pub const CACHE: &str = "cache {\nsuccess 9984 600 600\n}";

pub struct TimingCluster {
    pub cluster: Cluster,
    pub agent: Agent,
    pub reflector: Reflector,
    /// A pod without a Pod object, so that its queries take the ordinary path.
    pub plain: Pod,
    pub zone: Vec<(String, IpAddr)>,
    pub hot: Vec<CheckedQuery>,
    pub rounds: usize,
}

impl TimingCluster {
    pub fn new(rounds: usize) -> Self {
        let cluster = Cluster::start(CACHE);
        cluster.api.apply_all(&Vec::from_iter((0..SERVICES).map(service)));
        let plain = cluster.node.add_pod();
        let reflector = Reflector::at_tc(&cluster.node);
        let zone = Vec::from_iter(
            (0..SERVICES).map(|number| (service_name(number), service_address(number))),
        );
        for backend in &cluster.backends {
            let client = Client::connect(&plain, backend.port(53));
            eventually("CoreDNS knows every Service", || {
                zone.iter().all(|(name, address)| client.lookup(name) == address.to_string())
            });
        }
        let agent = cluster.start_agent("--nic-rate 0");
        let hot = (0..SERVICES).map(service_query).collect();
        Self { cluster, agent, reflector, plain, zone, hot, rounds }
    }

    pub fn node_local(&self) -> NodeLocal<'_> {
        NodeLocal { node: &self.cluster.node, zone: &self.zone }
    }

    /// A generator that asks a server other than Reflex.
    pub fn generator_for(&self, server: IpAddr, cases: &[CheckedQuery]) -> Generator {
        Generator::new([Client::connect(&self.plain, (server, 53))], cases)
    }

    pub fn add_served_pod(&self) -> Pod {
        let pod = self.cluster.node.add_pod();
        self.cluster.api.apply(&objects::pod(&pod.veth, &pod));
        let status = || agent::run_command(&self.cluster.node, "status").expect_success();
        eventually("the pod is hooked", || status().contains(&format!("\n{} ", pod.veth)));
        pod
    }

    /// Its hook is inside it.
    pub fn add_served_macvlan_pod(&self) -> Pod {
        let pod = self.cluster.node.add_subinterface_pod("macvlan");
        self.cluster.api.apply(&objects::pod("inside", &pod));
        let (name, address) = &self.zone[0];
        self.agent.await_lookup(&["answer"], &Client::new(&pod), name, &address.to_string());
        pod
    }

    /// Runs `work`, and prints how many of its queries had these labels.
    pub fn report_share<T>(&self, what: &str, labels: &[&str], work: impl FnOnce() -> T) -> T {
        self.report_share_of("queries_total", what, labels, work)
    }

    /// Runs `work`, and prints how much of a counter's rise had these labels.
    pub fn report_share_of<T>(
        &self,
        counter: &str,
        what: &str,
        labels: &[&str],
        work: impl FnOnce() -> T,
    ) -> T {
        let count = || [labels, &[]].map(|labels| self.agent.metric(counter, labels) as f64);
        let before = count();
        let result = work();
        let after = count();
        let share = (after[0] - before[0]) / (after[1] - before[1]);
        println!("  {what}: {:.2}% of reflex_{counter}", 100.0 * share);
        result
    }

    pub fn report_kernel_share<T>(&self, work: impl FnOnce() -> T) -> T {
        self.report_share("answered in the kernel", &["answer"], work)
    }
}
