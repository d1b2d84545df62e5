//! Finds a stored reply and takes a verified copy of it.

use dns_common::{
    hash::{Seal, mix, record_key},
    maps::State,
    record::{HEAD_WORDS, PROOF_TYPE, Record},
};

use crate::{
    buffer::{WordPair, bounded_range, word_offsets},
    maps::{LARGE, MEDIUM, RECORDS},
    scratch::{NAME_BYTES, Scratch},
};

/// The `name_hash` of the question's name from `start` on.
#[inline(always)]
pub fn hash_suffix(scratch: &Scratch, seed: u64, start: usize) -> u64 {
    word_offsets::<NAME_BYTES>(scratch.name_len.get() + 1 - start)
        .fold(seed, |hash, at| mix(hash, scratch.name.get(start + at)))
}

/// Copies the reply to the question into the scratch space. Returns whether there is one that may
/// be served now.
#[inline(always)]
pub fn find_reply(scratch: &mut Scratch, state: &State) -> bool {
    let key = scratch.key.get();
    let is_intact = if let Some(entry) = RECORDS.get_ptr_mut(key) {
        copy_record(entry, key, scratch)
    } else if let Some(entry) = MEDIUM.get_ptr_mut(key) {
        copy_record(entry, key, scratch)
    } else if let Some(entry) = LARGE.get_ptr_mut(key) {
        copy_record(entry, key, scratch)
    } else {
        false
    };
    let is_current = match scratch.head.expires_ns {
        0 => state.zone_live != 0,
        expires_ns => scratch.now_ns < expires_ns,
    };
    is_intact
        && is_current
        && matches_question(scratch, scratch.qtype.get(), scratch.labels.get(), 0)
}

/// Copies the NXDOMAIN reply of the zone that begins at `Scratch::zone_start`. Returns false if the
/// agent has stored none.
#[inline(always)]
pub fn find_denial(scratch: &mut Scratch, state: &State) -> bool {
    let key = record_key(hash_suffix(scratch, state.seed, scratch.zone_start.get()), PROOF_TYPE);
    RECORDS.get_ptr_mut(key).is_some_and(|entry| copy_record(entry, key, scratch))
        && matches_question(scratch, PROOF_TYPE, state.zone_labels.into(), scratch.zone_start.get())
}

/// Copies an entry into the scratch space, and returns whether the copy is intact. The agent may
/// replace the entry while it is being read.
#[inline(always)]
fn copy_record<const BYTES: usize>(
    entry: *mut Record<BYTES>,
    key: u64,
    scratch: &mut Scratch,
) -> bool {
    // SAFETY: a map's value stays mapped while the program runs, any bytes are a `Record`, and the
    // offsets stay below `BYTES`. Each word is read once, so the seal covers what is used.
    unsafe {
        let head = (&raw const (*entry).head).cast::<[WordPair; HEAD_WORDS / 2]>().read_volatile();
        scratch.head = bytemuck::cast(head);
        let mut seal = head.into_iter().fold(Seal::new(key), Seal::with);
        let data = (&raw const (*entry).name).cast::<u64>();
        for at in bounded_range::<BYTES>(usize::from(scratch.head.words) * 8, size_of::<WordPair>())
        {
            let first = data.byte_add(at);
            let pair: WordPair = [first.read_volatile(), first.add(1).read_volatile()];
            scratch.data.set_pair(at, pair);
            seal = seal.with(pair);
        }
        // Write the flag only once, so that the cache line stays shared between CPUs.
        if scratch.head.expires_ns != 0 && (*entry).asked == 0 {
            (*entry).asked = 1;
        }
        seal.value() == (*entry).seal
    }
}

/// Whether the copy is stored under this type and the question's name from `start` on.
#[inline(always)]
fn matches_question(scratch: &Scratch, qtype: u16, labels: usize, start: usize) -> bool {
    let head = &scratch.head;
    let len = scratch.name_len.get() - start;
    head.qtype == qtype
        && usize::from(head.labels) == labels
        && usize::from(head.name_len) == len
        && word_offsets::<NAME_BYTES>(len)
            .all(|at| scratch.data.get::<u64>(at) == scratch.name.get::<u64>(start + at))
}
