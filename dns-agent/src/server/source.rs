//! Feeds the mirror from manifests or from an API server, and judges how fresh it is.

use std::{
    collections::HashMap,
    path::PathBuf,
    time::{Duration, Instant, SystemTime},
};

use tokio::{
    sync::mpsc,
    task::{JoinHandle, spawn_blocking},
    time::sleep_until,
};
use tracing::{info, warn};

use super::{Error, mirror::Mirror};
use crate::{
    cli::Run,
    cluster::{
        api::{self, Update},
        manifests,
        objects::Object,
        snapshot::{Snapshot, unix_time},
        store::{Event, Feed, Store},
        zone::{Endpoints, State},
    },
    files::Fingerprint,
};

const SAVE_DELAY: Duration = Duration::from_millis(1500);
/// A quiet cluster's snapshot must not come to look old.
const SAVE_INTERVAL: Duration = Duration::from_secs(3600);

pub enum Source {
    Manifests { path: PathBuf, seen: Fingerprint, objects: Vec<Object> },
    Api(Box<Api>),
}

impl Source {
    /// Fails on what waiting cannot cure. An API server that is down is no such thing.
    pub async fn open(run: &Run) -> Result<Self, Error> {
        if let Some(path) = run.manifests.clone() {
            let seen = manifests::fingerprint(&path);
            return Ok(Self::Manifests { objects: manifests::load(&path)?, path, seen });
        }
        let settings = run.api();
        kube::Client::try_from(settings.config().await?)
            .map_err(|error| api::Error::Credentials(error.into()))?;
        Ok(Self::Api(Box::new(Api {
            settings,
            folder: run.state_dir.clone(),
            current_until: HashMap::new(),
            live_at: None,
            save_at: None,
            saving: None,
        })))
    }

    /// Runs for as long as it is polled.
    pub async fn feed(&mut self, mirror: &mut Mirror) {
        mirror.publish().await;
        match self {
            Self::Api(api) => api.feed(mirror).await,
            Self::Manifests { path, seen, objects } => {
                let (loaded, mut edits) = mpsc::channel(1);
                let _ = loaded.send(std::mem::take(objects)).await;
                let apply = async {
                    while let Some(objects) = edits.recv().await {
                        mirror.apply(manifests::as_lists(&objects)).await;
                        if mirror.state != State::Live {
                            mirror.set_state(State::Live).await;
                            mirror.become_ready().await;
                        }
                    }
                };
                tokio::join!(manifests::follow(path.clone(), seen.clone(), loaded), apply);
            }
        }
    }

    pub async fn close(self, store: &Store) {
        if let Self::Api(mut api) = self {
            api.finish_saving().await;
            api.start_saving(store);
            api.finish_saving().await;
        }
    }
}

pub struct Api {
    settings: api::Settings,
    folder: PathBuf,
    current_until: HashMap<Feed, Instant>,
    live_at: Option<u64>,
    save_at: Option<Instant>,
    saving: Option<JoinHandle<()>>,
}

impl Api {
    async fn feed(&mut self, mirror: &mut Mirror) {
        self.restore(mirror).await;
        let (sender, mut updates) = mpsc::channel(256);
        let follow = api::follow(self.settings.clone(), mirror.learnt.subscribe(), sender);
        let apply = async {
            let mut has_synced = false;
            loop {
                let lapses_at = self.live_until().filter(|_| mirror.state == State::Live);
                let wakes_at = lapses_at
                    .into_iter()
                    .chain(self.save_at)
                    .fold(Instant::now() + SAVE_INTERVAL, Instant::min);
                tokio::select! {
                    Some(update) = updates.recv() => self.take(update, mirror).await,
                    () = sleep_until(wakes_at.into()) => {}
                }
                self.review(mirror).await;
                if !has_synced
                    && mirror.state == State::Live
                    && Feed::all().all(|feed| {
                        self.current_until.contains_key(&feed) || mirror.is_barred(feed)
                    })
                {
                    has_synced = true;
                    mirror.become_ready().await;
                }
            }
        };
        tokio::join!(follow, apply);
    }

    async fn restore(&mut self, mirror: &mut Mirror) {
        match Snapshot::load(&self.folder, SystemTime::now()) {
            Ok(None) => {}
            Ok(Some(snapshot)) if snapshot.endpoints != self.settings.endpoints => {
                info!("the snapshot was taken with another --endpoints: starting without it");
            }
            Ok(Some(snapshot)) => {
                info!(
                    "loaded the snapshot, {} s old",
                    unix_time(SystemTime::now()).saturating_sub(snapshot.live_at)
                );
                mirror
                    .apply(
                        snapshot
                            .feeds
                            .into_iter()
                            .map(|(feed, objects)| (feed, Event::Listed(objects))),
                    )
                    .await;
                self.live_at = Some(snapshot.live_at);
                mirror.set_state(State::Stale).await;
            }
            Err(error) => warn!("{error}; starting without it"),
        }
    }

    async fn take(&mut self, update: Update, mirror: &mut Mirror) {
        match update {
            Update::Current(feed, until) => _ = self.current_until.insert(feed, until),
            Update::Unknown(feed) | Update::Forbidden(feed) => {
                self.current_until.remove(&feed);
                mirror.forget(feed, matches!(update, Update::Forbidden(_))).await;
            }
            Update::Event(feed, event) => {
                if mirror.apply([(feed, event)]).await {
                    self.save_within(SAVE_DELAY);
                }
            }
        }
    }

    /// The zone is as fresh as the least fresh of its feeds.
    fn live_until(&self) -> Option<Instant> {
        let is_watched =
            |feed: &Feed| *feed != Feed::Slices || self.settings.endpoints != Endpoints::None;
        let feeds = Feed::all().filter(|feed| feed.shapes_the_zone() && is_watched(feed));
        feeds.map(|feed| self.current_until.get(&feed).copied()).min()?
    }

    async fn review(&mut self, mirror: &mut Mirror) {
        let now = Instant::now();
        if self.live_until().is_some_and(|until| now < until) && mirror.knows_the_rules() {
            self.live_at = Some(unix_time(SystemTime::now()));
            self.save_within(if mirror.state == State::Live { SAVE_INTERVAL } else { SAVE_DELAY });
            mirror.set_state(State::Live).await;
        } else if mirror.state == State::Live {
            self.save_within(SAVE_DELAY);
            mirror.set_state(State::Stale).await;
        }
        if self.save_at.take_if(|at| *at <= now).is_some() {
            // A slow disk must hold up nothing but the next save.
            if self.saving.as_ref().is_none_or(JoinHandle::is_finished) {
                self.start_saving(&mirror.store);
            } else {
                self.save_within(SAVE_DELAY);
            }
        }
    }

    fn save_within(&mut self, delay: Duration) {
        let due_at = Instant::now() + delay;
        self.save_at = Some(self.save_at.map_or(due_at, |at| at.min(due_at)));
    }

    fn start_saving(&mut self, store: &Store) {
        let Some(live_at) = self.live_at else { return };
        let snapshot =
            Snapshot { live_at, endpoints: self.settings.endpoints, feeds: store.contents() };
        let folder = self.folder.clone();
        self.saving = Some(spawn_blocking(move || {
            if let Err(error) = snapshot.save(&folder) {
                warn!(
                    "cannot save the snapshot in {}: {error}. The last one stays",
                    folder.display()
                );
            }
        }));
    }

    async fn finish_saving(&mut self) {
        if let Some(saving) = self.saving.take() {
            let _ = saving.await;
        }
    }
}
