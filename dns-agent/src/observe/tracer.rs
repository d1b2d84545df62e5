//! Hands single queries to whoever is tracing. Nothing ever waits for a reader.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use tokio::sync::mpsc;

use crate::control::{Filter, Query};

const BACKLOG: usize = 4096;

struct Reader {
    filter: Filter,
    queries: mpsc::Sender<Query>,
    missed: Arc<AtomicU64>,
}

#[derive(Default)]
pub struct Tracer {
    readers: Mutex<Vec<Reader>>,
    is_on: AtomicBool,
}

pub struct Subscription {
    tracer: Arc<Tracer>,
    pub queries: mpsc::Receiver<Query>,
    /// How many found its backlog full.
    pub missed: Arc<AtomicU64>,
}

impl Tracer {
    fn readers(&self) -> MutexGuard<'_, Vec<Reader>> {
        self.readers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub fn subscribe(self: &Arc<Self>, filter: Filter) -> Subscription {
        let ((sender, queries), missed) = (mpsc::channel(BACKLOG), Arc::<AtomicU64>::default());
        let mut readers = self.readers();
        readers.push(Reader { filter, queries: sender, missed: missed.clone() });
        self.is_on.store(true, Relaxed);
        Subscription { tracer: self.clone(), queries, missed }
    }

    pub fn publish(&self, query: &Query) {
        for reader in self.readers().iter().filter(|reader| reader.filter.admits(query)) {
            match reader.queries.try_reserve() {
                Ok(place) => place.send(query.clone()),
                Err(_) => _ = reader.missed.fetch_add(1, Relaxed),
            }
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.queries.close();
        let mut readers = self.tracer.readers();
        readers.retain(|reader| !reader.queries.is_closed());
        self.tracer.is_on.store(!readers.is_empty(), Relaxed);
    }
}
