//! The `Packet` trait, which hides the differences between tc and XDP.

use core::mem::MaybeUninit;

use aya_ebpf::{
    EbpfContext,
    bindings::BPF_F_MARK_MANGLED_0,
    helpers::{
        bpf_skb_change_tail, bpf_skb_load_bytes, bpf_skb_store_bytes, bpf_xdp_adjust_head,
        bpf_xdp_adjust_tail,
    },
    programs::{TcContext, XdpContext},
};
use bytemuck::Pod;
use dns_common::limits::{MAX_QUERY, MAX_REPLY};

use crate::{
    buffer::{black_box, load, store, word_offsets},
    checksum,
    scratch::{DNS, Frame, UDP},
};

pub const UDP_CHECKSUM: usize = 6;
pub const ETHER_TYPE: usize = 12;
const MAX_RECEIVED: usize = DNS + MAX_QUERY;
const MAX_SENT: usize = DNS + MAX_REPLY;

/// The ones' complement sums that make up a UDP checksum.
pub struct ChecksumParts {
    pub pseudo_header: u16,
    /// `None` if the checksum is offloaded, since the sum is not needed then.
    pub datagram: Option<u16>,
}

pub trait Packet: EbpfContext {
    fn ifindex(&self) -> u32;

    fn len(&self) -> usize;

    /// Whether this is one frame without a VLAN tag, and not a GSO batch of datagrams.
    fn is_single_untagged(&self) -> bool;

    fn read_at<T: Pod>(&self, at: usize) -> Option<T>;

    /// In network order.
    #[inline(always)]
    fn ether_type(&self) -> Option<u16> {
        self.read_at(ETHER_TYPE)
    }

    /// Copies the first `len` bytes to `start` in `frame`.
    fn copy_to_frame(&self, frame: &mut Frame, start: usize, len: usize) -> Option<()>;

    /// Resizes the packet for `overwrite` to fill. On failure the packet is unchanged.
    fn resize(&self, len: usize) -> bool;

    /// Overwrites the packet with `len` bytes from `start` in `frame`, and sets its UDP checksum.
    fn overwrite(
        &self,
        frame: &mut Frame,
        start: usize,
        len: usize,
        sums: ChecksumParts,
    ) -> Option<()>;

    /// Only tc can steer, because an egress program has to restore the source of the reply. The
    /// context's own offsets are those of the packet as it is.
    fn as_tc(&self) -> Option<&TcContext>;
}

/// The address of `T` at `at`, if it lies within the packet's linear part.
#[inline(always)]
fn pointer_at<T>(data: usize, end: usize, at: usize) -> Option<*mut T> {
    let address = data + at;
    (black_box(address + size_of::<T>()) <= end).then_some(address as *mut T)
}

/// Overwrites part of a packet, leaving its checksums to the caller.
#[inline(always)]
pub fn write_at<T: Pod>(context: &TcContext, at: usize, value: T) -> Option<()> {
    context.store(at, &value, 0).ok()
}

impl Packet for TcContext {
    #[inline(always)]
    fn ifindex(&self) -> u32 {
        // SAFETY: the context is valid while the program runs.
        unsafe { (*self.skb.skb).ifindex }
    }

    #[inline(always)]
    fn len(&self) -> usize {
        self.skb.len() as usize
    }

    #[inline(always)]
    fn is_single_untagged(&self) -> bool {
        // SAFETY: the context is valid while the program runs.
        unsafe { (*self.skb.skb).vlan_present == 0 && (*self.skb.skb).gso_size == 0 }
    }

    #[inline(always)]
    fn read_at<T: Pod>(&self, at: usize) -> Option<T> {
        if let Some(address) = pointer_at(self.data(), self.data_end(), at) {
            // SAFETY: just checked against the end of the packet.
            return Some(unsafe { load(address) });
        }
        let mut value = MaybeUninit::<T>::uninit();
        let to = value.as_mut_ptr().cast();
        let len = size_of::<T>() as u32;
        // SAFETY: the helper fills all of `value` when it succeeds, and any bytes are a `T`.
        unsafe {
            (bpf_skb_load_bytes(self.as_ptr(), at as u32, to, len) == 0)
                .then(|| value.assume_init())
        }
    }

    #[inline(always)]
    fn copy_to_frame(&self, frame: &mut Frame, start: usize, len: usize) -> Option<()> {
        // Try a direct copy first, because a helper call costs more than the copy.
        if copy_linear_part(self.data(), self.data_end(), frame, start, len).is_some() {
            return Some(());
        }
        let to = frame.slice_mut::<UDP, MAX_RECEIVED>(start, len)?;
        let len = to.len() as u32;
        let to = to.as_mut_ptr().cast();
        // SAFETY: the pointer and length come from one slice, so the helper stays within it.
        (unsafe { bpf_skb_load_bytes(self.as_ptr(), 0, to, len) } == 0).then_some(())
    }

    #[inline(always)]
    fn resize(&self, len: usize) -> bool {
        // SAFETY: the helper takes the program's own context and numbers.
        unsafe { bpf_skb_change_tail(self.skb.skb, len as u32, 0) == 0 }
    }

    #[inline(always)]
    fn overwrite(
        &self,
        frame: &mut Frame,
        start: usize,
        len: usize,
        sums: ChecksumParts,
    ) -> Option<()> {
        // If the checksum is offloaded, the field must hold the pseudo-header's sum, and the last
        // helper leaves it alone. If not, that helper turns the sum into the complement of
        // (difference - sum), which is the whole checksum.
        frame.set(UDP + UDP_CHECKSUM, sums.pseudo_header);
        let from = frame.slice_mut::<UDP, MAX_SENT>(start, len)?;
        let len = from.len() as u32;
        let from = from.as_ptr().cast();
        // SAFETY: the pointer and length come from one slice, so the helper reads only that slice.
        if unsafe { bpf_skb_store_bytes(self.skb.skb, 0, from, len, 0) } != 0 {
            return None;
        }
        let Some(datagram) = sums.datagram else { return Some(()) };
        let difference = 2 * u64::from(sums.pseudo_header) + u64::from(datagram);
        let field = UDP + UDP_CHECKSUM - start;
        self.l4_csum_replace(field, 0, difference, BPF_F_MARK_MANGLED_0.into()).ok()
    }

    #[inline(always)]
    fn as_tc(&self) -> Option<&TcContext> {
        Some(self)
    }
}

/// Calls `visit` with each word of the packet's first `len` bytes. The last may overlap.
#[inline(always)]
fn visit_words<const MAX: usize>(
    data: usize,
    end: usize,
    len: usize,
    mut visit: impl FnMut(usize, *mut u64),
) -> Option<()> {
    let last = black_box(len.wrapping_sub(8));
    if last > MAX {
        return None;
    }
    visit(last, pointer_at(data, end, last)?);
    for at in word_offsets::<MAX>(last) {
        visit(at, pointer_at(data, end, at)?);
    }
    Some(())
}

#[inline(always)]
fn copy_linear_part(
    data: usize,
    end: usize,
    frame: &mut Frame,
    start: usize,
    len: usize,
) -> Option<()> {
    visit_words::<MAX_RECEIVED>(data, end, len, |at, word| {
        // SAFETY: `visit_words` yields only addresses within the packet.
        frame.set(start + at, unsafe { load(word) })
    })
}

impl Packet for XdpContext {
    #[inline(always)]
    fn ifindex(&self) -> u32 {
        self.ingress_ifindex() as u32
    }

    #[inline(always)]
    fn len(&self) -> usize {
        black_box(self.data_end() - self.data())
    }

    #[inline(always)]
    fn is_single_untagged(&self) -> bool {
        true
    }

    #[inline(always)]
    fn read_at<T: Pod>(&self, at: usize) -> Option<T> {
        // SAFETY: checked against the end of the packet.
        pointer_at(self.data(), self.data_end(), at).map(|address| unsafe { load(address) })
    }

    #[inline(always)]
    fn copy_to_frame(&self, frame: &mut Frame, start: usize, len: usize) -> Option<()> {
        copy_linear_part(self.data(), self.data_end(), frame, start, len)
    }

    /// Grows the tail, or else the head. A veth leaves almost no tailroom, but every driver leaves
    /// some headroom.
    #[inline(always)]
    fn resize(&self, len: usize) -> bool {
        let growth = len as i32 - self.len() as i32;
        // SAFETY: the helpers take the program's own context and a number.
        unsafe {
            bpf_xdp_adjust_tail(self.ctx, growth) == 0
                || bpf_xdp_adjust_head(self.ctx, -growth) == 0
        }
    }

    #[inline(always)]
    fn overwrite(
        &self,
        frame: &mut Frame,
        start: usize,
        len: usize,
        sums: ChecksumParts,
    ) -> Option<()> {
        let sum = checksum::fold(u64::from(sums.pseudo_header) + u64::from(sums.datagram?));
        // Zero would mean that there is no checksum.
        frame.set(UDP + UDP_CHECKSUM, if sum == u16::MAX { sum } else { !sum });
        // SAFETY: `visit_words` yields only addresses within the packet.
        visit_words::<MAX_SENT>(self.data(), self.data_end(), len, |at, word| unsafe {
            store(word, frame.get(start + at))
        })
    }

    #[inline(always)]
    fn as_tc(&self) -> Option<&TcContext> {
        None
    }
}
