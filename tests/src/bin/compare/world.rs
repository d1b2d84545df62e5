//! The cluster that a scenario runs in: real API servers, real CoreDNS, and rules like kube-proxy's.

use std::{
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    sync::{Arc, Mutex},
};

use reflex_lab::{
    api::{self, ControlPlane},
    backend::{await_backend, corefile, run_corefile},
    client::{Client, shop_fqdn},
    enforcement, eventually, millis,
    namespace::Namespace,
    node::{Node, Pod},
    objects,
    process::Process,
};
use serde_json::{Value, json};

use crate::{
    firewall,
    scenario::{
        AgentMode, BackendFault, CLIENT_PODS, DENIED_POD, Fault, NODE, Policy, Scenario, Shape,
        Wiring, wide_addresses,
    },
    servers::{internet::Internet, queue::Queue},
};

pub const SLICE_SIZE: usize = 100;

pub struct Backend {
    pub pod: Pod,
    /// `None` until the first run.
    pub coredns: Option<Process>,
    /// Only a scenario that needs a queue has one.
    pub queue: Option<Arc<Queue>>,
}

pub struct World {
    pub shape: Shape,
    pub node: Node,
    pub api: ControlPlane,
    pub backends: Vec<Backend>,
    pub internet: Arc<Mutex<Internet>>,
    pub upstream: Pod,
    clients: [Pod; CLIENT_PODS],
    denied: Option<Pod>,
}

pub fn service_address(number: usize) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 96, 16, 0).to_bits() + number as u32).into()
}

pub fn endpoint_address(number: usize) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 200, 0, 0).to_bits() + number as u32).into()
}

/// A slice of a headless Service. In each `generation` it has one other endpoint, besides those
/// that are asked for.
pub fn slice(service: &str, index: usize, generation: usize) -> Value {
    let first = index * SLICE_SIZE;
    let mut endpoints =
        Vec::from_iter((first..first + SLICE_SIZE).map(|number| (format!("pod-{number}"), number)));
    endpoints[0] = (format!("rolled-{index}-{generation}"), (1 << 16) + first + generation % 100);
    let endpoints = endpoints.iter().map(|(name, number)| (&**name, endpoint_address(*number)));
    let mut slice = objects::slice(service, &Vec::from_iter(endpoints));
    slice["metadata"]["name"] = format!("{service}-{index}").into();
    slice
}

impl World {
    pub fn start(scenario: &Scenario) -> Self {
        let shape = scenario.shape.clone();
        let node = Node::default();
        let servers = 1 + usize::from(scenario.has(|fault| fault == Fault::ApiWithoutEtcd));
        let api = ControlPlane::start(&node, servers);
        (0..servers).for_each(|index| api.await_server(index));
        let clients = shape.wirings.map(|wiring| match wiring {
            Wiring::Routed => node.add_pod(),
            Wiring::Bridged => node.add_bridged_pod(),
            Wiring::Macvlan => node.add_subinterface_pod("macvlan"),
        });
        clients
            .iter()
            .filter(|_| shape.has_search_shortcut)
            .for_each(|pod| _ = pod.search_corp_too());
        let upstream = node.add_pod();
        let internet = Internet::start(&upstream);
        let pods = Vec::from_iter((0..shape.backends).map(|_| node.add_pod()));
        node.proxy_dns_to(&Vec::from_iter(&pods), 53);

        let mut all = objects::dns_service(&Vec::from_iter(&pods), 53);
        all.extend([objects::namespace("other"), objects::headless("big")]);
        let forty = Vec::from_iter(wide_addresses().into_iter().map(|address| ("", address)));
        all.extend([objects::headless("forty"), objects::slice("forty", &forty)]);
        all.extend((0..).zip(&clients).map(|(at, pod)| objects::pod(&format!("client-{at}"), pod)));
        api.apply_all(&all);
        let mut many =
            Vec::from_iter((0..shape.endpoints / SLICE_SIZE).map(|index| slice("big", index, 0)));
        many.extend((0..shape.services).map(|number| {
            objects::service(&format!("svc-{number}"), &[&service_address(number).to_string()])
        }));
        api.create_all(&many);

        let needs_queue = shape.capacity.is_some()
            || scenario.has(|fault| {
                matches!(fault, Fault::Backend(_, BackendFault::Refusing | BackendFault::Slow(_)))
            });
        let start_backend = |pod: Pod| Backend {
            coredns: None,
            queue: needs_queue.then(|| Queue::start(&pod, shape.capacity)),
            pod,
        };
        let backends = pods.into_iter().map(start_backend).collect();
        let mut world =
            Self { shape, node, api, backends, internet, upstream, clients, denied: None };
        world.enforce_policy();
        world
    }

    fn enforce_policy(&mut self) {
        match self.shape.policy {
            Policy::None => {}
            Policy::DeniesOnePod => self.add_denied_pod(firewall::QUERIES),
            Policy::DeniesTcpOfOnePod => self.add_denied_pod(firewall::TCP_QUERIES),
            Policy::AllowsByForeignKind => {
                let spec = json!({"selector": "all()", "egress": [{"action": "Allow"}]});
                enforcement::create_policy(&self.api, enforcement::CALICO_GLOBAL, None, spec);
            }
            Policy::DeniesNode => {
                self.backends.iter().for_each(|backend| firewall::deny_node(&backend.pod));
            }
            Policy::EncryptsPods => self.node.ip("link add cilium_wg0 type bridge"),
        }
    }

    fn add_denied_pod(&mut self, packets: &str) {
        let pod = self.denied.insert(self.node.add_pod());
        self.api.apply(&objects::pod("denied", pod));
        firewall::deny_pod(&self.node, pod, packets);
    }

    /// Starts every CoreDNS anew, because what one has seen changes how it retries. Then waits until
    /// each queue is empty and each backend knows the cluster, and counts from zero.
    pub fn prepare_run(&mut self) {
        self.internet.lock().unwrap().reset();
        let plugins = if self.shape.has_cache { "cache 30\nloadbalance" } else { "" };
        let text = corefile(Some(&self.admin_kubeconfig()), self.upstream.address, plugins);
        self.api.apply(&objects::corefile(&text));
        for Backend { pod, coredns, .. } in &mut self.backends {
            drop(coredns.take());
            *coredns = Some(run_corefile(pod, &text));
        }
        for Backend { pod, coredns, .. } in &mut self.backends {
            await_backend(pod, coredns.as_mut().unwrap());
            eventually("the backend knows the cluster", || {
                let client =
                    Client::connect(&self.upstream, pod.port(53)).with_timeout(millis(200));
                client.lookup(&shop_fqdn("pod-1.big")) == endpoint_address(1).to_string()
            });
            let rules =
                "iif eth0 udp dport 53 counter\niif eth0 tcp dport 53 tcp flags syn counter";
            let chain =
                format!("chain count {{\ntype filter hook prerouting priority -300\n{rules}\n}}");
            pod.nft("count", &chain);
        }
        self.node.run("conntrack -F");
    }

    /// For the API server that no fault cuts off from etcd.
    pub fn admin_kubeconfig(&self) -> PathBuf {
        let last_server = api::url(self.api.servers.last().unwrap().host.address);
        api::kubeconfig(&self.node, "admin", &last_server)
    }

    /// The queries that have reached the backends' pods.
    pub fn backend_packets(&self) -> usize {
        let count = |backend: &Backend| -> usize {
            let table = backend.pod.run("nft list table inet count");
            let counts =
                table.split("packets ").skip(1).map(|rest| rest.split(' ').next().unwrap());
            counts.map(|count| count.parse::<usize>().unwrap()).sum()
        };
        self.backends.iter().map(count).sum()
    }

    pub fn client(&self, index: usize) -> &Namespace {
        match index {
            CLIENT_PODS => &self.node.host,
            DENIED_POD => self.denied.as_ref().expect("the policy denies a pod"),
            NODE => &self.node,
            pod => &self.clients[pod],
        }
    }

    pub fn agent_flags(&self) -> String {
        self.agent_flags_for(&self.upstream)
    }

    pub fn agent_flags_for(&self, upstream: &Pod) -> String {
        let more = match self.shape.agent {
            AgentMode::Default => String::new(),
            AgentMode::OwnUpstream => format!("--upstream {}", upstream.address),
            AgentMode::Steering => "--misses steer".to_owned(),
        };
        let shortcut = if self.shape.has_search_shortcut { "--search-shortcut" } else { "" };
        format!("--kubeconfig {} {more} {shortcut}", self.api.kubeconfig("agent").display())
    }
}
