//! The commands and their arguments.

use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand, value_parser};

use crate::kubectl::Kubectl;

#[derive(Parser)]
#[command(name = "kubectl-reflex", bin_name = "kubectl reflex", version, about)]
pub struct CommandLine {
    #[command(flatten)]
    pub kubectl: Kubectl,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show every node's agent in one table, and the totals of a trial.
    Status(FleetFlags),
    /// Check every node, and show what is not as it should be.
    Doctor(FleetFlags),
    /// Drop cached replies on every node.
    Flush(FlushFlags),
    /// Show what a name resolves to for a pod, who gives that answer, and why.
    Explain(ExplainFlags),
    /// Print the queries of a pod or a node as they come.
    Trace(TraceFlags),
    /// Watch the busiest names of a pod or a node.
    Top(TopFlags),
}

#[derive(Args)]
pub struct FleetFlags {
    /// Only the nodes with these labels, such as pool=blue
    #[arg(short = 'l', long, value_name = "LABELS")]
    pub selector: Option<String>,
    /// Only this node. It may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub node: Vec<String>,
    /// The most nodes that are asked at once
    #[arg(long, value_name = "NODES", default_value_t = 16, value_parser = value_parser!(u16).range(1..=100))]
    pub parallel: u16,
    /// How long to wait for each node [default: 15, and 90 for doctor]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub timeout: Option<Duration>,
    /// Print JSON, with all that each agent said
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct FlushFlags {
    /// The full name whose replies are dropped, of every type [default: all names]
    pub name: Option<String>,
    /// Drop the replies of this name and of all below it
    #[arg(long, conflicts_with = "name")]
    pub zone: Option<String>,
    #[command(flatten)]
    pub fleet: FleetFlags,
}

#[derive(Args)]
#[command(group(ArgGroup::new("place").args(["pod", "node"]).required(true).multiple(true)))]
pub struct Target {
    /// The pod. Its node's agent is asked
    #[arg(long, value_name = "[NS/]NAME")]
    pub pod: Option<String>,
    /// The pod's namespace, if --pod has none [default: that of the context]
    #[arg(short, long, value_name = "NS", requires = "pod", conflicts_with = "node")]
    pub namespace: Option<String>,
    /// Ask this node's agent. --pod then goes to it as it is written
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Further arguments for dns-agent
    #[arg(last = true, value_name = "ARGUMENTS")]
    pub further: Vec<String>,
}

#[derive(Args)]
pub struct ExplainFlags {
    /// As a program would give it. A final dot skips the search list
    pub name: String,
    /// [default: A, or PTR for an address]
    #[arg(value_name = "TYPE")]
    pub qtype: Option<String>,
    /// How long to wait for the node
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    pub timeout: Duration,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Args)]
pub struct TraceFlags {
    /// Only names that contain this
    #[arg(long, value_name = "TEXT")]
    pub name: Option<String>,
    /// Only replies with this code, such as NXDOMAIN or SERVFAIL
    #[arg(long, value_name = "CODE")]
    pub rcode: Option<String>,
    /// Only queries that took longer than this, such as 100ms
    #[arg(long, value_name = "TIME")]
    pub slower_than: Option<String>,
    /// Stop after this many queries
    #[arg(long, value_name = "QUERIES")]
    pub count: Option<String>,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Args)]
pub struct TopFlags {
    /// Which rows come first, as for `dns-agent top`
    #[arg(long, value_name = "ORDER")]
    pub sort: Option<String>,
    #[command(flatten)]
    pub target: Target,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.strip_suffix('s').unwrap_or(text).parse() {
        Ok(seconds @ 1..=3600) => Ok(Duration::from_secs(seconds)),
        _ => Err("give a whole number of seconds, from 1 to 3600"),
    }
}

#[test]
fn the_arguments_are_consistent() {
    <CommandLine as clap::CommandFactory>::command().debug_assert();
}
