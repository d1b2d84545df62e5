//! Counts the outside domains that resolve, and those that fail.
//!
//! A share of queries cannot tell an outage from one client that keeps asking for one broken name.
//! Here each registered domain counts once, by its latest result, however often it is asked for.

use std::time::{Duration, Instant};

use dns_common::hash::name_hash;
use hickory_proto::op::ResponseCode;
use quick_cache::unsync;

use super::attempt::Failure;
use crate::wire::Name;

const MAX_DOMAINS: usize = 512;
/// `ReflexOutsideNamesFailing` waits for longer than this, so that a brief outage does not raise it.
const MEMORY: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DomainCounts {
    pub answered: usize,
    pub failed: usize,
}

struct LatestResult {
    has_failed: bool,
    at: Instant,
}

pub struct OutsideDomains {
    /// By the hash of the domain.
    results: unsync::Cache<u64, LatestResult>,
    seed: u64,
}

impl OutsideDomains {
    pub fn new(seed: u64) -> Self {
        Self { results: unsync::Cache::new(MAX_DOMAINS), seed }
    }

    /// NXDOMAIN counts neither way. A nearby server may go on denying the names of the search list
    /// while it can resolve nothing else.
    pub fn note_reply(&mut self, name: &Name, rcode: ResponseCode, now: Instant) {
        let Some(key) = self.key(name) else { return };
        if rcode != ResponseCode::NXDomain {
            self.results.insert(key, LatestResult { has_failed: false, at: now });
        } else if self.results.peek(&key).is_some_and(|latest| latest.has_failed) {
            self.results.remove(&key);
        }
    }

    pub fn note_failure(&mut self, name: &Name, failure: &Failure, now: Instant) {
        if matches!(failure, Failure::ErrorReply(..) | Failure::Unreachable | Failure::Timeout)
            && let Some(key) = self.key(name)
        {
            self.results.insert(key, LatestResult { has_failed: true, at: now });
        }
    }

    pub fn counts(&self, now: Instant) -> DomainCounts {
        let mut counts = DomainCounts::default();
        for (_, latest) in self.results.iter().filter(|(_, latest)| now < latest.at + MEMORY) {
            *(if latest.has_failed { &mut counts.failed } else { &mut counts.answered }) += 1;
        }
        counts
    }

    fn key(&self, name: &Name) -> Option<u64> {
        let domain = psl::domain(name.as_str().as_bytes())?;
        Some(name_hash(self.seed, domain.as_bytes()))
    }
}
