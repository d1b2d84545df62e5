//! What the search shortcut needs to know of the resolver's state.

use std::time::Instant;

use super::Resolver;
use crate::{
    resolver::cache::CachedReply,
    routes::{Forward, Route},
};

impl<C> Resolver<C> {
    /// Any answer of the zone may differ once this does.
    pub(crate) fn changes(&self) -> u64 {
        self.changes
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// The last reply, even if it has expired. This counts as a use of it.
    pub(crate) fn last_reply(&self, forward: &Forward) -> Option<CachedReply> {
        self.cache.get(&self.cache_key(forward.route.clone(), &forward.question))
    }

    /// As `spend_budget`, for any route.
    pub(crate) fn spend_budget_of(&mut self, route: &Route, now: Instant) -> bool {
        self.forwarder.spend_budget(route, now)
    }
}
