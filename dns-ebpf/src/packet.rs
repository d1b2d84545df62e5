//! All that differs between tc and XDP.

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
    buffer::{load, opaque, store, word_offsets},
    checksum,
    scratch::{DNS, Frame, UDP},
};

pub const UDP_CHECKSUM: usize = 6;
const MAX_RECEIVED: usize = DNS + MAX_QUERY;
const MAX_SENT: usize = DNS + MAX_REPLY;

/// The ones' complement sums that make up a UDP checksum.
pub struct Sums {
    pub pseudo_header: u16,
    /// Not taken if the checksum is known to be offloaded.
    pub datagram: Option<u16>,
}

pub trait Packet: EbpfContext {
    fn ifindex(&self) -> u32;

    fn len(&self) -> usize;

    /// Whether this is one untagged frame, and not a bundle of datagrams.
    fn is_plain(&self) -> bool;

    fn peek<T: Pod>(&self, at: usize) -> Option<T>;

    /// Copies the first `len` bytes to `start` in `frame`.
    fn receive(&self, frame: &mut Frame, start: usize, len: usize) -> Option<()>;

    /// Gives the packet a length, for `replace` to fill. If that fails, the packet is as it was.
    fn resize(&self, len: usize) -> bool;

    /// Overwrites the packet with `len` bytes from `start` in `frame`, and sets its UDP checksum.
    fn replace(&self, frame: &mut Frame, start: usize, len: usize, sums: Sums) -> Option<()>;

    /// Only tc can steer: the reply has to be caught on its way back.
    fn as_tc(&self) -> Option<&TcContext>;
}

/// The address of `T` at `at`, if it lies within the packet's linear part.
#[inline(always)]
fn within<T>(data: usize, end: usize, at: usize) -> Option<*mut T> {
    let address = data + at;
    (opaque(address + size_of::<T>()) <= end).then_some(address as *mut T)
}

/// Overwrites part of a packet, leaving its checksums to the caller.
#[inline(always)]
pub fn poke<T: Pod>(context: &TcContext, at: usize, value: T) -> Option<()> {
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
    fn is_plain(&self) -> bool {
        // SAFETY: the context is valid while the program runs.
        unsafe { (*self.skb.skb).vlan_present == 0 && (*self.skb.skb).gso_size == 0 }
    }

    #[inline(always)]
    fn peek<T: Pod>(&self, at: usize) -> Option<T> {
        if let Some(address) = within(self.data(), self.data_end(), at) {
            // SAFETY: just checked against the end of the packet.
            return Some(unsafe { load(address) });
        }
        let mut value = MaybeUninit::<T>::uninit();
        let (to, len) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
        // SAFETY: the helper fills all of `value` when it succeeds, and any bytes are a `T`.
        unsafe {
            (bpf_skb_load_bytes(self.as_ptr(), at as u32, to, len) == 0)
                .then(|| value.assume_init())
        }
    }

    #[inline(always)]
    fn receive(&self, frame: &mut Frame, start: usize, len: usize) -> Option<()> {
        // A call costs more than the copy.
        if receive_linear(self.data(), self.data_end(), frame, start, len).is_some() {
            return Some(());
        }
        let to = frame.span::<UDP, MAX_RECEIVED>(start, len)?;
        let (len, to) = (to.len() as u32, to.as_mut_ptr().cast());
        // SAFETY: pointer and length come from one slice.
        (unsafe { bpf_skb_load_bytes(self.as_ptr(), 0, to, len) } == 0).then_some(())
    }

    #[inline(always)]
    fn resize(&self, len: usize) -> bool {
        // SAFETY: the helper takes the program's own context and numbers.
        unsafe { bpf_skb_change_tail(self.skb.skb, len as u32, 0) == 0 }
    }

    #[inline(always)]
    fn replace(&self, frame: &mut Frame, start: usize, len: usize, sums: Sums) -> Option<()> {
        // If the checksum is offloaded, the field must hold the pseudo-header's sum, and the last
        // helper leaves it alone. If not, that helper turns the sum into the complement of
        // (difference - sum), which is the whole checksum.
        frame.set(UDP + UDP_CHECKSUM, sums.pseudo_header);
        let from = frame.span::<UDP, MAX_SENT>(start, len)?;
        let (len, from) = (from.len() as u32, from.as_ptr().cast());
        // SAFETY: pointer and length come from one slice. Once resized, the packet is writable.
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
fn each_word<const MAX: usize>(
    data: usize,
    end: usize,
    len: usize,
    mut visit: impl FnMut(usize, *mut u64),
) -> Option<()> {
    let last = opaque(len.wrapping_sub(8));
    if last > MAX {
        return None;
    }
    visit(last, within(data, end, last)?);
    for at in word_offsets::<MAX>(last) {
        visit(at, within(data, end, at)?);
    }
    Some(())
}

#[inline(always)]
fn receive_linear(
    data: usize,
    end: usize,
    frame: &mut Frame,
    start: usize,
    len: usize,
) -> Option<()> {
    each_word::<MAX_RECEIVED>(data, end, len, |at, word| {
        // SAFETY: `each_word` yields only addresses within the packet.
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
        opaque(self.data_end() - self.data())
    }

    #[inline(always)]
    fn is_plain(&self) -> bool {
        true
    }

    #[inline(always)]
    fn peek<T: Pod>(&self, at: usize) -> Option<T> {
        // SAFETY: checked against the end of the packet.
        within(self.data(), self.data_end(), at).map(|address| unsafe { load(address) })
    }

    #[inline(always)]
    fn receive(&self, frame: &mut Frame, start: usize, len: usize) -> Option<()> {
        receive_linear(self.data(), self.data_end(), frame, start, len)
    }

    /// A veth leaves next to no room behind a packet, but every driver leaves some in front.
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
    fn replace(&self, frame: &mut Frame, start: usize, len: usize, sums: Sums) -> Option<()> {
        let sum = checksum::fold(u64::from(sums.pseudo_header) + u64::from(sums.datagram?));
        // Zero would mean that there is no checksum.
        frame.set(UDP + UDP_CHECKSUM, if sum == u16::MAX { sum } else { !sum });
        // SAFETY: `each_word` yields only addresses within the packet.
        each_word::<MAX_SENT>(self.data(), self.data_end(), len, |at, word| unsafe {
            store(word, frame.get(start + at))
        })
    }

    #[inline(always)]
    fn as_tc(&self) -> Option<&TcContext> {
        None
    }
}
