//! A ready-made reply, as the kernel stores it.

use bytemuck::{Pod, Zeroable};

/// Words of data in an entry of `reflex_records`. With the kernel's own header it fills 256 bytes.
pub const SMALL_WORDS: usize = 18;
/// Words of data in an entry of `reflex_medium`, which fills 512 bytes.
pub const MEDIUM_WORDS: usize = 50;
/// Words of data in an entry of `reflex_large`: the longest name, reply and list of TTLs.
pub const LARGE_WORDS: usize = 208;
pub const HEAD_WORDS: usize = size_of::<Head>() / 8;

/// The type under which a zone's denial is stored, at the zone's own name. While that entry exists,
/// a name missing from `reflex_present` does not exist.
pub const PROOF_TYPE: u16 = 0;
/// Where the denial's SOA points at the zone's name: from its owner, server and mailbox.
pub const PROOF_POINTERS: [usize; 3] = [0, 19, 32];
/// Under `svc`, `reflex_present` lists names of up to this many labels: `<service>.<namespace>.svc`.
pub const SERVICE_DEPTH: usize = 3;

#[repr(C)]
pub struct Record<const BYTES: usize> {
    /// The `Seal` of the key, `head` and the data in use. The kernel reuses a freed entry at once,
    /// so a reader checks the seal on its own copy.
    pub seal: u64,
    /// Set by the kernel when it answers from an entry that expires. Not sealed.
    pub asked: u64,
    pub head: Head,
    /// The name as NUL-terminated text, which is all that `bpftool` prints of this field. Behind
    /// it, each on a word boundary, come the reply's records and the offsets of their TTLs.
    pub name: [i8; BYTES],
}

pub type SmallRecord = Record<{ SMALL_WORDS * 8 }>;
pub type MediumRecord = Record<{ MEDIUM_WORDS * 8 }>;
pub type LargeRecord = Record<{ LARGE_WORDS * 8 }>;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Head {
    /// On the monotonic clock. Zero for the zone's records, which hold while the zone is live.
    pub expires_ns: u64,
    /// Seconds of TTL left at expiry, for a reply that is kept for less than its TTL.
    pub ttl_surplus: u32,
    pub qtype: u16,
    /// The header's flags and response code.
    pub flags: u16,
    pub answers: u16,
    pub authorities: u16,
    pub additionals: u16,
    /// Bytes of records: all that follows the question, without OPT.
    pub body_len: u16,
    /// A run of equal-sized address records in the body, rotated between replies.
    pub run_at: u16,
    pub run_count: u8,
    pub run_stride: u8,
    /// With the count of labels, the text cannot be mistaken for a name with a dot in a label.
    pub name_len: u8,
    pub labels: u8,
    /// Words of data in use: an even number, since the kernel copies two at a time.
    pub words: u16,
}
