//! The per-CPU workspace in which a query becomes a reply.
//!
//! The packet is changed only once the whole reply is ready, so any doubt before that can pass it.

use dns_common::{maps::Address, record::Head};

use crate::buffer::{Buffer, Slot};

/// Where the UDP header lies in `Scratch::frame`, for both families. The headers end here.
pub const UDP: usize = 64;
pub const UDP_LEN: usize = 8;
/// Where the DNS message lies.
pub const DNS: usize = UDP + UDP_LEN;
/// More than the longest name's text with its padding.
pub const NAME_BYTES: usize = 256;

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
    pub destination: Address,
    /// All that the last admission of a pod's query to the Service depended on.
    pub admitted: [u64; 6],
    pub now_ns: u64,
    /// The tick in which that was read.
    pub tick: u64,
    pub ipv6: Slot<bool>,
    /// The two addresses' share of a checksum.
    pub address_sum: u64,
    /// Whether the packet's UDP checksum is known to be left for later.
    pub is_offloaded: Slot<bool>,
    pub hop_limit: Slot<u16>,
    pub is_to_backend: Slot<bool>,
    pub message_len: Slot<usize>,
    pub name_len: Slot<usize>,
    pub labels: Slot<usize>,
    pub qtype: Slot<u16>,
    /// The `record_key` of the question.
    pub key: Slot<u64>,
    pub has_edns: Slot<bool>,
    pub edns_size: Slot<u16>,
    /// For a denial, where the zone's name begins within the question's.
    pub zone_start: Slot<usize>,
    /// Where the run of addresses begins, and its bytes before and from the one that goes first.
    pub rotation: [Slot<usize>; 3],
    /// Stirred for each rotation, which is cheaper than a call for a random number.
    pub random: u64,
    /// How much of the stored body is in the reply so far.
    pub copied: Slot<usize>,
    /// The index of the backend that a query is steered to.
    pub backend: Slot<usize>,
    /// When this CPU may next report an event.
    pub next_event_ns: u64,
    /// When the query came, if it is being traced. Zero otherwise.
    pub traced_at_ns: u64,
}
