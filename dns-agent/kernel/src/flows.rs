//! The flows of steered queries, by which a hook restores the source of each reply.
//!
//! The kernel removes a flow only with its last reply, so that no amount of traffic can cost a
//! waiting query its flow. While the map is full, queries take the ordinary path.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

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

#[derive(Clone)]
pub struct Flows(Arc<Mutex<HashMap<Flow, SteeredQuery>>>);

impl Flows {
    pub(crate) fn new(programs: &mut Programs) -> Result<Self, Error> {
        Ok(Self(Arc::new(Mutex::new(programs.map("reflex_flows")?))))
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Flow, SteeredQuery>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a query that was steered within this time still waits for its reply.
    pub fn has_younger_than(&self, age: Duration) -> bool {
        let since_ns = monotonic_ns().saturating_sub(age.as_nanos() as u64);
        walk(&self.lock()).any(|(_, Plain(steered))| steered.sent_ns >= since_ns)
    }

    /// Never returns. A full map takes milliseconds, so keep this off the thread that answers.
    pub async fn sweep(self) -> io::Result<()> {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            self.remove_older_than(MAX_AGE);
        }
    }

    pub fn remove_older_than(&self, age: Duration) {
        let before_ns = monotonic_ns().saturating_sub(age.as_nanos() as u64);
        let mut map = self.lock();
        let old = Vec::from_iter(walk(&map).filter(|(_, Plain(it))| it.sent_ns < before_ns));
        for (flow, _) in old {
            // This fails only if the flow has gone already.
            let _ = map.remove(&flow);
        }
    }
}

/// The walk starts again whenever a reply removes the key that it has reached, so it needs a bound.
fn walk(
    map: &HashMap<Flow, SteeredQuery>,
) -> impl Iterator<Item = (Plain<Flow>, Plain<SteeredQuery>)> {
    map.iter().take(2 * STEERED_QUERIES).flatten()
}
