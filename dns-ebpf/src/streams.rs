//! Punts the segments of TCP connections that end in the agent.
//!
//! The agent records a connection when it accepts the SYN. Segments of any other connection pass, so
//! one that began elsewhere is never touched.

use aya_ebpf::{helpers::bpf_skb_load_bytes, programs::TcContext};
use dns_common::{
    limits::{MAX_SEGMENT, PUNT_BURST},
    maps::{AGENT_HOP_LIMIT, NO_LINK_HEADER, PUNT_HEADER_LEN, State, StreamKey},
    verdict::{AnyHook, Outcome, Tally},
};

use crate::{
    admission,
    bare::BarePacket,
    clock,
    headers::{self, ETHERNET_LEN, Family},
    maps::{self, PUNTS, SCRATCH, STREAMS},
    packet::Packet,
    punt,
    scratch::{Scratch, UDP},
    sentinel,
};

const FLAGS: usize = 13;
const SYN: u8 = 0x02;
const FIN_SYN_RST_ACK: u8 = 0x17;
/// A segment counts as one more punt for each such part, so that large ones cannot fill the ring.
const BYTES_PER_PUNT: usize = 128;
/// A SYN can take the ordinary path and a later segment cannot, so SYNs are refused room first.
const SYN_BURST: u64 = PUNT_BURST / 4;
const SEGMENT_BURST: u64 = 2 * PUNT_BURST;
/// Once the lease has been over for this long, segments pass, and a backend resets their connection.
const PATIENCE_NS: u64 = 400_000_000;

/// Returns whether the segment has been taken.
#[inline(never)]
pub fn take_segment(
    packet: &impl Packet,
    hook: AnyHook,
    family: Family,
    link: u32,
    state: &State,
) -> bool {
    take(packet, hook, family, link, state).is_some()
}

#[inline(always)]
fn take(
    packet: &impl Packet,
    hook: AnyHook,
    family: Family,
    link: u32,
    state: &State,
) -> Option<()> {
    let tcp = family.transport_offset();
    let key = StreamKey {
        client: headers::read_address(packet, family, ETHERNET_LEN + family.source_offset())?,
        server: headers::read_address(packet, family, ETHERNET_LEN + family.destination_offset())?,
        link,
        ports: packet.read_at(tcp)?,
    };
    let is_syn = packet.read_at::<u8>(tcp + FLAGS)? & FIN_SYN_RST_ACK == SYN;
    let is_recorded = STREAMS.get_ptr(key).is_some();
    if !is_syn && !is_recorded {
        return None;
    }
    // SAFETY: the value is this CPU's own, and these hooks do not interrupt one another.
    let scratch = unsafe { &mut *SCRATCH.get_ptr_mut(0)? };
    scratch.ipv6.set(family == Family::V6);
    scratch.link.set(link);
    clock::update(scratch);
    if is_syn {
        scratch.source = key.client;
        scratch.destination = key.server;
        scratch.frame.set(UDP, key.ports);
        if take_syn(packet, hook, scratch, state).is_some() {
            return Some(());
        }
    } else if (state.lease_ns == 0 || scratch.now_ns < state.lease_ns + PATIENCE_NS)
        && !sentinel::is_agent_gone(packet, scratch, state)
    {
        // A stopping agent has ended its lease, and still finishes its connections. A segment that
        // finds no room is lost, and the client sends it again.
        punt_segment(packet.as_tc()?, scratch, SEGMENT_BURST);
        return Some(());
    }
    if is_recorded {
        let _ = STREAMS.remove(key);
    }
    None
}

/// The agent decides whether the client may use TCP, and hands the SYN back if not.
#[inline(always)]
fn take_syn(
    packet: &impl Packet,
    hook: AnyHook,
    scratch: &mut Scratch,
    state: &State,
) -> Option<()> {
    let hop_limit = headers::read_hop_limit(packet, Family::of(scratch))?;
    // An address that begins with zeros could be mistaken for a mapped IPv4 address.
    let is_ambiguous =
        scratch.ipv6.get() && (scratch.source.0[0] == 0 || scratch.destination.0[0] == 0);
    if hop_limit == AGENT_HOP_LIMIT || is_ambiguous {
        return None;
    }
    scratch.hop_limit.set(hop_limit.into());
    let admitted = admission::admit_query(packet, hook, scratch, state);
    if matches!(admitted, Err(Outcome::PassNotServed | Outcome::PassFromAgent))
        || scratch.passes_misses.get()
        || scratch.may_be_direct.get()
    {
        return None;
    }
    let is_taken = admitted.is_ok()
        && state.only_observes == 0
        && scratch.now_ns < state.lease_ns
        && packet.is_single_untagged()
        && !sentinel::is_agent_gone(packet, scratch, state)
        && punt_segment(packet.as_tc()?, scratch, SYN_BURST).is_some();
    if !is_taken {
        maps::increment_counter(Tally::PassedSyn.index());
    }
    is_taken.then_some(())
}

#[inline(always)]
fn punt_segment(context: &TcContext, scratch: &mut Scratch, burst: u64) -> Option<()> {
    const START: usize = PUNT_HEADER_LEN + ETHERNET_LEN;
    let link = scratch.link.get();
    let len = Packet::len(context);
    punt::charge(scratch, 1 + (len / BYTES_PER_PUNT) as u64, burst).ok()?;
    scratch.data.set(0, link);
    BarePacket::write_link_header(context, &mut scratch.data, PUNT_HEADER_LEN);
    let start = if link & NO_LINK_HEADER == 0 { PUNT_HEADER_LEN } else { START };
    let to = scratch.data.slice_mut::<START, { MAX_SEGMENT - ETHERNET_LEN }>(start, len)?;
    let (size, to) = (to.len() as u32, to.as_mut_ptr().cast());
    // SAFETY: the pointer and length come from one slice, so the helper stays within it.
    if unsafe { bpf_skb_load_bytes(context.skb.skb.cast(), 0, to, size) } != 0 {
        return None;
    }
    let item = scratch.data.slice_mut::<0, { PUNT_HEADER_LEN + MAX_SEGMENT }>(0, start + len)?;
    PUNTS.output_untyped::<[u8]>(item, 0).ok()
}
