//! Sends a pod's query on to a backend that is chosen per attempt.

use aya_ebpf::programs::TcContext;
use dns_common::{
    hash::mix,
    limits::{MAX_REPLY, STEERED_BACKENDS},
    maps::{Address, State, backends_index},
    rank::{backend_for, query_key},
    wire::PORT,
};

use crate::{
    buffer::opaque,
    headers::Family,
    maps::{self, ATTEMPTS, BACKENDS, FLOWS, SILENCE},
    packet::Packet,
    query::question_end,
    rewrite::{self, End},
    scratch::{DNS, Scratch, UDP},
};

/// What identifies the reply to a steered query. Port and ID are in network order.
#[repr(C)]
pub struct Flow {
    pub pod: Address,
    pub backend: Address,
    pub port: u32,
    pub id: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Steered {
    /// The address that the pod asked.
    pub service: Address,
    /// The query's key in `reflex_attempts`.
    pub query: u64,
}

#[inline(always)]
fn flow_to(backend: Address, scratch: &Scratch) -> Flow {
    Flow {
        pod: scratch.source,
        backend,
        port: scratch.frame.get::<u16>(UDP).into(),
        id: scratch.frame.get::<u16>(DNS).into(),
    }
}

/// A pod that asks a backend itself must get the reply from the backend's own address.
#[inline(always)]
pub fn forget(scratch: &Scratch) {
    let flow = flow_to(scratch.destination, scratch);
    // A lookup takes no lock, and there is seldom anything to remove.
    if FLOWS.get_ptr(&flow).is_some() {
        let _ = FLOWS.remove(&flow);
    }
}

#[inline(always)]
pub fn steer(context: &TcContext, scratch: &mut Scratch, state: &State) -> Option<()> {
    maps::link(context.ifindex()).filter(|link| link.may_steer != 0)?;
    let backends = BACKENDS.get(backends_index(state.backend_bank, scratch.ipv6.get()))?;

    // The port is left out: glibc opens a new socket for some of its retries.
    let ranking = query_key(scratch.frame.be16(DNS), scratch.key.get());
    let query = mix(mix(ranking, scratch.source.0[0]), scratch.source.0[1]);
    // SAFETY: the value stays mapped while the program runs.
    let attempt = ATTEMPTS.get_ptr(query).map_or(0, |count| unsafe { *count });
    let address_of = |index| backends.addresses[opaque(index) % STEERED_BACKENDS];
    // SAFETY: a reference is valid and aligned.
    let count = || unsafe { (&raw const backends.count).read_volatile() } as usize;
    scratch.backend.set(backend_for::<STEERED_BACKENDS>(
        ranking,
        attempt as usize,
        count,
        address_of,
    )?);
    let backend = address_of(scratch.backend.get());

    let service = scratch.destination;
    FLOWS.insert(flow_to(backend, scratch), Steered { service, query }, 0).ok()?;
    let _ = ATTEMPTS.insert(query, attempt.wrapping_add(1), 0);
    if let Some(since_ns) = SILENCE.get_ptr_mut(backend) {
        // SAFETY: the value stays mapped while the program runs.
        unsafe {
            if *since_ns == 0 {
                *since_ns = scratch.now_ns;
            }
        }
    }

    let family = Family::of(scratch);
    // Only the first fragment of a reply could be recognised, so the reply must not need any.
    if scratch.has_edns.get() && usize::from(scratch.edns_size.get()) > MAX_REPLY {
        let at = question_end(scratch) + 3 - family.frame_start();
        rewrite::field(context, family, at, scratch.edns_size.get(), MAX_REPLY as u16)?;
    }
    let (from, to) = ((service, PORT), (backend, state.backend_port));
    rewrite::endpoint(context, family, End::Destination, from, to)
}
