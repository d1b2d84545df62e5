//! Makes each fault happen for a time. Those that end the agent are in `run`, which owns it.

use std::{
    io::Write,
    net::{TcpStream, UdpSocket},
    process::Command,
    sync::{Mutex, OnceLock},
    thread::sleep,
    time::Instant,
};

use nix::sys::{
    resource::{Resource, getrlimit},
    signal::Signal::{self, SIGCONT, SIGSTOP},
};
use reflex_lab::{agent::Agent, backend::set_black_hole, millis, objects, process};
use serde_json::{Value, json};

use crate::{
    firewall::{QUERIES, filter},
    scenario::{BackendFault, Fault},
    servers::queue::QUEUE_PORT,
    world::{self, Backend, SLICE_SIZE, World},
};

/// One of a scenario's two runs.
pub struct Stage<'a> {
    pub world: &'a World,
    /// `None` without Reflex, and while the agent is gone.
    pub agent: Mutex<Option<Agent>>,
    /// It is part of each name that must be new, so that the second run finds nothing cached.
    pub tag: &'static str,
    pub service_created_at: OnceLock<Instant>,
}

pub fn sleep_until(at: Instant) {
    sleep(at.saturating_duration_since(Instant::now()));
}

impl Stage<'_> {
    /// Each run has its own, since an API server that has lost etcd may be slow to free the first.
    pub fn new_service_address(&self) -> &'static str {
        if self.tag == "a" { "10.96.1.1" } else { "10.96.1.2" }
    }

    /// Returns when the fault is over, and all that it has changed is as before.
    pub fn inject(&self, fault: Fault, until: Instant) {
        let World { node, api, backends, internet, .. } = self.world;
        let switch = |set: &dyn Fn(bool)| {
            set(true);
            sleep_until(until);
            set(false);
        };
        let pause = |is_on| if is_on { SIGSTOP } else { SIGCONT };
        match fault {
            Fault::Backend(index, fault) => {
                switch(&|is_on| set_fault(&backends[index], fault, is_on))
            }
            Fault::UpstreamSilent => switch(&|is_on| internet.lock().unwrap().is_silent = is_on),
            Fault::UpstreamLossy(percent) => {
                switch(&|is_on| internet.lock().unwrap().loss_percent = percent * u8::from(is_on));
            }
            Fault::ApiUnreachable => switch(&|is_on| api.cut_off_node(is_on)),
            Fault::ApiPaused => {
                switch(&|is_on| api.servers[0].process.as_ref().unwrap().signal(pause(is_on)));
            }
            Fault::ApiWithoutEtcd => switch(&|is_on| api.cut_off_etcd(0, is_on)),
            Fault::Rollout => self.roll(until),
            Fault::ManyPorts => self.create(&many_ports(), until),
            Fault::LargePolicies => self.create(&large_policies(), until),
            Fault::NewService => {
                let service =
                    objects::service(&format!("new-{}", self.tag), &[self.new_service_address()]);
                api.apply(&service);
                self.service_created_at.get_or_init(Instant::now);
            }
            Fault::AgentThrottled(running) => {
                while Instant::now() < until {
                    self.signal_agent(SIGSTOP);
                    sleep(millis(100 - running));
                    self.signal_agent(SIGCONT);
                    sleep(millis(running));
                }
            }
            Fault::AgentFrozen => switch(&|is_on| self.signal_agent(pause(is_on))),
            Fault::AgentKilled | Fault::AgentTerminated => {}
            Fault::NoDescriptors => switch(&|is_on| self.limit_descriptors(is_on)),
            Fault::UnfinishedRequests => self.hold_requests(until),
            Fault::NoFreePort => {
                node.sysctl("ipv4/ip_local_port_range", "20000 20001");
                let _taken =
                    node.enter(|| [20000, 20001].map(|port| UdpSocket::bind(("::", port))));
                sleep_until(until);
                node.sysctl("ipv4/ip_local_port_range", "32768 60999");
            }
            Fault::NodeFirewall => {
                let rule = format!("{QUERIES} drop");
                switch(&|is_on| filter(node, "firewall", "output priority 0", &rule, is_on));
            }
        }
    }

    /// Removes what has to outlast its fault.
    pub fn clean_up(&self) {
        if self.service_created_at.get().is_some() {
            self.world.api.delete(&objects::headless(&format!("new-{}", self.tag)));
        }
    }

    fn signal_agent(&self, signal: Signal) {
        self.agent.lock().unwrap().iter().for_each(|agent| agent.signal(signal));
    }

    fn limit_descriptors(&self, is_on: bool) {
        let limit = if is_on { 3 } else { getrlimit(Resource::RLIMIT_NOFILE).unwrap().1 };
        if let Some(agent) = &*self.agent.lock().unwrap() {
            let arguments = [format!("--pid={}", agent.id()), format!("--nofile={limit}:")];
            assert!(process::output(Command::new("prlimit").args(arguments)).status.success());
        }
    }

    fn create(&self, objects: &[Value], until: Instant) {
        self.world.api.create_all(objects);
        sleep_until(until);
        objects.iter().for_each(|object| self.world.api.delete(object));
    }

    fn roll(&self, until: Instant) {
        let started = Instant::now();
        let slices = self.world.shape.endpoints / SLICE_SIZE;
        for edit in (0..).take_while(|_| Instant::now() < until) {
            self.world.api.replace(&world::slice("big", edit % slices, 1 + edit / slices));
            sleep_until(started + millis(50) * edit as u32);
        }
    }

    fn hold_requests(&self, until: Instant) {
        let Some(address) = self.agent.lock().unwrap().as_ref().map(|agent| agent.http) else {
            return;
        };
        let request = format!("GET /metrics HTTP/1.1\r\nx: {}", "x".repeat(400_000));
        let begin = |_| {
            let mut stream = TcpStream::connect_timeout(&address, millis(100)).ok()?;
            stream.set_write_timeout(Some(millis(5))).ok()?;
            let _ = stream.write_all(request.as_bytes());
            Some(stream)
        };
        let requests = (0..800).take_while(|_| Instant::now() < until).filter_map(begin);
        let _held = self.world.node.enter(|| Vec::from_iter(requests));
        sleep_until(until);
    }
}

fn set_fault(Backend { pod, coredns, queue }: &Backend, fault: BackendFault, is_on: bool) {
    match (fault, queue) {
        (BackendFault::Silent, _) => set_black_hole(pod, is_on),
        (BackendFault::Closed, _) => {
            // By default a client is sent six errors and then one a second. Chance would decide which
            // of its loads fails at once, and which waits and outlasts the fault.
            pod.sysctl("ipv4/icmp_ratemask", "0");
            let rules = format!(
                "iif eth0 udp sport != 53 reject\n\
                 iif eth0 tcp dport {{ 53, {QUEUE_PORT} }} reject with tcp reset"
            );
            filter(pod, "closed", "input priority 0", &rules, is_on)
        }
        (BackendFault::NoUpstream, _) => {
            filter(pod, "cut", "output priority 0", &format!("oif eth0 {QUERIES} drop"), is_on)
        }
        (_, Some(queue)) => queue.set_fault(is_on.then_some(fault)),
        (_, None) => coredns.as_ref().unwrap().signal(if is_on { SIGSTOP } else { SIGCONT }),
    }
}

/// A slice may have 100 ports, so the ports are spread over 30 slices.
fn many_ports() -> Vec<Value> {
    let ports = |from: usize, count: usize| {
        let port = |number| json!({"name": format!("p{number}"), "port": 1000 + number});
        Value::from_iter((from..from + count).map(port))
    };
    let mut all = Vec::from_iter((0..30).map(|index| {
        let mut slice = world::slice("ports", 0, 0);
        slice["metadata"]["name"] = format!("ports-{index}").into();
        slice["ports"] = ports(index * 100, 100);
        slice
    }));
    all.push(objects::headless("ports"));
    all[30]["spec"]["ports"] = ports(0, 3000);
    all
}

fn large_policies() -> Vec<Value> {
    let peers = vec![json!({"podSelector": {"matchLabels": {"a": "b"}}}); 12_000];
    let spec = json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": [{"to": peers}]});
    let policy = |number| objects::network_policy(&format!("other/large-{number}"), spec.clone());
    (0..16).map(policy).collect()
}
