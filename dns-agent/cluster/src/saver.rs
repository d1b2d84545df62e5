//! Keeps the snapshot up to date, at a cost in proportion to the changes.

use std::{
    collections::HashSet,
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use futures::FutureExt;
use reflex_core::{
    model::{Key, Store, WatchKind},
    zone::WatchedEndpoints,
};
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::warn;

use crate::snapshot::{Amendment, Snapshot};

const DELAY: Duration = Duration::from_millis(1500);
/// The snapshot of a quiet cluster is saved this often, so that it never looks too old to use.
const INTERVAL: Duration = Duration::from_secs(3600);
/// Beyond this many changed objects, the whole file is written.
const MAX_CHANGES: usize = 4096;

pub struct Saver {
    folder: PathBuf,
    endpoints: WatchedEndpoints,
    /// When the zone was last live. Until it has been, there is nothing to save.
    live_at: Option<u64>,
    due_at: Option<Instant>,
    changed: HashSet<(WatchKind, Key)>,
    /// Set if `changed` is incomplete, so that the whole file has to be written.
    needs_rewrite: bool,
    /// How many bytes may still be appended. At zero, the whole file is written.
    room: u64,
    /// The save that is running. It returns the room that is left.
    saving: Option<JoinHandle<io::Result<u64>>>,
}

impl Saver {
    pub fn new(folder: &Path, endpoints: WatchedEndpoints, live_at: Option<u64>) -> Self {
        Self {
            folder: folder.to_owned(),
            endpoints,
            live_at,
            due_at: None,
            changed: HashSet::new(),
            needs_rewrite: false,
            room: 0,
            saving: None,
        }
    }

    pub fn due_at(&self) -> Option<Instant> {
        self.due_at
    }

    /// Without a key, any object of the kind may have changed.
    pub fn note_change(&mut self, kind: WatchKind, key: Option<Key>) {
        self.needs_rewrite |= key.is_none() || self.changed.len() == MAX_CHANGES;
        self.changed.extend(key.filter(|_| !self.needs_rewrite).map(|key| (kind, key)));
        self.save_soon();
    }

    pub fn note_live(&mut self, at: u64) {
        self.live_at = Some(at);
        self.save_within(INTERVAL);
    }

    pub fn save_soon(&mut self) {
        self.save_within(DELAY);
    }

    fn save_within(&mut self, delay: Duration) {
        let due_at = Instant::now() + delay;
        self.due_at = Some(self.due_at.map_or(due_at, |at| at.min(due_at)));
    }

    /// Starts a save if one is due. It never waits, so a slow disk delays only the next save.
    pub fn poll(&mut self, store: &Store) {
        if self.saving.as_ref().is_some_and(JoinHandle::is_finished) {
            let _ = tokio::task::coop::unconstrained(self.finish()).now_or_never();
        }
        if self.due_at.take_if(|at| *at <= Instant::now()).is_some() {
            if self.saving.is_some() { self.save_soon() } else { self.start(store) }
        }
    }

    pub async fn close(mut self, store: &Store) {
        self.finish().await;
        self.needs_rewrite = true;
        self.start(store);
        self.finish().await;
    }

    fn start(&mut self, store: &Store) {
        let Some(live_at) = self.live_at else { return };
        let folder = self.folder.clone();
        let changed = std::mem::take(&mut self.changed);
        if std::mem::take(&mut self.needs_rewrite) {
            self.room = 0;
        }
        let room = self.room;
        self.saving = Some(if room == 0 {
            let snapshot =
                Snapshot { live_at, endpoints: self.endpoints, objects: store.contents() };
            spawn_blocking(move || snapshot.save(&folder))
        } else {
            let current = |(kind, key)| (kind, store.get(kind, &key).cloned(), key);
            let amendment =
                Amendment { live_at, changes: changed.into_iter().map(current).collect() };
            spawn_blocking(move || amendment.append(&folder).map(|len| room.saturating_sub(len)))
        });
    }

    async fn finish(&mut self) {
        let Some(saving) = self.saving.take() else { return };
        match saving.await.unwrap_or_else(|error| Err(error.into())) {
            Ok(room) => self.room = room,
            // An append has failed, so the next save writes the whole file.
            Err(_) if std::mem::take(&mut self.room) > 0 => self.save_soon(),
            Err(error) => warn!(
                "cannot save the snapshot in {}: {error}. The last one stays",
                self.folder.display()
            ),
        }
    }
}
