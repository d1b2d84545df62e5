//! Keeps a store up to date from a source, and judges how fresh it is.

use std::{
    collections::HashMap,
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use reflex_core::{
    desired::{ClusterSettings, ConfigSources, Discovered},
    model::{Change, Store, StoreEvent, WatchKind},
    routes::Freshness,
    zone::WatchedEndpoints,
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::timeout_at,
};
use tracing::{info, warn};

use crate::{
    manifests,
    omissions::Omissions,
    saver::Saver,
    snapshot::{self, Summary, unix_time},
    source::ObjectSource,
    update::{LIVE_FOR, Update},
};

/// An update may hold an object of the largest size that is stored, so only a few may wait.
const QUEUED_UPDATES: usize = 8;

/// What the latest updates have changed.
#[derive(Default)]
pub struct Delta {
    /// Changes to the objects that the zone is built from.
    pub zone_changes: Vec<Change>,
    /// Whether the desired state may differ. Most changes to Services and slices do not affect it.
    pub affects_desired_state: bool,
    /// Set if the freshness has changed.
    pub freshness: Option<Freshness>,
    /// Whether it came from a list that grows with the cluster.
    pub is_from_large_list: bool,
}

pub struct Informer {
    settings: ClusterSettings,
    store: Store,
    freshness: Freshness,
    /// When an API server last showed that the zone was current.
    confirmed_at: Option<SystemTime>,
    current_until: HashMap<WatchKind, Instant>,
    has_read_manifests: bool,
    discovered: watch::Sender<Discovered>,
    updates: mpsc::Receiver<Update>,
    omissions: Omissions,
    saver: Option<Saver>,
    /// The task that follows the source.
    follower: JoinSet<()>,
}

impl Informer {
    /// With `snapshot_folder`, the objects of an API server are saved there. Those that were saved
    /// before are loaded, and are in the returned `Delta`.
    pub fn start(
        source: ObjectSource,
        settings: ClusterSettings,
        snapshot_folder: Option<&Path>,
    ) -> (Self, Delta) {
        let is_api_server = matches!(source, ObjectSource::ApiServer(_));
        // An update from manifests holds every object, so only one may wait.
        let (sender, updates) = mpsc::channel(if is_api_server { QUEUED_UPDATES } else { 1 });
        let mut informer = Self {
            store: if is_api_server {
                Store::with_limits(settings.store_limits())
            } else {
                Store::default()
            },
            settings,
            freshness: Freshness::Empty,
            confirmed_at: None,
            current_until: HashMap::new(),
            has_read_manifests: false,
            discovered: watch::Sender::default(),
            updates,
            omissions: Omissions::new(Instant::now()),
            saver: None,
            follower: JoinSet::new(),
        };
        let mut delta = Delta { affects_desired_state: true, ..Delta::default() };
        if let Some(folder) = snapshot_folder.filter(|_| is_api_server) {
            let live_at = informer.restore(folder, &mut delta);
            informer.saver = Some(Saver::new(folder, informer.settings.endpoints, live_at));
        }
        informer.update_discovered();
        let discovered = informer.discovered.subscribe();
        informer.follower.spawn(source.follow(informer.settings.clone(), discovered, sender));
        (informer, delta)
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// `None` with manifests, and before anything is known.
    pub fn confirmed_at(&self) -> Option<SystemTime> {
        self.confirmed_at
    }

    /// Whether the zone is live, and every other kind has been listed or cannot be.
    pub fn is_synced(&self) -> bool {
        let is_done =
            |kind| self.current_until.contains_key(&kind) || self.store.is_unavailable(kind);
        self.freshness == Freshness::Live
            && (self.has_read_manifests || WatchKind::all().all(is_done))
    }

    /// Waits for an update or a timer. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Delta {
        let lapses_at = self.live_until().filter(|_| self.freshness == Freshness::Live);
        let saves_at = self.saver.as_ref().and_then(Saver::due_at);
        let wakes_at = [lapses_at, saves_at, self.omissions.due_at()]
            .into_iter()
            .flatten()
            .fold(Instant::now() + LIVE_FOR, Instant::min);
        let mut delta = Delta::default();
        match timeout_at(wakes_at.into(), self.updates.recv()).await {
            Ok(Some(update)) => {
                self.take(update, &mut delta);
                while let Ok(update) = self.updates.try_recv() {
                    self.take(update, &mut delta);
                }
            }
            // The follower has ended, so from now on only time changes anything.
            Ok(None) => tokio::time::sleep_until(wakes_at.into()).await,
            Err(_) => {}
        }
        if delta.affects_desired_state {
            self.update_discovered();
        }
        for kind in self.omissions.kinds_to_list(&self.store, Instant::now()) {
            self.discovered.send_modify(|own| *own.lists_wanted.entry(kind).or_default() += 1);
        }
        self.update_freshness(&mut delta);
        if let Some(saver) = &mut self.saver {
            saver.poll(&self.store);
        }
        delta
    }

    /// Stops waiting for the API server's word on the mode, so that the snapshot's holds, or else
    /// the flag's. Returns whether it was waiting.
    pub fn use_saved_mode(&mut self) -> bool {
        WatchKind::MODE_SOURCES
            .into_iter()
            .for_each(|kind| _ = self.store.set_outdated(kind, false));
        !std::mem::replace(&mut self.store.has_given_up_on_mode, true)
    }

    /// Stops following the source, and writes the snapshot.
    pub async fn close(mut self) {
        self.follower.abort_all();
        if let Some(saver) = self.saver {
            saver.close(&self.store).await;
        }
    }

    /// Returns when the snapshot's zone was last live.
    fn restore(&mut self, folder: &Path, delta: &mut Delta) -> Option<u64> {
        let empty = Store::with_limits(self.settings.store_limits());
        let restored = snapshot::restore(folder, SystemTime::now(), empty);
        let (mut store, Summary { live_at, endpoints }) =
            restored.inspect_err(|error| warn!("{error}; starting without it")).ok()??;
        if endpoints != self.settings.endpoints {
            info!("the snapshot was taken with another --endpoints: starting without it");
            return None;
        }
        let age = unix_time(SystemTime::now()).saturating_sub(live_at);
        info!("loaded the snapshot, {age} s old");
        for kind in WatchKind::all() {
            // The agent that saved it went on without these, and so served its pods.
            if kind.is_later_addition() && !store.has_listed(kind) {
                store.apply(kind, StoreEvent::Listed(Vec::new()));
            }
            for object in store.objects(kind) {
                let change = Change { old: None, new: Some(object.clone()) };
                self.omissions.log(&change, Instant::now());
                delta.zone_changes.extend(kind.is_zone_input().then_some(change));
            }
        }
        // The operator may have turned Reflex off since, perhaps because this agent had died.
        WatchKind::MODE_SOURCES.into_iter().for_each(|kind| _ = store.set_outdated(kind, true));
        self.store = store;
        delta.is_from_large_list = true;
        self.confirmed_at = Some(SystemTime::UNIX_EPOCH + Duration::from_secs(live_at));
        self.freshness = Freshness::Stale;
        delta.freshness = Some(Freshness::Stale);
        Some(live_at)
    }

    fn take(&mut self, update: Update, delta: &mut Delta) {
        match update {
            Update::Event(kind, event) => self.apply(kind, event, delta),
            Update::Current(kind, until) => {
                self.current_until.insert(kind, until);
                delta.affects_desired_state |= self.store.set_forbidden(kind, false);
            }
            // The agent cannot do without these objects, so it keeps those that it has. And a
            // refusal must not make a node serve that has been told not to.
            Update::Forbidden(kind)
                if !kind.is_optional() || WatchKind::MODE_SOURCES.contains(&kind) =>
            {
                delta.affects_desired_state |= self.store.set_forbidden(kind, true);
            }
            Update::Retargeted(kind) | Update::Forbidden(kind) => {
                self.current_until.remove(&kind);
                if let Some(saver) = self.saver.as_mut().filter(|_| self.store.has_listed(kind)) {
                    saver.note_change(kind, None);
                }
                self.store.forget(kind);
                self.store.set_forbidden(kind, matches!(update, Update::Forbidden(_)));
                delta.affects_desired_state = true;
            }
            Update::Unreachable => delta.affects_desired_state |= self.use_saved_mode(),
            Update::Manifests(objects) => {
                for (kind, event) in manifests::as_lists(&objects) {
                    self.apply(kind, event, delta);
                }
                self.has_read_manifests = true;
            }
        }
    }

    fn apply(&mut self, kind: WatchKind, event: StoreEvent, delta: &mut Delta) {
        let ends_list = matches!(event, StoreEvent::Listed(_) | StoreEvent::ListEnded);
        let is_first = ends_list && !self.store.has_listed(kind);
        delta.is_from_large_list |= kind.is_large() && ends_list;
        delta.affects_desired_state |= ends_list && !self.store.is_settled(kind);
        let mut changes = self.store.apply(kind, event);
        changes.iter().for_each(|change| self.omissions.log(change, Instant::now()));
        // Until its first list has ended, only the zone takes a kind's objects.
        if self.store.has_listed(kind) {
            delta.affects_desired_state |= is_first || self.affects_desired_state(kind, &changes);
            delta.affects_desired_state |= ends_list && self.store.set_forbidden(kind, false);
            if let Some(saver) = &mut self.saver {
                let changed = changes.iter().filter_map(|change| change.objects().next());
                let keys = changed.map(|object| Some(object.key().clone()));
                is_first
                    .then_some(None)
                    .into_iter()
                    .chain(keys)
                    .for_each(|key| saver.note_change(kind, key));
            }
        }
        if kind.is_zone_input() {
            delta.zone_changes.append(&mut changes);
        }
    }

    fn affects_desired_state(&self, kind: WatchKind, changes: &[Change]) -> bool {
        match kind {
            _ if changes.is_empty() => false,
            WatchKind::Slices => false,
            WatchKind::Services => {
                let candidates = self.settings.dns_services();
                let mut objects = changes.iter().flat_map(Change::objects);
                objects.any(|service| candidates.contains(service.key()))
            }
            _ => true,
        }
    }

    fn update_discovered(&self) {
        let new = Discovered::of(&self.store, &self.settings, &self.discovered.borrow());
        self.discovered.send_if_modified(|old| std::mem::replace(old, new) != *old);
    }

    /// The zone is only as fresh as the least fresh of its kinds.
    fn live_until(&self) -> Option<Instant> {
        let is_watched = |kind: &WatchKind| {
            *kind != WatchKind::Slices || self.settings.endpoints != WatchedEndpoints::None
        };
        let kinds = WatchKind::all().filter(|kind| kind.is_zone_input()).filter(is_watched);
        kinds.map(|kind| self.current_until.get(&kind).copied()).min()?
    }

    fn update_freshness(&mut self, delta: &mut Delta) {
        let left = self.live_until().and_then(|until| until.checked_duration_since(Instant::now()));
        let is_settled = |sources: &ConfigSources| sources.are_settled(&self.store);
        let knows_config = self.discovered.borrow().config_sources.as_ref().is_some_and(is_settled);
        let left = left.filter(|_| knows_config);
        let freshness = match self.freshness {
            _ if left.is_some() || self.has_read_manifests => Freshness::Live,
            Freshness::Empty => Freshness::Empty,
            Freshness::Stale | Freshness::Live => Freshness::Stale,
        };
        if std::mem::replace(&mut self.freshness, freshness) != freshness {
            delta.freshness = Some(freshness);
        }
        if let Some(left) = left {
            self.confirmed_at = Some(SystemTime::now() - LIVE_FOR.saturating_sub(left));
        }
        if let Some(saver) = &mut self.saver {
            if left.is_some() {
                saver.note_live(unix_time(SystemTime::now()));
            }
            if delta.freshness.is_some() {
                saver.save_soon();
            }
        }
    }
}
