//! Lists and watches one kind of object. It retries on its own, so its trouble disturbs no other kind.

mod events;
mod list;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures::FutureExt;
use reflex_core::{
    desired::{ClusterSettings, Discovered},
    model::{StoreEvent, WatchKind},
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::sleep,
};
use tracing::{debug, error, info, warn};

use crate::{
    client::{Client, Error},
    evidence::{Evidence, Position, Probe, is_older},
    health::ServerHealth,
    outage::OutageLog,
    target::{Selection, WatchTarget},
    throttle::Throttle,
    update::{LIVE_FOR, Update},
};

const REFUSAL_RETRY: Duration = Duration::from_secs(5);
/// For a refused kind that no pod waits for. Under older RBAC rules every node is refused for good.
const SLOW_RETRY: Duration = Duration::from_secs(30);
/// The waits after failures. Jitter adds up to as much again.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_secs(8))
    .with_jitter()
    .without_max_times();
/// After a watch that has lasted this long, the backoff starts over.
const STEADY: Duration = Duration::from_secs(2);

/// Why the watches cannot go on as they are.
pub enum Stop {
    ServerFailed(Error),
    /// etcd is at an older version than the agent has seen.
    EtcdRestored,
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::ServerFailed(error)
    }
}

/// What the watches of all kinds share.
pub struct WatchContext {
    pub settings: ClusterSettings,
    /// The longest random wait before a large list.
    pub list_jitter: Duration,
    pub discovered: watch::Receiver<Discovered>,
    pub updates: mpsc::Sender<Update>,
    pub health: watch::Sender<ServerHealth>,
    pub outage: OutageLog,
}

/// A server, and what lasts only as long as it is used.
pub struct Session {
    pub client: Client,
    /// Services do not queue here, since the zone goes stale soonest without them.
    pub throttle: Throttle,
}

/// At most one probe. It runs beside the watch, and may outlast it.
type Probes = JoinSet<Result<Probe, Stop>>;

pub struct Watch {
    kind: WatchKind,
    context: Arc<WatchContext>,
    target: WatchTarget,
    /// Where to resume. Without it, everything is listed.
    position: Option<Position>,
    /// The version that was reached before a new list became necessary.
    last_version: String,
    evidence: Evidence,
    /// Whether etcd has gone back, so that a list from the cache may be of a history that is gone.
    is_after_restore: bool,
    backoff: ExponentialBackoff,
    /// Whether the server has asked it to wait since its last watch started.
    is_throttled: bool,
    next_probe_at: Instant,
    has_reported_failure: bool,
    /// Its entry in `Discovered::lists_wanted`, as last acted on.
    lists_wanted: Option<u32>,
}

impl Watch {
    pub fn new(kind: WatchKind, context: Arc<WatchContext>) -> Self {
        Self {
            kind,
            context,
            target: WatchTarget::Unknown,
            position: None,
            last_version: String::new(),
            evidence: Evidence::new(kind),
            is_after_restore: false,
            backoff: BACKOFF.build(),
            is_throttled: false,
            next_probe_at: Instant::now(),
            has_reported_failure: false,
            lists_wanted: None,
        }
    }

    /// Whether it has seen a later version than this.
    pub fn is_ahead_of(&self, version: &str) -> bool {
        let own = self.position.as_ref().map_or(&self.last_version, |position| &position.version);
        is_older(version, own) == Some(true)
    }

    /// Forgets how far it has come. Its objects stay, but are not current until they have been listed
    /// again, and a probe has found etcd to be no older than that list.
    pub async fn start_over(&mut self) {
        self.is_after_restore = true;
        self.position = None;
        self.last_version.clear();
        let until = self.evidence.revoke(Instant::now());
        self.send_current(until).await;
    }

    /// Namespaces and slices are probed seldom, on the strength of an open watch. Without one they
    /// must not outlast the present evidence for Services, which another server may soon renew.
    pub async fn note_interruption(&mut self) {
        let limit = self.context.health.borrow().services_current_until;
        let until = self.evidence.note_interruption(limit);
        self.send_current(until).await;
    }

    pub async fn run(&mut self, session: &Session) -> Stop {
        let kind = self.kind;
        let context = self.context.clone();
        let target_for =
            |discovered: &Discovered| WatchTarget::of(kind, &context.settings, discovered);
        let mut discovered = context.discovered.clone();
        self.backoff = BACKOFF.build();
        loop {
            let target = target_for(&discovered.borrow());
            if target != self.target && self.target != WatchTarget::Unknown {
                self.send(Update::Retargeted(kind)).await;
                self.position = None;
                self.last_version.clear();
            }
            self.target = target.clone();
            let lists_for = |discovered: &Discovered| discovered.lists_wanted.get(&kind).copied();
            let lists = lists_for(&discovered.borrow());
            if std::mem::replace(&mut self.lists_wanted, lists) != lists {
                self.forget_position();
                self.note_interruption().await;
            }
            let retargeted =
                discovered.wait_for(|new| target_for(new) != target || lists_for(new) != lists);
            tokio::select! {
                stop = self.follow(session, &target) => return stop,
                true = retargeted.map(|result| result.is_ok()) => {}
            }
        }
    }

    async fn follow(&mut self, session: &Session, target: &WatchTarget) -> Stop {
        if *target == WatchTarget::Nothing {
            self.send_empty_list().await;
        }
        let WatchTarget::Objects(selection) = target else { return std::future::pending().await };
        let mut probes = Probes::new();
        loop {
            let result = match self.position.clone() {
                Some(position) => self.watch(session, selection, position, &mut probes).await,
                None => self.list(session, selection).await.map_err(Stop::from),
            };
            match result {
                Ok(()) => {}
                Err(Stop::ServerFailed(error)) if !Self::is_fatal(&error) => {
                    probes = Probes::new();
                    self.recover(&error, selection).await;
                }
                Err(stop) => return stop,
            }
        }
    }

    fn is_fatal(error: &Error) -> bool {
        matches!(error, Error::Unreachable(_) | Error::Status { code: 401, .. })
    }

    /// Reports a failure, and waits until it is time to try again.
    async fn recover(&mut self, error: &Error, selection: &Selection) {
        self.note_interruption().await;
        let resource = selection.path.rsplit('/').next().unwrap_or_default();
        let is_custom = matches!(self.kind, WatchKind::Foreign(_));
        let mut wait = self.backoff.next().expect("the backoff has no limit on attempts");
        let outage = &self.context.outage;
        if self.kind == WatchKind::Services && !matches!(error.status(), Some(403 | 410)) {
            outage.note_services_failure();
        }
        match error.status() {
            Some(410) => {
                info!("the API server no longer has the changes to {resource}: listing again");
                self.forget_position();
            }
            // Its group exists, but not this kind.
            Some(404) if is_custom => {
                self.forget_position();
                self.send_empty_list().await;
                wait = REFUSAL_RETRY;
            }
            Some(403) => {
                let mut fix = format!("Let the agent's account list and watch {resource}");
                if self.kind == WatchKind::Node {
                    fix += ". Until then, a change to the label reflex.dns/mode is not seen";
                }
                self.report_refusal(error, &fix).await;
                self.update_health(ServerHealth::note_activity);
                wait = if self.kind.is_later_addition() { SLOW_RETRY } else { REFUSAL_RETRY };
            }
            // An edit to a CRD ends its watch, and the server's cache for it may never fill again. A
            // list either works without that cache or returns the cause.
            _ if is_custom && self.position.is_some() => self.forget_position(),
            // This happens when the CRD's conversion webhook is down.
            Some(500..) if is_custom && !outage.is_suspected() => {
                let fix = match self.kind.is_later_addition() {
                    true => {
                        format!("Until {resource} can be listed, they are not taken into account")
                    }
                    false => format!("Pods take the ordinary path until {resource} can be listed"),
                };
                self.report_refusal(error, &fix).await;
                wait = REFUSAL_RETRY;
            }
            // One such failure is usual: a proxy has cut the watch, or the server is restarting.
            _ if wait < STEADY && error.retry_after().is_none() => debug!("{resource}: {error}"),
            _ if self.kind == WatchKind::Services => outage.note(
                format!("the API server does not serve {resource}: {error}"),
                "Check its load, its path to etcd, and that this node can reach it",
            ),
            _ if outage.is_suspected() => debug!("{resource}: {error}"),
            _ if std::mem::replace(&mut self.has_reported_failure, true) => {}
            _ => warn!("the API server does not serve {resource}: {error}; will keep trying"),
        }
        if let Some(retry_after) = error.retry_after() {
            self.is_throttled = true;
            wait = wait.max(retry_after);
        }
        self.note_if_busy(error);
        sleep(wait).await;
    }

    async fn report_refusal(&mut self, error: &Error, advice: &str) {
        if !std::mem::replace(&mut self.has_reported_failure, true) {
            error!("{error}. {advice}");
        }
        if self.kind.is_optional() {
            self.forget_position();
        }
        self.send(Update::Forbidden(self.kind)).await;
    }

    fn forget_position(&mut self) {
        if let Some(position) = self.position.take() {
            self.last_version = position.version;
        }
    }

    /// Also returns when the request was sent.
    async fn request<T>(
        &self,
        session: &Session,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<(Instant, T), Error> {
        let timed = async { Ok((Instant::now(), request.await?)) };
        if self.is_throttled && self.kind != WatchKind::Services {
            session.throttle.retry(timed).await
        } else {
            timed.await
        }
    }

    /// A server that has lost etcd may give a `Retry-After` too, so only the status tells.
    fn note_if_busy(&self, error: &Error) {
        if error.status() == Some(429) {
            self.update_health(ServerHealth::note_busy);
        }
    }

    /// A server is judged by how it serves Services.
    fn update_health(&self, update: impl FnOnce(&mut ServerHealth, Instant)) {
        if self.kind == WatchKind::Services {
            self.context.health.send_modify(|health| update(health, Instant::now()));
        }
    }

    async fn send_empty_list(&self) {
        self.send_event(Some(StoreEvent::Listed(Vec::new()))).await;
        self.send_current(Some(Instant::now() + LIVE_FOR)).await;
    }

    async fn send_event(&self, event: Option<StoreEvent>) {
        if let Some(event) = event {
            self.send(Update::Event(self.kind, event)).await;
        }
    }

    async fn send_current(&self, until: Option<Instant>) {
        if let Some(until) = until {
            self.update_health(|health, now| {
                if until > health.services_current_until.max(now) {
                    self.context.outage.note_current();
                }
                health.note_current(until);
            });
            self.send(Update::Current(self.kind, until)).await;
        }
    }

    /// A failure means that the informer is gone, and then this task is about to be dropped.
    async fn send(&self, update: Update) {
        let _ = self.context.updates.send(update).await;
    }
}
