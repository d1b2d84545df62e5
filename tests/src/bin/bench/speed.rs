//! CPU and latency per answer: Reflex, CoreDNS, and a program that only reflects the packet.

use std::{fs, time::Duration};

use aya::{
    Ebpf,
    programs::{SchedClassifier, TcAttachType},
};
use reflex_lab::{
    client::{Client, in_shop},
    cluster::Cluster,
    eventually,
    load::hammer,
    millis,
    node::{Node, Pod},
    objects,
};

const SERVICES: usize = 1000;
const ROUNDS: usize = 5;
const WINDOW: usize = 32;

/// The time that all CPUs have been busy, in hundredths of a second.
fn busy() -> Duration {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    let ticks = Vec::from_iter(
        stat.split_whitespace().skip(1).take(7).map(|ticks| ticks.parse::<u64>().unwrap()),
    );
    millis(10 * (ticks.iter().sum::<u64>() - ticks[3] - ticks[4]))
}

fn reflect_on(node: &Node, pod: &Pod) -> Ebpf {
    let mut object = Ebpf::load(aya::include_bytes_aligned!("../../../bpf/reflector.o")).unwrap();
    let program: &mut SchedClassifier =
        object.program_mut("reflector").unwrap().try_into().unwrap();
    program.load().unwrap();
    node.enter(|| program.attach(&pod.veth, TcAttachType::Ingress)).unwrap();
    object
}

/// Microseconds of CPU per answer, and the median and 99th percentile of latency.
fn measure(client: &Client, names: &[String], answers: u8) -> [f64; 3] {
    let before = busy();
    let count = hammer(&client.socket, names, WINDOW, millis(2000), answers).len();
    let cpu = (busy() - before).as_secs_f64() / count as f64;
    let mut latencies = hammer(&client.socket, names, 1, millis(500), answers);
    latencies.sort();
    let percentile = |share: usize| latencies[latencies.len() * share / 100].as_secs_f64();
    [cpu, percentile(50), percentile(99)].map(|seconds| seconds * 1e6)
}

pub fn run() {
    let cluster = Cluster::start("cache 30");
    let services = (0..SERVICES).map(|it| {
        objects::service(
            &format!("service-{it}"),
            &[&format!("10.96.{}.{}", 1 + it / 250, 1 + it % 250)],
        )
    });
    cluster.api.apply_all(&Vec::from_iter(services));
    let names = Vec::from_iter((0..SERVICES).map(|it| in_shop(&format!("service-{it}"))));
    // Neither has a Pod object, so the agent leaves them alone.
    let (plain, mirror) = (cluster.node.pod(), cluster.node.pod());
    let (_reflector, agent) = (reflect_on(&cluster.node, &mirror), cluster.agent("--nic-rate 0"));
    let paths = [
        ("the floor: only reflects the packet", Client::new(&mirror), 0),
        ("Reflex, from a pod (tc)", Client::new(&cluster.pod), 1),
        ("Reflex, from another host (XDP)", Client::new(&cluster.node.host), 1),
        ("CoreDNS behind the Service", Client::new(&plain), 1),
    ];
    eventually("CoreDNS knows every Service", || {
        names.iter().all(|name| paths[3].1.lookup(name) != "NXDOMAIN")
    });

    let rounds = [(); ROUNDS]
        .map(|()| paths.each_ref().map(|(_, client, answers)| measure(client, &names, *answers)));
    let median = |path: usize, figure: usize| {
        let mut values = rounds.map(|round| round[path][figure]);
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2]
    };
    assert_eq!(agent.queries(&[]), agent.queries(&["answer"]));
    println!(
        "\nOne client thread, {SERVICES} Services, median of {ROUNDS} rounds. CPU is the whole \
         machine's, the client's included."
    );
    println!(
        "  {:<38}{:>18}{:>9}{:>12}{:>9}{:>9}",
        "", "CPU µs per answer", "× floor", "median µs", "× floor", "p99 µs"
    );
    for (path, (title, ..)) in paths.iter().enumerate() {
        let [cpu, latency, tail] = [0, 1, 2].map(|figure| median(path, figure));
        println!(
            "  {title:<38}{cpu:>18.2}{:>9.2}{latency:>12.1}{:>9.2}{tail:>9.1}",
            cpu / median(0, 0),
            latency / median(0, 1)
        );
    }
}
