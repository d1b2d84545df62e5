//! Feeds the mirror from manifests or from an API server, and judges how fresh it is.

use std::{
    collections::HashMap,
    path::PathBuf,
    time::{Duration, Instant, SystemTime},
};

use tokio::{sync::mpsc, time::sleep_until};
use tracing::{info, warn};

use super::{Mirror, saver::Saver};
use crate::{
    cli::Run,
    cluster::{
        api::{self, TRUST, Update},
        manifests,
        objects::Object,
        snapshot::{Snapshot, unix_time},
        store::{Event, Feed, Store},
        zone::{Endpoints, State},
    },
    files::Fingerprint,
    server::Error,
};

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
        let saver = Saver::new(run.state_dir.clone(), settings.endpoints);
        Ok(Self::Api(Box::new(Api {
            settings,
            current_until: HashMap::new(),
            saver,
            keeps_snapshot: true,
        })))
    }

    /// For a look at the cluster by something other than the node's agent.
    pub fn without_snapshot(mut self) -> Self {
        if let Self::Api(api) = &mut self {
            api.keeps_snapshot = false;
        }
        self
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
            api.saver.close(store).await;
        }
    }
}

pub struct Api {
    settings: api::Settings,
    current_until: HashMap<Feed, Instant>,
    saver: Saver,
    keeps_snapshot: bool,
}

impl Api {
    async fn feed(&mut self, mirror: &mut Mirror) {
        if self.keeps_snapshot {
            self.restore(mirror).await;
        }
        let (sender, mut updates) = mpsc::channel(256);
        let follow = api::follow(self.settings.clone(), mirror.learnt.subscribe(), sender);
        let apply = async {
            let mut has_synced = false;
            loop {
                let lapses_at = self.live_until().filter(|_| mirror.state == State::Live);
                let wakes_at = lapses_at
                    .into_iter()
                    .chain(self.saver.due_at)
                    .fold(Instant::now() + TRUST, Instant::min);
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
        match Snapshot::load(&self.saver.folder, SystemTime::now()) {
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
                self.saver.live_at = Some(snapshot.live_at);
                mirror.confirm(SystemTime::UNIX_EPOCH + Duration::from_secs(snapshot.live_at));
                mirror.set_state(State::Stale).await;
            }
            Err(error) => warn!("{error}; starting without it"),
        }
    }

    async fn take(&mut self, update: Update, mirror: &mut Mirror) {
        match update {
            Update::Current(feed, until) => {
                self.current_until.insert(feed, until);
                mirror.set_forbidden(feed, false);
            }
            Update::Forbidden(feed) if !feed.is_optional() => mirror.set_forbidden(feed, true),
            Update::Unknown(feed) | Update::Forbidden(feed) => {
                if self.current_until.remove(&feed).is_some() || mirror.store.has_listed(feed) {
                    self.saver.note_change(feed, None);
                }
                mirror.forget(feed, matches!(update, Update::Forbidden(_))).await;
            }
            Update::Event(feed, event) => {
                let key = match &event {
                    Event::Put(object) | Event::Deleted(object) => Some(object.key().clone()),
                    Event::Listed(_) => None,
                };
                if mirror.apply([(feed, event)]).await {
                    self.saver.note_change(feed, key);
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
        let left = self.live_until().and_then(|until| until.checked_duration_since(Instant::now()));
        let was = mirror.state;
        if let Some(left) = left.filter(|_| mirror.knows_the_rules()) {
            self.saver.note_live(unix_time(SystemTime::now()));
            mirror.confirm(SystemTime::now() - TRUST.saturating_sub(left));
            mirror.set_state(State::Live).await;
        } else if was == State::Live {
            mirror.set_state(State::Stale).await;
        }
        if mirror.state != was {
            self.saver.save_soon();
        }
        if self.keeps_snapshot {
            self.saver.poll(&mirror.store);
        } else {
            self.saver.due_at = None;
        }
    }
}
