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
/// The most interfaces that the programs can be attached to.
pub const LINKS: usize = 4096;
/// The most addresses of the DNS Service and its backends.
pub const SERVED_ADDRESSES: usize = 256;
/// The most source prefixes that the NIC hook can allow or deny.
pub const ALLOWED_PREFIXES: usize = 16384;
/// The most zones of `--stub-zone` and `--nxdomain`, with the cluster's own.
pub const PRIVATE_ZONES: usize = 1 << 17;
/// The number of rate limiters at the NIC hook. Source prefixes are hashed onto them.
pub const SOURCE_BUDGETS: usize = 4096;
/// The burst that a source prefix may send, as the time that it would take at the limited rate.
pub const SOURCE_BURST_NS: u64 = 100_000_000;
/// The most backends of one address family that the kernel steers to.
pub const STEERED_BACKENDS: usize = 16;
/// The most steered queries that the kernel tracks at once.
pub const STEERED_QUERIES: usize = 1 << 13;

/// The most queries that the agent has out under pods' addresses.
pub const POD_EXCHANGES: usize = 2048;

/// The most TCP connections that the agent holds for the hooks.
pub const STREAMS: usize = 512;
/// The receive window of each. It keeps a client's segments within `MAX_SEGMENT`.
pub const STREAM_WINDOW: usize = 1792;
/// The longest frame of a TCP segment that the kernel punts.
pub const MAX_SEGMENT: usize = 2040;

/// Bytes of the ring that carries misses to the agent.
pub const RING_BYTES: usize = 1 << 20;
/// Bytes of the ring that carries traced queries.
pub const TRACE_RING_BYTES: usize = 1 << 18;
/// One interface may punt once in this many nanoseconds: 100,000 times a second.
pub const PUNT_INTERVAL_NS: u64 = 10_000;
/// The most punts that an interface may make in a burst. They fill about a quarter of the ring.
pub const PUNT_BURST: u64 = 2048;

pub const NANOS_PER_SECOND: u64 = 1_000_000_000;
