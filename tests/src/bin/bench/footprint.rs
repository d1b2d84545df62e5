//! What the agent takes of the node as the cluster grows.

use std::{
    fmt, thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use reflex_lab::{
    backend::coredns, client::Client, eventually, millis, node::Node, process::Process,
};

use crate::{
    api_cost, churn,
    estate::{self, Estate},
    generator::Generator,
    meter::compare,
    peers::Reflector,
    stage::{service, service_address, service_case, service_name},
};

const IDLE: Duration = Duration::from_secs(60);

/// In MiB.
pub struct Memory {
    now: f64,
    peak: f64,
    maps: f64,
}

impl Memory {
    pub fn of(process: &Process) -> Self {
        let [now, peak] = ["VmRSS", "VmHWM"].map(|field| process.memory(field) as f64 / 1024.0);
        Self { now, peak, maps: process.maps().values().sum::<u64>() as f64 / f64::from(1 << 20) }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { now, peak, maps } = self;
        write!(formatter, "{:.1} MiB, {maps:.1} of it maps; peak {:.1}", now + maps, peak + maps)
    }
}

pub fn run(rounds: usize) {
    let mut estate = Estate::new();
    let bare = Node::default();
    let floor = Reflector::at_tc(&bare);
    println!("\nFrom an API server. Every tenth Service is headless, with 20 endpoints");
    for (run, services) in [100, 1000, 10_000].into_iter().enumerate() {
        estate.grow_to(services);
        let started = Instant::now();
        let agent = estate.agent("");
        let took = started.elapsed();
        // The first snapshot is part of the peak.
        thread::sleep(millis(3000));
        println!("  {services} Services: ready in {took:.2?}, {}", Memory::of(&agent));
        if services == 100 {
            let before = agent.cpu_time();
            thread::sleep(IDLE);
            let share = 100.0 * (agent.cpu_time() - before).div_duration_f64(IDLE);
            println!("    idle for {IDLE:?}: {share:.3}% of a core, {}", Memory::of(&agent));
        }
        answers(&estate, &floor, rounds);
        churn::changes(&estate, &agent, run);
        if services == 10_000 {
            relist(&mut estate, &agent);
        }
    }
    api_cost::run(&estate);
}

fn answers(estate: &Estate, floor: &Reflector, rounds: usize) {
    let with_address = (0..estate.services).filter(|&number| !estate::is_headless(number));
    let cases = Vec::from_iter(with_address.map(service_case));
    let [reflected, served] =
        [&floor.pod, &estate.pod].map(|pod| Generator::new([Client::new(pod)], &cases));
    let contenders = vec![("the floor", reflected.reflected()), ("Reflex", served)];
    compare("    Every name with a cluster IP in turn", rounds, contenders);
}

/// A restarted API server has forgotten the changes that a frozen client missed.
fn relist(estate: &mut Estate, agent: &Process) {
    let pod = estate.node.pod();
    let kubeconfig = estate.api.kubeconfig("admin");
    let peer = coredns(&pod, Some(&kubeconfig), estate.pod.address, "");
    let clients = [Client::new(&estate.pod), Client::of(&estate.pod, pod.port(53))];
    let clients = clients.map(|client| client.waiting(millis(200)));
    let await_service = |number| {
        let is_known = |client: &Client| {
            client.lookup(&service_name(number)) == service_address(number).to_string()
        };
        eventually("both know the Service", || clients.iter().all(is_known));
    };
    await_service(1);
    let signal = |signal| [agent, &peer].iter().for_each(|process| process.signal(signal));
    signal(Signal::SIGSTOP);
    estate.api.restart();
    estate.api.apply(&service(estate.services + 1));
    estate.api.restart();
    signal(Signal::SIGCONT);
    await_service(estate.services + 1);
    agent.await_log("changes to services: listing again");
    thread::sleep(millis(3000));
    println!("    after a relist: {}", Memory::of(agent));
    println!("    CoreDNS, through the same: {}", Memory::of(&peer));
}
