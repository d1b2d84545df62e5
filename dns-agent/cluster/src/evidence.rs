//! Judges until when the objects of one of the zone's kinds count as current.
//!
//! Lists, events, bookmarks and the ends of watches all come from the API server's cache, and go on
//! coming when the server has lost etcd. So the only evidence is a probe, which passes through etcd,
//! and it counts once the watch has caught up with it.

use std::{
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use reflex_core::model::WatchKind;

use crate::update::LIVE_FOR;

/// The watch of Services is renewed this often, each time with a probe.
const SERVICES_SECONDS: u64 = 10;
/// If watches start late, a part of the delay is taken off, so that the zone stays live.
const LATE_SERVICES_SECONDS: u64 = 8;
const OTHER_SECONDS: RangeInclusive<u64> = 45..=50;
/// How much longer than Services the other kinds count as current, while their watches are open.
const OTHER_ALLOWANCE: Duration = Duration::from_secs(60);
/// The shortest watch that gets a bookmark, which the server sends about 2 s before the end.
const SHORT_SECONDS: u64 = 3;
/// Without a limit, a server that proves nothing would get more requests than a healthy one.
const MAX_SHORT_WATCHES: u32 = 2;
/// A watch that has sent nothing for this long has no backlog.
const IDLE: Duration = Duration::from_secs(1);
/// A server waits this long for its cache to catch up with a probe, and then answers from etcd.
pub const CACHE_WAIT: Duration = Duration::from_secs(3);

/// What etcd held at some time after `sent_at`.
#[derive(Clone, Debug)]
pub struct Probe {
    pub sent_at: Instant,
    pub answered_at: Instant,
    pub version: String,
    /// The number of objects. The server gives none for a selection.
    pub count: Option<usize>,
}

/// How far a list and its watch have come.
#[derive(Clone, Debug)]
pub struct Position {
    pub version: String,
    pub count: usize,
}

/// `None` unless both resource versions are numbers, as etcd's are.
pub fn is_older(version: &str, other: &str) -> Option<bool> {
    Some(version.parse::<u64>().ok()? < other.parse().ok()?)
}

impl Probe {
    pub fn latency(&self) -> Duration {
        self.answered_at - self.sent_at
    }

    fn is_reached(&self, position: &Position) -> bool {
        is_older(&position.version, &self.version) == Some(false)
    }

    /// Whether a cache that has sent all that it has is current. Its version does not always show
    /// that: before Kubernetes 1.31 or etcd 3.5.13, it stays at the kind's last change. `queued` is
    /// how long other requests wait at present.
    pub fn agrees_with(&self, position: &Position, queued: Duration) -> bool {
        let has_same_count = self.count.is_none_or(|count| count == position.count);
        self.is_reached(position) || has_same_count && self.latency() < CACHE_WAIT + queued
    }
}

pub struct Evidence {
    kind: WatchKind,
    until: Option<Instant>,
    /// When the last probe that counted was sent.
    confirmed_at: Option<Instant>,
    /// A probe that the watch has yet to catch up with.
    pending: Option<Probe>,
    probe_latency: Duration,
    /// How long the last watch took to start.
    start_delay: Duration,
    /// Since the last confirmation.
    short_watches: u32,
    /// Whether a probe has failed since the last watch began.
    has_probe_failed: bool,
}

impl Evidence {
    pub fn new(kind: WatchKind) -> Self {
        Self {
            kind,
            until: None,
            confirmed_at: None,
            pending: None,
            probe_latency: Duration::ZERO,
            start_delay: Duration::ZERO,
            short_watches: 0,
            has_probe_failed: false,
        }
    }

    /// The length of the next watch. It is short if the evidence would run out before a usual one ends.
    pub fn next_watch_seconds(&mut self, now: Instant) -> u64 {
        let usual = match self.kind {
            WatchKind::Services if self.start_delay.as_secs() >= 2 => LATE_SERVICES_SECONDS,
            WatchKind::Services => SERVICES_SECONDS,
            _ => rand::random_range(OTHER_SECONDS),
        };
        let ends_at = now + self.start_delay + Duration::from_secs(usual);
        let has_probe_failed = std::mem::take(&mut self.has_probe_failed);
        if self.until > Some(ends_at) || self.short_watches >= MAX_SHORT_WATCHES {
            return usual;
        }
        if has_probe_failed {
            // This is no time to hurry the server. Half a watch still ends within the allowance.
            self.short_watches = MAX_SHORT_WATCHES;
            return if self.kind == WatchKind::Services { usual } else { usual / 2 };
        }
        self.short_watches += 1;
        SHORT_SECONDS
    }

    /// Whether probes take so long that one must be sent along with the request for this watch.
    pub fn needs_early_probe(&self, seconds: u64) -> bool {
        self.pending.is_none() && self.probe_latency + IDLE > Duration::from_secs(seconds)
    }

    /// Returns when to probe, which is as late as the answer can come ahead of the watch's bookmark.
    pub fn note_watch(&mut self, asked_at: Instant, now: Instant, seconds: u64) -> Option<Instant> {
        self.start_delay = now - asked_at;
        let lead = Duration::from_secs(SHORT_SECONDS) + self.probe_latency;
        let is_needed = seconds > SHORT_SECONDS || self.pending.is_none();
        is_needed.then_some(now + Duration::from_secs(seconds).saturating_sub(lead))
    }

    pub fn note_probe_failure(&mut self) {
        self.has_probe_failed = true;
    }

    /// This and the two methods below return the new deadline, if there is one.
    pub fn note_probe(&mut self, probe: Probe, position: &Position) -> Option<Instant> {
        self.probe_latency = probe.latency();
        self.pending = Some(probe);
        self.note_position(position)
    }

    pub fn note_position(&mut self, position: &Position) -> Option<Instant> {
        let probe = self.pending.take_if(|probe| probe.is_reached(position))?;
        Some(self.confirm(&probe))
    }

    /// The watch has ended on time, and has sent no object since `idle_since`.
    pub fn note_end(
        &mut self,
        position: &Position,
        idle_since: Instant,
        now: Instant,
    ) -> Option<Instant> {
        let probe =
            self.pending.take_if(|probe| probe.answered_at.max(idle_since) + IDLE <= now)?;
        probe.agrees_with(position, self.start_delay).then(|| self.confirm(&probe))
    }

    /// The objects are as new as those that the probe found.
    pub fn confirm(&mut self, probe: &Probe) -> Instant {
        let allowance =
            if self.kind == WatchKind::Services { Duration::ZERO } else { OTHER_ALLOWANCE };
        self.short_watches = 0;
        self.confirmed_at = Some(probe.sent_at);
        *self.until.insert(probe.sent_at + LIVE_FOR + allowance)
    }

    /// Nothing that has been shown holds any longer.
    pub fn revoke(&mut self, now: Instant) -> Option<Instant> {
        self.confirmed_at = None;
        self.note_interruption(now)
    }

    /// The watch has stopped, so its kind loses what was left of its allowance beyond `limit`.
    pub fn note_interruption(&mut self, limit: Instant) -> Option<Instant> {
        let limit = self.confirmed_at.map_or(limit, |at| limit.max(at + LIVE_FOR));
        self.pending = None;
        self.short_watches = 0;
        self.until.filter(|until| *until > limit).map(|_| *self.until.insert(limit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    fn position(version: u64, count: usize) -> Position {
        Position { version: version.to_string(), count }
    }

    /// etcd is at version 100 and has 5 Services. The watch is at 90.
    fn probed(sent_at: Instant, latency: Duration) -> Evidence {
        let answered_at = sent_at + latency;
        let probe = Probe { sent_at, answered_at, version: "100".into(), count: Some(5) };
        let mut evidence = Evidence::new(WatchKind::Services);
        assert_eq!(evidence.note_probe(probe, &position(90, 5)), None);
        evidence
    }

    #[test]
    fn a_watch_alone_proves_nothing() {
        let start = Instant::now();
        let mut evidence = Evidence::new(WatchKind::Services);
        assert_eq!(evidence.note_position(&position(100, 5)), None);
        assert_eq!(evidence.note_end(&position(100, 5), start, start + seconds(10)), None);
    }

    #[test]
    fn a_probe_counts_from_when_it_was_sent_once_the_watch_reaches_its_version() {
        let start = Instant::now();
        let mut evidence = probed(start, seconds(4));
        assert_eq!(evidence.note_position(&position(99, 5)), None);
        assert_eq!(evidence.note_position(&position(100, 6)), Some(start + LIVE_FOR));
    }

    #[test]
    fn a_version_that_stays_behind_needs_the_same_count_a_prompt_probe_and_no_backlog() {
        let start = Instant::now();
        for (count, latency, idle_since, is_current) in
            [(5, 0, 0, true), (4, 0, 0, false), (5, 3, 0, false), (5, 0, 5, false)]
        {
            let until = probed(start, seconds(latency)).note_end(
                &position(90, count),
                start + seconds(idle_since),
                start + seconds(5),
            );
            assert_eq!(until, is_current.then_some(start + LIVE_FOR));
        }
    }

    #[test]
    fn slices_without_a_watch_are_current_no_longer_than_services() {
        let start = Instant::now();
        let probe = Probe { sent_at: start, answered_at: start, version: "1".into(), count: None };
        let mut evidence = Evidence::new(WatchKind::Slices);
        assert_eq!(evidence.confirm(&probe), start + seconds(80));
        assert_eq!(evidence.note_interruption(start + seconds(50)), Some(start + seconds(50)));
        assert_eq!(evidence.note_interruption(start + seconds(60)), None);
        assert_eq!(evidence.note_interruption(start), Some(start + LIVE_FOR));
        assert_eq!(evidence.revoke(start), Some(start));
    }

    #[test]
    fn a_server_that_proves_nothing_gets_two_short_watches_and_then_the_usual_ones() {
        let mut evidence = Evidence::new(WatchKind::Services);
        assert_eq!([(); 4].map(|()| evidence.next_watch_seconds(Instant::now())), [3, 3, 10, 10]);
    }
}
