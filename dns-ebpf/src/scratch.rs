//! The per-CPU scratch space in which a query is parsed and its reply is built.
//!
//! The packet is changed only once the whole reply is ready, so a query can pass unchanged after
//! any earlier failure.

use dns_common::{maps::Address, record::Head};

use crate::buffer::{Buffer, Volatile};

/// The offset of the UDP header in `Scratch::frame`. It is the same for both families: the Ethernet
/// and IP headers are placed so that they end here.
pub const UDP: usize = 64;
pub const UDP_LEN: usize = 8;
/// Where the DNS message lies.
pub const DNS: usize = UDP + UDP_LEN;
/// More than the longest name's text with its padding.
pub const NAME_BYTES: usize = 256;

/// What the kernel can do with a query.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Form {
    Plain,
    /// With DO, CD or a client subnet. No stored reply was made for it.
    NeedsAgent,
    /// With an option, flag or record that only cluster DNS may know.
    Unusual,
}

pub type Frame = Buffer<2048>;

#[repr(C)]
pub struct Scratch {
    pub frame: Frame,
    /// The question's name as lower-case dotted text, followed by eight NULs.
    pub name: Buffer<512>,
    /// Where each label begins in the text, which is also where it begins in the wire name.
    pub label_starts: Buffer<128>,
    /// A private copy of a stored reply.
    pub head: Head,
    pub data: Buffer<2048>,

    pub source: Address,
    /// The address that the query was sent to. Steering does not change it.
    pub destination: Address,
    /// The source, destination, interface and revocation count of the last pod query that was
    /// admitted.
    pub last_admission: [u64; 6],
    /// The `PERMIT_*` state that it was admitted in.
    pub last_permit: Volatile<u8>,
    /// Which hook this is. See `INSIDE_POD`.
    pub link: Volatile<u32>,
    /// The `PERMIT_*` state of the sender.
    pub permit: Volatile<u8>,
    pub now_ns: u64,
    /// The tick in which `now_ns` was read.
    pub tick: u64,
    pub ipv6: Volatile<bool>,
    /// The ones' complement sum of the two addresses.
    pub address_sum: u64,
    /// Whether the packet's UDP checksum is known to be offloaded.
    pub is_offloaded: Volatile<bool>,
    pub hop_limit: Volatile<u16>,
    pub is_to_backend: Volatile<bool>,
    /// Whether the sender has chosen a backend on purpose, so that a miss must go there.
    pub passes_misses: Volatile<bool>,
    /// Whether only the agent can tell if it has.
    pub may_be_direct: Volatile<bool>,
    pub form: Volatile<Form>,
    pub message_len: Volatile<usize>,
    pub name_len: Volatile<usize>,
    pub labels: Volatile<usize>,
    pub qtype: Volatile<u16>,
    /// The `record_key` of the question.
    pub key: Volatile<u64>,
    /// `Search::list_id` if the query may get a search shortcut, and otherwise zero.
    pub list_id: Volatile<u64>,
    pub has_edns: Volatile<bool>,
    pub edns_size: Volatile<u16>,
    /// For an NXDOMAIN reply, where the zone's name begins within the question's name.
    pub zone_start: Volatile<usize>,
    /// Where the namespace's name would begin there.
    pub namespace_start: Volatile<usize>,
    /// The hash of the name whose absence proves the question's.
    pub ancestor_hash: Volatile<u64>,
    /// The offset of the address records, the bytes of them before the one that goes first, and the
    /// bytes from that one on.
    pub rotation: [Volatile<usize>; 3],
    /// Pseudo-random state for rotation. Updating it is cheaper than calling a helper.
    pub random: u64,
    /// How much of the stored body is in the reply so far.
    pub copied: Volatile<usize>,
    /// The index of the backend that a query is steered to. Scores pass through it first.
    pub backend: Volatile<usize>,
    /// When this CPU may next report an event.
    pub next_event_ns: u64,
    /// When the query came, if it is being traced. Zero otherwise.
    pub traced_at_ns: u64,
}
