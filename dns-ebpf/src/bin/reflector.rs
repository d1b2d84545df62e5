//! The benchmark's baseline: sends each DNS query back with the response bit set, and does nothing
//! else.
#![no_std]
#![no_main]

#[path = "../runtime.rs"]
mod runtime;

use aya_ebpf::{
    bindings::{BPF_F_INGRESS, xdp_action},
    helpers::{bpf_redirect, bpf_redirect_peer},
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};

const TCX_NEXT: i32 = -1;

/// Ethernet, IP, UDP and the start of DNS, in network order.
#[repr(C)]
struct Headers<const FIXED: usize, const ADDRESS: usize> {
    macs: [[u16; 3]; 2],
    ether_type: u16,
    ip: [u8; FIXED],
    addresses: [[u16; ADDRESS]; 2],
    ports: [u16; 2],
    udp_len: u16,
    checksum: u16,
    id: u16,
    flags: u16,
}

type V4 = Headers<12, 2>;
type V6 = Headers<8, 8>;

impl<const FIXED: usize, const ADDRESS: usize> Headers<FIXED, ADDRESS> {
    /// Turns a query into a reply in place. Swapping addresses and ports changes neither the IP
    /// checksum nor an offloaded UDP checksum, which covers only the pseudo-header.
    #[inline(always)]
    fn reflect<'a>(data: usize, end: usize) -> Option<&'a mut Self> {
        let (ether_type, protocol_at) = if ADDRESS == 2 { (0x0800u16, 9) } else { (0x86dd, 6) };
        if data + size_of::<Self>() > end {
            return None;
        }
        // SAFETY: just checked against the end of the packet, and any bytes are a `Headers`.
        let headers = unsafe { &mut *(data as *mut Self) };
        let is_udp = headers.ether_type == ether_type.to_be() && headers.ip[protocol_at] == 17;
        if !is_udp || headers.ports[1] != 53u16.to_be() {
            return None;
        }
        headers.macs.reverse();
        headers.addresses.reverse();
        headers.ports.reverse();
        headers.flags |= 0x8000u16.to_be();
        Some(headers)
    }
}

/// Redirects straight into the pod, as Reflex does. That is the cheapest return path.
#[classifier]
pub fn reflector(context: TcContext) -> i32 {
    let data = context.data();
    let end = context.data_end();
    if V4::reflect(data, end).is_none() && V6::reflect(data, end).is_none() {
        return TCX_NEXT;
    }
    // SAFETY: the context is valid while the program runs, and the helper takes plain numbers.
    unsafe { bpf_redirect_peer((*context.skb.skb).ifindex, 0) as i32 }
}

/// For the egress of a pod's own interface.
#[classifier]
pub fn reflector_inside(context: TcContext) -> i32 {
    let data = context.data();
    let end = context.data_end();
    if V4::reflect(data, end).is_none() && V6::reflect(data, end).is_none() {
        return TCX_NEXT;
    }
    // SAFETY: the context is valid while the program runs, and the helper takes plain numbers.
    unsafe { bpf_redirect((*context.skb.skb).ifindex, BPF_F_INGRESS.into()) as i32 }
}

#[xdp]
pub fn reflector_xdp(context: XdpContext) -> u32 {
    V4::reflect(context.data(), context.data_end()).map_or(xdp_action::XDP_PASS, |headers| {
        // XDP loses the note that the checksum is offloaded, so nothing would finish it. Zero means
        // no checksum in IPv4.
        headers.checksum = 0;
        xdp_action::XDP_TX
    })
}

/// An empty program, to measure the fixed cost of running any program.
#[classifier]
pub fn nothing(_: TcContext) -> i32 {
    TCX_NEXT
}

#[xdp]
pub fn nothing_xdp(_: XdpContext) -> u32 {
    xdp_action::XDP_PASS
}
