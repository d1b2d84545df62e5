//! Replies of other servers: fresh (RFC 2308 for denials), stale (RFC 8767) and failed (RFC 9520).

use std::{
    iter,
    sync::Arc,
    time::{Duration, Instant},
};

use quick_cache::{Weighter, unsync};

use super::effect::HotReply;
use crate::{
    forwarder::{Failure, Origin, RoutedQuestion},
    routes::{Retention, Route},
    wire::{Answer, Question},
    zone::Scope,
};

const BYTES: u64 = 16 << 20;
const ENTRY_OVERHEAD: usize = 320;
const FAILURES: usize = 1024;
/// For this long after forwarding has timed out, a stale reply is served without waiting.
const TIMEOUT_MEMORY: Duration = Duration::from_secs(30);
/// A longer body may not fit in 512 bytes beside its question.
const MAX_UNTRUNCATED_BODY: usize = 240;

#[derive(Clone)]
pub struct CachedReply {
    pub answer: Arc<Answer>,
    pub expires_at: Instant,
    /// Seconds of TTL that are left when it expires here.
    pub ttl_surplus: u32,
    pub yields_to_errors: bool,
    /// For UDP clients, and for TCP clients.
    timed_out_at: [Option<Instant>; 2],
    /// How many restarts of cluster DNS came before it.
    restarts: u32,
}

impl CachedReply {
    /// `None` if the reply may not be kept.
    pub fn new(answer: Arc<Answer>, retention: Retention, now: Instant) -> Option<Self> {
        let (ttl, lifetime) = retention.ttl.zip(retention.lifetime)?;
        let expires_at = now + Duration::from_secs(lifetime.into());
        Some(Self {
            answer,
            expires_at,
            ttl_surplus: ttl.saturating_sub(lifetime),
            yields_to_errors: retention.yields_to_errors,
            timed_out_at: [None; 2],
            restarts: 0,
        })
    }

    /// `None` once it has expired.
    pub fn ttl(&self, now: Instant) -> Option<u32> {
        let left = self.expires_at.checked_duration_since(now).filter(|left| !left.is_zero())?;
        Some(left.as_secs_f64().ceil() as u32 + self.ttl_surplus)
    }

    pub fn to_hot(&self, question: &Question, scopes: Vec<Scope>, origin: Origin) -> HotReply {
        HotReply {
            question: question.clone(),
            answer: self.answer.clone(),
            expires_at: self.expires_at,
            ttl_surplus: self.ttl_surplus,
            scopes,
            origin,
            search: None,
        }
    }

    /// A client that comes back over TCP for the rest of a stale reply has already waited over UDP.
    pub fn has_timed_out_recently(&self, is_for_tcp: bool, now: Instant) -> bool {
        let [over_udp, over_tcp] =
            self.timed_out_at.map(|at| at.is_some_and(|at| now < at + TIMEOUT_MEMORY));
        let may_be_truncated = self.answer.body().len() > MAX_UNTRUNCATED_BODY;
        if is_for_tcp { over_tcp || over_udp && may_be_truncated } else { over_udp }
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
    /// Each with the time until which it is the answer.
    failures: unsync::Cache<RoutedQuestion, (Failure, Instant)>,
    max_staleness: Duration,
    /// How often cluster DNS has restarted, and when it last did.
    restarts: u32,
    restarted_at: Option<Instant>,
}

impl Cache {
    pub fn new(max_staleness: Duration) -> Self {
        let replies = unsync::Cache::with_weighter(BYTES as usize / 512, BYTES, BytesInMemory);
        let failures = unsync::Cache::new(FAILURES);
        Self {
            replies,
            routes: Vec::new(),
            failures,
            max_staleness,
            restarts: 0,
            restarted_at: None,
        }
    }

    /// The reply, even if it has expired.
    pub fn get(&self, key: &RoutedQuestion) -> Option<CachedReply> {
        self.replies.get(key).map(|cached| self.as_of_last_restart(key, cached))
    }

    /// Like `get`, but it does not count as a use.
    pub fn peek(&self, key: &RoutedQuestion) -> Option<CachedReply> {
        self.replies.peek(key).map(|cached| self.as_of_last_restart(key, cached))
    }

    /// The replies of cluster DNS expire now, as its own copies have. They may still be served stale.
    pub fn note_restart(&mut self, now: Instant) {
        self.restarts = self.restarts.wrapping_add(1);
        self.restarted_at = Some(now);
    }

    /// Applying a restart on each read spares a pass over the whole cache.
    fn as_of_last_restart(&self, key: &RoutedQuestion, cached: &CachedReply) -> CachedReply {
        let is_older = key.route == Route::ClusterDns && cached.restarts != self.restarts;
        let end = self.restarted_at.filter(|_| is_older).unwrap_or(cached.expires_at);
        CachedReply { expires_at: cached.expires_at.min(end), ..cached.clone() }
    }

    /// A reply that may be served if forwarding fails. That includes denials, since a lookup by libc
    /// needs an answer for each type and each step of its search list.
    pub fn stale(&self, key: &RoutedQuestion, now: Instant) -> Option<&CachedReply> {
        let cached = self.replies.peek(&self.stale_key(key)?)?;
        (now.saturating_duration_since(cached.expires_at) < self.max_staleness).then_some(cached)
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
        retention: Retention,
        now: Instant,
    ) -> Option<CachedReply> {
        let cached = CachedReply::new(answer.clone(), retention, now);
        match &cached {
            Some(cached) => {
                if !self.routes.contains(&key.route) {
                    self.routes.push(key.route.clone());
                }
                let stored = CachedReply { restarts: self.restarts, ..cached.clone() };
                self.replies.insert(key.clone(), stored);
            }
            None if answer.is_conclusive() => self.remove(key),
            None => {}
        }
        cached
    }

    /// By whichever route the replies came.
    pub fn remove(&mut self, key: &RoutedQuestion) {
        self.replies.remove(key);
        for other in by_other_routes(&self.routes, key) {
            self.replies.remove(&other);
        }
    }

    pub fn failure(&self, key: &RoutedQuestion, now: Instant) -> Option<&Failure> {
        self.failures.get(key).filter(|(_, until)| now < *until).map(|(failure, _)| failure)
    }

    pub fn put_failure(&mut self, key: RoutedQuestion, failure: &Failure, until: Instant) {
        self.failures.insert(key, (failure.without_records(), until));
    }

    pub fn note_timeout(&mut self, key: &RoutedQuestion, is_for_tcp: bool, now: Instant) {
        if let Some(mut cached) = self.stale_key(key).and_then(|key| self.replies.peek_mut(&key)) {
            cached.timed_out_at[usize::from(is_for_tcp)] = Some(now);
        }
    }

    /// Returns how many replies have gone. A remembered failure has no answer.
    pub fn remove_if(
        &mut self,
        mut is_hit: impl FnMut(&Question, Option<&Answer>) -> bool,
    ) -> usize {
        let replies = self.replies.iter().map(|(key, cached)| (key, Some(&*cached.answer)));
        let entries = replies.chain(self.failures.iter().map(|(key, _)| (key, None)));
        let hits = entries.filter(|&(key, answer)| is_hit(&key.question, answer));
        let keys = Vec::from_iter(hits.map(|(key, _)| key.clone()));
        for key in &keys {
            self.replies.remove(key);
            self.failures.remove(key);
        }
        keys.len()
    }

    pub fn clear(&mut self) {
        self.replies.clear();
        self.routes.clear();
        self.failures.clear();
    }
}

/// The same question by each other of `routes` that could have carried it.
fn by_other_routes(routes: &[Route], key: &RoutedQuestion) -> impl Iterator<Item = RoutedQuestion> {
    let holds_name = |zone| key.question.name.within(zone).is_some();
    routes
        .iter()
        .filter(move |route| **route != key.route && route.stub_zone().is_none_or(holds_name))
        .map(|route| RoutedQuestion::new(route.clone(), key.question.clone()))
}
