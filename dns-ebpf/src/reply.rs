//! Builds a reply over the query in the scratch space, from the copy of a stored reply.

use dns_common::{
    hash::{mix, name_words},
    limits::{MAX_REPLY, MAX_TTLS, NANOS_PER_SECOND},
    record::PROOF_POINTERS,
    wire::{HEADER_LEN, MIN_UDP_SIZE, OPT_LEN, POINTER, reply_flags, rtype},
};

use crate::{
    buffer::{Volatile, bounded_range},
    headers::{ETHERNET_LEN, Family},
    maps,
    query::question_end,
    scratch::{DNS, Scratch, UDP_LEN},
};

/// Every IP link carries a packet of this size.
const MIN_MTU: usize = 576;

/// The length of the reply's frame, unless the reply exceeds the client's UDP size or the link's MTU.
#[inline(always)]
pub fn frame_len(scratch: &Scratch) -> Option<usize> {
    let mut len = question_end(scratch) - DNS + usize::from(scratch.head.body_len);
    let mut limit = MIN_UDP_SIZE;
    if scratch.has_edns.get() {
        len += OPT_LEN;
        limit = scratch.edns_size.get().min(MAX_REPLY as u16);
    }
    let packet_len = Family::of(scratch).header_len() + UDP_LEN + len;
    let fits = len <= usize::from(limit)
        && (packet_len <= MIN_MTU
            || maps::get_link(scratch.link.get())
                .is_some_and(|link| packet_len <= link.mtu as usize));
    fits.then_some(ETHERNET_LEN + packet_len)
}

/// Points the SOA of an NXDOMAIN reply at the zone's name within the question.
#[inline(always)]
pub fn point_soa_at_zone(scratch: &mut Scratch) {
    let pointer = POINTER | (HEADER_LEN + scratch.zone_start.get()) as u16;
    for at in PROOF_POINTERS {
        scratch.data.set_be16(body_offset(scratch) + at, pointer);
    }
}

#[inline(always)]
pub fn build(scratch: &mut Scratch) {
    if scratch.head.expires_ns != 0 {
        count_down_ttls(scratch);
    }
    scratch.copied.set(0);
    if scratch.head.run_count > 1 {
        copy_rotated(scratch);
    }
    let rest = scratch.copied.get();
    copy_part(scratch, rest, rest, usize::from(scratch.head.body_len) - rest);

    let mut end = question_end(scratch) + usize::from(scratch.head.body_len);
    let head = &scratch.head;
    let frame = &mut scratch.frame;
    let mut additionals = head.additionals;
    if scratch.has_edns.get() {
        frame.set(end, 0u8);
        frame.set_be16(end + 1, rtype::OPT);
        frame.set(end + 3, (u64::from(scratch.edns_size.get()) << 48).to_be());
        end += OPT_LEN;
        additionals += 1;
    }
    frame.set_be16(DNS + 2, reply_flags(head.flags, frame.be16(DNS + 2)));
    frame.set_be16(DNS + 6, head.answers);
    frame.set_be16(DNS + 8, head.authorities);
    frame.set_be16(DNS + 10, additionals);
    scratch.message_len.set(end - DNS);
}

/// Where the records lie in `Scratch::data`.
#[inline(always)]
fn body_offset(scratch: &Scratch) -> usize {
    name_words(scratch.head.name_len.into()) * 8
}

/// Copies part of the stored body into the reply. It may overwrite up to fifteen bytes after that
/// part.
#[inline(always)]
fn copy_part(scratch: &mut Scratch, to: usize, from: usize, len: usize) {
    let to = question_end(scratch) + to;
    let from = body_offset(scratch) + from;
    scratch.frame.copy_from::<MAX_REPLY, _>(to, &scratch.data, from, len);
}

#[inline(always)]
fn count_down_ttls(scratch: &mut Scratch) {
    let head = &scratch.head;
    let left = (head.expires_ns - scratch.now_ns).div_ceil(NANOS_PER_SECOND) as u32;
    let ttl = (left + head.ttl_surplus).to_be();
    let records = usize::from(head.answers + head.authorities + head.additionals);
    let body = body_offset(scratch);
    let offsets = body + usize::from(head.body_len).next_multiple_of(8);
    for at in bounded_range::<{ 2 * MAX_TTLS }>(2 * records, 2) {
        let offset = usize::from(scratch.data.get::<u16>(offsets + at));
        scratch.data.set(body + offset, ttl);
    }
}

/// Copies the body up to the end of its address records, rotated to start at a random one. Round
/// robin would need state that is shared between CPUs.
#[inline(always)]
fn copy_rotated(scratch: &mut Scratch) {
    scratch.random = mix(scratch.random, scratch.now_ns);
    let random = scratch.random >> 32;
    let head = &scratch.head;
    let run = usize::from(head.run_at);
    let stride = usize::from(head.run_stride);
    let first = ((random * u64::from(head.run_count)) >> 32) as usize;
    let front = first * stride;
    let back = (usize::from(head.run_count) - first) * stride;
    scratch.copied.set(run + front + back);
    // Pass the lengths through map memory. Otherwise the verifier walks each loop again for every
    // length at which the previous loop may end.
    for (slot, value) in scratch.rotation.iter_mut().zip([run, front, back]) {
        slot.set(value);
    }
    let rotation = |scratch: &Scratch| scratch.rotation.each_ref().map(Volatile::get);
    copy_part(scratch, 0, 0, rotation(scratch)[0]);
    let [run, front, back] = rotation(scratch);
    copy_part(scratch, run, run + front, back);
    let [run, front, back] = rotation(scratch);
    copy_part(scratch, run + back, run, front);
}
