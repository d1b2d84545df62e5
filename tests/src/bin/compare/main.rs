//! Runs scenarios twice, without the agent and with it, and fails if Reflex makes anything worse.

mod clients;
mod draw;
mod faults;
mod firewall;
mod fixed;
mod framing;
mod replies;
mod run;
mod scenario;
mod servers;
mod verdict;
mod world;

use std::{process::ExitCode, thread, time::Instant};

use clap::{Parser, builder::PossibleValuesParser};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use reflex_lab::stub::{Libc, StubResolver};

use crate::{
    scenario::{ClientKind, Scenario},
    world::World,
};

const QUICK_SEEDS: [u64; 3] = [1, 2, 3];

/// Runs scenarios without Reflex and with it, and fails if it makes anything worse. With no
/// arguments it runs every fixed scenario and three seeds.
#[derive(Parser)]
#[command(bin_name = "cargo xtask compare")]
struct Arguments {
    /// Run these fixed scenarios.
    #[arg(value_parser = PossibleValuesParser::new(fixed::all().into_iter().map(|it| it.name)))]
    scenarios: Vec<String>,
    /// Run the scenario that this seed draws.
    #[arg(long)]
    seed: Option<u64>,
    /// Go on to the next seed until this much time is up. Without --seed, the first is random.
    #[arg(long)]
    seconds: Option<u64>,
    /// For each seed, only compare whole replies, with no load and no faults.
    #[arg(long, conflicts_with = "scenarios")]
    replies_only: bool,
}

/// Returns whether Reflex was no worse.
fn compare(scenario: &Scenario, replies_only: bool) -> bool {
    println!("\n{}\n  {:?}", scenario.name, scenario.shape);
    let mut world = World::start(scenario);
    let mut problems = if replies_only { Vec::new() } else { compare_load(scenario, &mut world) };
    problems.extend(scenario.seed.into_iter().flat_map(|seed| replies::compare(seed, &mut world)));
    problems.iter().for_each(|problem| println!("  WORSE: {problem}"));
    problems.is_empty()
}

/// Returns the ways in which Reflex was worse.
fn compare_load(scenario: &Scenario, world: &mut World) -> Vec<String> {
    scenario.faults.iter().for_each(|(fault, time)| println!("  {fault:?} during {time:.1?}"));
    let uses_libc = scenario.loads.iter().any(|load| matches!(load.client, ClientKind::Libc(_)));
    let libcs = [Libc::Glibc, Libc::Musl].into_iter().filter(|_| uses_libc);
    let stubs = Vec::from_iter(libcs.map(StubResolver::build));
    let [without, with] =
        [(&scenario.baseline(), false), (scenario, true)].map(|(scenario, has_agent)| {
            world.prepare_run();
            run::run(scenario, world, &stubs, has_agent)
        });
    verdict::print(scenario, &without, &with);
    let problems = verdict::problems(scenario, &without, &with);
    if !problems.is_empty() {
        with.log.lines().take(60).for_each(|line| println!("  | {line}"));
    }
    problems
}

fn main() -> ExitCode {
    reflex_lab::report_panics_plainly();
    let Arguments { scenarios: names, seed, seconds, replies_only } = Arguments::parse();
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();

    let started_at = Instant::now();
    let first_seed = seed.or(seconds.map(|_| rand::random::<u32>().into()));
    let runs_all = names.is_empty() && first_seed.is_none();
    let fixed =
        fixed::all().into_iter().filter(|it| runs_all && !replies_only || names.contains(&it.name));
    let has_time = |_: &u64| started_at.elapsed().as_secs() < seconds.unwrap_or(0);
    let seeds = std::iter::successors(first_seed, |seed| Some(seed.wrapping_add(1)));
    let seeds = seeds.take_while(|seed| Some(*seed) == first_seed || has_time(seed));
    let seeds = seeds.chain(QUICK_SEEDS.into_iter().filter(|_| runs_all));

    let mut count = 0;
    let mut failed = Vec::new();
    for scenario in fixed.chain(seeds.map(draw::scenario)) {
        count += 1;
        // A thread has a tmpfs of its own, which is freed when it ends.
        if !thread::scope(|scope| scope.spawn(|| compare(&scenario, replies_only)).join())
            .unwrap_or(false)
        {
            failed.push(scenario.name);
        }
    }
    println!("\n{} of {count} scenarios failed, in {:.0?}", failed.len(), started_at.elapsed());
    failed.iter().for_each(|name| println!("to reproduce: cargo xtask compare {name}"));
    if failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
