//! Takes only queries to a served address, from the pod's own address or an allowed source.

use aya_ebpf::btf_maps::lpm_trie::Key;
use dns_common::{
    hash::mix,
    limits::{SOURCE_BUDGETS, SOURCE_BURST_NS},
    maps::{Address, MAX_CLIENT_HOP_LIMIT, PodKey, SERVED_BACKEND, State},
    verdict::{Hook, Outcome},
    wire::PORT,
};

use crate::{
    maps::{ALLOWED, BUDGETS, PODS, REVOKED, SERVED},
    packet::Packet,
    scratch::{Scratch, UDP},
    steer,
};

/// The part of each word of an address that is its /56, or its /24 if it is IPv4.
const PREFIX: u64 = u64::from_ne_bytes([0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0]);

#[inline(always)]
pub fn admit(
    packet: &impl Packet,
    hook: Hook,
    scratch: &mut Scratch,
    state: &State,
) -> Result<(), Outcome> {
    // Read before the maps are, so that a revocation in between voids what is remembered.
    // SAFETY: the value stays mapped while the program runs.
    let revocations = REVOKED.get_ptr(0).map_or(0, |count| unsafe { count.read_volatile() });
    let Scratch { source: Address([a, b]), destination: Address([c, d]), .. } = *scratch;
    let circumstances = [a, b, c, d, packet.ifindex().into(), revocations];
    scratch.is_to_backend.set(false);
    // A lookup is many queries in a row, and all but the first are spared two hash lookups.
    let differences =
        circumstances.iter().zip(&scratch.admitted).fold(0, |all, (one, other)| all | one ^ other);
    if hook == Hook::Pod && differences == 0 && scratch.frame.be16(UDP + 2) == PORT {
        return Ok(());
    }
    // SAFETY: the value stays mapped while the program runs.
    let kind = SERVED.get_ptr(scratch.destination).map(|kind| unsafe { *kind });
    let is_to_backend = kind == Some(SERVED_BACKEND);
    let is_served = kind.is_some()
        && scratch.frame.be16(UDP + 2) == if is_to_backend { state.backend_port } else { PORT };
    if hook == Hook::Pod && (is_to_backend || !is_served) {
        steer::forget(scratch);
    }
    if !is_served {
        return Err(Outcome::PassNotServed);
    }
    // A probe has to reach the real backend.
    if is_to_backend && scratch.hop_limit.get() > MAX_CLIENT_HOP_LIMIT.into() {
        return Err(Outcome::PassFromAgent);
    }
    scratch.is_to_backend.set(is_to_backend);
    if hook == Hook::Pod {
        let key = PodKey { address: scratch.source, ifindex: packet.ifindex().into() };
        PODS.get_ptr(key).ok_or(Outcome::PassSource)?;
        if !is_to_backend {
            scratch.admitted = circumstances;
        }
        return Ok(());
    }
    let key = Key::new(128, bytemuck::cast(scratch.source));
    ALLOWED.get(&key).filter(|&&is_allowed| is_allowed != 0).ok_or(Outcome::PassSource)?;
    charge(scratch, state).ok_or(Outcome::PassSourceRate)
}

/// Bounds what a forged source can have sent at its victim.
#[inline(always)]
fn charge(scratch: &Scratch, state: &State) -> Option<()> {
    if state.nic_interval_ns == 0 {
        return Some(());
    }
    let prefix =
        if scratch.ipv6.get() { scratch.source.0[0] } else { scratch.source.0[1] } & PREFIX;
    let budget =
        BUDGETS.get_ptr_mut((mix(state.seed, prefix) >> 32) as u32 % SOURCE_BUDGETS as u32)?;
    // SAFETY: the value stays mapped while the program runs. A race between CPUs loses a charge,
    // which a budget can bear.
    unsafe {
        let due_ns = (*budget).max(scratch.now_ns);
        (due_ns - scratch.now_ns < SOURCE_BURST_NS)
            .then(|| *budget = due_ns + u64::from(state.nic_interval_ns))
    }
}
