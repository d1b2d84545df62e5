//! Limits how many questions are out at once, per pod and per zone.
//!
//! A limit grows while its questions are being answered, so it binds only those that are not.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use super::{FlightId, Origin};
use crate::wire::Name;

/// Each question that is out holds a socket or a few.
const MAX_WIDTH: usize = 4096;
/// After this long with no answer, whatever would queue is shed.
const STALL: Duration = Duration::from_secs(2);

/// In the order in which a question passes them, narrowest first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum GateKey {
    PodInZone(Origin, Name),
    Pod(Origin),
    Zone(Name),
    Node,
}

impl GateKey {
    pub fn chain(origin: Origin, zone: Name) -> [Self; 4] {
        [Self::PodInZone(origin, zone.clone()), Self::Pod(origin), Self::Zone(zone), Self::Node]
    }

    fn first_width(&self) -> usize {
        match self {
            Self::PodInZone(..) => 32,
            Self::Pod(_) => 128,
            Self::Zone(_) => 256,
            Self::Node => MAX_WIDTH,
        }
    }
}

struct Gate {
    width: usize,
    held: usize,
    queue: VecDeque<FlightId>,
    answered_at: Instant,
}

#[derive(Debug, PartialEq)]
pub enum Admission {
    Passed,
    Queued,
    Shed,
}

#[derive(Default)]
pub struct Gates(HashMap<GateKey, Gate>);

impl Gates {
    pub fn enter(&mut self, key: &GateKey, flight: FlightId, now: Instant) -> Admission {
        let new =
            || Gate { width: key.first_width(), held: 0, queue: VecDeque::new(), answered_at: now };
        let gate = self.0.entry(key.clone()).or_insert_with(new);
        if gate.held < gate.width {
            gate.held += 1;
            Admission::Passed
        } else if now >= gate.answered_at + STALL || gate.queue.len() >= MAX_WIDTH / 2 {
            Admission::Shed
        } else {
            gate.queue.push_back(flight);
            Admission::Queued
        }
    }

    pub fn leave_queue(&mut self, key: &GateKey, flight: FlightId) {
        if let Some(gate) = self.0.get_mut(key)
            && let Some(at) = gate.queue.iter().position(|&queued| queued == flight)
        {
            gate.queue.remove(at);
        }
    }

    /// Gives a place back, and returns what becomes of those that were queued.
    pub fn release(
        &mut self,
        key: &GateKey,
        was_answered: bool,
        now: Instant,
    ) -> Vec<(FlightId, Admission)> {
        let Some(gate) = self.0.get_mut(key) else { return Vec::new() };
        if was_answered {
            gate.answered_at = now;
            gate.width = (gate.width + usize::from(!gate.queue.is_empty())).min(MAX_WIDTH);
        } else {
            gate.width = (gate.width - 1).max(key.first_width());
        }
        gate.held -= 1;
        let moved = if now >= gate.answered_at + STALL {
            gate.queue.drain(..).map(|flight| (flight, Admission::Shed)).collect()
        } else {
            let room = gate.width.saturating_sub(gate.held).min(gate.queue.len());
            gate.held += room;
            gate.queue.drain(..room).map(|flight| (flight, Admission::Passed)).collect()
        };
        if gate.held == 0 {
            self.0.remove(key);
        }
        moved
    }
}
