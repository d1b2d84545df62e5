//! Prints the two runs side by side, and finds the ways in which the one with Reflex is worse.

use std::{ops::Range, time::Duration};

use crate::{
    clients::Lookup,
    run::Run,
    scenario::{BackendFault, CLIENT_PODS, Fault, Names, Scenario},
};

const MAX_MEMORY: u64 = 128 << 20;
const PACKET_FACTOR: f64 = 1.25;
const EXTRA_PACKETS_PER_SECOND: f64 = 10.0;
/// Every run starts an agent, whose checks begin with seven queries for each family of each pod.
const FIRST_CHECKS: usize = 7 * 2 * CLIENT_PODS;
/// The soonest that a client sends a packet again: TCP repeats a SYN after this long.
const STALL: Duration = Duration::from_secs(1);

fn count_failures(lookups: &[Lookup]) -> usize {
    lookups.iter().filter(|lookup| lookup.answer.is_none()).count()
}

/// Where both runs fail, chance decides which backend a query meets and which packet a full queue
/// drops. So the count may differ by three of its standard deviations. That is nothing for zero.
fn is_more(with: usize, without: usize) -> bool {
    with as f64 > without as f64 + 3.0 * (without as f64).sqrt()
}

fn describe(lookups: &[Lookup]) -> String {
    let answered = lookups.iter().filter(|lookup| lookup.answer.is_some());
    let mut times = Vec::from_iter(answered.filter_map(|lookup| lookup.took));
    times.sort();
    let failures = format!("{} of {} fail", count_failures(lookups), lookups.len());
    match times.last() {
        Some(worst) => {
            format!("{failures}, median {:.1?}, worst {worst:.1?}", times[times.len() / 2])
        }
        None => failures,
    }
}

/// When the first and the last lookup that failed began, to be set beside the times of the faults.
fn failures_began(run: &Run, lookups: &[Lookup]) -> Range<Duration> {
    let failed = lookups.iter().filter(|lookup| lookup.answer.is_none());
    let times = failed.map(|lookup| lookup.started_at - run.started_at);
    times.clone().min().unwrap_or_default()..times.max().unwrap_or_default()
}

/// An agent that restarts while every backend is out has no permits, and no check can tell it of a
/// firewall.
fn meets_fallback_rule(scenario: &Scenario, run: &Run, lookup: &Lookup) -> bool {
    use BackendFault::{Closed, Paused, Refusing, Silent};
    let began = lookup.started_at - run.started_at;
    let ended = began + lookup.took.unwrap_or_default();
    let so_far = || scenario.faults.iter().filter(|(_, time)| time.start <= ended);
    let outages = so_far().filter(|(fault, time)| {
        matches!(fault, Fault::Backend(_, Silent | Closed | Refusing | Paused)) && began < time.end
    });
    outages.count() == scenario.shape.backends
        && so_far().any(|(fault, _)| matches!(fault, Fault::AgentKilled | Fault::AgentTerminated))
}

/// For how long the new Service was still denied.
fn denied_for(run: &Run, lookups: &[Lookup]) -> Duration {
    let last = lookups.iter().filter(|lookup| lookup.is_denial()).map(|lookup| lookup.started_at);
    last.max().zip(run.service_created_at).map_or(Duration::ZERO, |(last, at)| last - at)
}

pub fn print(scenario: &Scenario, without: &Run, with: &Run) {
    let row =
        |what: &str, [without, with]: [String; 2]| println!("  {what:<52}{without:<52}{with}");
    row("", ["without Reflex", "with it"].map(str::to_owned));
    for (index, load) in scenario.loads.iter().enumerate() {
        row(&load.to_string(), [without, with].map(|run| describe(&run.lookups[index])));
        if load.names == Names::NewService {
            let lag = |run: &Run| format!("{:.1?}", denied_for(run, &run.lookups[index]));
            row("the new Service is denied for", [without, with].map(lag));
        }
    }
    row("packets to the backends", [without, with].map(|run| run.backend_packets.to_string()));
    if scenario.max_slow_queries.is_some() {
        row("queries for slow names", [without, with].map(|run| run.slow_queries.to_string()));
    }
    row("the agent's memory", [String::new(), format!("{} MiB", with.peak_memory >> 20)]);
}

pub fn problems(scenario: &Scenario, without: &Run, with: &Run) -> Vec<String> {
    let mut problems = Vec::new();
    for (index, load) in scenario.loads.iter().enumerate() {
        let [before, after] = [without, with].map(|run| count_failures(&run.lookups[index]));
        let can_succeed = with.lookups[index].iter().all(|lookup| lookup.expected.is_some());
        if is_more(after, before) || scenario.allows_no_failure && can_succeed && after > 0 {
            let began = failures_began(with, &with.lookups[index]);
            let counts = format!("{after} lookups fail, and {before} without Reflex");
            problems.push(format!("{load}: {counts}. They began during {began:.2?}"));
        }
        let answered = with.lookups[index].iter().filter(|lookup| lookup.answer.is_some());
        let passed = answered.filter(|it| !meets_fallback_rule(scenario, with, it)).count();
        if scenario.shape.policy.denies(load) && passed > 0 {
            problems.push(format!("{load}: {passed} lookups get past the firewall"));
        }
        let stalls = with.lookups[index].iter().filter(|lookup| lookup.took >= Some(STALL)).count();
        if scenario.allows_no_stall && stalls > 0 {
            problems.push(format!("{load}: {stalls} lookups stall"));
        }
        // The run without Reflex shows that the expected answers are those of cluster DNS.
        for (run, who) in [(without, "cluster DNS itself"), (with, "Reflex")] {
            let denials_end_at = run.service_created_at.map(|at| at + scenario.allowed_lag());
            let is_wrong = |lookup: &&Lookup| lookup.is_wrong(load.names, denials_end_at);
            if let Some(Lookup { name, answer, expected, .. }) =
                run.lookups[index].iter().find(is_wrong)
            {
                problems.push(format!("{who} answers {name} with {answer:?}, not {expected:?}"));
            }
        }
    }
    let allowed = without.backend_packets as f64 * PACKET_FACTOR
        + with.length.as_secs_f64() * EXTRA_PACKETS_PER_SECOND
        + FIRST_CHECKS as f64;
    if with.backend_packets as f64 > allowed {
        problems
            .push(format!("the backends get {} packets, over {allowed:.0}", with.backend_packets));
    }
    if let Some(most) = scenario.max_slow_queries.filter(|&most| with.slow_queries > most) {
        problems.push(format!("slow names are asked for {} times, over {most}", with.slow_queries));
    }
    if with.peak_memory > MAX_MEMORY {
        problems.push(format!("the agent takes over {} MiB", MAX_MEMORY >> 20));
    }
    problems
}
