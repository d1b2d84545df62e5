//! `kubectl reflex doctor`

use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use crate::{
    cli::FleetFlags,
    fleet,
    kubectl::{Kubectl, flag},
    text::{counted, grouped, printable},
};

/// The agent's `doctor` may wait a minute for the API server, and that is a finding.
const TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Deserialize)]
struct Report {
    findings: Vec<Finding>,
}

#[derive(Deserialize)]
struct Finding {
    check: String,
    level: String,
    finding: String,
    fix: Option<String>,
}

impl Finding {
    fn text(&self) -> String {
        let Self { check, level, finding, fix } = self;
        let fix = fix.as_ref().map(|fix| format!("\n  to fix: {}", printable(fix)));
        printable(&format!("{:<10}{check}: {finding}", level.to_uppercase()))
            + &fix.unwrap_or_default()
    }
}

pub fn run(kubectl: &Kubectl, flags: &FleetFlags) -> Result<bool> {
    // The agent's own limit is for each check, and its default is a third of the usual wait.
    let longer =
        flags.timeout.filter(|&it| it > TIMEOUT).map(|it| format!("{}s", it.as_secs() / 3));
    let arguments =
        Vec::from_iter(["doctor".to_owned()].into_iter().chain(flag("timeout", longer)));
    let replies = fleet::ask::<Report>(kubectl, flags, TIMEOUT, &arguments)?;
    let findings = replies.answers.iter().flat_map(|(node, report)| {
        let bad = report.findings.iter().filter(|it| it.level != "ok");
        bad.map(|finding| (node.as_str(), finding.text()))
    });
    let [problems, warnings] = ["problem", "warning"].map(|level| {
        let has_one = |report: &&Report| report.findings.iter().any(|it| it.level == level);
        replies.answers.values().filter(has_one).count()
    });
    let text = format!(
        "{}\n\nChecked {}: {problems} with problems, {warnings} with warnings.",
        grouped(findings),
        counted(replies.answers.len(), "node")
    );
    let totals = json!({"nodes_with_problems": problems, "nodes_with_warnings": warnings});
    Ok(replies.print(flags, &text, totals)? && problems == 0)
}
