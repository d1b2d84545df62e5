//! The benchmark's floor: sends each DNS query back with the response bit set, and no more.
#![no_std]
#![no_main]

#[path = "../runtime.rs"]
mod runtime;

use aya_ebpf::{
    bindings::xdp_action,
    helpers::bpf_redirect_peer,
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
    /// Swapping keeps the IP checksum, and the offloaded UDP one covers only the pseudo-header.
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

/// It takes the same way back as Reflex does, which is the cheapest.
#[classifier]
pub fn reflector(context: TcContext) -> i32 {
    let (data, end) = (context.data(), context.data_end());
    if V4::reflect(data, end).is_none() && V6::reflect(data, end).is_none() {
        return TCX_NEXT;
    }
    // SAFETY: the context is valid while the program runs, and the helper takes plain numbers.
    unsafe { bpf_redirect_peer((*context.skb.skb).ifindex, 0) as i32 }
}

#[xdp]
pub fn reflector_xdp(context: XdpContext) -> u32 {
    V4::reflect(context.data(), context.data_end()).map_or(xdp_action::XDP_PASS, |headers| {
        // XDP forgets that the checksum was left to be finished. IPv4 may do without one.
        headers.checksum = 0;
        xdp_action::XDP_TX
    })
}

/// What it costs to run a program at all.
#[classifier]
pub fn nothing(_: TcContext) -> i32 {
    TCX_NEXT
}

#[xdp]
pub fn nothing_xdp(_: XdpContext) -> u32 {
    xdp_action::XDP_PASS
}
