//! The entries that wait to be written. Adding one takes no lock and wakes no thread.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    mpsc,
};

use dns_common::limits::NANOS_PER_SECOND;
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use reflex_core::event::QueryEvent;
use reflex_kernel::monotonic_ns;

/// About a second's worth at 30,000 queries a second.
const MAX_BYTES: usize = 16 << 20;
/// For this long after a drop, `status` calls it a problem.
const DROP_MEMORY_NS: u64 = 60 * NANOS_PER_SECOND;

fn bytes_of(event: &QueryEvent) -> usize {
    let pod = event.pod.as_ref().map_or(0, |pod| pod.namespace.len() + pod.name.len());
    let reply = event.reply.as_ref().map_or(0, |reply| reply.len());
    size_of::<QueryEvent>() + 96 + pod + event.question.name.as_str().len() + reply
}

#[derive(Default)]
pub struct Counts {
    queued_bytes: AtomicUsize,
    pub written: Counter,
    dropped: Counter,
    is_dropping_until_ns: AtomicU64,
    /// Whether the last attempt to connect or to write has failed.
    pub is_failing: AtomicBool,
}

impl Counts {
    pub fn count_dropped(&self, count: u64) {
        self.dropped.inc_by(count);
        self.is_dropping_until_ns.store(monotonic_ns() + DROP_MEMORY_NS, Relaxed);
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.get()
    }
}

pub struct QueryLog {
    sender: mpsc::Sender<QueryEvent>,
    counts: Arc<Counts>,
}

/// The writer's end.
pub struct Entries {
    receiver: mpsc::Receiver<QueryEvent>,
    pub counts: Arc<Counts>,
}

pub fn queue() -> (QueryLog, Entries) {
    let ((sender, receiver), counts) = (mpsc::channel(), Arc::<Counts>::default());
    (QueryLog { sender, counts: counts.clone() }, Entries { receiver, counts })
}

impl QueryLog {
    /// Drops the entry if there is no room.
    pub fn push(&self, event: QueryEvent) {
        let bytes = bytes_of(&event);
        let grown = |queued| Some(queued + bytes).filter(|&sum| sum <= MAX_BYTES);
        let has_room = self.counts.queued_bytes.fetch_update(Relaxed, Relaxed, grown).is_ok();
        if !(has_room && self.sender.send(event).is_ok()) {
            self.count_dropped(1);
        }
    }

    pub fn count_dropped(&self, count: u64) {
        self.counts.count_dropped(count);
    }

    /// What is wrong with the log now, and what to do.
    pub fn problem(&self) -> Option<&'static str> {
        if self.counts.is_failing.load(Relaxed) {
            Some("The query log cannot be written. The agent's log says why.")
        } else if monotonic_ns() < self.counts.is_dropping_until_ns.load(Relaxed) {
            Some("The query log has dropped entries in the last minute. Check what reads it.")
        } else {
            None
        }
    }

    pub fn register(&self, registry: &mut Registry) {
        let entries = Family::<[(&'static str, &'static str); 1], Counter>::default();
        for (result, count) in
            [("written", &self.counts.written), ("dropped", &self.counts.dropped)]
        {
            entries.get_or_create(&[("result", result)]).inc_by(count.get());
        }
        registry.register("query_log_entries", "Entries of the query log, by result", entries);
    }
}

impl Entries {
    pub fn pop(&self) -> Option<QueryEvent> {
        let event = self.receiver.try_recv().ok()?;
        self.counts.queued_bytes.fetch_sub(bytes_of(&event), Relaxed);
        Some(event)
    }
}
