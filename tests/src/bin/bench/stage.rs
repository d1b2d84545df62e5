//! The cluster in which answers are timed.

use std::net::{IpAddr, Ipv4Addr};

use hickory_proto::rr::RecordType;
use reflex_lab::{
    agent::{self, Agent},
    client::{Client, in_shop, query},
    cluster::Cluster,
    eventually,
    node::Pod,
    objects,
};
use serde_json::Value;

use crate::{
    generator::{Case, Generator},
    peers::{NodeLocal, Reflector},
};

pub const SERVICES: usize = 1000;

pub fn service_name(number: usize) -> String {
    in_shop(&format!("service-{number}"))
}

pub fn service_address(number: usize) -> IpAddr {
    Ipv4Addr::from(0x0a60_0100 + number as u32).into()
}

pub fn service(number: usize) -> Value {
    objects::service(&format!("service-{number}"), &[&service_address(number).to_string()])
}

pub fn service_case(number: usize) -> Case {
    Case::new(&query(&service_name(number), RecordType::A), &[service_address(number)])
}

/// Addresses that no other headless Service has, of which there may be 32.
pub fn endpoints(number: usize, count: usize) -> Vec<IpAddr> {
    let first = 0x0a80_0000 + 32 * number as u32;
    (first..first + count as u32).map(|bits| Ipv4Addr::from(bits).into()).collect()
}

pub fn slice(service: &str, addresses: &[IpAddr]) -> Value {
    objects::slice(service, &Vec::from_iter(addresses.iter().map(|&address| ("", address))))
}

pub struct Stage {
    pub cluster: Cluster,
    pub agent: Agent,
    pub floor: Reflector,
    /// Without a Pod object, so that its queries take the ordinary path.
    pub plain: Pod,
    pub zone: Vec<(String, IpAddr)>,
    pub hot: Vec<Case>,
    pub rounds: usize,
}

impl Stage {
    pub fn new(rounds: usize) -> Self {
        // With a long TTL, no cache has to ask again while it is being timed.
        let cluster = Cluster::start("cache {\nsuccess 9984 600 600\n}");
        cluster.api.apply_all(&Vec::from_iter((0..SERVICES).map(service)));
        let plain = cluster.node.pod();
        let floor = Reflector::at_tc(&cluster.node);
        let zone = Vec::from_iter(
            (0..SERVICES).map(|number| (service_name(number), service_address(number))),
        );
        for backend in &cluster.backends {
            let client = Client::of(&plain, backend.port(53));
            eventually("CoreDNS knows every Service", || {
                zone.iter().all(|(name, address)| client.lookup(name) == address.to_string())
            });
        }
        let agent = cluster.agent("--nic-rate 0");
        let hot = (0..SERVICES).map(service_case).collect();
        Self { cluster, agent, floor, plain, zone, hot, rounds }
    }

    pub fn node_local(&self) -> NodeLocal<'_> {
        NodeLocal { node: &self.cluster.node, zone: &self.zone }
    }

    /// Asks a server that is not Reflex.
    pub fn asking(&self, server: IpAddr, cases: &[Case]) -> Generator {
        Generator::new([Client::of(&self.plain, (server, 53))], cases)
    }

    pub fn served_pod(&self) -> Pod {
        let pod = self.cluster.node.pod();
        self.cluster.api.apply(&objects::pod(&pod.veth, &pod));
        let status = || agent::look(&self.cluster.node, "status").succeeded();
        eventually("the pod is hooked", || status().contains(&format!("\n{} ", pod.veth)));
        pod
    }

    /// Runs `work`, and prints how many of its queries had these labels.
    pub fn share<T>(&self, what: &str, labels: &[&str], work: impl FnOnce() -> T) -> T {
        let count = || [labels, &[]].map(|labels| self.agent.queries(labels) as f64);
        let before = count();
        let result = work();
        let after = count();
        let share = (after[0] - before[0]) / (after[1] - before[1]);
        println!("  {what}: {:.2}% of Reflex's queries", 100.0 * share);
        result
    }

    pub fn kernel_share<T>(&self, work: impl FnOnce() -> T) -> T {
        self.share("answered in the kernel", &["answer"], work)
    }
}
