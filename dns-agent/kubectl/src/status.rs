//! `kubectl reflex status`

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use crate::{
    cli::FleetFlags,
    fleet::{self, USUAL_TIMEOUT},
    kubectl::Kubectl,
    text::{counted, grouped, percent, printable, table},
    trial::Trial,
};

/// Every release has the first three. The others are absent from some.
#[derive(Deserialize)]
struct Status {
    version: String,
    ready: bool,
    mode: String,
    mode_source: Option<String>,
    problems: Option<Vec<String>>,
    recent: Option<Recent>,
    trial: Option<Trial>,
    pods: Option<Vec<Pod>>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Recent {
    queries_per_second: f64,
    kernel_share: Option<f64>,
    failure_share: Option<f64>,
}

#[derive(Deserialize)]
struct Pod {
    served: bool,
}

impl Status {
    fn state(&self) -> &'static str {
        match &self.problems {
            _ if !self.ready => "NOT READY",
            Some(problems) if problems.is_empty() => "ok",
            Some(_) => "PROBLEM",
            // An older agent does not say whether all is well.
            None => "ready",
        }
    }
}

const COLUMNS: [&str; 10] = [
    "NODE",
    "STATE",
    "MODE",
    "PODS",
    "QUERIES/S",
    "KERNEL",
    "FAILING",
    "FORECAST",
    "DIFFER",
    "VERSION",
];

fn row(node: &str, status: &Status) -> [String; 10] {
    let Status { mode, recent, trial, .. } = status;
    let source = status.mode_source.as_ref().filter(|source| *source != "flag");
    let served = |pods: &Vec<Pod>| pods.iter().filter(|pod| pod.served).count();
    [
        Some(node.to_owned()),
        Some(status.state().to_owned()),
        Some(source.map_or(mode.clone(), |source| format!("{mode} ({source})"))),
        status.pods.as_ref().map(|pods| format!("{}/{}", served(pods), pods.len())),
        recent.map(|it| format!("{:.0}", it.queries_per_second)),
        recent.and_then(|it| it.kernel_share).filter(|_| mode == "serve").map(percent),
        recent.and_then(|it| it.failure_share).map(percent),
        trial.as_ref().and_then(|it| it.kernel_share).map(percent),
        trial.as_ref().map(|it| it.differing_answers().to_string()),
        Some(status.version.clone()),
    ]
    .map(Option::unwrap_or_default)
}

fn tally<'a>(words: impl Iterator<Item = &'a str>) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    words.for_each(|word| *counts.entry(word).or_default() += 1);
    counts
}

fn tally_line(title: &str, counts: &BTreeMap<&str, usize>) -> String {
    let parts = counts.iter().map(|(word, &count)| format!("{word} on {}", counted(count, "node")));
    printable(&format!("{title:<10}{}", Vec::from_iter(parts).join(", ")))
}

pub fn run(kubectl: &Kubectl, flags: &FleetFlags) -> Result<bool> {
    let replies = fleet::ask::<Status>(kubectl, flags, USUAL_TIMEOUT, &["status".to_owned()])?;
    let all = || replies.answers.values();
    let mut rows =
        BTreeMap::from_iter(replies.answers.iter().map(|(node, it)| (node, row(node, it))));
    for node in replies.failures.keys() {
        let mut row: [String; 10] = Default::default();
        (row[0], row[1]) = (node.clone(), "NO ANSWER".to_owned());
        rows.insert(node, row);
    }
    let problems = replies.answers.iter().flat_map(|(node, status)| {
        let sentences = status.problems.iter().flatten();
        sentences.map(|sentence| (node.as_str(), format!("PROBLEM   {}", printable(sentence))))
    });
    let states =
        tally(all().map(Status::state).chain(replies.failures.keys().map(|_| "NO ANSWER")));
    let modes = tally(all().map(|it| &*it.mode));
    let versions = tally(all().map(|it| &*it.version));
    let recent = Vec::from_iter(all().filter_map(|it| it.recent));
    let sum = |part: fn(&Recent) -> f64| recent.iter().map(part).fold(0.0, |sum, it| sum + it);
    let rate = sum(|it| it.queries_per_second);
    let failing = sum(|it| it.queries_per_second * it.failure_share.unwrap_or_default());
    // A node that does not serve does not say how many of its queries fail.
    let known = sum(|it| it.failure_share.map_or(0.0, |_| it.queries_per_second));
    let failure_share = (known > 0.0).then(|| failing / known);
    let trial = Trial::sum(&Vec::from_iter(all().filter_map(|it| it.trial.as_ref())));

    let mut lines = vec![
        tally_line("State", &states),
        tally_line("Mode", &modes),
        tally_line("Version", &versions),
    ];
    let scope = if known < rate { " on the nodes that serve" } else { "" };
    let failing = failure_share.map(|it| format!(", {} failing{scope}", percent(it)));
    let failing = failing.unwrap_or_default();
    lines.extend((rate > 0.0).then(|| format!("Queries   {rate:.0} a second{failing}")));
    lines.extend(trial.iter().flat_map(Trial::totals));
    // The totals come last, so that they are still on the screen after hundreds of rows.
    let text = [
        table(COLUMNS, rows.into_values()),
        trial.as_ref().map(Trial::tables).unwrap_or_default(),
        grouped(problems),
        format!("\n\n{}", lines.join("\n")),
    ];
    let totals = json!({
        "modes": modes, "versions": versions, "queries_per_second": rate,
        "failure_share": failure_share, "trial": trial,
    });
    replies.print(flags, &text.concat(), totals)
}
