//! Bounds the connections to UDP servers, each of which may have to hold a reply of 64 KiB.

use std::{
    cell::RefCell,
    collections::HashMap,
    sync::{Arc, Weak},
};

use reflex_core::forwarder::Origin;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

/// A client whose names hang waits for its own, and leaves the rest to its neighbours.
const FOR_CLIENT: usize = 32;
const FOR_NODE: usize = 128;
static NODE: Semaphore = Semaphore::const_new(FOR_NODE);

thread_local!(static CLIENTS: RefCell<HashMap<Origin, Weak<Semaphore>>> = RefCell::default());

pub struct Slot {
    _permits: (OwnedSemaphorePermit, SemaphorePermit<'static>),
}

impl Slot {
    pub async fn take(origin: Origin) -> Option<Self> {
        let own = slots_of(origin).acquire_owned().await.ok()?;
        Some(Self { _permits: (own, NODE.acquire().await.ok()?) })
    }

    /// For an attempt that UDP could carry too. Half is left for the replies that it cannot.
    pub fn take_spare(origin: Origin) -> Option<Self> {
        let own = slots_of(origin);
        if own.available_permits() <= FOR_CLIENT / 2 || NODE.available_permits() <= FOR_NODE / 2 {
            return None;
        }
        Some(Self { _permits: (own.try_acquire_owned().ok()?, NODE.try_acquire().ok()?) })
    }
}

fn slots_of(origin: Origin) -> Arc<Semaphore> {
    CLIENTS.with_borrow_mut(|clients| {
        clients.get(&origin).and_then(Weak::upgrade).unwrap_or_else(|| {
            let slots = Arc::new(Semaphore::new(FOR_CLIENT));
            clients.retain(|_, slots| slots.strong_count() > 0);
            clients.insert(origin, Arc::downgrade(&slots));
            slots
        })
    })
}
