//! Passes query events to whoever is tracing. It never waits for a reader.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use reflex_core::event::QueryEvent;
use tokio::sync::mpsc;

use crate::control::{TraceFilter, TracedQuery};

const BACKLOG: usize = 4096;

struct Reader {
    filter: TraceFilter,
    queries: mpsc::Sender<TracedQuery>,
    missed: Arc<AtomicU64>,
}

#[derive(Default)]
pub struct Tracer {
    readers: Mutex<Vec<Reader>>,
    is_on: AtomicBool,
}

pub struct Subscription<'a> {
    tracer: &'a Tracer,
    pub queries: mpsc::Receiver<TracedQuery>,
    /// How many queries were dropped because its backlog was full.
    pub missed: Arc<AtomicU64>,
}

impl Tracer {
    fn readers(&self) -> MutexGuard<'_, Vec<Reader>> {
        self.readers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub fn subscribe(&self, filter: TraceFilter) -> Subscription<'_> {
        let (sender, queries) = mpsc::channel(BACKLOG);
        let missed = Arc::<AtomicU64>::default();
        let mut readers = self.readers();
        readers.push(Reader { filter, queries: sender, missed: missed.clone() });
        self.is_on.store(true, Relaxed);
        Subscription { tracer: self, queries, missed }
    }

    pub fn publish(&self, event: &QueryEvent) {
        if !self.is_on() {
            return;
        }
        let query = TracedQuery::from(event);
        for reader in self.readers().iter().filter(|reader| reader.filter.admits(&query)) {
            match reader.queries.try_reserve() {
                Ok(slot) => slot.send(query.clone()),
                Err(_) => _ = reader.missed.fetch_add(1, Relaxed),
            }
        }
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        self.queries.close();
        let mut readers = self.tracer.readers();
        readers.retain(|reader| !reader.queries.is_closed());
        self.tracer.is_on.store(!readers.is_empty(), Relaxed);
    }
}
