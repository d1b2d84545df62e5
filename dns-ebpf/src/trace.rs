//! Reports each query to the agent while tracing is on.

use aya_ebpf::helpers::bpf_ktime_get_ns;
use dns_common::{
    maps::{State, TRACED_BYTES, TraceHeader, Traced},
    verdict::{AnyHook, Outcome, Tally, Verdict},
};

use crate::{
    maps::{self, TRACES},
    scratch::{DNS, Scratch, UDP},
};

const START: usize = DNS - size_of::<TraceHeader>();

#[inline(always)]
pub fn start_trace(scratch: &mut Scratch, state: &State) {
    if state.traces != 0 {
        // SAFETY: the helper has no arguments and no preconditions.
        scratch.traced_at_ns = unsafe { bpf_ktime_get_ns() };
        scratch.message_len.set(0);
    }
}

/// Writes the query's trace to `reflex_traces`. The frame's headers are no longer needed, so the
/// trace header overwrites them and the message is not copied twice.
#[inline(always)]
pub fn finish_trace(scratch: &mut Scratch, hook: AnyHook, outcome: Outcome) {
    let at_ns = scratch.traced_at_ns;
    if at_ns == 0 {
        return;
    }
    scratch.traced_at_ns = 0;
    // The agent traces a punt itself, once it knows the reply.
    if outcome.verdict() == Verdict::Punt || scratch.message_len.get() == 0 {
        return;
    }
    let traced = Traced {
        source: scratch.source,
        at_ns,
        // SAFETY: the helper has no arguments and no preconditions.
        took_ns: (unsafe { bpf_ktime_get_ns() } - at_ns) as u32,
        ifindex: scratch.link.get(),
        hook: hook as u32,
        outcome: outcome as u32,
    };
    let header = TraceHeader { destination: scratch.destination, traced };
    for (at, word) in bytemuck::cast::<_, [u64; 7]>(header).into_iter().enumerate() {
        scratch.frame.set(START + 8 * at, word);
    }
    let len = size_of::<TraceHeader>() + scratch.message_len.get().min(TRACED_BYTES);
    let item = scratch.frame.slice_mut::<UDP, { DNS + TRACED_BYTES }>(START, len);
    if item.is_none_or(|item| TRACES.output_untyped::<[u8]>(item, 0).is_err()) {
        maps::increment_counter(Tally::Untraced.index());
    }
}
