//! Hands a query to the agent.

use dns_common::{
    limits::{MAX_QUERY, PUNT_BURST, PUNT_INTERVAL_NS},
    maps::PUNT_HEADER_LEN,
};

use crate::{
    headers::Family,
    maps::{LINKS_BY_INDEX, PUNTS},
    scratch::{DNS, Scratch, UDP},
};

pub enum Refusal {
    Budget,
    RingFull,
}

#[inline(always)]
pub fn punt(scratch: &mut Scratch, ifindex: u32) -> Result<(), Refusal> {
    let link = LINKS_BY_INDEX.get_ptr_mut(ifindex).ok_or(Refusal::Budget)?;
    // SAFETY: the value stays mapped while the program runs. A race between CPUs loses a charge,
    // which a budget can bear.
    unsafe {
        let due_ns = (*link).punt_due_ns.max(scratch.now_ns);
        if due_ns - scratch.now_ns >= PUNT_BURST * PUNT_INTERVAL_NS {
            return Err(Refusal::Budget);
        }
        (*link).punt_due_ns = due_ns + PUNT_INTERVAL_NS;
    }

    let start = Family::of(scratch).frame_start() - PUNT_HEADER_LEN;
    let len = DNS + scratch.message_len.get() - start;
    scratch.frame.set(start, ifindex);
    let item = scratch.frame.span::<UDP, { DNS + MAX_QUERY }>(start, len);
    PUNTS.output_untyped::<[u8]>(item.ok_or(Refusal::RingFull)?, 0).map_err(|_| Refusal::RingFull)
}
