//! `dns-agent status`

use super::{
    Error, Look,
    output::{self, percent, table, time},
};
use crate::control::{Backend, Queries, Request, Status, ZoneStatus, socket};

pub fn show(look: &Look) -> Result<(), Error> {
    Ok(output::print(look.json, &socket::ask_once(&look.state_dir, &Request::Status)?, text)?)
}

pub fn headline(status: &Status) -> String {
    let Status { version, node, mode, .. } = status;
    let (ready, up) =
        (if status.ready { "ready" } else { "NOT READY" }, time(status.uptime_seconds as f64));
    format!("Reflex {version} on {node}: {ready}, mode {mode}, up {up}")
}

pub const BACKEND_COLUMNS: [&str; 4] = ["BACKEND", "POOL", "HEALTH", "ROUND TRIP"];

pub fn backend_row(backend: &Backend) -> [String; 4] {
    let Backend { pool, server, health, rtt_seconds } = backend.clone();
    [server, pool, health, rtt_seconds.map_or("-".to_owned(), time)]
}

fn text(status: &Status) -> String {
    let ZoneStatus { domain, state, age_seconds, services, deferred } = &status.zone;
    let age = age_seconds.map(|age| format!(", confirmed {} ago", time(age))).unwrap_or_default();
    let Queries { answer, punt, steer, pass, kernel_share } = &status.queries;
    let share =
        kernel_share.map_or("none yet".to_owned(), |it| percent(it) + " answered in the kernel");
    let addresses = Vec::from_iter(status.addresses.iter().map(ToString::to_string)).join(", ");
    let served = status.hooks.iter().filter(|it| it.hook == "tc").count();
    let mut lines = vec![
        headline(status),
        format!("Serving   {}", if addresses.is_empty() { "no address" } else { &addresses }),
        format!("Zone      {domain} is {state}{age}, with {services} Services"),
        format!("Pods      {served} served, {} passed", status.passed_pods.len()),
        format!("Queries   {share} (answer {answer}, punt {punt}, steer {steer}, pass {pass})"),
    ];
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

    let maps = status.maps.iter().map(|it| {
        let fill = percent(it.entries as f64 / it.capacity as f64);
        [it.map.clone(), it.entries.to_string(), it.capacity.to_string(), fill]
    });
    let passed =
        status.passed_pods.iter().map(|it| [&it.pod, &it.reason, &it.meaning].map(String::clone));
    let hooks = status.hooks.iter().map(|it| {
        let anyone = if it.hook == "tc" { "its far end" } else { "other hosts" };
        [&it.interface, &it.hook, it.pod.as_deref().unwrap_or(anyone)].map(str::to_owned)
    });
    [
        lines.join("\n"),
        table(BACKEND_COLUMNS, status.backends.iter().map(backend_row)),
        table(["MAP", "ENTRIES", "CAPACITY", "FULL"], maps),
        table(["PASSED POD", "REASON", ""], passed),
        table(["INTERFACE", "HOOK", "SERVES"], hooks),
    ]
    .concat()
}
