//! Admits a query only if it is for a served address, and from the pod's or the node's own
//! address, or an allowed source.

use aya_ebpf::{btf_maps::lpm_trie::Key, programs::TcContext};
use dns_common::{
    hash::{bucket, mix},
    limits::{SOURCE_BUDGETS, SOURCE_BURST_NS},
    maps::{
        Address, MAX_CLIENT_HOP_LIMIT, ON_NODE, PERMIT_ASSUMED, PERMIT_DENIED, PERMIT_IDLE,
        POD_CHECKED, PodKey, SERVED_BACKEND, SERVED_BALANCED, SERVED_BALANCED_ON_NODE,
        SERVED_BEHIND_NAT, SERVED_BY_CACHE, SERVED_EXTRA, SERVED_SERVICE, State,
    },
    verdict::{AnyHook, Outcome},
    wire::PORT,
};

use crate::{
    headers::map_ipv4,
    maps::{ALLOWED, BUDGETS, PERMITS, PODS, REVOKED, SERVED},
    packet::Packet,
    scratch::{Scratch, UDP},
    steer,
};

/// Masks a word of an address down to its /56 for IPv6, or its /24 for IPv4.
const PREFIX: u64 = u64::from_ne_bytes([0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0]);

#[inline(always)]
pub fn admit_query(
    packet: &impl Packet,
    hook: AnyHook,
    scratch: &mut Scratch,
    state: &State,
) -> Result<(), Outcome> {
    scratch.is_to_backend.set(false);
    scratch.passes_misses.set(false);
    scratch.may_be_direct.set(false);
    if hook == AnyHook::Node {
        return admit_from_node(packet.as_tc().ok_or(Outcome::PassSource)?, scratch, state);
    }
    // Read the revocation count before the maps, so that a revocation in between invalidates the
    // cached admission.
    // SAFETY: the value stays mapped while the program runs.
    let revocations = REVOKED.get_ptr(0).map_or(0, |count| unsafe { count.read_volatile() });
    let Scratch { source: Address([a, b]), destination: Address([c, d]), .. } = *scratch;
    let admission_key = [a, b, c, d, scratch.link.get().into(), revocations];
    // A stub resolver sends several queries in a row. Caching the last admission saves three map
    // lookups for all but the first.
    let differences = admission_key
        .iter()
        .zip(&scratch.last_admission)
        .fold(0, |all, (one, other)| all | one ^ other);
    if hook == AnyHook::Pod && differences == 0 && scratch.frame.be16(UDP + 2) == PORT {
        scratch.permit.set(scratch.last_permit.get());
        return Ok(());
    }
    let kind = kind_of(scratch.destination) & !(SERVED_BEHIND_NAT | SERVED_BALANCED_ON_NODE);
    let kind = if hook == AnyHook::Pod { kind } else { kind & !SERVED_BALANCED };
    let kind = if state.only_observes != 0 { kind } else { kind & !SERVED_BY_CACHE };
    let is_to_backend = kind & (SERVED_BACKEND | SERVED_BALANCED) != 0;
    let is_served = kind != 0
        && scratch.frame.be16(UDP + 2) == if is_to_backend { state.backend_port } else { PORT };
    if hook == AnyHook::Pod && (is_to_backend || !is_served) {
        steer::forget_flow(scratch);
    }
    if !is_served {
        return Err(Outcome::PassNotServed);
    }
    // An agent's health probe must reach the real backend, so it is never answered here.
    if is_to_backend && scratch.hop_limit.get() > MAX_CLIENT_HOP_LIMIT.into() {
        return Err(Outcome::PassFromAgent);
    }
    scratch.is_to_backend.set(is_to_backend);
    scratch.passes_misses.set(is_to_backend && kind & SERVED_BALANCED == 0);
    if hook == AnyHook::Pod {
        let key = PodKey { address: scratch.source, ifindex: scratch.link.get().into() };
        let permit = read_permit(&key, &key, kind)?;
        scratch.permit.set(permit);
        // A change of mode revokes nothing, so what depends on it must not be cached.
        if !is_to_backend && kind & SERVED_BY_CACHE == 0 {
            scratch.last_admission = admission_key;
            scratch.last_permit.set(permit);
        }
        return Ok(());
    }
    scratch.permit.set(PERMIT_ASSUMED);
    let key = Key::new(128, bytemuck::cast(scratch.source));
    ALLOWED.get(&key).filter(|&&is_allowed| is_allowed != 0).ok_or(Outcome::PassSource)?;
    charge_source_budget(scratch, state).ok_or(Outcome::PassSourceRate)
}

/// The `SERVED_*` bits of an address.
#[inline(always)]
fn kind_of(address: Address) -> u8 {
    // SAFETY: the value stays mapped while the program runs.
    SERVED.get_ptr(address).map_or(0, |kind| unsafe { *kind })
}

/// The node's packets get here after NAT, so only their socket shows whom they were sent to.
#[inline(always)]
fn admit_from_node(
    context: &TcContext,
    scratch: &mut Scratch,
    state: &State,
) -> Result<(), Outcome> {
    // SAFETY: the context is valid while the program runs, and so is its socket.
    let (peer, peer_port) = unsafe {
        let socket = (*context.skb.skb).__bindgen_anon_2.sk;
        if socket.is_null() {
            return Err(Outcome::PassSource);
        }
        let word = |at: usize| (&raw const (*socket).dst_ip6[at]).read_volatile();
        let peer = match scratch.ipv6.get() {
            true => bytemuck::cast([word(0), word(1), word(2), word(3)]),
            false => map_ipv4((&raw const (*socket).dst_ip4).read_volatile()),
        };
        (peer, u16::from_be((*socket).dst_port))
    };
    let is_connected = peer_port != 0;
    let port = if is_connected { peer_port } else { scratch.frame.be16(UDP + 2) };
    // The node's own rules may have sent the query to another server, such as a filter.
    let of_destination = kind_of(scratch.destination);
    let kind = if is_connected && of_destination != 0 { kind_of(peer) } else { of_destination };
    if kind & SERVED_SERVICE == 0 || port != PORT {
        let is_balanced = kind & SERVED_BALANCED_ON_NODE != 0;
        let may_be_for_service = is_balanced || kind & SERVED_BEHIND_NAT != 0 && !is_connected;
        if !may_be_for_service || port != state.backend_port {
            return Err(Outcome::PassNotServed);
        }
        scratch.may_be_direct.set(!is_balanced);
    }
    let family = if scratch.ipv6.get() { Address([0, 0]) } else { map_ipv4(0) };
    let [source, owner] =
        [scratch.source, family].map(|address| PodKey { address, ifindex: ON_NODE.into() });
    scratch.permit.set(read_permit(&source, &owner, kind)?);
    Ok(())
}

/// The `PERMIT_*` state of the `owner` of a `source`, for a server of this `kind`. It also tells the
/// agent that the owner is asking.
#[inline(always)]
fn read_permit(source: &PodKey, owner: &PodKey, kind: u8) -> Result<u8, Outcome> {
    // SAFETY: the values stay mapped while the program runs.
    unsafe {
        if *PODS.get_ptr(source).ok_or(Outcome::PassSource)? != POD_CHECKED {
            return Ok(PERMIT_ASSUMED);
        }
        let Some(permit) = PERMITS.get_ptr_mut(owner) else { return Ok(PERMIT_IDLE) };
        (*permit).has_asked = 1;
        if kind & SERVED_EXTRA != 0 && (*permit).is_assumable != 0 {
            return Ok((*permit).state.max(PERMIT_ASSUMED));
        }
        Some((*permit).state).filter(|&state| state != PERMIT_DENIED).ok_or(Outcome::PassNoPermit)
    }
}

/// Rate-limits the source's prefix, which bounds the replies that a spoofed source can direct at a
/// victim. Returns `None` if the prefix is over its limit.
#[inline(always)]
fn charge_source_budget(scratch: &Scratch, state: &State) -> Option<()> {
    if state.nic_interval_ns == 0 {
        return Some(());
    }
    let prefix =
        if scratch.ipv6.get() { scratch.source.0[0] } else { scratch.source.0[1] } & PREFIX;
    let budget = BUDGETS.get_ptr_mut(bucket(mix(state.seed, prefix), SOURCE_BUDGETS))?;
    // SAFETY: the value stays mapped while the program runs. If two CPUs race, one query goes
    // uncounted, which is harmless for a rate limit.
    unsafe {
        let due_ns = (*budget).max(scratch.now_ns);
        (due_ns - scratch.now_ns < SOURCE_BURST_NS)
            .then(|| *budget = due_ns + u64::from(state.nic_interval_ns))
    }
}
