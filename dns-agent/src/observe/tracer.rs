//! Passes query events to the query log and to whoever is tracing. It never waits for either.

use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use dns_common::{
    maps::ON_NODE,
    verdict::{AnyHook, Outcome},
};
use reflex_core::{
    event::QueryEvent,
    traces::{PacketKind, Passed, TracedPacket},
    wire::frame::Datagram,
};
use tokio::sync::{mpsc, watch};

use crate::{
    control::{TraceFilter, TracedQuery},
    query_log::QueryLog,
};

const BACKLOG: usize = 4096;

struct Reader {
    filter: TraceFilter,
    queries: mpsc::Sender<TracedQuery>,
    missed: Arc<AtomicU64>,
}

/// A query that the agent has put back on the ordinary path, so that its reply is still to come.
pub enum HandedBack {
    Query(Passed),
    /// No hook will trace it.
    Packet(TracedPacket),
}

pub struct Tracer {
    readers: Mutex<Vec<Reader>>,
    has_readers: AtomicBool,
    pub log: Option<QueryLog>,
    /// Follows `is_on`.
    pub switch: watch::Sender<bool>,
    handed_back: mpsc::Sender<HandedBack>,
}

pub struct Subscription<'a> {
    tracer: &'a Tracer,
    pub queries: mpsc::Receiver<TracedQuery>,
    /// How many queries were dropped because its backlog was full.
    pub missed: Arc<AtomicU64>,
}

impl Tracer {
    pub fn new(log: Option<QueryLog>) -> (Self, mpsc::Receiver<HandedBack>) {
        let (handed_back, receiver) = mpsc::channel(BACKLOG);
        let switch = watch::Sender::new(log.is_some());
        let (readers, has_readers) = Default::default();
        (Self { readers, has_readers, log, switch, handed_back }, receiver)
    }

    fn readers(&self) -> MutexGuard<'_, Vec<Reader>> {
        self.readers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_on(&self) -> bool {
        self.log.is_some() || self.has_readers.load(Relaxed)
    }

    fn set_has_readers(&self, is_so: bool) {
        self.has_readers.store(is_so, Relaxed);
        self.switch.send_if_modified(|was_on| std::mem::replace(was_on, self.is_on()) != *was_on);
    }

    pub fn subscribe(&self, filter: TraceFilter) -> Subscription<'_> {
        let (sender, queries) = mpsc::channel(BACKLOG);
        let missed = Arc::<AtomicU64>::default();
        let mut readers = self.readers();
        readers.push(Reader { filter, queries: sender, missed: missed.clone() });
        self.set_has_readers(true);
        Subscription { tracer: self, queries, missed }
    }

    pub fn publish(&self, event: QueryEvent) {
        if self.has_readers.load(Relaxed) {
            let query = TracedQuery::from(&event);
            for reader in self.readers().iter().filter(|reader| reader.filter.admits(&query)) {
                match reader.queries.try_reserve() {
                    Ok(slot) => slot.send(query.clone()),
                    Err(_) => _ = reader.missed.fetch_add(1, Relaxed),
                }
            }
        }
        if let Some(log) = &self.log {
            log.push(event);
        }
    }

    /// The query is published once its reply has been seen, or is overdue.
    pub fn hand_back(&self, query: HandedBack) {
        if self.handed_back.try_send(query).is_err() {
            self.count_missed(1);
        }
    }

    /// For a punt that is handed back before the resolver has seen it. A pod's hook traces it again,
    /// but the node's takes it for one of the agent's own queries.
    pub fn hand_back_unread(&self, link: u32, query: &Datagram, outcome: Outcome) {
        if link & ON_NODE != 0 && self.is_on() {
            self.hand_back(HandedBack::Packet(TracedPacket {
                kind: PacketKind::Query(outcome),
                link,
                hook: AnyHook::Node,
                client: query.from.socket,
                server: query.to.socket,
                at: Instant::now(),
                time: SystemTime::now(),
                took: Duration::ZERO,
                payload: query.payload.clone(),
                len: query.payload.len(),
            }));
        }
    }

    /// This many packets have not been traced.
    pub fn count_missed(&self, count: u64) {
        self.readers().iter().for_each(|reader| _ = reader.missed.fetch_add(count, Relaxed));
        self.log.iter().for_each(|log| log.count_dropped(count));
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        self.queries.close();
        let mut readers = self.tracer.readers();
        readers.retain(|reader| !reader.queries.is_closed());
        self.tracer.set_has_readers(!readers.is_empty());
    }
}
