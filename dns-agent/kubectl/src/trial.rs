//! Adds up what observe mode has found on each node.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::{Deserialize, Serialize};

use crate::text::{counted, percent, table};

/// `--json` has the rest.
const MAX_ROWS: usize = 10;
const MAX_CELL: usize = 48;

type Counts = BTreeMap<String, u64>;

/// One node's, or the sum of several.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Trial {
    #[serde(skip_deserializing)]
    nodes: usize,
    queries: u64,
    kernel_answers: u64,
    pub kernel_share: Option<f64>,
    answers: Counts,
    stalled: Counts,
    failed: Counts,
    differences: Vec<Finding>,
    avoidable_lookups: Vec<Finding>,
}

/// In a sum, all but the counts are those of the first node that has it.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
struct Finding {
    name: String,
    r#type: String,
    count: u64,
    #[serde(skip_deserializing)]
    nodes: usize,
    from: String,
    reflex: Option<String>,
    actual: String,
}

fn count(counts: &Counts, key: &str) -> u64 {
    counts.get(key).copied().unwrap_or_default()
}

fn sum_counts<'a>(all: impl Iterator<Item = &'a Counts>) -> Counts {
    let mut sums = Counts::new();
    all.flatten().for_each(|(key, count)| *sums.entry(key.clone()).or_default() += count);
    sums
}

fn sum_findings<'a>(all: impl Iterator<Item = &'a Finding>) -> Vec<Finding> {
    let mut by_question = BTreeMap::new();
    for finding in all {
        let sum = by_question.entry((&finding.name, &finding.r#type));
        let sum = sum.or_insert_with(|| Finding { count: 0, ..finding.clone() });
        sum.count += finding.count;
        sum.nodes += 1;
    }
    let mut sums = Vec::from_iter(by_question.into_values());
    sums.sort_by_key(|finding| Reverse(finding.count));
    sums
}

impl Trial {
    /// `None` if no node observes.
    pub fn sum(trials: &[&Self]) -> Option<Self> {
        let all = || trials.iter();
        let queries = all().map(|it| it.queries).sum();
        let kernel_answers = all().map(|it| it.kernel_answers).sum();
        (!trials.is_empty()).then(|| Self {
            nodes: trials.len(),
            queries,
            kernel_answers,
            kernel_share: (queries > 0).then(|| kernel_answers as f64 / queries as f64),
            answers: sum_counts(all().map(|it| &it.answers)),
            stalled: sum_counts(all().map(|it| &it.stalled)),
            failed: sum_counts(all().map(|it| &it.failed)),
            differences: sum_findings(all().flat_map(|it| &it.differences)),
            avoidable_lookups: sum_findings(all().flat_map(|it| &it.avoidable_lookups)),
        })
    }

    pub fn differing_answers(&self) -> u64 {
        count(&self.answers, "differs")
    }

    pub fn totals(&self) -> Vec<String> {
        let forecast = self.kernel_share.map_or("no query yet".to_owned(), |share| {
            format!("the kernel would answer {} of {} queries", percent(share), self.queries)
        });
        let [differs, same, cached, forwarded, unknown] =
            ["differs", "same", "differs_cached", "forwarded", "unknown"]
                .map(|key| count(&self.answers, key));
        let problems = |counts| {
            let [total, avoidable] = ["total", "avoidable"].map(|key| count(counts, key));
            format!("{total} queries, of which {avoidable} need not have")
        };
        vec![
            format!("Trial     on {}, {forecast}", counted(self.nodes, "node")),
            format!(
                "Answers   {differs} would differ, {same} the same, {cached} changed while cached, \
                 {forwarded} forwarded, {unknown} unknown"
            ),
            format!("Stalled   {}", problems(&self.stalled)),
            format!("Failed    {}", problems(&self.failed)),
        ]
    }

    pub fn tables(&self) -> String {
        findings("WOULD DIFFER", &self.differences)
            + &findings("NEED NOT STALL OR FAIL", &self.avoidable_lookups)
    }
}

fn findings(title: &str, findings: &[Finding]) -> String {
    let cut = |text: &str| match text.char_indices().nth(MAX_CELL) {
        Some((at, _)) => format!("{}...", &text[..at]),
        None => text.to_owned(),
    };
    let rows = findings.iter().take(MAX_ROWS).map(|it| {
        let reflex = cut(it.reflex.as_deref().unwrap_or("a working backend's reply"));
        let question = format!("{} {}", it.name, it.r#type);
        [
            question,
            it.count.to_string(),
            it.nodes.to_string(),
            it.from.clone(),
            cut(&it.actual),
            reflex,
        ]
    });
    let rest = match findings.len().saturating_sub(MAX_ROWS) {
        0 => String::new(),
        count => format!("\n({count} more, in `status --json`)"),
    };
    let head = [title, "TIMES", "NODES", "ONE CLIENT", "THE CLIENT GOT", "REFLEX WOULD GIVE"];
    table(head, rows) + &rest
}

#[test]
fn the_share_is_weighted_by_queries_and_findings_are_merged() {
    let trial = |queries, kernel_answers, name| -> Trial {
        let differences = [("both.", 2), (name, 3)]
            .map(|(name, count)| serde_json::json!({"name": name, "type": "A", "count": count}));
        serde_json::from_value(serde_json::json!({
            "queries": queries, "kernel_answers": kernel_answers, "answers": {"differs": 5},
            "differences": differences, "of_a_later_release": true,
        }))
        .unwrap()
    };
    let sum = Trial::sum(&[&trial(900, 900, "a."), &trial(100, 0, "b.")]).unwrap();
    assert_eq!((sum.kernel_share, sum.differing_answers()), (Some(0.9), 10));
    let merged = Vec::from_iter(sum.differences.iter().map(|it| (&*it.name, it.count, it.nodes)));
    assert_eq!(merged, [("both.", 4, 2), ("a.", 3, 1), ("b.", 3, 1)]);
}
