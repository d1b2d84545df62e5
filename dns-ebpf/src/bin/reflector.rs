//! The benchmark's floor: sends each IPv4 DNS query back with the response bit set, and no more.
#![no_std]
#![no_main]

#[path = "../runtime.rs"]
mod runtime;

use aya_ebpf::{helpers::bpf_redirect, macros::classifier, programs::TcContext};

const TCX_NEXT: i32 = -1;

/// Ethernet, IPv4, UDP and the start of DNS, in network order.
#[repr(C)]
struct Headers {
    macs: [[u16; 3]; 2],
    ether_type: u16,
    ip: [u8; 12],
    addresses: [[u16; 2]; 2],
    ports: [u16; 2],
    udp_len_and_checksum: [u16; 2],
    id: u16,
    flags: u16,
}

#[classifier]
pub fn reflector(context: TcContext) -> i32 {
    if context.data() + size_of::<Headers>() > context.data_end() {
        return TCX_NEXT;
    }
    // SAFETY: just checked against the end of the packet, and any bytes are a `Headers`.
    let headers = unsafe { &mut *(context.data() as *mut Headers) };
    let is_udp = headers.ether_type == 0x0800u16.to_be() && headers.ip[9] == 17;
    if !is_udp || headers.ports[1] != 53u16.to_be() {
        return TCX_NEXT;
    }
    // Swapping keeps the IP checksum, and the offloaded UDP one covers only the pseudo-header.
    headers.macs.reverse();
    headers.addresses.reverse();
    headers.ports.reverse();
    headers.flags |= 0x8000u16.to_be();
    // SAFETY: the context is valid while the program runs, and the helper takes plain numbers.
    unsafe { bpf_redirect((*context.skb.skb).ifindex, 0) as i32 }
}
