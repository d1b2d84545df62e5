//! What the agent's CPU request buys on a node whose CPU is all in use.
//!
//! The scheduler divides a core by weight. A request sets a container's weight as niceness sets a
//! process's, and niceness needs no cgroup.

use std::thread;

use reflex_lab::{
    agent::{self, Agent},
    client::Client,
    cluster::ManifestCluster,
    load, millis,
    outages::report::Report,
    process::Process,
};

/// Each niceness, and the request in thousandths of a core that has about the same weight.
const REQUESTS: [(u8, u32); 4] = [(17, 25), (10, 100), (6, 250), (3, 500)];
const RATES: [u32; 2] = [100, 1000];
const SECONDS: u64 = 8;

pub fn run() -> Report {
    let cluster = ManifestCluster::default();
    let mut report = Report::default();
    for (niceness, request) in REQUESTS {
        let mut command = cluster.node.command("taskset");
        let flags = cluster.agent_flags("");
        let line = format!("-c 0 nice -n {niceness} {} run {flags}", agent::program());
        agent::configure(command.args(line.split_whitespace()), &cluster.node);
        let agent = Agent::from_command(&cluster.node, &mut command).wait_until_ok("/readyz");
        let spin = ["-c", "0", "sh", "-c", "while :; do :; done"];
        let _busy_pod = Process::start(cluster.node.command("taskset").args(spin));
        for rate in RATES {
            let before = [&["lease_lapsed"][..], &[]].map(|labels| agent.queries(labels));
            let name_of = |number| format!("n{number}.r{rate}.example");
            let client = Client::new(&cluster.pod);
            let mut times = Vec::new();
            thread::scope(|scope| {
                let length = millis(SECONDS * 1000);
                let load = scope.spawn(move || load::stream(&client, rate, length, name_of));
                let timed = Client::new(&cluster.pod);
                while !load.is_finished() {
                    times.push(timed.timed_lookup(&format!("timed-{}", name_of(times.len()))).1);
                    thread::sleep(millis(20));
                }
            });
            times.sort();
            let [bypassed, all] = [&["lease_lapsed"][..], &[]].map(|labels| agent.queries(labels));
            let percent = 100 * (bypassed - before[0]) / (all - before[1]);
            let [median, high] = [50, 99].map(|rank| times[times.len() * rank / 100]);
            report.0.push((
                format!("{request}m, {rate} misses a second"),
                format!("median {median:.1?}, p99 {high:.1?}, {percent}% bypass the agent"),
            ));
        }
    }
    report
}
