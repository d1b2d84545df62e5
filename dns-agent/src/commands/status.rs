//! `dns-agent status`

use super::{
    output::{percent, table, time},
    session::{Error, Session},
    trial,
};
use crate::control::{
    HookedInterface, QueryCounts, Recent, Request, ServerStatus, Status, ZoneStatus,
};

pub fn run(session: &Session) -> Result<(), Error> {
    session.print(&session.request(&Request::Status)?, text)
}

pub fn headline(status: &Status) -> String {
    let Status { version, node, mode, .. } = status;
    let ready = if status.ready { "ready" } else { "NOT READY" };
    let up = time(status.uptime_seconds as f64);
    let source = match status.mode_source.as_str() {
        "label" => " (by the Node's label)",
        "config_map" => " (by the ConfigMap)",
        _ => "",
    };
    format!("Reflex {version} on {node}: {ready}, mode {mode}{source}, up {up}")
}

fn problem_lines(problems: &[String]) -> String {
    let head = match problems.len() {
        0 => "All is well.".to_owned(),
        1 => "1 PROBLEM:".to_owned(),
        count => format!("{count} PROBLEMS:"),
    };
    head + &String::from_iter(problems.iter().map(|problem| format!("\n- {problem}")))
}

fn recent_lines(recent: &Recent) -> Vec<String> {
    let Recent { seconds, queries_per_second, .. } = recent;
    let Some(in_kernel) = recent.kernel_share.map(percent) else {
        return vec![format!("Recent    no query in the last {seconds:.0} s")];
    };
    let failed = recent.failure_share.map(|share| format!(", {} failed", percent(share)));
    let listed = |counts: Vec<(&str, u64)>| {
        let counts = counts.into_iter().filter(|&(_, count)| count > 0);
        Vec::from_iter(counts.map(|(what, count)| format!("{count} {what}"))).join(", ")
    };
    let mut ends = Vec::from_iter(recent.rcodes.iter().map(|(code, &count)| (&**code, count)));
    ends.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    ends.extend([("unanswered", recent.unanswered), ("handed back", recent.handed_back)]);
    let mut replies = listed(ends);
    let marked = listed(vec![("stale", recent.stale), ("slower than 1 s", recent.slow)]);
    if !marked.is_empty() {
        replies += &format!(" ({marked})");
    }
    let rate = format!(
        "Recent    {queries_per_second:.1} queries/s in the last {seconds:.0} s, {in_kernel} \
         answered in the kernel{}",
        failed.unwrap_or_default()
    );
    [rate]
        .into_iter()
        .chain((!replies.is_empty()).then(|| format!("Replies   {replies}")))
        .collect()
}

pub const BACKEND_COLUMNS: [&str; 4] = ["BACKEND", "POOL", "HEALTH", "ROUND TRIP"];

pub fn backend_row(backend: &ServerStatus) -> [String; 4] {
    let ServerStatus { pool, server, health, rtt_seconds } = backend.clone();
    [server, pool, health, rtt_seconds.map_or("-".to_owned(), time)]
}

fn text(status: &Status) -> String {
    let ZoneStatus { domain, state, age_seconds, services, deferred } = &status.zone;
    let age = age_seconds.map(|age| format!(", confirmed {} ago", time(age))).unwrap_or_default();
    let QueryCounts { answer, punt, steer, pass, kernel_share } = &status.queries;
    let share = kernel_share
        .map_or("none yet".to_owned(), |share| percent(share) + " answered in the kernel");
    let balanced = status.socket_balancer.then(|| "the backends of a socket load balancer".into());
    let addresses = status.addresses.iter().map(ToString::to_string).chain(balanced);
    let addresses = Vec::from_iter(addresses).join(", ");
    let is_passed = |pod: &String| status.passed_pods.iter().any(|passed| passed.pod == *pod);
    let is_served =
        |it: &&HookedInterface| it.hook == "tc" && !it.pod.as_ref().is_some_and(is_passed);
    let served = status.hooks.iter().filter(is_served).count();
    let mut lines = vec![
        problem_lines(&status.problems) + "\n",
        headline(status),
        format!("Serving   {}", if addresses.is_empty() { "no address" } else { &addresses }),
        format!("Zone      {domain} is {state}{age}, with {services} Services"),
        format!("Pods      {served} served, {} passed", status.passed_pods.len()),
        format!("Node      {}", status.node_clients),
        format!("Misses    cluster DNS is asked {}", status.asks_as),
    ];
    lines.extend(recent_lines(&status.recent));
    lines.push(format!(
        "In total  {share} (answer {answer}, punt {punt}, steer {steer}, pass {pass})"
    ));
    lines.extend(
        deferred.iter().map(|why| format!("Deferred  cluster DNS is asked for every name: {why}")),
    );
    lines.extend(
        status
            .forbidden
            .iter()
            .map(|what| format!("Forbidden {what}. Apply the chart's RBAC rules, or see the log")),
    );
    lines.extend(status.warnings.iter().map(|warning| format!("Warning   {warning}")));

    let maps = status.maps.iter().map(|map| {
        let fill = percent(map.entries as f64 / map.capacity as f64);
        [map.map.clone(), map.entries.to_string(), map.capacity.to_string(), fill]
    });
    let rules = status.rules.iter().map(|rule| {
        let asker = if rule.as_client { "the client" } else { "the agent" };
        [&rule.rule, asker, &rule.covers].map(str::to_owned)
    });
    let meaning_for = |pod: &String| status.pods.iter().find(|own| own.pod == *pod);
    let passed = status.passed_pods.iter().map(|passed| {
        let meaning = meaning_for(&passed.pod).map_or(&passed.meaning, |own| &own.meaning);
        [&passed.pod, &passed.reason, meaning].map(String::clone)
    });
    let served = status.pods.iter().filter(|own| own.served);
    let served = served.map(|own| [&own.pod, &own.basis, &own.meaning].map(String::clone));
    let hooks = status.hooks.iter().map(|hooked| {
        let anyone = match hooked.hook.as_str() {
            "tc" => "its far end",
            "node" => "the node",
            _ => "other hosts",
        };
        let place = if hooked.inside_pod { " in the pod" } else { "" };
        let serves = hooked.pod.as_deref().unwrap_or(anyone);
        [format!("{}{place}", hooked.interface), hooked.hook.clone(), serves.to_owned()]
    });
    [
        lines.join("\n"),
        status.trial.as_ref().map(trial::text).unwrap_or_default(),
        table(BACKEND_COLUMNS, status.backends.iter().map(backend_row)),
        table(["RULE OF CLUSTER DNS", "ASKED BY", "COVERS"], rules),
        table(["MAP", "ENTRIES", "CAPACITY", "FULL"], maps),
        table(["SERVED POD", "BASIS", ""], served),
        table(["PASSED POD", "REASON", ""], passed),
        table(["INTERFACE", "HOOK", "SERVES"], hooks),
    ]
    .concat()
}
