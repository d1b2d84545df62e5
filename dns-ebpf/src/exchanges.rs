//! Records what crosses a pod's interface of the queries that the agent sends under its address.
//!
//! Whatever a socket inside a pod receives, the pod may have made. So the agent believes a reply
//! only if these very bytes were seen to come in from outside.

use aya_ebpf::{EbpfContext, helpers::bpf_skb_load_bytes, programs::TcContext};
use dns_common::{
    limits::MAX_REPLY,
    maps::{AGENT_HOP_LIMIT, Exchange, ExchangeKey, OVER_TCP},
};

use crate::{
    buffer::black_box,
    headers::{self, ETHERNET_LEN, Family, PROTOCOL_TCP, PROTOCOL_UDP},
    maps::{EXCHANGES, STATE},
    packet::Packet,
    scratch::UDP_LEN,
};

/// Where a packet's DNS message begins. Over TCP, only one that begins its segment is seen.
#[inline(always)]
fn message_offset(packet: &impl Packet, family: Family, protocol: u8) -> Option<usize> {
    const DATA_OFFSET: usize = 12;
    let at = family.transport_offset();
    if protocol == PROTOCOL_UDP {
        return Some(at + UDP_LEN);
    }
    Some(at + usize::from(packet.read_at::<u8>(at + DATA_OFFSET)? >> 4) * 4 + size_of::<u16>())
}

/// `port` is the one at the pod's address.
#[inline(never)]
fn find(packet: &impl Packet, family: Family, protocol: u8, link: u32, port: u16) -> *mut Exchange {
    let link = if protocol == PROTOCOL_UDP { link } else { link | OVER_TCP };
    let id = message_offset(packet, family, protocol).and_then(|at| packet.read_at(at));
    id.and_then(|id| EXCHANGES.get_ptr_mut(ExchangeKey { link, port, id })).unwrap_or_default()
}

/// Returns `None` unless the query is the agent's.
#[inline(always)]
pub fn note_query(
    packet: &impl Packet,
    (family, protocol): (Family, u8),
    link: u32,
    port: u16,
) -> Option<()> {
    if headers::read_hop_limit(packet, family)? != AGENT_HOP_LIMIT {
        return None;
    }
    // SAFETY: the value stays mapped while the program runs.
    unsafe { find(packet, family, protocol, link, port).as_mut()?.has_left = 1 };
    Some(())
}

/// A pod can address a reply to itself, and have the node route it back in.
#[inline(always)]
pub fn note_reply_from_pod(
    packet: &impl Packet,
    (family, protocol): (Family, u8),
    link: u32,
    port: u16,
) {
    // SAFETY: the value stays mapped while the program runs.
    if let Some(exchange) = unsafe { find(packet, family, protocol, link, port).as_mut() } {
        exchange.is_forged = 1;
    }
}

/// Copies a reply that is on its way into the pod, if the agent waits for it at this place.
#[inline(always)]
pub fn note_reply(context: &TcContext, link: u32, is_at_node: bool) -> Option<()> {
    let (family, protocol @ (PROTOCOL_UDP | PROTOCOL_TCP)) = headers::classify_packet(context)?
    else {
        return None;
    };
    let [from, to, udp_len] = context.read_at::<[u16; 3]>(family.transport_offset())?;
    if !headers::is_dns_port(from, STATE.get(0)?) {
        return None;
    }
    let exchange = Some(find(context, family, protocol, link, to)).filter(|it| !it.is_null())?;
    let source = headers::read_address(context, family, ETHERNET_LEN + family.source_offset())?;
    let at = message_offset(context, family, protocol)?;
    let len = match protocol {
        PROTOCOL_UDP => usize::from(u16::from_be(udp_len)).wrapping_sub(UDP_LEN),
        _ => u16::from_be(context.read_at(at - size_of::<u16>())?).into(),
    };
    let last = black_box(len.wrapping_sub(1));
    // SAFETY: the value stays mapped while the program runs, and `reply` has room for `last + 1`.
    unsafe {
        let is_awaited = (*exchange).reply_len == 0 && (*exchange).is_at_node == is_at_node.into();
        if !is_awaited || last >= MAX_REPLY {
            return None;
        }
        let (at, len) = (at as u32, (last + 1) as u32);
        let reply = (&raw mut (*exchange).reply).cast();
        (bpf_skb_load_bytes(context.as_ptr(), at, reply, len) == 0).then(|| {
            (*exchange).source = source;
            (*exchange).reply_len = len;
        })
    }
}
