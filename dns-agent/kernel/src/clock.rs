//! The clock that the datapath reads.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

pub fn monotonic_ns() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(0, |time| Duration::from(time).as_nanos() as u64)
}
