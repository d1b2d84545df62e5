//! Reports queries, and the replies to those that pass, to the agent while tracing is on.

use aya_ebpf::{
    EbpfContext,
    helpers::{bpf_ktime_get_ns, bpf_skb_load_bytes},
    programs::TcContext,
};
use dns_common::{
    maps::{
        Address, NO_LINK_HEADER, SERVED_BACKEND, SERVED_BY_CACHE, SERVED_SERVICE, State,
        TRACED_BYTES, TRACED_INSIDE, TRACED_REPLY, TRACED_TCP, TraceHeader, Traced, TracedFlow,
    },
    verdict::{AnyHook, Outcome, Tally, Verdict},
};

use crate::{
    headers::{self, ETHERNET_LEN, Family, PROTOCOL_TCP, PROTOCOL_UDP},
    maps::{self, SCRATCH, SERVED, STATE, TRACES},
    packet::Packet,
    scratch::{DNS, Scratch, UDP, UDP_LEN},
};

/// The frame's headers are no longer needed, so the trace's overwrite them, and the message is not
/// copied twice.
const FLOW: usize = DNS - size_of::<TracedFlow>();
const START: usize = FLOW - size_of::<TraceHeader>();
const PROTOCOL_FRAGMENT: u8 = 44;

#[inline(always)]
fn now_ns() -> u64 {
    // SAFETY: the helper has no arguments and no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn is_on() -> bool {
    STATE.get(0).is_some_and(|state| state.traces != 0)
}

#[inline(always)]
pub fn start_trace(scratch: &mut Scratch, state: &State) {
    if state.traces != 0 {
        scratch.traced_at_ns = now_ns();
        scratch.message_len.set(0);
    }
}

/// Traces the query in the scratch space.
#[inline(always)]
pub fn finish_trace(packet: &impl Packet, scratch: &mut Scratch, hook: AnyHook, outcome: Outcome) {
    let at_ns = scratch.traced_at_ns;
    if at_ns == 0 {
        return;
    }
    scratch.traced_at_ns = 0;
    // The agent traces a punt itself. What other hosts send to some other server is their business.
    let is_at_nic = matches!(hook, AnyHook::NicXdp | AnyHook::NicTc);
    let is_foreign =
        is_at_nic && matches!(outcome, Outcome::PassNotServed | Outcome::PassFromAgent);
    if outcome.verdict() == Verdict::Punt || is_foreign {
        return;
    }
    let (link, len) = (scratch.link.get(), scratch.message_len.get());
    if len == 0 {
        // It was too long or too odd for the scratch space.
        if let Some(context) = packet.as_tc().filter(|_| !is_at_nic) {
            trace_packet(context, link, hook, outcome, 0);
        }
        return;
    }
    let ports = scratch.frame.get::<u32>(UDP);
    let ports = if outcome.verdict() == Verdict::Answer { ports.rotate_left(16) } else { ports };
    let flow = TracedFlow { ports: bytemuck::cast(ports), len: len as u16, kind: 0 };
    scratch.frame.set(FLOW, flow);
    write_header(scratch, hook, outcome, at_ns, (now_ns() - at_ns) as u32);
    output(scratch, len);
}

/// Traces a TCP segment that is on its way to a server.
#[inline(always)]
pub fn trace_segment(context: &TcContext, link: u32, hook: AnyHook) {
    trace_packet(context, link, hook, Outcome::PassUnsupported, 0);
}

/// Traces the packet if it is a reply, and tracing is on. The agent pairs it with its query.
#[inline(always)]
pub fn trace_reply(context: &TcContext, link: u32, hook: AnyHook) {
    if is_on() {
        trace_packet(context, link, hook, Outcome::PassUnsupported, TRACED_REPLY);
    }
}

/// As `trace_reply`, for the hook inside a pod.
#[inline(always)]
pub fn trace_reply_inside(context: &TcContext, link: u32) {
    if is_on() {
        trace_packet(
            context,
            link,
            AnyHook::Pod,
            Outcome::PassUnsupported,
            TRACED_REPLY | TRACED_INSIDE,
        );
    }
}

/// Copies from the packet itself. This is a function of its own, to spare its callers' stacks.
#[inline(never)]
fn trace_packet(context: &TcContext, link: u32, hook: AnyHook, outcome: Outcome, kind: u16) {
    let is_reply = kind & TRACED_REPLY != 0;
    let ip = if link & NO_LINK_HEADER == 0 { ETHERNET_LEN } else { 0 };
    let Some((family, protocol, transport)) = find_transport(context, ip) else { return };
    let Some(ports) = context.read_at::<u32>(transport) else { return };
    let ports: [u16; 2] = bytemuck::cast(if is_reply { ports.rotate_left(16) } else { ports });
    if !STATE.get(0).is_some_and(|state| headers::is_dns_port(ports[1], state)) {
        return;
    }
    let Some((payload, len)) = find_payload(context, protocol, transport) else { return };
    let Some(scratch) = SCRATCH.get_ptr_mut(0) else { return };
    // SAFETY: the value is this CPU's own, and a caller that has used it has finished with it.
    let scratch = unsafe { &mut *scratch };
    let kind = if protocol == PROTOCOL_TCP { kind | TRACED_TCP } else { kind };
    scratch.frame.set(FLOW, TracedFlow { ports, len: len as u16, kind });
    scratch.link.set(link);
    let (from, to) = (ip + family.source_offset(), ip + family.destination_offset());
    let (client, server) = if is_reply { (to, from) } else { (from, to) };
    let Some(client) = headers::read_address(context, family, client) else { return };
    scratch.source = client;
    let Some(server) = headers::read_address(context, family, server) else { return };
    scratch.destination = server;
    if hook == AnyHook::NicTc && !is_served(&scratch.destination) {
        return;
    }
    write_header(scratch, hook, outcome, now_ns(), 0);
    let len = len.min(Packet::len(context).wrapping_sub(payload)).min(TRACED_BYTES);
    let Some(to) = scratch.frame.slice_mut::<DNS, TRACED_BYTES>(DNS, len) else { return };
    let (size, to) = (to.len() as u32, to.as_mut_ptr().cast());
    // SAFETY: the pointer and length come from one slice, so the helper stays within it.
    if unsafe { bpf_skb_load_bytes(context.as_ptr(), payload as u32, to, size) } == 0 {
        output(scratch, len);
    }
}

/// The family, the protocol and the offset of the UDP or TCP header. A first fragment has them too.
#[inline(always)]
fn find_transport(context: &TcContext, ip: usize) -> Option<(Family, u8, usize)> {
    let start = u64::from_be(context.read_at(ip)?);
    let (family, protocol, at) = match u16::from_be(context.skb.protocol() as u16) {
        0x0800 if start >> 56 == 0x45 && start & 0x1fff == 0 => {
            (Family::V4, context.read_at(ip + 9)?, ip + Family::V4.header_len())
        }
        0x86dd if (start >> 8) as u8 == PROTOCOL_FRAGMENT => {
            let at = ip + Family::V6.header_len();
            let fragment =
                Some(u32::from_be(context.read_at(at)?)).filter(|it| it & 0xfff8 == 0)?;
            (Family::V6, (fragment >> 24) as u8, at + 8)
        }
        0x86dd => (Family::V6, (start >> 8) as u8, ip + Family::V6.header_len()),
        _ => return None,
    };
    matches!(protocol, PROTOCOL_UDP | PROTOCOL_TCP).then_some((family, protocol, at))
}

/// Its offset and its length. `None` for a segment without one.
#[inline(always)]
fn find_payload(context: &TcContext, protocol: u8, transport: usize) -> Option<(usize, usize)> {
    const DATA_OFFSET: usize = 12;
    if protocol == PROTOCOL_UDP {
        let len = usize::from(u16::from_be(context.read_at(transport + 4)?));
        return Some((transport + UDP_LEN, len.checked_sub(UDP_LEN)?));
    }
    let at = transport + usize::from(context.read_at::<u8>(transport + DATA_OFFSET)? >> 4) * 4;
    Some((at, Packet::len(context).checked_sub(at).filter(|&len| len > 0)?))
}

#[inline(always)]
fn is_served(address: &Address) -> bool {
    const BITS: u8 = SERVED_SERVICE | SERVED_BACKEND | SERVED_BY_CACHE;
    // SAFETY: the value stays mapped while the program runs.
    SERVED.get_ptr(address).is_some_and(|kind| unsafe { *kind } & BITS != 0)
}

#[inline(always)]
fn write_header(scratch: &mut Scratch, hook: AnyHook, outcome: Outcome, at_ns: u64, took_ns: u32) {
    let traced = Traced {
        source: scratch.source,
        at_ns,
        took_ns,
        ifindex: scratch.link.get(),
        hook: hook as u32,
        outcome: outcome as u32,
    };
    let header = TraceHeader { destination: scratch.destination, traced };
    for (at, word) in bytemuck::cast::<_, [u64; 7]>(header).into_iter().enumerate() {
        scratch.frame.set(START + 8 * at, word);
    }
}

#[inline(always)]
fn output(scratch: &mut Scratch, payload_len: usize) {
    let len = DNS - START + payload_len.min(TRACED_BYTES);
    let item = scratch.frame.slice_mut::<UDP, { DNS + TRACED_BYTES }>(START, len);
    if item.is_none_or(|item| TRACES.output_untyped::<[u8]>(item, 0).is_err()) {
        maps::increment_counter(Tally::Untraced.index());
    }
}
