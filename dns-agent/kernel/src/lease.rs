//! The lease, by which the datapath stops relying on an agent that has stopped working.
//!
//! The lease is a deadline in a map. Until that time the datapath answers from its records and punts
//! misses to the agent. The thread that answers those misses keeps moving the deadline forward. If
//! that thread is frozen or stuck, the deadline passes: the records may then be out of date and a
//! punted query would get no reply, so the datapath does neither. For a while longer it steers
//! queries to the last known healthy backends, and still punts those for private zones. After that it
//! passes everything. The agent has to
//! do nothing for this to happen, and the next renewal undoes it.

use std::time::Duration;

use crate::{clock::monotonic_ns, error::Error, sentinel::Sentinel, state::SharedState};

/// For this long after the lease has run out, the last known backends are still the best choice.
const STEER_GRACE: Duration = Duration::from_secs(30);

pub struct Lease(SharedState);

impl Lease {
    pub(crate) fn new(state: SharedState) -> Self {
        Self(state)
    }

    /// Lets the kernel answer and punt for this long.
    pub fn renew(&self, length: Duration) -> Result<(), Error> {
        self.0.edit(|state| {
            state.lease_ns = monotonic_ns() + length.as_nanos() as u64;
            state.steer_ns = state.lease_ns + STEER_GRACE.as_nanos() as u64;
        })
    }

    /// From now on every query passes.
    pub fn end(&self) -> Result<(), Error> {
        self.0.edit(|state| {
            state.lease_ns = 0;
            state.steer_ns = 0;
        })
    }

    /// Misses then pass as soon as the sentinel closes, without waiting for the lease to run out.
    pub fn tie_to(&self, sentinel: &Sentinel) -> Result<(), Error> {
        self.0.edit(|state| state.sentinel_port = sentinel.port)
    }
}
