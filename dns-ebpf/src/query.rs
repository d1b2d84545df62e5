//! Reads a DNS query, accepting only lookups.

use dns_common::{
    hash::lowercase,
    verdict::Outcome,
    wire::{
        CLASS_IN, HEADER_LEN, MIN_UDP_SIZE, OPT_LEN, QUESTION_TAIL_LEN, flag, is_lookup, rtype,
    },
};

use crate::{
    buffer::{bounded_range, word_offsets},
    scratch::{DNS, Form, NAME_BYTES, Scratch},
};

const NAME: usize = DNS + HEADER_LEN;
const MAX_LABEL: usize = 63;
const MAX_LABELS: usize = 127;
/// The text of a name is one byte shorter than its 255 on the wire.
const MAX_TEXT: usize = 254;
const MAX_OPTIONS: usize = 3;
const RESPONSE_AND_OPCODE: u16 = 0xf800;
const DNSSEC_OK: u32 = 0x8000;
const OPTION_CLIENT_SUBNET: u16 = 8;
const OPTION_COOKIE: u16 = 10;
const OPTION_PADDING: u16 = 12;

#[inline(always)]
pub fn parse(scratch: &mut Scratch) -> Result<(), Outcome> {
    let frame = &scratch.frame;
    // The four counts. A usual query has one question and at most one additional record.
    let counts = u64::from_be(frame.get(DNS + 4));
    let flags = frame.be16(DNS + 2) & !(flag::RECURSION_DESIRED | flag::AUTHENTIC_DATA);
    if flags & RESPONSE_AND_OPCODE != 0 || counts >> 48 != 1 {
        return Err(Outcome::PassUnsupported);
    }
    scratch.form.set(match flags {
        _ if counts & !1 != 1 << 48 => Form::Unusual,
        0 => Form::Plain,
        flag::CHECKING_DISABLED => Form::NeedsAgent,
        _ => Form::Unusual,
    });
    scratch.has_edns.set(counts & 1 == 1);
    read_name(scratch)?;

    let end = question_end(scratch);
    let message_end = DNS + scratch.message_len.get();
    if end > message_end {
        return Err(Outcome::PassMalformed);
    }
    let qtype = scratch.frame.be16(end - QUESTION_TAIL_LEN);
    if !is_lookup(qtype) || scratch.frame.be16(end - 2) != CLASS_IN {
        return Err(Outcome::PassUnsupported);
    }
    scratch.qtype.set(qtype);
    if scratch.form.get() == Form::Unusual {
        Ok(())
    } else if scratch.has_edns.get() {
        read_opt(scratch, end, message_end)
    } else if end == message_end {
        Ok(())
    } else {
        Err(Outcome::PassMalformed)
    }
}

/// Where the question ends in the frame.
#[inline(always)]
pub fn question_end(scratch: &Scratch) -> usize {
    NAME + scratch.name_len.get() + 1 + QUESTION_TAIL_LEN
}

/// Converts the question's name to lower-case text. After its first byte, a wire name equals its
/// text with a label length in place of each dot.
#[inline(always)]
fn read_name(scratch: &mut Scratch) -> Result<(), Outcome> {
    for at in word_offsets::<NAME_BYTES>(scratch.message_len.get() - HEADER_LEN) {
        scratch.name.set(at, lowercase(scratch.frame.get(NAME + 1 + at)));
    }
    let mut start = 0;
    for label in bounded_range::<{ MAX_LABELS + 1 }>(usize::MAX, 1) {
        let len = usize::from(scratch.frame.get::<u8>(NAME + start));
        if len == 0 {
            scratch.labels.set(label);
            scratch.name_len.set(start);
            scratch.name.set(start, 0u64);
            return Ok(());
        }
        // A compression pointer fails here too. Bytes past the message's end fail in the caller.
        if len > MAX_LABEL || start + len >= MAX_TEXT {
            break;
        }
        scratch.label_starts.set(label, start as u8);
        scratch.name.set(start + len, b'.');
        start += len + 1;
    }
    Err(Outcome::PassMalformed)
}

#[inline(always)]
fn read_opt(scratch: &mut Scratch, opt: usize, end: usize) -> Result<(), Outcome> {
    let frame = &scratch.frame;
    if opt + OPT_LEN > end {
        return Err(Outcome::PassMalformed);
    }
    if frame.get::<u8>(opt) != 0 || frame.be16(opt + 1) != rtype::OPT {
        scratch.form.set(Form::Unusual);
        return Ok(());
    }
    scratch.edns_size.set(frame.be16(opt + 3).max(MIN_UDP_SIZE));
    let mut at = opt + OPT_LEN;
    if at + usize::from(frame.be16(opt + 9)) != end {
        return Err(Outcome::PassMalformed);
    }
    // The extended code, the version and the flags.
    match u32::from_be(frame.get(opt + 5)) {
        0 => {}
        DNSSEC_OK => scratch.form.set(Form::NeedsAgent),
        _ => {
            scratch.form.set(Form::Unusual);
            return Ok(());
        }
    }
    for _ in 0..MAX_OPTIONS {
        if at + 4 > end {
            break;
        }
        match frame.be16(at) {
            OPTION_COOKIE | OPTION_PADDING => {}
            OPTION_CLIENT_SUBNET => scratch.form.set(Form::NeedsAgent),
            _ => break,
        }
        at += 4 + usize::from(frame.be16(at + 2));
    }
    if at + 4 <= end {
        scratch.form.set(Form::Unusual);
    } else if at != end {
        return Err(Outcome::PassMalformed);
    }
    Ok(())
}
