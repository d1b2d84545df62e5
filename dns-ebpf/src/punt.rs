//! Copies a query to the agent through the ring buffer.

use dns_common::{
    limits::{MAX_QUERY, PUNT_BURST, PUNT_INTERVAL_NS},
    maps::{MAY_BE_DIRECT, PUNT_HEADER_LEN},
    shortcut::MAY_SHORTCUT,
};

use crate::{
    headers::Family,
    maps::{self, LINKS_BY_INDEX, PUNTS},
    scratch::{DNS, Scratch, UDP},
};

pub enum PuntError {
    Budget,
    RingFull,
}

/// Takes this many punts out of the budget of the packet's link, unless that is `burst` ahead.
#[inline(always)]
pub fn charge(scratch: &Scratch, punts: u64, burst: u64) -> Result<(), PuntError> {
    let link = LINKS_BY_INDEX.get_ptr_mut(scratch.link.get()).ok_or(PuntError::Budget)?;
    // SAFETY: the value stays mapped while the program runs. If two CPUs race, one query goes
    // uncounted, which is harmless for a rate limit.
    unsafe {
        let due_ns = (*link).punt_due_ns.max(scratch.now_ns);
        if due_ns - scratch.now_ns >= burst * PUNT_INTERVAL_NS {
            return Err(PuntError::Budget);
        }
        (*link).punt_due_ns = due_ns + punts * PUNT_INTERVAL_NS;
    }
    Ok(())
}

/// Whether the packet's link has used this much of its burst.
#[inline(always)]
pub fn is_ahead_by(scratch: &Scratch, punts: u64) -> bool {
    maps::get_link(scratch.link.get())
        .is_none_or(|link| link.punt_due_ns >= scratch.now_ns + punts * PUNT_INTERVAL_NS)
}

#[inline(always)]
pub fn punt_query(scratch: &mut Scratch) -> Result<(), PuntError> {
    charge(scratch, 1, PUNT_BURST)?;
    let start = Family::of(scratch).frame_offset() - PUNT_HEADER_LEN;
    let len = DNS + scratch.message_len.get() - start;
    let doubt = u32::from(scratch.may_be_direct.get()) * MAY_BE_DIRECT;
    let shortcut = u32::from(scratch.list_id.get() != 0) * MAY_SHORTCUT;
    scratch.frame.set(start, scratch.link.get() | doubt | shortcut);
    let item = scratch.frame.slice_mut::<UDP, { DNS + MAX_QUERY }>(start, len);
    PUNTS
        .output_untyped::<[u8]>(item.ok_or(PuntError::RingFull)?, 0)
        .map_err(|_| PuntError::RingFull)
}
