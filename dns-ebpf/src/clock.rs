//! A cached monotonic clock, accurate to within three ticks.

use aya_ebpf::helpers::{bpf_jiffies64, bpf_ktime_get_coarse_ns};

use crate::scratch::Scratch;

/// Updates `Scratch::now_ns` if the tick has changed. The verifier inlines `bpf_jiffies64`, so most
/// queries make no helper call here.
#[inline(always)]
pub fn update(scratch: &mut Scratch) {
    // SAFETY: the helpers have no arguments and no preconditions.
    unsafe {
        let tick = bpf_jiffies64();
        if scratch.tick != tick {
            scratch.tick = tick;
            scratch.now_ns = bpf_ktime_get_coarse_ns();
        }
    }
}
