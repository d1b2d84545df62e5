//! Limits how many questions are open at once, for each pod and for each zone.
//!
//! A limit rises while its questions are being answered, so it holds back only those that are not.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use super::{attempt::QuestionId, waiters::Origin};
use crate::wire::Name;

/// No limit rises above this, because each open question holds a socket or a few.
const MAX_LIMIT: usize = 4096;
/// After this long with no answer, a question that would have to queue is shed.
const STALL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum LimitKey {
    PodInZone(Origin, Name),
    Pod(Origin),
    Zone(Name),
    Node,
}

impl LimitKey {
    fn initial_limit(&self) -> usize {
        match self {
            Self::PodInZone(..) => 32,
            Self::Pod(_) => 128,
            Self::Zone(_) => 256,
            Self::Node => MAX_LIMIT,
        }
    }
}

struct ConcurrencyLimit {
    limit: usize,
    in_use: usize,
    queue: VecDeque<QuestionId>,
    answered_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Admission {
    Admitted,
    Queued,
    Shed,
}

/// One question's slots. It takes one under each limit in turn, the narrowest first.
pub struct Slots {
    keys: [LimitKey; 4],
    held: usize,
    is_queued: bool,
}

impl Slots {
    pub fn new(origin: Origin, zone: Name) -> Self {
        use LimitKey::{Node, Pod, PodInZone, Zone};
        let keys = [PodInZone(origin, zone.clone()), Pod(origin), Zone(zone), Node];
        Self { keys, held: 0, is_queued: false }
    }

    /// Whether it waits because of what its own pod has open.
    pub fn is_queued_by_pod(&self) -> bool {
        self.is_queued && matches!(self.keys[self.held], LimitKey::PodInZone(..) | LimitKey::Pod(_))
    }

    /// Takes note of what `Limits::next_dequeued` has returned for this question.
    pub fn leave_queue(&mut self, admission: Admission) {
        self.is_queued = false;
        self.held += usize::from(admission == Admission::Admitted);
    }
}

#[derive(Default)]
pub struct Limits {
    /// A limit exists only while a question holds a slot under it.
    limits: HashMap<LimitKey, ConcurrencyLimit>,
    /// Questions that have left a queue, admitted or shed, and have not been told yet.
    dequeued: VecDeque<(QuestionId, Admission)>,
}

impl Limits {
    /// Takes the slots that the question still lacks, up to the first limit that is full.
    pub fn acquire(&mut self, id: QuestionId, slots: &mut Slots, now: Instant) -> Admission {
        while !slots.is_queued {
            let Some(key) = slots.keys.get(slots.held) else { return Admission::Admitted };
            let limit = self.limits.entry(key.clone()).or_insert_with(|| ConcurrencyLimit {
                limit: key.initial_limit(),
                in_use: 0,
                queue: VecDeque::new(),
                answered_at: now,
            });
            if limit.in_use < limit.limit {
                limit.in_use += 1;
                slots.held += 1;
            } else if now >= limit.answered_at + STALL || limit.queue.len() >= MAX_LIMIT / 2 {
                return Admission::Shed;
            } else {
                limit.queue.push_back(id);
                slots.is_queued = true;
            }
        }
        Admission::Queued
    }

    /// Gives back every slot that the question holds, and its place in a queue.
    pub fn release(&mut self, id: QuestionId, slots: Slots, was_answered: bool, now: Instant) {
        if slots.is_queued
            && let Some(limit) = self.limits.get_mut(&slots.keys[slots.held])
            && let Some(position) = limit.queue.iter().position(|&queued| queued == id)
        {
            limit.queue.remove(position);
        }
        for key in &slots.keys[..slots.held] {
            self.release_slot(key, was_answered, now);
        }
    }

    fn release_slot(&mut self, key: &LimitKey, was_answered: bool, now: Instant) {
        let Some(limit) = self.limits.get_mut(key) else { return };
        if was_answered {
            limit.answered_at = now;
            limit.limit = (limit.limit + usize::from(!limit.queue.is_empty())).min(MAX_LIMIT);
        } else {
            limit.limit = (limit.limit - 1).max(key.initial_limit());
        }
        limit.in_use -= 1;
        if now >= limit.answered_at + STALL {
            self.dequeued.extend(limit.queue.drain(..).map(|id| (id, Admission::Shed)));
        } else {
            let room = limit.limit.saturating_sub(limit.in_use).min(limit.queue.len());
            limit.in_use += room;
            self.dequeued.extend(limit.queue.drain(..room).map(|id| (id, Admission::Admitted)));
        }
        if limit.in_use == 0 {
            self.limits.remove(key);
        }
    }

    pub fn next_dequeued(&mut self) -> Option<(QuestionId, Admission)> {
        self.dequeued.pop_front()
    }

    /// Whether `next_dequeued` has yet to return this question. Until then its `Slots` are behind.
    pub fn is_dequeued(&self, id: QuestionId) -> bool {
        self.dequeued.iter().any(|&(dequeued, _)| dequeued == id)
    }
}
