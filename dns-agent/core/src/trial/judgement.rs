//! What a trial concludes about one query.

use std::{sync::Arc, time::Duration};

use strum::{IntoStaticStr, VariantArray};

use crate::wire::Answer;

/// A reply that takes longer than this has stalled its client.
pub const STALL: Duration = Duration::from_secs(1);

/// How Reflex's answer compares with the reply that the client got.
#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Comparison {
    Same,
    Differs,
    /// The name has changed within its TTL, and one side still has the old answer cached.
    DiffersCached,
    /// Reflex would have asked a server too.
    Forwarded,
    /// No reply was seen that could be compared.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Problem {
    /// The reply was slow, or the client got one only by asking again.
    Stalled,
    /// The client got an error, or nothing.
    Failed,
}

/// Where Reflex would have had its answer from.
#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Source {
    Zone,
    /// `--nxdomain`.
    Flag,
    Cache,
    Stale,
    /// One that works.
    Backend,
}

pub struct Judgement {
    pub comparison: Comparison,
    pub problem: Option<Problem>,
    /// Whether Reflex would have spared the client that problem.
    pub is_avoidable: bool,
    pub(super) source: Source,
    /// `None` if it would have had to ask.
    pub(super) answer: Option<Arc<Answer>>,
}
