//! What the query log and observe mode cost at a steady rate, beside CoreDNS's own `log`.

use std::{
    thread,
    time::{Duration, Instant},
};

use nix::time::ClockId;
use reflex_lab::{agent::Agent, client::Client, millis, process::Process};

use crate::{
    generator::Generator,
    meter::{BATCH, Contender, MedianRange, percentiles},
    timing_cluster::TimingCluster,
};

const RATES: [usize; 2] = [10_000, 50_000];
const LENGTH: Duration = Duration::from_secs(2);
const CONTENDERS: [&str; 7] = [
    "Reflex",
    "Reflex, logging to a file",
    "Reflex, logging to dnstap",
    "CoreDNS as a node cache",
    "CoreDNS as a node cache, with log",
    "the ordinary path, with the mode off",
    "the ordinary path, observed",
];

struct Figures {
    rate: f64,
    /// Percent of one core, for client and servers together, and for the agent.
    cpu: [f64; 2],
    /// The median and the 99th percentile, in microseconds.
    latency: [f64; 2],
    dropped: u64,
}

/// Each millisecond it sends one query alone, which is timed, and then the rest in batches.
///
/// CPU time is that of the processes, since a machine that sleeps this often misreports its idle
/// time. The hooks run in the client's.
fn measure(
    mut generator: Generator,
    rate: usize,
    servers: &[&Process],
    agent: Option<&Agent>,
) -> Figures {
    generator.warm_up();
    let cpu_times = || {
        let of_agent = agent.map_or(Duration::ZERO, |it| it.cpu_time());
        let of_client = Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
        [of_client + of_agent + servers.iter().map(|it| it.cpu_time()).sum::<Duration>(), of_agent]
    };
    let (before, cpu_before, started) = (generator.answered(), cpu_times(), Instant::now());
    let mut latencies = Vec::new();
    while started.elapsed() < LENGTH {
        let sent_at = Instant::now();
        generator.exchange(1);
        latencies.push(sent_at.elapsed());
        let rest = rate / 1000 - 1;
        (0..rest).step_by(BATCH).for_each(|done| generator.exchange(BATCH.min(rest - done)));
        thread::sleep(millis(latencies.len() as u64).saturating_sub(started.elapsed()));
    }
    let (seconds, cpu_after) = (started.elapsed().as_secs_f64(), cpu_times());
    let cpu = [0, 1].map(|at| 100.0 * (cpu_after[at] - cpu_before[at]).as_secs_f64() / seconds);
    let [median, tail, _] = percentiles(latencies).map(|time| time.as_secs_f64() * 1e6);
    // The agent counts its losses a few times a second.
    thread::sleep(millis(300));
    let dropped = agent.map_or(0, |it| it.metric("query_log_entries_total", &["dropped"]));
    let rate = (generator.answered() - before) as f64 / seconds;
    Figures { rate, cpu, latency: [median, tail], dropped }
}

/// In the order of `CONTENDERS`.
fn run_round(bench: &TimingCluster, rate: usize) -> [Figures; 7] {
    let node = &bench.cluster.node;
    let (file, socket) = (node.root.join("queries.log"), node.root.join("tap.sock"));
    let _reader =
        Process::start(node.command("dnstap").arg("-u").arg(&socket).args(["-w", "/dev/null"]));
    let of_reflex = |flags: &str| {
        let agent = bench.cluster.start_agent(flags);
        let generator = Generator::new([Client::new(&bench.cluster.pod)], &bench.hot);
        let figures =
            measure(generator, rate, &Vec::from_iter(&bench.cluster.coredns), Some(&agent));
        agent.terminate();
        figures
    };
    let of_coredns = |plugins| {
        let server = bench.node_local().coredns_with(plugins);
        measure(bench.generator_for(server.address, &bench.hot), rate, &[&server.process], None)
    };
    [
        of_reflex(""),
        of_reflex(&format!("--query-log {} --query-log-files 1", file.display())),
        of_reflex(&format!("--query-log dnstap+unix://{}", socket.display())),
        of_coredns(""),
        of_coredns("log"),
        of_reflex("--mode off"),
        of_reflex("--mode observe"),
    ]
}

pub fn run(rounds: usize) {
    let mut bench = TimingCluster::new(rounds);
    bench.agent.stop();
    for rate in RATES {
        let rounds = Vec::from_iter((0..rounds).map(|_| run_round(&bench, rate)));
        println!(
            "\nHot Service names, at up to {rate} queries a second. CPU is in percent of a core"
        );
        let line = |title: &str, cells: [&str; 7]| {
            println!("  {title:<38}{}", String::from_iter(cells.map(|cell| format!("{cell:>14}"))));
        };
        line(
            "",
            ["answers/s", "all CPU", "ratio", "agent's CPU", "median µs", "p99 µs", "dropped"],
        );
        for (at, title) in CONTENDERS.into_iter().enumerate() {
            let median =
                |of: &dyn Fn(&[Figures; 7]) -> f64| MedianRange::of(rounds.iter().map(of)).median;
            let per_answer = |it: &Figures| it.cpu[0] / it.rate;
            let cells = [
                format!("{:.0}", median(&|round| round[at].rate)),
                format!("{:.0}", median(&|round| round[at].cpu[0])),
                format!("{:.2}", median(&|round| per_answer(&round[at]) / per_answer(&round[0]))),
                format!("{:.0}", median(&|round| round[at].cpu[1])),
                format!("{:.1}", median(&|round| round[at].latency[0])),
                format!("{:.1}", median(&|round| round[at].latency[1])),
                rounds.iter().map(|round| round[at].dropped).sum::<u64>().to_string(),
            ];
            line(title, cells.each_ref().map(String::as_str));
        }
    }
}
