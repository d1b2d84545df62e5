//! Ones' complement sums (RFC 1071). They are taken over native words, and so come out in the byte
//! order in which they are stored.

use dns_common::maps::Address;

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
