//! The part of `status` that reports on observe mode.

use super::output::{percent, table, time};
use crate::control::{Trial, TrialAnswers, TrialFinding};

/// `--json` has the rest.
const MAX_ROWS: usize = 20;
const MAX_CELL: usize = 60;

/// A blank line, and then the totals and the findings.
pub fn text(trial: &Trial) -> String {
    let Trial { queries, stalled, failed, .. } = trial;
    let TrialAnswers { same, differs, differs_cached, forwarded, unknown } = trial.answers;
    let since = time(trial.seconds as f64);
    let forecast = match trial.kernel_share {
        Some(share) => format!("the kernel would answer {} of {queries} queries", percent(share)),
        None => "no query yet".to_owned(),
    };
    let lines = [
        format!("Trial     {forecast}, in {since}"),
        format!(
            "Answers   {differs} would differ, {same} the same, {differs_cached} changed while \
             cached, {forwarded} forwarded, {unknown} unknown"
        ),
        format!(
            "Stalled   {} queries, of which {} need not have",
            stalled.total, stalled.avoidable
        ),
        format!("Failed    {} queries, of which {} need not have", failed.total, failed.avoidable),
    ];
    let (transient, lasting): (Vec<_>, Vec<_>) =
        trial.differences.iter().partition(|it| it.changed_while_cached);
    [
        format!("\n\n{}", lines.join("\n")),
        findings("WOULD DIFFER", &lasting),
        findings("CHANGED WHILE CACHED", &transient),
        findings("NEED NOT STALL OR FAIL", &Vec::from_iter(&trial.avoidable_lookups)),
    ]
    .concat()
}

fn findings(title: &str, findings: &[&TrialFinding]) -> String {
    let cut = |text: &str| match text.char_indices().nth(MAX_CELL) {
        Some((at, _)) => format!("{}...", &text[..at]),
        None => text.to_owned(),
    };
    let rows = findings.iter().take(MAX_ROWS).map(|it| {
        let reflex = match &it.reflex {
            Some(answer) => format!("{} ({})", cut(answer), it.source),
            None => "a working backend's reply".to_owned(),
        };
        let question = format!("{} {}", it.name, it.r#type);
        [question, it.count.to_string(), it.from.clone(), cut(&it.actual), reflex]
    });
    let rest = match findings.len().saturating_sub(MAX_ROWS) {
        0 => String::new(),
        count => format!("\n({count} more, in `status --json`)"),
    };
    table([title, "TIMES", "LAST FROM", "THE CLIENT GOT", "REFLEX WOULD GIVE"], rows) + &rest
}
