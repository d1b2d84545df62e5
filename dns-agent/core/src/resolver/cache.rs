//! Replies of other servers, fresh (RFC 2308 for denials) and stale (RFC 8767).

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use quick_cache::{Weighter, unsync};

use crate::{forwarder::RoutedQuestion, routes::Caching, wire::Answer};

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
pub struct Cache(unsync::Cache<RoutedQuestion, CachedReply, BytesInMemory>);

impl Cache {
    pub fn new() -> Self {
        Self(unsync::Cache::with_weighter(BYTES as usize / 512, BYTES, BytesInMemory))
    }

    /// The reply, even if it has expired.
    pub fn get(&self, key: &RoutedQuestion) -> Option<&CachedReply> {
        self.0.get(key)
    }

    /// Like `get`, but it does not count as a use.
    pub fn peek(&self, key: &RoutedQuestion) -> Option<&CachedReply> {
        self.0.peek(key)
    }

    /// A reply that may be served if forwarding fails. A denial never may.
    pub fn stale(&self, key: &RoutedQuestion, now: Instant) -> Option<&CachedReply> {
        let cached = self.0.peek(key)?;
        (cached.answer.is_positive() && now < cached.expires_at + MAX_STALENESS).then_some(cached)
    }

    /// Returns the new entry. An answer that may not be kept still removes the one that it replaces.
    pub fn put(
        &mut self,
        key: &RoutedQuestion,
        answer: &Arc<Answer>,
        caching: Caching,
        now: Instant,
    ) -> Option<CachedReply> {
        let cached = CachedReply::new(answer.clone(), caching, now);
        match &cached {
            Some(cached) => self.0.insert(key.clone(), cached.clone()),
            None if answer.is_conclusive() => _ = self.0.remove(key),
            None => {}
        }
        cached
    }

    pub fn note_failure(&mut self, key: &RoutedQuestion, now: Instant) {
        if let Some(mut cached) = self.0.peek_mut(key) {
            cached.failed_at = Some(now);
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
