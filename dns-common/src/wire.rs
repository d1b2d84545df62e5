//! The few numbers of the DNS wire format that the datapath needs (RFC 1035, 4035 and 6891).

pub const PORT: u16 = 53;
pub const HEADER_LEN: usize = 12;
/// Type and class, after the question's name.
pub const QUESTION_TAIL_LEN: usize = 4;
/// An OPT record with no options.
pub const OPT_LEN: usize = 11;
/// What every client accepts over UDP.
pub const MIN_UDP_SIZE: u16 = 512;
/// The top bits of a compression pointer.
pub const POINTER: u16 = 0xc000;
pub const CLASS_IN: u16 = 1;

pub mod flag {
    pub const RESPONSE: u16 = 0x8000;
    pub const AUTHORITATIVE: u16 = 0x0400;
    pub const TRUNCATED: u16 = 0x0200;
    pub const RECURSION_DESIRED: u16 = 0x0100;
    pub const RECURSION_AVAILABLE: u16 = 0x0080;
    pub const AUTHENTIC_DATA: u16 = 0x0020;
    pub const CHECKING_DISABLED: u16 = 0x0010;
    pub const RCODE: u16 = 0x000f;
}

pub mod rtype {
    pub const A: u16 = 1;
    pub const CNAME: u16 = 5;
    pub const PTR: u16 = 12;
    pub const MX: u16 = 15;
    pub const AAAA: u16 = 28;
    pub const SRV: u16 = 33;
    pub const OPT: u16 = 41;
    pub const SVCB: u16 = 64;
    pub const HTTPS: u16 = 65;
    /// TKEY, TSIG, IXFR, AXFR and the two mail types: transactions, not lookups.
    pub const TRANSACTIONS: core::ops::RangeInclusive<u16> = 249..=254;
}

/// The flags of a stored reply, adjusted for the flags of the query.
#[inline(always)]
pub const fn reply_flags(stored: u16, query: u16) -> u16 {
    // RFC 6840 5.8: AD goes only to a client that shows it understands it.
    let visible = stored & (query | !flag::AUTHENTIC_DATA);
    visible | (query & (flag::RECURSION_DESIRED | flag::CHECKING_DISABLED))
}

#[inline(always)]
pub fn is_lookup(qtype: u16) -> bool {
    qtype != 0 && qtype != rtype::OPT && !rtype::TRANSACTIONS.contains(&qtype)
}

/// Whether every CoreDNS version answers NXDOMAIN for an absent name of this type. Versions differ
/// for SOA and TXT.
#[inline(always)]
pub const fn is_deniable(qtype: u16) -> bool {
    use rtype::{A, AAAA, CNAME, HTTPS, MX, PTR, SRV, SVCB};
    matches!(qtype, A | AAAA | SRV | PTR | CNAME | MX | SVCB | HTTPS)
}
