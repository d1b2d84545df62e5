//! Limits how many of a pod's steered queries may be unanswered.
//!
//! Each holds a place in `reflex_flows`, so a flood would leave none for other pods, which could
//! then not be steered. Steering would also spread it over every backend, where the ordinary
//! path keeps a socket to one.

use dns_common::{
    hash::{bucket, mix},
    limits::STEERED_QUERIES,
    maps::Address,
};

use crate::maps::{LIMITERS, UNANSWERED};

const BURST: u64 = STEERED_QUERIES as u64 / 8;
/// A query that is never answered is forgiven at this pace.
const INTERVAL_NS: u64 = 10_000_000;

#[inline(always)]
fn find_limiter(pod: Address, seed: u64) -> Option<*mut u64> {
    UNANSWERED.get_ptr_mut(bucket(mix(mix(seed, pod.0[0]), pod.0[1]), LIMITERS))
}

/// Returns `None` if the pod is over its limit.
#[inline(always)]
pub fn charge(pod: Address, seed: u64, now_ns: u64) -> Option<()> {
    let limiter = find_limiter(pod, seed)?;
    // SAFETY: the value stays mapped while the program runs. If two CPUs race, one query goes
    // uncounted, which is harmless for a rate limit.
    unsafe {
        let due_ns = (*limiter).max(now_ns);
        (due_ns - now_ns < BURST * INTERVAL_NS).then(|| *limiter = due_ns + INTERVAL_NS)
    }
}

#[inline(always)]
pub fn refund(pod: Address, seed: u64) {
    if let Some(limiter) = find_limiter(pod, seed) {
        // SAFETY: as in `charge`.
        unsafe { *limiter = (*limiter).saturating_sub(INTERVAL_NS) };
    }
}
