//! How long the names of each domain take, so that a slow domain is not asked twice for being slow.

use std::time::{Duration, Instant};

use quick_cache::unsync;

use super::rtt::Rtt;

const DOMAINS: usize = 4096;
/// A few hedges and retries show whether they help. More are sent only after an answer.
const EXTRAS_PER_ANSWER: u8 = 3;
/// Where UDP is lost, only an extra over TCP can bring that answer, so one is still sent this often.
const TCP_EXTRA_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub struct DomainHistory {
    rtt: Option<Rtt>,
    /// For UDP clients, and for TCP clients.
    extras_since_answer: [u8; 2],
    tcp_extra_at: Option<Instant>,
}

impl DomainHistory {
    pub fn usual_max_rtt(&self) -> Option<Duration> {
        self.rtt.map(Rtt::usual_max)
    }

    /// How long a TCP client waits for a datagram that may be lost. Other clients' lost datagrams
    /// raise the usual maximum by seconds, and the mean far less.
    pub fn max_wait_for_tcp_client(&self) -> Duration {
        self.rtt.map_or(Duration::ZERO, |rtt| 2 * rtt.smoothed)
    }

    pub fn allows_extra(&self, is_for_tcp: bool, now: Instant) -> bool {
        self.extras_since_answer[usize::from(is_for_tcp)] < EXTRAS_PER_ANSWER
            || is_for_tcp && self.tcp_extra_at.is_some_and(|at| now >= at + TCP_EXTRA_INTERVAL)
    }
}

/// The key is the hash of a name's parent.
pub struct History(unsync::Cache<u64, DomainHistory>);

impl History {
    pub fn new() -> Self {
        Self(unsync::Cache::new(DOMAINS))
    }

    pub fn get(&self, domain: u64) -> DomainHistory {
        self.0.get(&domain).copied().unwrap_or_default()
    }

    pub fn note_extra(&mut self, domain: u64, is_for_tcp: bool, now: Instant) {
        let mut history = self.get(domain);
        let extras = &mut history.extras_since_answer[usize::from(is_for_tcp)];
        *extras = extras.saturating_add(1);
        if is_for_tcp {
            history.tcp_extra_at = Some(now);
        }
        self.0.insert(domain, history);
    }

    pub fn note_answer(&mut self, domain: u64, took: Duration) {
        let rtt = Some(Rtt::updated(self.get(domain).rtt, took));
        self.0.insert(domain, DomainHistory { rtt, ..Default::default() });
    }
}
