//! Keeps the snapshot up to date, at a cost in proportion to the changes.

use std::{
    collections::HashSet,
    io,
    path::PathBuf,
    time::{Duration, Instant},
};

use futures::FutureExt;
use tokio::task::{JoinHandle, spawn_blocking};
use tracing::warn;

use crate::cluster::{
    objects::Key,
    snapshot::{Amendment, Snapshot},
    store::{Feed, Store},
    zone::Endpoints,
};

const DELAY: Duration = Duration::from_millis(1500);
/// A quiet cluster's snapshot must not come to look old.
const INTERVAL: Duration = Duration::from_secs(3600);

pub struct Saver {
    pub folder: PathBuf,
    endpoints: Endpoints,
    /// When the zone was last live. Until it has been, there is nothing to save.
    pub live_at: Option<u64>,
    pub due_at: Option<Instant>,
    changed: HashSet<(Feed, Key)>,
    /// Bytes that may yet be added to the file. At zero, it is written anew.
    room: u64,
    /// Yields the room that is left.
    saving: Option<JoinHandle<io::Result<u64>>>,
    has_lost_track: bool,
}

impl Saver {
    pub fn new(folder: PathBuf, endpoints: Endpoints) -> Self {
        let (live_at, due_at, changed, room, saving, has_lost_track) = Default::default();
        Self { folder, endpoints, live_at, due_at, changed, room, saving, has_lost_track }
    }

    /// Without a key, anything in the feed may have changed.
    pub fn note_change(&mut self, feed: Feed, key: Option<Key>) {
        self.has_lost_track |= key.is_none();
        self.changed.extend(key.filter(|_| !self.has_lost_track).map(|key| (feed, key)));
        self.save_soon();
    }

    pub fn save_soon(&mut self) {
        self.save_within(DELAY);
    }

    fn save_within(&mut self, delay: Duration) {
        let due_at = Instant::now() + delay;
        self.due_at = Some(self.due_at.map_or(due_at, |at| at.min(due_at)));
    }

    pub fn note_live(&mut self, at: u64) {
        self.live_at = Some(at);
        self.save_within(INTERVAL);
    }

    /// A slow disk must hold up nothing but the next save.
    pub fn poll(&mut self, store: &Store) {
        if self.saving.as_ref().is_some_and(JoinHandle::is_finished) {
            let _ = tokio::task::coop::unconstrained(self.finish()).now_or_never();
        }
        if self.due_at.take_if(|at| *at <= Instant::now()).is_some() {
            if self.saving.is_some() { self.save_soon() } else { self.start(store) }
        }
    }

    pub async fn close(&mut self, store: &Store) {
        self.finish().await;
        self.room = 0;
        self.start(store);
        self.finish().await;
    }

    fn start(&mut self, store: &Store) {
        let Some(live_at) = self.live_at else { return };
        let (folder, changed) = (self.folder.clone(), std::mem::take(&mut self.changed));
        let room = if std::mem::take(&mut self.has_lost_track) { 0 } else { self.room };
        self.room = room;
        self.saving = Some(if room == 0 {
            let snapshot = Snapshot { live_at, endpoints: self.endpoints, feeds: store.contents() };
            spawn_blocking(move || snapshot.save(&folder))
        } else {
            let now = |(feed, key)| (feed, store.get(feed, &key).cloned(), key);
            let amendment = Amendment { live_at, changes: changed.into_iter().map(now).collect() };
            spawn_blocking(move || amendment.append(&folder).map(|len| room.saturating_sub(len)))
        });
    }

    async fn finish(&mut self) {
        let Some(saving) = self.saving.take() else { return };
        match saving.await.unwrap_or_else(|error| Err(error.into())) {
            Ok(room) => self.room = room,
            Err(_) if std::mem::take(&mut self.room) > 0 => self.save_soon(),
            Err(error) => warn!(
                "cannot save the snapshot in {}: {error}. The last one stays",
                self.folder.display()
            ),
        }
    }
}
