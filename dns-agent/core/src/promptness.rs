//! Judges whether the agent answers promptly enough to be given queries.
//!
//! A punted query carries no time, so two other things show how long queries wait: how late the
//! agent's timers fire, and how long the ring stays unread.

use std::time::{Duration, Instant};

use dns_common::limits::RING_BYTES;

/// Ticks come this often while misses do, so that a stall cannot fall between two of them.
const BUSY_TICK: Duration = Duration::from_millis(25);
const IDLE_TICK: Duration = Duration::from_millis(100);
const BUSY_FOR: Duration = Duration::from_secs(1);
/// A shorter delay is ordinary scheduling.
const MIN_STALL: Duration = Duration::from_millis(20);
/// A stall counts for no more than this, so that one pause is not taken for starvation.
const MAX_STALL: Duration = Duration::from_millis(100);
/// The agent is starved once its stalls exceed half of the time between them by this much.
const STARVED_AT: Duration = Duration::from_millis(300);
/// Once the ring has not been empty for this long, new questions are handed back.
const MAX_BACKLOG: Duration = Duration::from_millis(50);
/// The same, for a while after that has happened. Under lasting overload the ring would otherwise fill
/// up again and again, and every query would wait in it.
const MAX_REPEATED_BACKLOG: Duration = Duration::from_millis(1);
const OVERLOAD_MEMORY: Duration = Duration::from_millis(200);
/// The longest that a query may take to pass through a ring that stays full.
const MAX_RING_TIME: Duration = Duration::from_millis(500);
/// An agent under a CPU limit looks well as soon as it has no work. So it rests longer each time.
const MIN_REST: Duration = Duration::from_secs(1);
const MAX_REST: Duration = Duration::from_secs(32);

struct Backlog {
    since: Instant,
    /// The bytes read since `counted_from`, up to one ring's worth.
    bytes: usize,
    counted_from: Instant,
}

#[derive(Default)]
pub struct Promptness {
    punted_at: Option<Instant>,
    backlog: Option<Backlog>,
    /// When it last was behind because of the ring.
    overloaded_at: Option<Instant>,
    stalled: Duration,
    is_starved: bool,
    rest: Duration,
    rests_until: Option<Instant>,
}

impl Promptness {
    /// Whether the kernel should leave queries to the ordinary path.
    pub fn is_starved(&self) -> bool {
        self.is_starved
    }

    /// Whether the agent should take on no work that it can hand back.
    pub fn is_behind(&self, now: Instant) -> bool {
        self.is_starved || self.is_overloaded(now)
    }

    fn is_overloaded(&self, now: Instant) -> bool {
        let is_repeat = self.overloaded_at.is_some_and(|at| now < at + OVERLOAD_MEMORY);
        let limit = if is_repeat { MAX_REPEATED_BACKLOG } else { MAX_BACKLOG };
        self.backlog.as_ref().is_some_and(|log| now > log.since + limit)
    }

    pub fn tick_interval(&self, now: Instant) -> Duration {
        if self.is_busy(now) { BUSY_TICK } else { IDLE_TICK }
    }

    fn is_busy(&self, now: Instant) -> bool {
        self.is_starved || self.punted_at.is_some_and(|at| now < at + BUSY_FOR)
    }

    /// The agent has read `bytes` from the ring.
    pub fn note_punts(&mut self, bytes: usize, is_ring_empty: bool, now: Instant) {
        self.punted_at = Some(now);
        if self.is_overloaded(now) {
            self.overloaded_at = Some(now);
        }
        if is_ring_empty {
            self.backlog = None;
            return;
        }
        let backlog =
            self.backlog.get_or_insert(Backlog { since: now, bytes: 0, counted_from: now });
        backlog.bytes += bytes;
        if backlog.bytes >= RING_BYTES {
            (backlog.bytes, backlog.counted_from) = (0, now);
        }
    }

    /// A tick that was due at `due_at` has come.
    pub fn note_tick(&mut self, due_at: Instant, now: Instant) {
        let interval = self.tick_interval(now);
        let late = now.duration_since(due_at);
        let is_ring_slow =
            self.backlog.as_ref().is_some_and(|log| now > log.counted_from + MAX_RING_TIME);
        let stall = match late {
            _ if is_ring_slow => late + interval,
            _ if late >= MIN_STALL && self.is_busy(now) => late,
            _ => Duration::ZERO,
        };
        let stalled = self.stalled + stall.min(MAX_STALL);
        self.stalled = stalled.saturating_sub(interval / 2).min(STARVED_AT);
        if self.is_starved {
            self.is_starved = !self.stalled.is_zero() || Some(now) < self.rests_until;
        } else if self.stalled == STARVED_AT {
            let is_repeat = self.rests_until.is_some_and(|at| now < at + MAX_REST);
            self.rest = if is_repeat { (self.rest * 2).min(MAX_REST) } else { MIN_REST };
            self.rests_until = Some(now + self.rest);
            self.is_starved = true;
        }
    }
}
