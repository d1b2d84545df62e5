//! `cargo xtask bench`: speed, size, freshness and behaviour in outages, each beside its peers.

mod api_cost;
mod bystanders;
mod capacity;
mod chart;
mod churn;
mod edits;
mod footprint;
mod forecast;
mod freshness;
mod generator;
mod headless;
mod kinds;
mod lifecycle;
mod lookups;
mod memory;
mod meter;
mod misses;
mod node_clients;
mod peers;
mod query_log;
mod relay;
mod scalable_cluster;
mod services;
mod sizes;
mod speed;
mod tcp;
mod tcp_generator;
mod timing_cluster;
mod weight;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use reflex_lab::outages::{self, report::Report};

use crate::timing_cluster::TimingCluster;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Hot Service names, from every contender.
    Speed,
    /// Other kinds of query, and two cores.
    Kinds,
    /// getaddrinfo of hot and new names, with the search shortcut and without.
    Lookups,
    /// A headless Service of 5,000 endpoints, beside one of 100.
    Headless,
    /// TCP, with a connection for each lookup and pipelined.
    Tcp,
    /// The node's own clients.
    Node,
    /// Queries that the agent answers or forwards.
    Misses,
    /// More misses than the agent can take.
    Capacity,
    /// The query log and observe mode, at 10,000 and 50,000 queries a second.
    QueryLog,
    /// Observe mode's forecast, beside what serving then gives.
    Forecast,
    /// Traffic that is not DNS.
    Bystanders,
    /// Zones of 100 to 100,000 Services.
    Sizes,
    /// Memory, idle CPU, a stream of changes, and the cost to the API server.
    Footprint,
    /// 250 pods that come and go.
    Pods,
    /// One edit to a pod, a policy or a slice, among few and among many.
    Edits,
    /// How soon a name follows its Service.
    Freshness,
    /// The agent is stopped, killed and frozen.
    Lifecycle,
    /// CPU requests, beside a pod that keeps a core busy.
    Weight,
    /// Five outages, without Reflex and with it.
    Outages,
}

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Arguments {
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// How often each contender is measured
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Where `speed` draws its chart
    #[arg(long, value_name = "FILE.svg")]
    chart: Option<PathBuf>,
}

fn print(title: &str, Report(lines): Report) {
    println!("\n{title}");
    lines.iter().for_each(|(what, figure)| println!("  {what:<56} {figure}"));
}

fn main() {
    reflex_lab::report_panics_plainly();
    let Arguments { parts, rounds, chart } = Arguments::parse();
    let rounds = rounds.into();
    let mut bench = None;
    for &part in
        Part::value_variants().iter().filter(|part| parts.is_empty() || parts.contains(part))
    {
        // Stop the timing cluster when a part does not need it, because its servers would use CPU.
        bench.take_if(|_| {
            use Part::*;
            !matches!(part, Speed | Kinds | Lookups | Headless | Tcp | Node | Misses)
        });
        let start_cluster = || TimingCluster::new(rounds);
        match part {
            Part::Speed => speed::run(bench.get_or_insert_with(start_cluster), chart.as_deref()),
            Part::Kinds => kinds::run(bench.get_or_insert_with(start_cluster)),
            Part::Lookups => lookups::run(bench.get_or_insert_with(start_cluster)),
            Part::Headless => headless::run(bench.get_or_insert_with(start_cluster)),
            Part::Capacity => capacity::run(),
            Part::Tcp => tcp::run(bench.get_or_insert_with(start_cluster)),
            Part::Node => node_clients::run(bench.get_or_insert_with(start_cluster)),
            Part::Misses => misses::run(bench.get_or_insert_with(start_cluster)),
            Part::QueryLog => query_log::run(rounds),
            Part::Forecast => {
                print("The share of queries that the kernel answers", forecast::run())
            }
            Part::Bystanders => bystanders::run(rounds),
            Part::Sizes => sizes::run(rounds),
            Part::Footprint => footprint::run(rounds),
            Part::Pods => churn::measure_pods(),
            Part::Edits => print("What an edit costs the agent", edits::run()),
            Part::Freshness => print(
                "From the request to the API server until a polling pod sees the change",
                freshness::run(),
            ),
            Part::Lifecycle => print(
                "The agent fails under 10,000 queries a second, with 50 pods hooked",
                lifecycle::run(),
            ),
            Part::Weight => print(
                "The agent shares a core with a busy pod that requests all of it",
                weight::run(),
            ),
            Part::Outages => {
                print("One of two backends fails and stays listed", outages::dead_backend::run());
                print(
                    "A pod sends 20,000 new names a second into a zone that never answers",
                    outages::overload::run(),
                );
                print("A forwarding loop", outages::forwarding_loop::run());
                print("No API server at the start", outages::no_api_server::run());
                print("Two of three control-plane hosts stop", outages::control_plane::run());
            }
        }
    }
}
