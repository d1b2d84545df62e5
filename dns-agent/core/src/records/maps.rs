//! What the table of records needs from the kernel.

use std::time::Instant;

use super::encoding::{KernelRecord, SizeClass};

/// The BPF maps in the agent, and plain collections in tests.
pub trait RecordMaps {
    type Error: std::fmt::Display;

    /// Fails if the map is full or memory is short.
    fn insert_record(&mut self, record: &KernelRecord) -> Result<(), Self::Error>;
    fn remove_record(&mut self, key: u64, size: SizeClass);
    /// Whether the kernel has answered from a record that expires, since that was inserted.
    fn was_asked(&self, key: u64, size: SizeClass) -> bool;

    /// Adds a name's hash to the denial index. Returns whether it is new there.
    fn insert_name(&mut self, hash: u64) -> Result<bool, Self::Error>;
    /// Returns whether it was there.
    fn remove_name(&mut self, hash: u64) -> bool;
    fn has_name(&self, hash: u64) -> bool;

    /// Says how many labels the zone's name has, and whether its records may be served.
    fn set_zone(&mut self, labels: u8, is_live: bool) -> Result<(), Self::Error>;
    /// What the datapath's clock will read at a future instant.
    fn clock_ns(&self, at: Instant) -> u64;
}
