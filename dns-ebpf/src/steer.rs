//! Sends a pod's query on to a backend that is chosen per attempt.

use aya_ebpf::programs::TcContext;
use dns_common::{
    hash::mix,
    limits::{MAX_REPLY, STEERED_BACKENDS},
    maps::{Address, Flow, State, SteeredQuery, backends_index},
    rank::{backend_for_verifier, query_key},
    wire::PORT,
};

use crate::{
    buffer::black_box,
    headers::Family,
    maps::{self, ATTEMPTS, BACKENDS, FLOWS, SILENCE},
    rewrite::{self, Side},
    scratch::{DNS, Scratch, UDP},
    unanswered,
};

#[inline(always)]
fn make_flow(backend: Address, scratch: &Scratch) -> Flow {
    Flow {
        pod: scratch.source,
        backend,
        port: scratch.frame.get::<u16>(UDP).into(),
        id: scratch.frame.get::<u16>(DNS).into(),
    }
}

/// Removes the flow that matches a query sent directly to a backend. Its reply must keep the
/// backend's own address.
#[inline(always)]
pub fn forget_flow(scratch: &Scratch) {
    let flow = make_flow(scratch.destination, scratch);
    // Look before removing: a lookup takes no lock, and there is seldom anything to remove.
    if FLOWS.get_ptr(flow).is_some() {
        let _ = FLOWS.remove(flow);
    }
}

/// Returns `None` if the reply could not be restored: the map is full, or the same flow awaits a
/// reply for another address.
#[inline(always)]
fn record_flow(backend: Address, query: u64, scratch: &Scratch) -> Option<()> {
    let flow = make_flow(backend, scratch);
    let (service, sent_ns) = (scratch.destination, scratch.now_ns);
    let Some(known) = FLOWS.get_ptr_mut(flow) else {
        let steered = SteeredQuery { service, query, sent_ns, awaited_replies: 1 };
        return FLOWS.insert(flow, steered, 0).ok();
    };
    // SAFETY: the value stays mapped while the program runs.
    unsafe {
        ((*known).service == service).then(|| {
            (*known).sent_ns = sent_ns;
            (*known).awaited_replies += 1;
        })
    }
}

#[inline(always)]
pub fn steer_query(context: &TcContext, scratch: &mut Scratch, state: &State) -> Option<()> {
    // Such a reply may come in fragments, and only the first could be matched to the flow.
    if scratch.has_edns.get() && usize::from(scratch.edns_size.get()) > MAX_REPLY {
        return None;
    }
    maps::get_link(scratch.link.get()).filter(|link| link.may_steer != 0)?;
    let backends = BACKENDS.get(backends_index(state.backend_bank, scratch.ipv6.get()))?;

    // The port is left out: glibc opens a new socket for some of its retries.
    let ranking = query_key(scratch.frame.be16(DNS), scratch.key.get());
    let query = mix(mix(ranking, scratch.source.0[0]), scratch.source.0[1]);
    // SAFETY: the value stays mapped while the program runs.
    let attempt = ATTEMPTS.get_ptr(query).map_or(0, |count| unsafe { *count });
    let address_of = |index| backends.addresses[black_box(index) % STEERED_BACKENDS];
    // SAFETY: the pointer comes from a reference, so it is valid and aligned.
    let count = || unsafe { (&raw const backends.count).read_volatile() } as usize;
    let hide = |score| {
        scratch.backend.set(score as usize);
        scratch.backend.get() as u64
    };
    let index = backend_for_verifier::<STEERED_BACKENDS>(
        ranking,
        attempt as usize,
        count,
        address_of,
        hide,
    )?;
    scratch.backend.set(index);
    let backend = address_of(scratch.backend.get());

    unanswered::charge(scratch.source, state.seed, scratch.now_ns)?;
    let service = scratch.destination;
    if record_flow(backend, query, scratch).is_none() {
        unanswered::refund(scratch.source, state.seed);
        return None;
    }
    let _ = ATTEMPTS.insert(query, attempt.wrapping_add(1), 0);
    if let Some(silence) = SILENCE.get_ptr_mut(backend) {
        // SAFETY: the value stays mapped while the program runs.
        unsafe {
            if (*silence).since_ns == 0 {
                (*silence).since_ns = scratch.now_ns;
            }
        }
    }

    let from = (service, PORT);
    let to = (backend, state.backend_port);
    rewrite::replace_endpoint(context, Family::of(scratch), Side::Destination, from, to)
}
