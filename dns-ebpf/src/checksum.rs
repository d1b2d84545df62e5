//! Ones' complement sums (RFC 1071). They are taken over native words, and so come out in the byte
//! order in which they are stored.

use aya_ebpf::helpers::bpf_csum_diff;
use dns_common::{limits::MAX_REPLY, maps::Address};

use crate::scratch::{Frame, UDP, UDP_LEN};

/// The most that the helper sums in one call before Linux 6.13.
const PART: usize = 512;
const PARTS: usize = (UDP_LEN + MAX_REPLY).div_ceil(PART);

/// Sums the UDP datagram in `frame`. It must be followed by zeros, because the length is rounded up
/// to four bytes.
#[inline(always)]
pub fn sum_datagram(frame: &mut Frame, len: usize) -> u64 {
    let len = len.next_multiple_of(4);
    let mut sum = 0;
    for done in (0..PARTS).map(|part| part * PART) {
        let rest = len.saturating_sub(done).min(PART);
        let Some(part) = frame.slice_mut::<{ UDP + (PARTS - 1) * PART }, PART>(UDP + done, rest)
        else {
            break;
        };
        let len = part.len() as u32;
        let part = part.as_mut_ptr().cast();
        // SAFETY: the pointer and length come from one slice, so the helper stays within it.
        sum = unsafe { bpf_csum_diff(core::ptr::null_mut(), 0, part, len, sum) } as u32;
    }
    sum.into()
}

/// Sums the two halves of a word, leaving room for carries.
#[inline(always)]
pub fn sum_word(word: u64) -> u64 {
    (word >> 32) + (word & 0xffff_ffff)
}

/// Sums an address. The `ffff` in a mapped IPv4 address equals zero in ones' complement.
#[inline(always)]
pub fn sum_address(address: Address) -> u64 {
    sum_word(address.0[0]) + sum_word(address.0[1])
}

#[inline(always)]
pub fn fold(sum: u64) -> u16 {
    let sum = sum_word(sum_word(sum)) as u32;
    let sum = (sum >> 16) + (sum & 0xffff);
    ((sum >> 16) + sum) as u16
}

/// The amount to add to a sum when `old` is replaced by `new`.
#[inline(always)]
pub fn difference(old: u64, new: u64) -> u64 {
    u64::from(!fold(old)) + u64::from(fold(new))
}

/// Updates a stored checksum for data whose sum has changed by `difference`.
#[inline(always)]
pub fn adjust(checksum: u16, difference: u64) -> u16 {
    !fold(u64::from(!checksum) + difference)
}
