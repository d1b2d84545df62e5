//! Changes fields of a UDP packet in flight, keeping its checksums right.

use aya_ebpf::{
    bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR},
    programs::TcContext,
};
use dns_common::maps::Address;

use crate::{
    checksum,
    headers::{ETHERNET_LEN, Family, IPV4_CHECKSUM},
    packet::{UDP_CHECKSUM, poke},
};

pub enum End {
    Source,
    Destination,
}

#[inline(always)]
pub fn endpoint(
    context: &TcContext,
    family: Family,
    end: End,
    (old, old_port): (Address, u16),
    (new, new_port): (Address, u16),
) -> Option<()> {
    let (address_at, port_at) = match end {
        End::Source => (family.source(), 0),
        End::Destination => (family.destination(), 2),
    };
    address(context, family, ETHERNET_LEN + address_at, new)?;
    let difference = checksum::difference(checksum::of_address(old), checksum::of_address(new));
    if family == Family::V4 {
        context.l3_csum_replace(ETHERNET_LEN + IPV4_CHECKSUM, 0, difference, 0).ok()?;
    }
    adjust_udp_checksum(context, family, difference, BPF_F_PSEUDO_HDR)?;
    field(context, family, family.transport() + port_at, old_port, new_port)
}

/// Overwrites an address, leaving the checksums to the caller.
#[inline(always)]
pub fn address(context: &TcContext, family: Family, at: usize, new: Address) -> Option<()> {
    match family {
        Family::V4 => poke(context, at, bytemuck::cast::<_, [u32; 4]>(new)[3]),
        Family::V6 => poke(context, at, new),
    }
}

/// Changes two bytes of the datagram.
#[inline(always)]
pub fn field(context: &TcContext, family: Family, at: usize, old: u16, new: u16) -> Option<()> {
    poke(context, at, new.to_be())?;
    // At an odd offset the two bytes count in each other's column.
    let summed = |value: u16| u64::from(value.to_be().rotate_left(8 * (at as u32 & 1)));
    adjust_udp_checksum(context, family, checksum::difference(summed(old), summed(new)), 0)
}

#[inline(always)]
fn adjust_udp_checksum(context: &TcContext, family: Family, by: u64, flags: u32) -> Option<()> {
    let flags = (flags | BPF_F_MARK_MANGLED_0).into();
    context.l4_csum_replace(family.transport() + UDP_CHECKSUM, 0, by, flags).ok()
}
