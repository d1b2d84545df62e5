//! The time, to within three ticks.

use aya_ebpf::helpers::{bpf_jiffies64, bpf_ktime_get_coarse_ns};

use crate::scratch::Scratch;

/// Brings `Scratch::now_ns` up to date. It moves once a tick, and counting ticks takes no call.
#[inline(always)]
pub fn update(scratch: &mut Scratch) {
    // SAFETY: the helpers take nothing.
    unsafe {
        let tick = bpf_jiffies64();
        if scratch.tick != tick {
            (scratch.tick, scratch.now_ns) = (tick, bpf_ktime_get_coarse_ns());
        }
    }
}
