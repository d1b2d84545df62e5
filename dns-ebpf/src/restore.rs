//! Makes whatever answers a steered query seem to come from the address that the pod asked.

use aya_ebpf::programs::TcContext;
use dns_common::{maps::Address, wire::PORT};

use crate::{
    checksum,
    headers::{self, ETHERNET_LEN, Family, IPV4_CHECKSUM, PROTOCOL_UDP},
    maps::{ATTEMPTS, FLOWS, SILENCE, STATE},
    packet::{Packet, UDP_CHECKSUM, poke},
    rewrite::{self, End},
    scratch::UDP_LEN,
    steer::{Flow, Steered},
};

const PROTOCOL_ICMP: u8 = 1;
const PROTOCOL_ICMPV6: u8 = 58;
const ICMP_UNREACHABLE: u8 = 3;
const ICMPV6_UNREACHABLE: u8 = 1;
const ICMP_LEN: usize = 8;

#[inline(always)]
pub fn restore_source(context: &TcContext) -> Option<()> {
    match headers::sniff(context)? {
        (family, PROTOCOL_UDP) => restore_reply(context, family),
        (Family::V4, PROTOCOL_ICMP) => restore_error(context, Family::V4, ICMP_UNREACHABLE),
        (Family::V6, PROTOCOL_ICMPV6) => restore_error(context, Family::V6, ICMPV6_UNREACHABLE),
        _ => None,
    }
}

#[inline(always)]
fn restore_reply(context: &TcContext, family: Family) -> Option<()> {
    let (udp, backend_port) = (family.transport(), STATE.get(0)?.backend_port);
    if context.peek::<u16>(udp)? != backend_port.to_be() {
        return None;
    }
    let flow = Flow {
        pod: address(context, family, ETHERNET_LEN + family.destination())?,
        backend: address(context, family, ETHERNET_LEN + family.source())?,
        port: context.peek::<u16>(udp + 2)?.into(),
        id: context.peek::<u16>(udp + UDP_LEN)?.into(),
    };
    let steered = find(&flow)?;
    // SAFETY: the values stay mapped while the program runs.
    unsafe {
        // glibc repeats an answered A when its AAAA times out. Let it find this backend again.
        if let Some(attempts) = ATTEMPTS.get_ptr_mut(steered.query) {
            *attempts = (*attempts).saturating_sub(1);
        }
        if let Some(since_ns) = SILENCE.get_ptr_mut(flow.backend) {
            *since_ns = 0;
        }
    }
    let (from, to) = ((flow.backend, backend_port), (steered.service, PORT));
    rewrite::endpoint(context, family, End::Source, from, to)
}

/// The pod finds the socket for an error by the query that the error quotes.
#[inline(always)]
fn restore_error(context: &TcContext, family: Family, unreachable: u8) -> Option<()> {
    let ip = family.transport() + ICMP_LEN;
    let (udp, backend_port) = (ip + family.header_len(), STATE.get(0)?.backend_port.to_be());
    if context.peek::<u8>(family.transport())? != unreachable
        || context.peek::<u16>(udp + 2)? != backend_port
    {
        return None;
    }
    let flow = Flow {
        pod: address(context, family, ip + family.source())?,
        backend: address(context, family, ip + family.destination())?,
        port: context.peek::<u16>(udp)?.into(),
        id: context.peek::<u16>(udp + UDP_LEN)?.into(),
    };
    let service = find(&flow)?.service;

    // Each change is offset in a checksum within the quotation, so that ICMP's own still holds.
    let offset =
        |at, difference| poke(context, at, checksum::adjust(context.peek(at)?, difference));
    rewrite::address(context, family, ip + family.destination(), service)?;
    offset(
        if family == Family::V4 { ip + IPV4_CHECKSUM } else { udp + UDP_CHECKSUM },
        checksum::difference(checksum::of_address(flow.backend), checksum::of_address(service)),
    )?;
    poke(context, udp + 2, PORT.to_be())?;
    offset(udp + UDP_CHECKSUM, checksum::difference(backend_port.into(), PORT.to_be().into()))
}

#[inline(always)]
fn find(flow: &Flow) -> Option<Steered> {
    // SAFETY: the value stays mapped while the program runs, and any bytes are a `Steered`.
    FLOWS.get_ptr(flow).map(|steered| unsafe { *steered })
}

#[inline(always)]
fn address(context: &TcContext, family: Family, at: usize) -> Option<Address> {
    match family {
        Family::V4 => context.peek(at).map(headers::mapped),
        Family::V6 => Some(Address([context.peek(at)?, context.peek(at + 8)?])),
    }
}
