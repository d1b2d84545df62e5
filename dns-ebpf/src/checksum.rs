//! Ones' complement sums (RFC 1071). They are taken over native words, and so come out in the byte
//! order in which they are stored.

use aya_ebpf::helpers::bpf_csum_diff;
use dns_common::{limits::MAX_REPLY, maps::Address};

use crate::scratch::{Frame, UDP, UDP_LEN};

/// The most that the helper sums in one call before Linux 6.13.
const PART: usize = 512;
const PARTS: usize = (UDP_LEN + MAX_REPLY).div_ceil(PART);

/// The share of the datagram in `frame`, which zeros must follow.
#[inline(always)]
pub fn of_datagram(frame: &mut Frame, len: usize) -> u64 {
    let (len, mut sum) = (len.next_multiple_of(4), 0);
    for done in (0..PARTS).map(|part| part * PART) {
        let rest = len.saturating_sub(done).min(PART);
        let Some(part) = frame.span::<{ UDP + (PARTS - 1) * PART }, PART>(UDP + done, rest) else {
            break;
        };
        let (len, part) = (part.len() as u32, part.as_mut_ptr().cast());
        // SAFETY: pointer and length come from one slice.
        sum = unsafe { bpf_csum_diff(core::ptr::null_mut(), 0, part, len, sum) } as u32;
    }
    sum.into()
}

/// A word's share of a sum, with room for carries.
#[inline(always)]
pub fn of_word(word: u64) -> u64 {
    (word >> 32) + (word & 0xffff_ffff)
}

/// An address's share. The `ffff` in a mapped IPv4 address is a zero in this arithmetic.
#[inline(always)]
pub fn of_address(address: Address) -> u64 {
    of_word(address.0[0]) + of_word(address.0[1])
}

#[inline(always)]
pub fn fold(sum: u64) -> u16 {
    let sum = of_word(of_word(sum)) as u32;
    let sum = (sum >> 16) + (sum & 0xffff);
    ((sum >> 16) + sum) as u16
}

/// What a sum gains when `old` becomes `new`.
#[inline(always)]
pub fn difference(old: u64, new: u64) -> u64 {
    u64::from(!fold(old)) + u64::from(fold(new))
}

/// A stored checksum after its data has gained `difference`.
#[inline(always)]
pub fn adjust(checksum: u16, difference: u64) -> u16 {
    !fold(u64::from(!checksum) + difference)
}
