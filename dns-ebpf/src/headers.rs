//! Parses the Ethernet, IP and UDP headers of a query, and rewrites them for its reply.

use dns_common::{
    limits::MAX_QUERY,
    maps::{AGENT_HOP_LIMIT, Address, REPLY_HOP_LIMIT, State},
    verdict::{AnyHook, Outcome},
    wire::{HEADER_LEN, PORT},
};

use crate::{
    buffer::{WordPair, black_box, bounded_range},
    checksum,
    packet::{ChecksumParts, Packet, UDP_CHECKSUM},
    scratch::{DNS, Frame, Scratch, UDP, UDP_LEN},
};

pub const ETHERNET_LEN: usize = 14;
pub const PROTOCOL_TCP: u8 = 6;
pub const PROTOCOL_UDP: u8 = 17;
pub const IPV4_CHECKSUM: usize = 10;
const IPV4: usize = UDP - Family::V4.header_len();
const IPV6: usize = UDP - Family::V6.header_len();
const DONT_FRAGMENT: u16 = 0x4000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    #[inline(always)]
    pub fn of(scratch: &Scratch) -> Self {
        if scratch.ipv6.get() { Self::V6 } else { Self::V4 }
    }

    #[inline(always)]
    pub const fn header_len(self) -> usize {
        match self {
            Self::V4 => 20,
            Self::V6 => 40,
        }
    }

    /// Where the transport header lies in a packet.
    #[inline(always)]
    pub const fn transport_offset(self) -> usize {
        ETHERNET_LEN + self.header_len()
    }

    /// Where the packet begins in `Scratch::frame`.
    #[inline(always)]
    pub const fn frame_offset(self) -> usize {
        UDP - self.transport_offset()
    }

    /// Where the source address lies in an IP header.
    #[inline(always)]
    pub const fn source_offset(self) -> usize {
        match self {
            Self::V4 => 12,
            Self::V6 => 8,
        }
    }

    #[inline(always)]
    pub const fn hop_limit_offset(self) -> usize {
        match self {
            Self::V4 => 8,
            Self::V6 => 7,
        }
    }

    #[inline(always)]
    pub const fn destination_offset(self) -> usize {
        match self {
            Self::V4 => 16,
            Self::V6 => 24,
        }
    }
}

#[inline(always)]
pub fn map_ipv4(ipv4: u32) -> Address {
    let [a, b, c, d] = ipv4.to_ne_bytes();
    Address([0, u64::from_ne_bytes([0, 0, 0xff, 0xff, a, b, c, d])])
}

#[inline(always)]
pub fn read_address(packet: &impl Packet, family: Family, at: usize) -> Option<Address> {
    match family {
        Family::V4 => packet.read_at(at).map(map_ipv4),
        Family::V6 => Some(Address([packet.read_at(at)?, packet.read_at(at + 8)?])),
    }
}

/// `port` is in network order.
#[inline(always)]
pub fn is_dns_port(port: u16, state: &State) -> bool {
    port == PORT.to_be() || port == state.backend_port.to_be()
}

#[inline(always)]
pub fn read_hop_limit(packet: &impl Packet, family: Family) -> Option<u8> {
    packet.read_at(ETHERNET_LEN + family.hop_limit_offset())
}

/// Returns the family and protocol of a packet, or `None` if it is not IP, or is an IPv4 fragment
/// or has IPv4 options.
#[inline(always)]
pub fn classify_packet(packet: &impl Packet) -> Option<(Family, u8)> {
    match u16::from_be(packet.ether_type()?) {
        0x0800 => {
            let start = u64::from_be(packet.read_at(ETHERNET_LEN)?);
            let is_bare = start >> 56 == 0x45 && start as u16 & !DONT_FRAGMENT == 0;
            is_bare.then_some((Family::V4, packet.read_at(ETHERNET_LEN + 9)?))
        }
        0x86dd => {
            let start = u64::from_be(packet.read_at(ETHERNET_LEN)?);
            (start >> 60 == 6).then_some((Family::V6, (start >> 8) as u8))
        }
        _ => None,
    }
}

/// Copies a UDP packet into the scratch space and validates its headers.
#[inline(always)]
pub fn parse_datagram(packet: &impl Packet, scratch: &mut Scratch) -> Result<(), Outcome> {
    let family = Family::of(scratch);
    let start = family.frame_offset();
    let len = packet.len().min(DNS + MAX_QUERY - start);
    let frame = &mut scratch.frame;
    if start + len < DNS + HEADER_LEN || packet.copy_to_frame(frame, start, len).is_none() {
        return Err(Outcome::PassMalformed);
    }
    let udp_len = usize::from(frame.be16(UDP + 4));
    let (hop_limit, is_valid) = if scratch.ipv6.get() {
        scratch.source = Address([frame.get(IPV6 + 8), frame.get(IPV6 + 16)]);
        scratch.destination = Address([frame.get(IPV6 + 24), frame.get(IPV6 + 32)]);
        // An address that begins with zeros is refused, because it could be mistaken for a mapped
        // IPv4 address.
        let is_valid = usize::from(frame.be16(IPV6 + 4)) == udp_len
            && frame.be16(UDP + UDP_CHECKSUM) != 0
            && scratch.source.0[0] != 0
            && scratch.destination.0[0] != 0;
        (frame.get::<u8>(IPV6 + 7), is_valid)
    } else {
        scratch.source = map_ipv4(frame.get(IPV4 + 12));
        scratch.destination = map_ipv4(frame.get(IPV4 + 16));
        let is_valid = usize::from(frame.be16(IPV4 + 2)) == UDP - IPV4 + udp_len
            && sum_ipv4_header(frame) == u16::MAX;
        (frame.get::<u8>(IPV4 + 8), is_valid)
    };
    let is_unicast = (frame.get::<u8>(start) | frame.get::<u8>(start + 6)) & 1 == 0;
    if udp_len > UDP_LEN + MAX_QUERY || !is_unicast || !packet.is_single_untagged() {
        return Err(Outcome::PassUnsupported);
    }
    // Ethernet may pad a short frame, so the packet may be longer than its datagram.
    let is_whole = udp_len >= UDP_LEN + HEADER_LEN && UDP + udp_len <= start + len;
    if !is_valid || !is_whole || frame.be16(UDP) == 0 {
        return Err(Outcome::PassMalformed);
    }
    scratch.hop_limit.set(hop_limit.into());
    scratch.message_len.set(udp_len - UDP_LEN);
    if hop_limit == AGENT_HOP_LIMIT {
        return Err(Outcome::PassFromAgent);
    }
    Ok(())
}

/// The sum of the pseudo-header for the datagram in the scratch space.
#[inline(always)]
fn sum_pseudo_header(scratch: &Scratch) -> u16 {
    let rest =
        u64::from(u16::from(PROTOCOL_UDP).to_be()) + u64::from(scratch.frame.get::<u16>(UDP + 4));
    checksum::fold(scratch.address_sum + rest)
}

/// Saves what the reply's checksums need from the query, before the reply overwrites it.
///
/// A program cannot ask whether a checksum is offloaded. A query from this machine is taken to be
/// offloaded if its checksum field holds the pseudo-header's sum, unless that is by chance also the
/// correct full checksum.
#[inline(always)]
pub fn prepare_checksums(scratch: &mut Scratch, hook: AnyHook) {
    scratch.address_sum = if scratch.ipv6.get() {
        checksum::sum_address(scratch.source) + checksum::sum_address(scratch.destination)
    } else {
        checksum::sum_word(scratch.frame.get(IPV4 + 12))
    };
    scratch.is_offloaded.set(false);
    let field = scratch.frame.get::<u16>(UDP + UDP_CHECKSUM);
    if matches!(hook, AnyHook::Pod | AnyHook::Node) && field == sum_pseudo_header(scratch) {
        let len = UDP_LEN + scratch.message_len.get();
        // `black_box` stops the compiler from turning these zeros into a call to `memset`.
        scratch.frame.set_pair(UDP + len, [black_box(0) as u64; 2]);
        let pairs = bounded_range::<{ UDP_LEN + MAX_QUERY }>(len, size_of::<WordPair>())
            .map(|at| scratch.frame.pair(UDP + at));
        let sum = pairs.map(|pair| checksum::sum_address(Address(pair))).sum::<u64>();
        scratch.is_offloaded.set(checksum::fold(sum + u64::from(field)) != u16::MAX);
    }
}

/// Addresses the reply in the scratch space to the query's sender, and writes it into the packet.
#[inline(always)]
pub fn write_reply(packet: &impl Packet, scratch: &mut Scratch) -> Option<()> {
    let frame = &mut scratch.frame;
    let udp_len = UDP_LEN + scratch.message_len.get();
    frame.set(UDP, frame.get::<u32>(UDP).rotate_left(16));
    frame.set_be16(UDP + 4, udp_len as u16);
    frame.set_be16(UDP + UDP_CHECKSUM, 0);
    frame.set(UDP + udp_len, 0u64);
    if scratch.ipv6.get() {
        swap_macs(frame, Family::V6.frame_offset());
        let start = 6 << 60 | (udp_len as u64) << 16 | u64::from(PROTOCOL_UDP) << 8;
        frame.set(IPV6, (start | u64::from(REPLY_HOP_LIMIT)).to_be());
        frame.set(IPV6 + 8, scratch.destination.0[0]);
        frame.set(IPV6 + 16, scratch.destination.0[1]);
        frame.set(IPV6 + 24, scratch.source.0[0]);
        frame.set(IPV6 + 32, scratch.source.0[1]);
    } else {
        swap_macs(frame, Family::V4.frame_offset());
        let total_len = (UDP - IPV4 + udp_len) as u64;
        let start = (0x45 << 56 | total_len << 32 | u64::from(DONT_FRAGMENT)).to_be();
        let middle = u16::from_ne_bytes([REPLY_HOP_LIMIT, PROTOCOL_UDP]);
        let sum = checksum::sum_word(start) + u64::from(middle) + scratch.address_sum;
        frame.set(IPV4, start);
        frame.set(IPV4 + 8, [middle, !checksum::fold(sum)]);
        frame.set(IPV4 + 12, frame.get::<u64>(IPV4 + 12).rotate_left(32));
    }

    let udp_len = UDP_LEN + scratch.message_len.get();
    let pseudo_header = sum_pseudo_header(scratch);
    let datagram = (!scratch.is_offloaded.get())
        .then(|| checksum::fold(checksum::sum_datagram(&mut scratch.frame, udp_len)));
    let sums = ChecksumParts { pseudo_header, datagram };
    let start = Family::of(scratch).frame_offset();
    let len = DNS + scratch.message_len.get() - start;
    packet.overwrite(&mut scratch.frame, start, len, sums)
}

#[inline(always)]
fn swap_macs(frame: &mut Frame, start: usize) {
    for at in [start, start + 2, start + 4] {
        let (to, from): (u16, u16) = (frame.get(at), frame.get(at + 6));
        frame.set(at, from);
        frame.set(at + 6, to);
    }
}

#[inline(always)]
fn sum_ipv4_header(frame: &Frame) -> u16 {
    let words = checksum::sum_word(frame.get(IPV4 + 4)) + checksum::sum_word(frame.get(IPV4 + 12));
    checksum::fold(u64::from(frame.get::<u32>(IPV4)) + words)
}
