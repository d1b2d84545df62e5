//! Removes the flows of steered queries that get no reply.
//!
//! The kernel removes a flow only with its last reply, so that no amount of traffic can cost a
//! waiting query its flow. While the map is full, queries take the ordinary path.

use std::{io, time::Duration};

use dns_common::{
    limits::STEERED_QUERIES,
    maps::{Flow, SteeredQuery},
};

use crate::{
    clock::monotonic_ns,
    error::Error,
    plain::{HashMap, Plain},
    programs::Programs,
};

/// As long as the agent itself passes on a late reply.
const MAX_AGE: Duration = Duration::from_secs(10);
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

pub struct Flows(HashMap<Flow, SteeredQuery>);

impl Flows {
    pub(crate) fn new(programs: &mut Programs) -> Result<Self, Error> {
        programs.map("reflex_flows").map(Self)
    }

    /// Never returns. A full map takes milliseconds, so keep this off the thread that answers.
    pub async fn sweep(mut self) -> io::Result<()> {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            self.remove_older_than(MAX_AGE);
        }
    }

    pub fn remove_older_than(&mut self, age: Duration) {
        let before_ns = monotonic_ns().saturating_sub(age.as_nanos() as u64);
        // The walk starts again whenever a reply removes the key that it has reached.
        let flows = self.0.iter().take(2 * STEERED_QUERIES).flatten();
        let old = Vec::from_iter(flows.filter(|(_, Plain(steered))| steered.sent_ns < before_ns));
        for (flow, _) in old {
            // This fails only if the flow has gone already.
            let _ = self.0.remove(&flow);
        }
    }
}
