//! Replies of other servers, fresh (RFC 2308 for denials) and stale (RFC 8767).

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use quick_cache::{Weighter, unsync};

use crate::wire::{Answer, Question};

const BYTES: u64 = 16 << 20;
const ENTRY_OVERHEAD: usize = 320;
const MAX_TTL: u32 = 3600;
const MAX_DENIAL_TTL: u32 = 900;
/// Nothing tells the agent when a cluster name that it had to ask for changes.
const CLUSTER_NAME_LIFE: u32 = 1;
const MAX_STALENESS: Duration = Duration::from_secs(24 * 3600);
/// For this long after asking failed, a stale reply is served without waiting.
const FAILURE_MEMORY: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Entry {
    pub answer: Arc<Answer>,
    pub expires_at: Instant,
    /// Seconds of TTL that are left when it expires here.
    pub ttl_surplus: u32,
    failed_at: Option<Instant>,
}

impl Entry {
    /// `None` once it has expired.
    pub fn ttl(&self, now: Instant) -> Option<u32> {
        let left = self.expires_at.checked_duration_since(now).filter(|left| !left.is_zero())?;
        Some(left.as_secs_f64().ceil() as u32 + self.ttl_surplus)
    }

    pub fn has_failed_lately(&self, now: Instant) -> bool {
        self.failed_at.is_some_and(|at| now < at + FAILURE_MEMORY)
    }
}

#[derive(Clone)]
struct Size;

impl Weighter<Question, Entry> for Size {
    fn weight(&self, question: &Question, entry: &Entry) -> u64 {
        (ENTRY_OVERHEAD + question.name.as_str().len() + entry.answer.body().len() * 5 / 4) as u64
    }
}

/// Its eviction favours names that were asked for twice, so a flood of new ones displaces few.
pub struct Cache(unsync::Cache<Question, Entry, Size>);

impl Cache {
    pub fn new() -> Self {
        Self(unsync::Cache::with_weighter(BYTES as usize / 512, BYTES, Size))
    }

    pub fn get(&self, question: &Question) -> Option<&Entry> {
        self.0.get(question)
    }

    /// Without counting as a use.
    pub fn peek(&self, question: &Question) -> Option<&Entry> {
        self.0.peek(question)
    }

    /// A reply that may be served for want of a better. A denial never may.
    pub fn stale(&self, question: &Question, now: Instant) -> Option<&Entry> {
        self.0
            .peek(question)
            .filter(|it| it.answer.is_positive() && now < it.expires_at + MAX_STALENESS)
    }

    /// Replaces what was known, even with nothing if the reply may not be cached.
    pub fn put(
        &mut self,
        question: &Question,
        answer: Arc<Answer>,
        is_cluster_name: bool,
        now: Instant,
    ) -> Option<Entry> {
        let Some(ttl) = answer.ttl() else {
            if answer.is_verdict() {
                self.0.remove(question);
            }
            return None;
        };
        let ttl = ttl.min(if answer.is_positive() { MAX_TTL } else { MAX_DENIAL_TTL });
        let life = if is_cluster_name { CLUSTER_NAME_LIFE } else { ttl };
        let expires_at = now + Duration::from_secs(life.into());
        let entry = Entry { answer, expires_at, ttl_surplus: ttl - life, failed_at: None };
        self.0.insert(question.clone(), entry.clone());
        Some(entry)
    }

    pub fn note_failure(&mut self, question: &Question, now: Instant) {
        if let Some(mut entry) = self.0.peek_mut(question) {
            entry.failed_at = Some(now);
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
