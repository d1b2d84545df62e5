//! Limits how many queries the agent holds, for each sender and in all.

use std::{collections::HashMap, net::IpAddr};

const MAX_PER_ORIGIN: usize = 4096;
const MAX_IN_ALL: usize = 32768;

/// Whose limits a query counts against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// A pod, by the index of its interface, which it cannot forge.
    Pod(u32),
    Host(IpAddr),
    /// The agent itself, refreshing a hot reply.
    Agent,
}

#[derive(Default)]
pub struct WaiterCounts {
    by_origin: HashMap<Origin, usize>,
    in_all: usize,
}

impl WaiterCounts {
    pub fn in_all(&self) -> usize {
        self.in_all
    }

    /// Returns whether there was room. As it runs out, the origins that hold most are refused first.
    pub fn try_add(&mut self, origin: Origin) -> bool {
        let own = self.by_origin.get(&origin).copied().unwrap_or(0);
        let has_room = own < MAX_PER_ORIGIN.min(MAX_IN_ALL - self.in_all);
        if has_room {
            self.by_origin.insert(origin, own + 1);
            self.in_all += 1;
        }
        has_room
    }

    /// Stops counting these waiters, and returns them without their origins.
    pub fn release<W>(&mut self, waiters: Vec<(Origin, W)>) -> Vec<W> {
        self.in_all -= waiters.len();
        for (origin, _) in &waiters {
            match self.by_origin.get_mut(origin) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.by_origin.remove(origin),
            }
        }
        waiters.into_iter().map(|(_, waiter)| waiter).collect()
    }
}
