//! One trial: it judges the queries that have passed, and keeps the totals.

use std::{sync::Arc, time::Instant};

use dns_common::verdict::Outcome;
use reflex_core::{
    records::RecordTable,
    routes::RouteTable,
    traces::Passed,
    trial::{Comparison, Finding, Findings, KernelUpdate, Problem, Shadow},
    wire::text,
};
use reflex_kernel::{BpfRecordMaps, Counters};
use tracing::warn;

use crate::{
    control::{Trial, TrialAnswers, TrialFinding, TrialProblems},
    observe::Telemetry,
};

pub struct RunningTrial {
    pub shadow: Shadow,
    findings: Findings,
    started_at: Instant,
    /// `kernel_counts` at that time.
    counts_before: [u64; 2],
    telemetry: Arc<Telemetry>,
}

/// The queries to served addresses, and those of them that the kernel would have answered.
fn kernel_counts(counters: &Counters) -> [u64; 2] {
    // The hits are read first, so that they never exceed the whole.
    let hits = counters.sum([Outcome::PassObservedHit]);
    [counters.client_queries(), hits]
}

impl RunningTrial {
    pub fn new(telemetry: Arc<Telemetry>, now: Instant) -> Self {
        Self {
            shadow: Shadow::default(),
            findings: Findings::default(),
            started_at: now,
            counts_before: kernel_counts(&telemetry.counters),
            telemetry,
        }
    }

    pub fn judge(
        &mut self,
        query: &Passed,
        routes: &RouteTable,
        records: &mut RecordTable<BpfRecordMaps>,
        now: Instant,
    ) {
        let (judgement, update) = self.shadow.judge(query, routes);
        match update {
            Some(KernelUpdate::Record(question, local)) => {
                records.insert_on_demand(question, local)
            }
            Some(KernelUpdate::Hot(hot)) => records.insert_hot(hot, now),
            None => {}
        }
        self.telemetry.trial.count(&judgement);
        if let Some(found) = self.findings.add(&query.event, &judgement) {
            let Finding { question, from, actual, .. } = found;
            let reflex = found.reflex.as_deref().unwrap_or_default();
            warn!(
                "serving would change {question} for {from}: it got {actual}, and would get {reflex}"
            );
        }
    }

    pub fn add_missed(&mut self, count: u64) {
        self.telemetry.trial.count_missed(count);
        self.findings.add_missed(count);
    }

    pub fn report(&self, now: Instant) -> Trial {
        let counts = kernel_counts(&self.telemetry.counters);
        let [queries, kernel_answers] =
            [0, 1].map(|at| counts[at].saturating_sub(self.counts_before[at]));
        let count = |comparison| self.findings.count(comparison);
        let problems = |problem| {
            let (total, avoidable) = self.findings.problems(problem);
            TrialProblems { total, avoidable }
        };
        Trial {
            seconds: now.duration_since(self.started_at).as_secs(),
            queries,
            kernel_answers,
            kernel_share: (queries > 0).then(|| kernel_answers as f64 / queries as f64),
            answers: TrialAnswers {
                same: count(Comparison::Same),
                differs: count(Comparison::Differs),
                differs_cached: count(Comparison::DiffersCached),
                forwarded: count(Comparison::Forwarded),
                unknown: count(Comparison::Unknown),
            },
            stalled: problems(Problem::Stalled),
            failed: problems(Problem::Failed),
            differences: self.findings.differences().into_iter().map(to_message).collect(),
            avoidable_lookups: self.findings.avoidable().into_iter().map(to_message).collect(),
        }
    }
}

fn to_message(finding: Finding) -> TrialFinding {
    let Finding { question, count, from, source, is_transient, reflex, actual } = finding;
    TrialFinding {
        name: question.name.to_string(),
        r#type: text::qtype(question.qtype),
        count,
        from,
        source: source.to_owned(),
        changed_while_cached: is_transient,
        reflex,
        actual,
    }
}
