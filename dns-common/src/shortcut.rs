//! What the datapath needs to know of a pod's search list, for the search shortcut.

use bytemuck::{Pod, Zeroable};

use crate::hash::mix;

/// In the link of a punt: the query may be answered by the shortcut.
pub const MAY_SHORTCUT: u32 = 1 << 27;
/// The most labels in the first search domain of a pod that has the shortcut.
pub const MAX_SUFFIX_LABELS: usize = 8;
/// A name of one label, with the first search domain behind it, is a Service's full name.
pub const MIN_LABELS: usize = 2;
/// The names that a pod's shortcut is suspended for are hashed onto this many times.
pub const SUSPENSIONS: usize = 32;

/// A value of `reflex_search`, keyed by link. The times are on the monotonic clock.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Search {
    /// The `name_hash` of the first search domain.
    pub suffix_hash: u64,
    /// The same for all pods that search alike.
    pub list_id: u64,
    /// A name with more labels than this is tried as it is first.
    pub ndots: u64,
    /// Before this time the pod has no shortcut.
    pub starts_ns: u64,
    /// Before these times some names have none.
    pub suspended_until_ns: [u64; SUSPENSIONS],
}

/// The key of a shortcut's reply in the maps of records, given the `record_key` of its question.
#[inline(always)]
pub const fn shortcut_key(record_key: u64, list_id: u64) -> u64 {
    mix(record_key, list_id)
}
