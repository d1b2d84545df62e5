//! The order in which connections are read: clients take turns, and so do each one's connections.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::forwarder::Origin;

/// The queries that are read from a connection in one turn. Their replies share segments.
const TURN: usize = 16;

#[derive(Default)]
pub struct Turns {
    origins: VecDeque<Origin>,
    by_origin: HashMap<Origin, VecDeque<u64>>,
    waiting: HashSet<u64>,
    taken: usize,
}

impl Turns {
    pub fn add(&mut self, origin: Origin, id: u64) {
        if self.waiting.insert(id) {
            let own = self.by_origin.entry(origin).or_default();
            self.origins.extend(own.is_empty().then_some(origin));
            own.push_back(id);
        }
    }

    pub fn current(&self) -> Option<u64> {
        self.by_origin[self.origins.front()?].front().copied()
    }

    /// A query has been read from the current connection.
    pub fn count_query(&mut self) {
        self.taken += 1;
        if self.taken == TURN
            && let Some((origin, id)) = self.end_turn()
        {
            self.add(origin, id);
        }
    }

    /// Removes the current connection.
    pub fn end_turn(&mut self) -> Option<(Origin, u64)> {
        self.taken = 0;
        let origin = self.origins.pop_front()?;
        let own = self.by_origin.get_mut(&origin)?;
        let id = own.pop_front()?;
        match own.is_empty() {
            true => _ = self.by_origin.remove(&origin),
            false => self.origins.push_back(origin),
        }
        self.waiting.remove(&id);
        Some((origin, id))
    }
}
