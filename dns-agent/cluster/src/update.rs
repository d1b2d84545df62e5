//! What a source of objects tells the informer.

use std::time::{Duration, Instant};

use reflex_core::model::{Object, StoreEvent, WatchKind};

/// The zone stays live for this long after the last evidence that it is current.
pub const LIVE_FOR: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub enum Update {
    Event(WatchKind, StoreEvent),
    /// The kind is up to date, and may be taken to be so until this time.
    Current(WatchKind, Instant),
    /// The kind's watch selects other objects now, and will list them.
    Retargeted(WatchKind),
    /// The server refuses the kind to the agent, or fails for this kind alone.
    Forbidden(WatchKind),
    /// Every API server has been tried, and none works.
    Unreachable,
    /// Every object in the manifests.
    Manifests(Vec<Object>),
}
