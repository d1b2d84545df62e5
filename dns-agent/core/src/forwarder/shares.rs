//! Divides something of which the agent has a fixed amount among those who send it queries.

use std::{collections::HashMap, net::IpAddr};

/// Whose share a query counts against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// A pod, by the index of its interface, which it cannot forge.
    Pod(u32),
    /// The node, with all its host-network pods.
    Node,
    Host(IpAddr),
    /// The agent itself, refreshing a hot reply or sampling a domain.
    Agent,
}

/// No origin may hold more than is still free. So one takes at most half, and as room runs out
/// those that hold most are refused first.
pub struct Shares {
    by_origin: HashMap<Origin, usize>,
    free: usize,
    holdings: usize,
}

impl Shares {
    pub fn new(capacity: usize) -> Self {
        Self { by_origin: HashMap::new(), free: capacity, holdings: 0 }
    }

    /// How many calls of `try_take` have succeeded, and have not been undone by `give_back`.
    pub fn holdings(&self) -> usize {
        self.holdings
    }

    pub fn has_room(&self, origin: Origin, amount: usize) -> bool {
        self.by_origin.get(&origin).copied().unwrap_or(0) + amount <= self.free
    }

    pub fn try_take(&mut self, origin: Origin, amount: usize) -> bool {
        let has_room = self.has_room(origin, amount);
        if has_room {
            *self.by_origin.entry(origin).or_default() += amount;
            self.free -= amount;
            self.holdings += 1;
        }
        has_room
    }

    pub fn give_back(&mut self, origin: Origin, amount: usize) {
        self.free += amount;
        self.holdings -= 1;
        match self.by_origin.get_mut(&origin) {
            Some(own) if *own > amount => *own -= amount,
            _ => _ = self.by_origin.remove(&origin),
        }
    }
}
