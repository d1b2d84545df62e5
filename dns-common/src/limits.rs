//! Sizes and times that bound the datapath.

/// The largest query that the kernel reads. Padded queries stop at 468 bytes.
pub const MAX_QUERY: usize = 512;
/// The largest reply that the kernel writes. It fits every path that carries IPv6.
pub const MAX_REPLY: usize = 1232;
/// The most records in a reply whose TTLs the kernel counts down.
pub const MAX_TTLS: usize = 80;

/// Entries in `reflex_records`, unless the agent sets another number. It sizes the other maps of
/// records, and `reflex_present`, in proportion. Memory is taken per entry, not in advance.
pub const RECORDS: usize = 1 << 17;
/// Hooked interfaces.
pub const LINKS: usize = 4096;
/// Addresses of the DNS Service and its backends.
pub const SERVED_ADDRESSES: usize = 256;
/// Prefixes that the NIC hook serves or refuses.
pub const ALLOWED_PREFIXES: usize = 16384;
/// Source prefixes share this many budgets at the NIC hook.
pub const SOURCE_BUDGETS: usize = 4096;
/// How far ahead of its rate a prefix may run.
pub const SOURCE_BURST_NS: u64 = 100_000_000;
/// Backends of one address family that the kernel steers to.
pub const STEERED_BACKENDS: usize = 16;
/// Steered queries that the kernel remembers.
pub const STEERED_QUERIES: usize = 1 << 13;

/// Bytes of the ring that carries misses to the agent.
pub const RING_BYTES: usize = 1 << 20;
/// Bytes of the ring that carries traced queries.
pub const TRACE_RING_BYTES: usize = 1 << 18;
/// One interface may punt once in this many nanoseconds: 100,000 times a second.
pub const PUNT_INTERVAL_NS: u64 = 10_000;
/// How far ahead of that rate it may run. A burst fills about a quarter of the ring.
pub const PUNT_BURST: u64 = 2048;

pub const NANOS_PER_SECOND: u64 = 1_000_000_000;
