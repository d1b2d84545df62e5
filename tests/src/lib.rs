//! A cluster in network namespaces, for Reflex's tests, demo and benchmark.
//!
//! The namespaces have no names and no route out, and files live in a private tmpfs, so nothing
//! outlasts the process. Every failure panics with its cause.

pub mod agent;
pub mod api;
pub mod api_front;
pub mod backend;
pub mod cases;
pub mod client;
pub mod cluster;
pub mod connection;
pub mod container;
pub mod enforcement;
pub mod load;
pub mod namespace;
pub mod node;
pub mod objects;
pub mod outages;
pub mod process;
pub mod prometheus;
pub mod real_clients;
mod sandbox;
pub mod scratch;
pub mod scripted;
pub mod searching_clients;
pub mod seccomp;
pub mod stub;
pub mod text;
pub mod tunnel;

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

/// Far longer than anything should take: tests assert outcomes, not speed.
const WAIT_LIMIT: Duration = Duration::from_secs(90);
/// Under QEMU, an API server alone may take that long to start.
const EMULATED_WAIT_LIMIT: Duration = Duration::from_secs(300);

/// Waits for a condition, and returns how long that took.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) -> Duration {
    let started = Instant::now();
    let limit = std::env::var_os("LAB_EMULATED").map_or(WAIT_LIMIT, |_| EMULATED_WAIT_LIMIT);
    while !holds() {
        assert!(started.elapsed() < limit, "gave up waiting until {what}");
        sleep(
            (started.elapsed() / 20).clamp(Duration::from_micros(200), Duration::from_millis(50)),
        );
    }
    started.elapsed()
}

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Prints a panic as one line, without its location or a backtrace hint. For the demo, benchmark
/// and soak.
pub fn report_panics_plainly() {
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("error: {}", panic.payload_as_str().unwrap_or("a check failed"))
    }));
}
