//! What `flush` asks for, and what comes back.

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct FlushTarget {
    pub name: String,
    /// Whether the names below it are meant too.
    pub is_zone: bool,
}

/// How many replies each has dropped.
#[derive(Debug, Serialize, Deserialize)]
pub struct Flushed {
    pub agent: usize,
    pub kernel: usize,
}
