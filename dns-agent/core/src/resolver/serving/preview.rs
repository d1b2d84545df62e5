//! What a client would get if forwarding failed now. It changes nothing.

use std::time::Instant;

use super::Resolver;
use crate::{
    forwarder::{Failure, Health, Pool, RoutedQuestion},
    resolver::{
        cache::CachedReply,
        fallback::{Fallback, LastResort, OrdinaryPath, overrides},
    },
    routes::{Arrival, Forward},
    wire::Question,
};

impl<C> Resolver<C> {
    /// The failure that a client over UDP would meet at once, without waiting for a server.
    pub fn known_failure(&self, forward: &Forward, now: Instant) -> Option<Failure> {
        let key = RoutedQuestion::new(forward.route.clone(), forward.question.clone());
        let has_timed_out = |old: &CachedReply| old.has_timed_out_recently(false, now);
        match self.cache.failure(&key, now) {
            Some(failure) => Some(failure.clone()),
            None if self.is_down(&forward.route) => Some(Failure::Unreachable),
            None => {
                self.old_reply(forward, now).is_some_and(has_timed_out).then_some(Failure::Timeout)
            }
        }
    }

    /// What a client that has `asked` would get after this failure.
    pub fn last_resort(
        &self,
        asked: &Question,
        forward: &Forward,
        arrival: Arrival,
        failure: &Failure,
        now: Instant,
    ) -> LastResort {
        let is_overridden = |old: &CachedReply| matches!(failure, Failure::ErrorReply(_, error) if overrides(error, &forward.route, old));
        let stale = self.old_reply(forward, now).filter(|old| !is_overridden(old));
        let health = self.forwarder.pool(&forward.route).and_then(Pool::best_health);
        let is_looping = health == Some(Health::Looping);
        let ordinary_path = OrdinaryPath::of(&self.routes, &forward.route, arrival, is_looping);
        let stale = stale.map(|old| &old.answer);
        Fallback { routes: &self.routes, asked, forward, stale, ordinary_path }.choose(failure)
    }

    fn old_reply(&self, forward: &Forward, now: Instant) -> Option<&CachedReply> {
        self.cache.stale(&self.cache_key(forward.route.clone(), &forward.question), now)
    }
}
