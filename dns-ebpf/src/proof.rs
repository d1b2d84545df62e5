//! Answers NXDOMAIN for names in the cluster zone without storing an entry for each.
//!
//! `reflex_present` lists every Service, every namespace and the labels directly under the zone. A
//! name at or below one that is missing from it cannot exist.

use dns_common::{maps::State, record::SERVICE_DEPTH, wire::is_deniable};

use crate::{lookup, maps::PRESENT, scratch::Scratch};

/// If the question's name cannot exist, copies the zone's NXDOMAIN reply into the scratch space and
/// returns true.
#[inline(always)]
pub fn prove_nxdomain(scratch: &mut Scratch, state: &State) -> bool {
    let labels = scratch.labels.get();
    let zone_labels = usize::from(state.zone_labels);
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
    let top = start_of(depth - 1);
    let zone_start = start_of(depth);
    let is_svc =
        top + 4 == zone_start && scratch.name.get::<u32>(top) == u32::from_ne_bytes(*b"svc.");
    let ancestor = if is_svc { start_of(depth.saturating_sub(SERVICE_DEPTH)) } else { top };
    scratch.zone_start.set(zone_start);

    // Look up the NXDOMAIN reply last. The agent removes it before `reflex_present` can become
    // incomplete, so finding it shows that the absence was real.
    PRESENT.get_ptr(lookup::hash_suffix(scratch, state.seed, ancestor)).is_none()
        && lookup::find_denial(scratch, state)
}
