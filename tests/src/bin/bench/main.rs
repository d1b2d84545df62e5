//! `cargo xtask bench`: speed, freshness and behaviour in outages, each beside its peers.

mod freshness;
mod lifecycle;
mod speed;

use clap::{Parser, ValueEnum};
use reflex_lab::outages::{self, Report};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Speed,
    Freshness,
    Lifecycle,
    Outages,
}

#[derive(Parser)]
struct Arguments {
    parts: Vec<Part>,
}

fn print(title: &str, Report(lines): Report) {
    println!("\n{title}");
    lines.iter().for_each(|(what, figure)| println!("  {what:<56} {figure}"));
}

fn main() {
    reflex_lab::report_panics_plainly();
    let Arguments { parts } = Arguments::parse();
    let is_wanted = |part| parts.is_empty() || parts.contains(&part);
    if is_wanted(Part::Speed) {
        speed::run();
    }
    if is_wanted(Part::Freshness) {
        print(
            "From the request to the API server until a polling pod sees the change",
            freshness::run(),
        );
    }
    if is_wanted(Part::Lifecycle) {
        print(
            "The agent fails under 10,000 queries a second, with 50 pods hooked",
            lifecycle::run(),
        );
    }
    if is_wanted(Part::Outages) {
        print("One of two backends fails and stays listed", outages::dead_backend());
        print(
            "A pod sends 20,000 new names a second into a zone that never answers",
            outages::overload(),
        );
        print("A forwarding loop", outages::forwarding_loop());
        print("No API server at the start", outages::no_api_server());
        print("Two of three control-plane hosts stop", outages::control_plane());
    }
}
