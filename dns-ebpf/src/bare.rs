//! A packet on a device with no link header, such as a tunnel, shown as if it had Ethernet's.

use core::ffi::c_void;

use aya_ebpf::{EbpfContext, programs::TcContext};
use bytemuck::Pod;

use crate::{
    buffer::black_box,
    headers::ETHERNET_LEN,
    packet::{ChecksumParts, ETHER_TYPE, Packet},
    scratch::Frame,
};

pub struct BarePacket(pub TcContext);

impl BarePacket {
    /// Writes the header that the packet lacks at `start`. Its addresses are zero.
    #[inline(always)]
    pub fn write_link_header(context: &TcContext, frame: &mut Frame, start: usize) {
        // `black_box` stops the compiler from turning these zeros into a call to `memset`.
        frame.set(start, black_box(0) as u64);
        frame.set(start + 8, 0u32);
        frame.set(start + ETHER_TYPE, context.skb.protocol() as u16);
    }
}

impl EbpfContext for BarePacket {
    #[inline(always)]
    fn as_ptr(&self) -> *mut c_void {
        self.0.as_ptr()
    }
}

impl Packet for BarePacket {
    #[inline(always)]
    fn ifindex(&self) -> u32 {
        self.0.ifindex()
    }

    #[inline(always)]
    fn len(&self) -> usize {
        Packet::len(&self.0) + ETHERNET_LEN
    }

    #[inline(always)]
    fn is_single_untagged(&self) -> bool {
        self.0.is_single_untagged()
    }

    #[inline(always)]
    fn read_at<T: Pod>(&self, at: usize) -> Option<T> {
        self.0.read_at(at - ETHERNET_LEN)
    }

    #[inline(always)]
    fn ether_type(&self) -> Option<u16> {
        Some(self.0.skb.protocol() as u16)
    }

    #[inline(always)]
    fn copy_to_frame(&self, frame: &mut Frame, start: usize, len: usize) -> Option<()> {
        Self::write_link_header(&self.0, frame, start);
        self.0.copy_to_frame(frame, start + ETHERNET_LEN, len - ETHERNET_LEN)
    }

    #[inline(always)]
    fn resize(&self, len: usize) -> bool {
        self.0.resize(len - ETHERNET_LEN)
    }

    #[inline(always)]
    fn overwrite(
        &self,
        frame: &mut Frame,
        start: usize,
        len: usize,
        sums: ChecksumParts,
    ) -> Option<()> {
        self.0.overwrite(frame, start + ETHERNET_LEN, len - ETHERNET_LEN, sums)
    }

    #[inline(always)]
    fn as_tc(&self) -> Option<&TcContext> {
        Some(&self.0)
    }
}
