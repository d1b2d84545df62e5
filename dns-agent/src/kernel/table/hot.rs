//! Backends' replies that are asked for often: letting them in, refreshing them and ending them.

use std::time::{Duration, Instant};

use super::{Entry, Kind, Table};
use crate::{
    kernel::{
        monotonic_ns,
        record::{self, Encoded, Expiry},
    },
    resolver::{Hot, Origin},
    wire::Question,
};

const MAX_HOT: usize = 8192;
/// So that one pod cannot take all the room.
const MAX_HOT_PER_ORIGIN: usize = MAX_HOT / 4;
const REFRESH_LEAD: Duration = Duration::from_millis(500);
/// The datapath's clock is behind by up to three ticks, which must not add a second to a TTL.
const CLOCK_LAG: Duration = Duration::from_millis(30);

#[derive(Clone, Copy, PartialEq)]
pub struct Heat {
    expires_at: Instant,
    pub due_at: Instant,
    pub origin: Origin,
}

impl Table {
    pub fn promote(&mut self, hot: Hot, now: Instant) {
        let Hot { question, answer, expires_at, ttl_surplus, scopes, origin } = hot;
        let key = record::key(self.seed, &question.name, question.qtype.into());
        let known = self.entries.get(&key);
        let origin = match known.map(|entry| &entry.kind) {
            _ if !question.is_plain() || !self.fits(&question, &answer) || expires_at <= now => {
                return;
            }
            Some(Kind::Hot(known)) if known.expires_at == expires_at => return,
            Some(Kind::Hot(known)) => known.origin,
            _ if self.hot.len() >= MAX_HOT
                || self.hot_by_origin.get(&origin) >= Some(&MAX_HOT_PER_ORIGIN) =>
            {
                return;
            }
            _ => origin,
        };
        self.displaced.extend(
            known
                .filter(|entry| entry.kind == Kind::Preloaded)
                .map(|entry| entry.scopes[0].clone()),
        );
        let left = expires_at.saturating_duration_since(Instant::now() + CLOCK_LAG);
        let expiry = Expiry { at_ns: monotonic_ns() + left.as_nanos() as u64, ttl_surplus };
        if let Some(record) =
            Encoded::new(self.seed, &question.name, question.qtype.into(), &answer, expiry)
        {
            let due_at =
                Some(expires_at - REFRESH_LEAD).filter(|&at| at > now).unwrap_or(expires_at);
            self.write(
                &record,
                question,
                Kind::Hot(Heat { expires_at, due_at, origin }.into()),
                scopes,
            );
        }
    }

    pub fn forget_hot(&mut self) {
        while let Some(&(_, key)) = self.hot.first() {
            self.remove(key);
        }
    }

    pub fn wakes_at(&self) -> Option<Instant> {
        self.hot.first().map(|timer| timer.0)
    }

    /// Removes hot replies that have expired, and returns those that are worth a refresh.
    pub fn poll(&mut self, now: Instant) -> Vec<Question> {
        let mut wanted = Vec::new();
        while let Some(&(due, key)) = self.hot.first().filter(|timer| timer.0 <= now) {
            match self.entries.get_mut(&key) {
                Some(Entry { kind: Kind::Hot(heat), question, shelf, .. })
                    if now < heat.expires_at =>
                {
                    self.hot.remove(&(due, key));
                    self.hot.insert((heat.expires_at, key));
                    heat.due_at = heat.expires_at;
                    wanted.extend(self.shelves.was_asked(key, *shelf).then(|| question.clone()));
                }
                _ => self.remove(key),
            }
        }
        wanted
    }
}
