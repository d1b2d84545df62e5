//! What observe mode has found since it began.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trial {
    pub seconds: u64,
    /// The queries to cluster DNS that the hooks have seen over UDP.
    pub queries: u64,
    /// Those of them that the kernel would have answered.
    pub kernel_answers: u64,
    /// The one over the other. Absent before the first query.
    pub kernel_share: Option<f64>,
    pub answers: TrialAnswers,
    /// Queries whose reply took over a second, or that the client had to send again.
    pub stalled: TrialProblems,
    /// Queries that got an error, or no reply at all.
    pub failed: TrialProblems,
    /// One for each question: the most frequent first, and those that a cache may explain last.
    pub differences: Vec<TrialFinding>,
    /// The questions that have stalled or failed and need not have, the most frequent first.
    pub avoidable_lookups: Vec<TrialFinding>,
}

/// Queries, by how Reflex's answer compares with the reply that the client got.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TrialAnswers {
    pub same: u64,
    pub differs: u64,
    /// The name has changed within its TTL, and one side still had the old answer cached.
    pub differs_cached: u64,
    /// Reflex would have asked a server too.
    pub forwarded: u64,
    /// No reply was seen that could be compared.
    pub unknown: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TrialProblems {
    pub total: u64,
    /// Those that Reflex would have answered at once.
    pub avoidable: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TrialFinding {
    pub name: String,
    pub r#type: String,
    pub count: u64,
    /// The pod or the address that asked last.
    pub from: String,
    /// What Reflex would have answered from: `zone`, `flag`, `cache`, `stale` or `backend`.
    pub source: String,
    /// Whether the name has changed within its TTL, so that a cache may explain the difference.
    pub changed_while_cached: bool,
    /// What it would have answered, unless it would have had to ask a backend.
    pub reflex: Option<String>,
    /// What the client got.
    pub actual: String,
}
