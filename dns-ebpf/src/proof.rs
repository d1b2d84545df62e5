//! NXDOMAIN without an entry per name.
//!
//! `reflex_present` lists every Service, every namespace and the labels directly under the zone. A
//! name at or below one that is missing from it cannot exist.

use dns_common::{maps::State, record::SERVICE_DEPTH, wire::is_deniable};

use crate::{lookup, maps::PRESENT, scratch::Scratch};

/// Copies the zone's denial into the workspace if the question's name provably does not exist.
#[inline(always)]
pub fn deny(scratch: &mut Scratch, state: &State) -> bool {
    let (labels, zone_labels) = (scratch.labels.get(), usize::from(state.zone_labels));
    // CoreDNS resolves `ns.dns.<zone>` with any search suffix appended.
    let is_name_server =
        u64::from_be(scratch.name.get(0)) >> 8 == u64::from_be_bytes(*b"\0ns.dns.");
    if state.zone_live == 0
        || labels <= zone_labels
        || is_name_server
        || !is_deniable(scratch.qtype.get())
    {
        return false;
    }
    let depth = labels - zone_labels;
    let start_of = |label| usize::from(scratch.label_starts.get::<u8>(label));
    let (top, zone_start) = (start_of(depth - 1), start_of(depth));
    let is_svc =
        top + 4 == zone_start && scratch.name.get::<u32>(top) == u32::from_ne_bytes(*b"svc.");
    let witness = if is_svc { start_of(depth.saturating_sub(SERVICE_DEPTH)) } else { top };
    scratch.zone_start.set(zone_start);

    // The denial comes last: the agent withdraws it before the list may become incomplete.
    PRESENT.get_ptr(lookup::suffix_hash(scratch, state.seed, witness)).is_none()
        && lookup::find_denial(scratch, state)
}
