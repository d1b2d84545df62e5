//! Replies of other servers, fresh (RFC 2308 for denials) and stale (RFC 8767).

use std::{
    iter,
    sync::Arc,
    time::{Duration, Instant},
};

use quick_cache::{Weighter, unsync};

use crate::{
    forwarder::RoutedQuestion,
    routes::{Caching, Route},
    wire::Answer,
};

const BYTES: u64 = 16 << 20;
const ENTRY_OVERHEAD: usize = 320;
const MAX_TTL: u32 = 3600;
const MAX_DENIAL_TTL: u32 = 900;
/// The seconds for which `Caching::Briefly` keeps a reply.
const BRIEF_LIFETIME: u32 = 1;
const MAX_STALENESS: Duration = Duration::from_secs(24 * 3600);
/// For this long after forwarding has failed, a stale reply is served without waiting.
const FAILURE_MEMORY: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct CachedReply {
    pub answer: Arc<Answer>,
    pub expires_at: Instant,
    /// Seconds of TTL that are left when it expires here.
    pub ttl_surplus: u32,
    failed_at: Option<Instant>,
}

impl CachedReply {
    /// `None` if the reply may not be kept.
    pub fn new(answer: Arc<Answer>, caching: Caching, now: Instant) -> Option<Self> {
        let ttl = answer.ttl()?.min(if answer.is_positive() { MAX_TTL } else { MAX_DENIAL_TTL });
        let lifetime = match caching {
            Caching::ForItsTtl => ttl,
            Caching::Briefly => BRIEF_LIFETIME,
            Caching::Never => return None,
        };
        let expires_at = now + Duration::from_secs(lifetime.into());
        Some(Self { answer, expires_at, ttl_surplus: ttl - lifetime, failed_at: None })
    }

    /// `None` once it has expired.
    pub fn ttl(&self, now: Instant) -> Option<u32> {
        let left = self.expires_at.checked_duration_since(now).filter(|left| !left.is_zero())?;
        Some(left.as_secs_f64().ceil() as u32 + self.ttl_surplus)
    }

    pub fn has_failed_recently(&self, now: Instant) -> bool {
        self.failed_at.is_some_and(|at| now < at + FAILURE_MEMORY)
    }
}

#[derive(Clone)]
struct BytesInMemory;

impl Weighter<RoutedQuestion, CachedReply> for BytesInMemory {
    fn weight(&self, key: &RoutedQuestion, cached: &CachedReply) -> u64 {
        let name = key.question.name.as_str();
        (ENTRY_OVERHEAD + name.len() + cached.answer.body().len() * 5 / 4) as u64
    }
}

/// Eviction favours names that were asked for twice, so a flood of new names displaces few others.
pub struct Cache {
    replies: unsync::Cache<RoutedQuestion, CachedReply, BytesInMemory>,
    /// The routes that replies have come by.
    routes: Vec<Route>,
}

impl Cache {
    pub fn new() -> Self {
        let replies = unsync::Cache::with_weighter(BYTES as usize / 512, BYTES, BytesInMemory);
        Self { replies, routes: Vec::new() }
    }

    /// The reply, even if it has expired.
    pub fn get(&self, key: &RoutedQuestion) -> Option<&CachedReply> {
        self.replies.get(key)
    }

    /// Like `get`, but it does not count as a use.
    pub fn peek(&self, key: &RoutedQuestion) -> Option<&CachedReply> {
        self.replies.peek(key)
    }

    /// A reply that may be served if forwarding fails. A denial never may.
    pub fn stale(&self, key: &RoutedQuestion, now: Instant) -> Option<&CachedReply> {
        let cached = self.replies.peek(&self.stale_key(key)?)?;
        (cached.answer.is_positive() && now < cached.expires_at + MAX_STALENESS).then_some(cached)
    }

    /// A route with no reply of its own falls back on another's. That happens when cluster DNS is
    /// listed as ready again but does not answer, and a stand-in has answered meanwhile.
    fn stale_key(&self, key: &RoutedQuestion) -> Option<RoutedQuestion> {
        let mut keys = iter::once(key.clone()).chain(by_other_routes(&self.routes, key));
        keys.find(|key| self.replies.contains_key(key))
    }

    /// Returns the new entry. An answer that may not be kept still removes the older ones, by
    /// whichever route they came.
    pub fn put(
        &mut self,
        key: &RoutedQuestion,
        answer: &Arc<Answer>,
        caching: Caching,
        now: Instant,
    ) -> Option<CachedReply> {
        let cached = CachedReply::new(answer.clone(), caching, now);
        match &cached {
            Some(cached) => {
                if !self.routes.contains(&key.route) {
                    self.routes.push(key.route.clone());
                }
                self.replies.insert(key.clone(), cached.clone());
            }
            None if answer.is_conclusive() => {
                self.replies.remove(key);
                for other in by_other_routes(&self.routes, key) {
                    self.replies.remove(&other);
                }
            }
            None => {}
        }
        cached
    }

    pub fn note_failure(&mut self, key: &RoutedQuestion, now: Instant) {
        if let Some(mut cached) = self.stale_key(key).and_then(|key| self.replies.peek_mut(&key)) {
            cached.failed_at = Some(now);
        }
    }

    pub fn clear(&mut self) {
        self.replies.clear();
        self.routes.clear();
    }
}

/// The same question by each other of `routes` that could have carried it.
fn by_other_routes(routes: &[Route], key: &RoutedQuestion) -> impl Iterator<Item = RoutedQuestion> {
    let holds_name = |zone| key.question.name.within(zone).is_some();
    routes
        .iter()
        .filter(move |route| **route != key.route && route.stub_zone().is_none_or(holds_name))
        .map(|route| RoutedQuestion { route: route.clone(), question: key.question.clone() })
}
