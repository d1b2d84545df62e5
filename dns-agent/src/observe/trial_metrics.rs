//! The metrics of observe mode. Unlike a trial's own totals, they go on from one trial to the next.

use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use reflex_core::trial::{Comparison, Judgement, Problem};
use strum::VariantArray;

use super::metrics::Label;

#[derive(Default)]
pub struct TrialMetrics {
    comparisons: [Counter; Comparison::VARIANTS.len()],
    /// For each problem, those that Reflex would have had too, and the avoidable ones.
    problems: [[Counter; 2]; Problem::VARIANTS.len()],
}

impl TrialMetrics {
    pub fn count(&self, judgement: &Judgement) {
        self.comparisons[judgement.comparison as usize].inc();
        if let Some(problem) = judgement.problem {
            self.problems[problem as usize][usize::from(judgement.is_avoidable)].inc();
        }
    }

    pub fn count_missed(&self, count: u64) {
        self.comparisons[Comparison::Unknown as usize].inc_by(count);
    }

    pub(super) fn register(&self, registry: &mut Registry) {
        let answers = Family::<Label, Counter>::default();
        for (comparison, count) in Comparison::VARIANTS.iter().zip(&self.comparisons) {
            answers.get_or_create(&[("result", comparison.into())]).inc_by(count.get());
        }
        let help = "Observed queries, by how Reflex's answer compares with the real reply";
        registry.register("trial_answers", help, answers);
        let problems = Family::<[(&'static str, &'static str); 2], Counter>::default();
        for (problem, counts) in Problem::VARIANTS.iter().zip(&self.problems) {
            for (avoidable, count) in ["false", "true"].into_iter().zip(counts) {
                let labels = [("problem", problem.into()), ("avoidable", avoidable)];
                problems.get_or_create(&labels).inc_by(count.get());
            }
        }
        registry.register(
            "trial_problems",
            "Observed queries that have stalled or failed",
            problems,
        );
    }
}
