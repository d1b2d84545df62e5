//! What the agent's cache would hold, going by the replies that clients have got.
//!
//! A pod can forge the replies that it gets, so this is kept apart from the real cache, and nothing
//! is ever served from it.

use std::{sync::Arc, time::Instant};

use quick_cache::{Weighter, unsync};

use crate::{
    resolver::CachedReply,
    routes::Retention,
    wire::{Answer, Question},
};

const BYTES: u64 = 16 << 20;
const ENTRY_OVERHEAD: usize = 512;

#[derive(Clone)]
pub struct Entry {
    /// The reply that the agent would have fetched last.
    pub held: CachedReply,
    /// When it would first have had a reply to this question.
    pub known_since: Instant,
    /// The reply that was seen last, which is what a refresh would get.
    newest: CachedReply,
    retention: Retention,
    /// Since when the replies have had the same TTL, and when one was seen last.
    same_ttl: [Instant; 2],
}

#[derive(Clone)]
struct BytesInMemory;

impl Weighter<Question, Entry> for BytesInMemory {
    fn weight(&self, question: &Question, entry: &Entry) -> u64 {
        let bodies = entry.held.answer.body().len() + entry.newest.answer.body().len();
        (ENTRY_OVERHEAD + question.name.as_str().len() + bodies) as u64
    }
}

pub struct ShadowCache(unsync::Cache<Question, Entry, BytesInMemory>);

impl Default for ShadowCache {
    fn default() -> Self {
        Self(unsync::Cache::with_weighter(BYTES as usize / 1024, BYTES, BytesInMemory))
    }
}

impl ShadowCache {
    /// The entry, even if it has expired.
    pub fn get(&self, question: &Question) -> Option<&Entry> {
        self.0.get(question)
    }

    /// Takes a reply that has come at `now`. Returns the one that the agent would then put in the
    /// kernel, which it does from the second query on.
    pub fn learn(
        &mut self,
        question: &Question,
        answer: Arc<Answer>,
        retention: Retention,
        now: Instant,
    ) -> Option<CachedReply> {
        let old = self.get(question).cloned();
        let fresh = old.as_ref().map(|it| it.held.clone()).filter(|it| it.ttl(now).is_some());
        let Some(newest) = CachedReply::new(answer, retention, now) else {
            if fresh.is_none() {
                self.0.remove(question);
            }
            return fresh;
        };
        let held = fresh.unwrap_or_else(|| newest.clone());
        let known_since = old.as_ref().map_or(now, |it| it.known_since);
        let alike = old.as_ref().filter(|it| it.retention.ttl == retention.ttl);
        let same_ttl = [alike.map_or(now, |it| it.same_ttl[0]), now];
        let entry = Entry { held: held.clone(), known_since, newest, retention, same_ttl };
        self.0.insert(question.clone(), entry);
        old.map(|_| held)
    }

    /// What the agent would hold after asking again now. A server that counts its TTLs down gives no
    /// more time than its last reply had.
    pub fn refresh(&mut self, question: &Question, now: Instant) -> Option<CachedReply> {
        let mut entry = self.get(question)?.clone();
        let [first, last] = entry.same_ttl;
        let renewed = match last.saturating_duration_since(first).as_secs() {
            0 => entry.newest.clone(),
            _ => CachedReply::new(entry.newest.answer.clone(), entry.retention, now)?,
        };
        (renewed.expires_at > entry.held.expires_at).then(|| {
            entry.held = renewed.clone();
            self.0.insert(question.clone(), entry);
            renewed
        })
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
