//! Bounds the packets that no client asked for: hedges, retries, probes, refreshes and audits.

use std::time::Instant;

const CAPACITY: f64 = 30.0;
const PER_SECOND: f64 = 8.0;
/// Only answers earn more, so a pool that stops answering is not sent more.
const PER_ANSWER: f64 = 0.1;

/// A server that has only paused answers the queries that were moved off it too. So until it is
/// known to be down, moves have an allowance of their own, which covers one failure under load.
const EARLY_MOVES: f64 = 256.0;
const EARLY_MOVES_PER_SECOND: f64 = 1.0;

/// Where UDP is rejected, its errors use up the budget. So TCP clients' retries after an error have
/// an allowance of their own, as large as a pod's share of the connections.
const TCP_RETRIES: f64 = 16.0;
const TCP_RETRIES_PER_SECOND: f64 = 2.0;

/// Each leaves a part of the budget to the next, so that hedges cannot keep a dead server from
/// being found, nor a recovered one from coming back.
#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    Optional,
    RoutineProbe,
    /// The first probe of a server that has stopped replying.
    UrgentProbe,
}

pub struct Budget {
    balance: f64,
    early_moves: f64,
    tcp_retries: f64,
    counted_at: Instant,
}

impl Budget {
    pub fn new(now: Instant) -> Self {
        Self {
            balance: CAPACITY,
            early_moves: EARLY_MOVES,
            tcp_retries: TCP_RETRIES,
            counted_at: now,
        }
    }

    pub fn earn(&mut self) {
        self.add(PER_ANSWER, PER_ANSWER);
    }

    fn add(&mut self, packets: f64, early_moves: f64) {
        self.balance = (self.balance + packets).min(CAPACITY);
        self.early_moves = (self.early_moves + early_moves).min(EARLY_MOVES);
    }

    fn catch_up(&mut self, now: Instant) {
        let seconds = now.duration_since(self.counted_at).as_secs_f64();
        self.add(seconds * PER_SECOND, seconds * EARLY_MOVES_PER_SECOND);
        self.tcp_retries = (self.tcp_retries + seconds * TCP_RETRIES_PER_SECOND).min(TCP_RETRIES);
        self.counted_at = now;
    }

    pub fn spend_on_early_move(&mut self, now: Instant) -> bool {
        self.catch_up(now);
        take_one(&mut self.early_moves, 0.0)
    }

    pub fn spend_on_tcp_retry(&mut self, now: Instant) -> bool {
        self.catch_up(now);
        take_one(&mut self.tcp_retries, 0.0)
    }

    pub fn spend(&mut self, priority: Priority, now: Instant) -> bool {
        self.catch_up(now);
        let reserve = match priority {
            Priority::Optional => 14.0,
            Priority::RoutineProbe => 4.0,
            Priority::UrgentProbe => 0.0,
        };
        take_one(&mut self.balance, reserve)
    }
}

fn take_one(balance: &mut f64, reserve: f64) -> bool {
    let can_afford = *balance >= reserve + 1.0;
    if can_afford {
        *balance -= 1.0;
    }
    can_afford
}
