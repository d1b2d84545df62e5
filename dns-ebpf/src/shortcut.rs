//! Recognises the first query of a search by a pod that has the search shortcut.
//!
//! Such a query is a name followed by the pod's first search domain. The agent decides its reply, and
//! stores that under a key which only pods with the same search list compute.

use dns_common::{
    hash::{bucket, mix},
    limits::{NANOS_PER_SECOND, PUNT_BURST},
    maps::State,
    shortcut::{MAX_SUFFIX_LABELS, MIN_LABELS, SUSPENSIONS, shortcut_key},
    wire::rtype,
};

use crate::{
    buffer::{black_box, bounded_range},
    lookup::hash_suffix,
    maps::{PRESENT, SEARCH},
    punt,
    scratch::{Form, Scratch},
};

/// Longer than a resolver takes to go through its search list, with servers that time out.
const SUSPENSION_NS: u64 = 60 * NANOS_PER_SECOND;
const PAUSE_NS: u64 = NANOS_PER_SECOND;

/// Sets `Scratch::list_id` if the query may get a shortcut. Most queries end at the first test.
#[inline(always)]
pub fn recognize(scratch: &mut Scratch, state: &State) {
    if scratch.labels.get() >= suffix_labels(state) + MIN_LABELS
        && matches!(scratch.qtype.get(), rtype::A | rtype::AAAA)
    {
        let list_id = find_list(scratch, state);
        scratch.list_id.set(list_id);
    }
}

/// Makes `Scratch::key` that of the shortcut's reply, if the query may get one.
#[inline(always)]
pub fn switch_key(scratch: &mut Scratch) {
    let list_id = scratch.list_id.get();
    if list_id != 0 {
        scratch.key.set(shortcut_key(scratch.key.get(), list_id));
    }
}

/// The first search domain is `<namespace>.svc.<zone>`.
#[inline(always)]
fn suffix_labels(state: &State) -> usize {
    usize::from(state.zone_labels) + 2
}

#[inline(always)]
fn start_of(scratch: &Scratch, label: usize) -> usize {
    scratch.label_starts.get::<u8>(label).into()
}

/// Returns zero for a query that takes the long way.
#[inline(never)]
fn find_list(scratch: &mut Scratch, state: &State) -> u64 {
    let Some(search) = SEARCH.get_ptr_mut(scratch.link.get()) else { return 0 };
    // SAFETY: the value stays mapped while the program runs, and any bytes are a `Search`. If two
    // CPUs race to write a time, either of their values will do.
    let search = unsafe { &mut *search };
    let front = |scratch: &Scratch| scratch.labels.get() - suffix_labels(state);
    if hash_suffix(scratch, state.seed, start_of(scratch, front(scratch))) != search.suffix_hash {
        return 0;
    }
    suspend_later_steps(scratch, front(scratch), &mut search.suspended_until_ns);
    let now_ns = scratch.now_ns;
    if now_ns < search.starts_ns
        || now_ns < search.suspended_until_ns[suspension_of(scratch, front(scratch))]
        || front(scratch) as u64 > search.ndots
        || scratch.form.get() != Form::Plain
        || scratch.passes_misses.get()
        || state.zone_live == 0
        || state.only_observes != 0
    {
        return 0;
    }
    // A query that cannot be punted would get a denial while its twin of the other type gets the
    // shortcut. So the pod takes the long way for all names well before that happens.
    if punt::is_ahead_by(scratch, PUNT_BURST / 2) {
        search.starts_ns = now_ns + PAUSE_NS;
        return 0;
    }
    // Names below a Service that exists are its endpoints' and ports'.
    let service = hash_suffix(scratch, state.seed, start_of(scratch, front(scratch) - 1));
    if PRESENT.get_ptr(service).is_some() { 0 } else { search.list_id }
}

/// In the namespace `au`, the second step for `shop.com.au` is also the first step for `shop.com`. So
/// a name that has the namespace among its last labels suspends the shortcut for the part before that.
#[inline(always)]
fn suspend_later_steps(scratch: &Scratch, front: usize, until_ns: &mut [u64; SUSPENSIONS]) {
    let start = start_of(scratch, front);
    // Up to eight bytes are compared, with the dot. A false match only means the long way.
    let len = (start_of(scratch, front + 1) - start).min(8);
    let first_bytes = |at| u64::from_be(scratch.name.get(at)) >> ((64 - 8 * len) & 63);
    let namespace = first_bytes(start);
    for back in bounded_range::<MAX_SUFFIX_LABELS>(front - MIN_LABELS, 1) {
        let label = front - 1 - back;
        if first_bytes(start_of(scratch, label)) == namespace {
            until_ns[suspension_of(scratch, label)] = scratch.now_ns + SUSPENSION_NS;
        }
    }
}

/// For the name that consists of the question's first few labels. Two labels have four bytes or more.
#[inline(always)]
fn suspension_of(scratch: &Scratch, labels: usize) -> usize {
    let hash = mix((labels as u64) << 32, scratch.name.get::<u32>(0).into());
    black_box(bucket(hash, SUSPENSIONS) as usize) % SUSPENSIONS
}
