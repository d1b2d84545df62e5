//! Lists and watches one kind of object, and says until when its objects count as current.
//!
//! A dead connection looks the same as a quiet cluster. So each watch asks the server to end it after
//! a set time. An end that arrives on time shows that no event was missed.

use std::{
    marker::PhantomData,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{AsyncBufReadExt, FutureExt, TryStreamExt};
use kube::{
    Client,
    api::{ListParams, WatchParams},
    core::{Request, WatchEvent},
};
use reflex_core::{
    desired::{ClusterSettings, Discovered},
    model::{Object, StoreEvent, WatchKind},
};
use serde::Deserialize;
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout, timeout_at},
};
use tracing::{error, info};

use crate::{
    raw::{self, Raw},
    target::{Selection, WatchTarget},
    update::{LIVE_FOR, Update},
};

/// The watch of Services is renewed this often, and so serves as the connection's heartbeat.
const HEARTBEAT_SECONDS: u32 = 8;
const OTHER_SECONDS: std::ops::RangeInclusive<u32> = 50..=60;
const CATCH_UP_SECONDS: u32 = 1;
const OVERDUE: Duration = Duration::from_secs(3);
const PAGE: u32 = 250;
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);
const REFUSAL_RETRY: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", innermost_cause(.0))]
    Kube(#[from] kube::Error),
    #[error("the connection broke: {0}")]
    Read(#[from] std::io::Error),
    #[error("it sent something unreadable: {0}")]
    Parse(#[from] serde_json::Error),
    #[error("it has gone silent")]
    Silent(#[from] tokio::time::error::Elapsed),
    #[error("it ended a watch early")]
    Ended,
}

/// The innermost cause, such as a refused connection or a bad certificate, is the useful one.
fn innermost_cause(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return format!("{} (status {})", status.message.escape_debug(), status.code);
    }
    let causes =
        std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

impl Error {
    pub fn status(&self) -> Option<u16> {
        if let Self::Kube(kube::Error::Api(status)) = self { Some(status.code) } else { None }
    }
}

#[derive(Deserialize)]
#[serde(bound = "R: Raw")]
pub struct Page<R> {
    pub metadata: PageMetadata,
    #[serde(default = "Vec::new", deserialize_with = "raw::nullable")]
    items: Vec<Item<R>>,
}

/// Converted as soon as it is parsed, so that a page's full objects are never all in memory.
#[derive(Deserialize)]
#[serde(bound = "R: Raw", from = "R")]
struct Item<R>(Object, PhantomData<R>);

impl<R: Raw> From<R> for Item<R> {
    fn from(raw: R) -> Self {
        Self(raw.into_object(), PhantomData)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PageMetadata {
    pub resource_version: String,
    r#continue: Option<String>,
}

/// What the watches of all kinds share.
pub struct WatchContext {
    pub settings: ClusterSettings,
    /// The longest random wait before a large list.
    pub list_jitter: Duration,
    pub discovered: watch::Receiver<Discovered>,
    pub updates: mpsc::Sender<Update>,
}

pub struct Watch {
    kind: WatchKind,
    context: Arc<WatchContext>,
    target: WatchTarget,
    /// The resource version to resume from. Without one, everything is listed.
    pub version: Option<String>,
    is_forbidden: bool,
}

impl Watch {
    pub fn new(kind: WatchKind, context: Arc<WatchContext>) -> Self {
        Self { kind, context, target: WatchTarget::Unknown, version: None, is_forbidden: false }
    }

    /// Runs until this server fails.
    pub async fn run(&mut self, client: &Client) -> Error {
        let kind = self.kind;
        let context = self.context.clone();
        let target_for =
            |discovered: &Discovered| WatchTarget::of(kind, &context.settings, discovered);
        let mut discovered = context.discovered.clone();
        loop {
            let target = target_for(&discovered.borrow());
            if target != self.target && self.target != WatchTarget::Unknown {
                let _ = context.updates.send(Update::Retargeted(kind)).await;
                self.version = None;
            }
            self.target = target.clone();
            let retargeted = discovered.wait_for(|discovered| target_for(discovered) != target);
            tokio::select! {
                error = self.follow(client, &target) => return error,
                true = retargeted.map(|result| result.is_ok()) => {}
            }
        }
    }

    async fn follow(&mut self, client: &Client, target: &WatchTarget) -> Error {
        if *target == WatchTarget::Nothing {
            self.send(Some(StoreEvent::Listed(Vec::new())), None).await;
        }
        let WatchTarget::Objects(target) = target else { return std::future::pending().await };
        let mut seconds = CATCH_UP_SECONDS;
        let is_custom = matches!(self.kind, WatchKind::Foreign(_));
        let pause = || sleep(REFUSAL_RETRY.mul_f64(rand::random_range(0.1..0.4)));
        loop {
            let request = (client, target, seconds);
            let result = match self.kind {
                WatchKind::Namespaces => self.list_or_watch::<raw::RawNamespace>(request).await,
                WatchKind::Services => self.list_or_watch::<raw::RawService>(request).await,
                WatchKind::Slices | WatchKind::ServerSlices => {
                    self.list_or_watch::<raw::RawSlice>(request).await
                }
                WatchKind::Pods | WatchKind::DnsPods => {
                    self.list_or_watch::<raw::RawPod>(request).await
                }
                WatchKind::Policies => self.list_or_watch::<raw::RawPolicy>(request).await,
                WatchKind::Corefile
                | WatchKind::CorefileImports
                | WatchKind::KubeDns
                | WatchKind::ModeOverride => self.list_or_watch::<raw::RawConfigMap>(request).await,
                WatchKind::ApiGroups | WatchKind::Foreign(_) => {
                    self.list_or_watch::<raw::RawOther>(request).await
                }
            };
            seconds = if self.kind == WatchKind::Services {
                HEARTBEAT_SECONDS
            } else {
                rand::random_range(OTHER_SECONDS)
            };
            let resource = target.path.rsplit('/').next().unwrap_or_default();
            let was_forbidden = std::mem::take(&mut self.is_forbidden);
            let Err(error) = result else { continue };
            match error.status() {
                Some(410) => {
                    info!("the API server no longer has the changes to {resource}: listing again")
                }
                // Its group exists, but not this kind.
                Some(404) if is_custom => {
                    self.send(Some(StoreEvent::Listed(Vec::new())), None).await;
                    sleep(REFUSAL_RETRY).await;
                }
                Some(403) => {
                    let fix = format!("Let the agent's account list and watch {resource}");
                    self.report_refusal(was_forbidden, &error, &fix).await;
                    continue;
                }
                // An edit to a CRD ends its watch, and the server's cache for it may never fill
                // again. A list either works without that cache or returns the cause.
                _ if is_custom && self.version.is_some() => pause().await,
                // This happens when the CRD's conversion webhook is down.
                Some(500..) if is_custom => {
                    let fix = format!("Pods take the ordinary path until {resource} can be listed");
                    self.report_refusal(was_forbidden, &error, &fix).await;
                }
                // The server is busy, or filling a cache. Ending the other watches would add to that.
                Some(429) if self.kind != WatchKind::Services => {
                    pause().await;
                    continue;
                }
                _ => return error,
            }
            self.version = None;
        }
    }

    fn needs_only_metadata(&self) -> bool {
        matches!(self.kind, WatchKind::Namespaces | WatchKind::ApiGroups | WatchKind::Foreign(_))
    }

    async fn report_refusal(&mut self, is_known: bool, error: &Error, advice: &str) {
        self.is_forbidden = true;
        if !is_known {
            error!("{error}. {advice}");
        }
        if self.kind.is_optional() {
            self.version = None;
        }
        let _ = self.context.updates.send(Update::Forbidden(self.kind)).await;
        sleep(REFUSAL_RETRY).await;
    }

    async fn list_or_watch<R: Raw>(
        &mut self,
        (client, target, seconds): (&Client, &Selection, u32),
    ) -> Result<(), Error> {
        match self.version.clone() {
            Some(version) => self.watch::<R>(client, target, &version, seconds).await,
            None => self.list::<R>(client, target).await,
        }
    }

    async fn list<R: Raw>(&mut self, client: &Client, target: &Selection) -> Result<(), Error> {
        if self.kind.is_large() {
            sleep(self.context.list_jitter.mul_f64(rand::random())).await;
        }
        let mut params = ListParams::default().limit(PAGE);
        params.label_selector = target.labels.clone();
        params.field_selector = target.fields.clone();
        let mut objects = Vec::new();
        let version = loop {
            let build =
                if self.needs_only_metadata() { Request::list_metadata } else { Request::list };
            let request =
                build(&Request::new(&target.path), &params).map_err(kube::Error::BuildRequest)?;
            let page: Page<R> =
                serde_json::from_str(&timeout(PAGE_TIMEOUT, client.request_text(request)).await??)?;
            objects.extend(page.items.into_iter().map(|item| item.0));
            params.continue_token = page.metadata.r#continue.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                break page.metadata.resource_version;
            }
        };
        self.send(Some(StoreEvent::Listed(objects)), Some(version)).await;
        Ok(())
    }

    async fn watch<R: Raw>(
        &mut self,
        client: &Client,
        target: &Selection,
        version: &str,
        seconds: u32,
    ) -> Result<(), Error> {
        let mut params = WatchParams::default().timeout(seconds);
        params.label_selector = target.labels.clone();
        params.field_selector = target.fields.clone();
        let build =
            if self.needs_only_metadata() { Request::watch_metadata } else { Request::watch };
        let request = build(&Request::new(&target.path), &params, version)
            .map_err(kube::Error::BuildRequest)?;
        let length = Duration::from_secs(seconds.into());
        let started = Instant::now();
        let mut deadline = started + length + OVERDUE;
        let mut lines =
            pin!(timeout_at(deadline.into(), client.request_stream(request)).await??.lines());
        while let Some(line) = timeout_at(deadline.into(), lines.try_next()).await?? {
            let version_of = |object: &R| object.metadata().resource_version.clone();
            let (version, event) = match serde_json::from_str::<WatchEvent<R>>(&line)? {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                    (version_of(&object), Some(StoreEvent::Put(object.into_object())))
                }
                WatchEvent::Deleted(object) => {
                    (version_of(&object), Some(StoreEvent::Deleted(object.into_object())))
                }
                WatchEvent::Bookmark(bookmark) => (bookmark.metadata.resource_version, None),
                WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
            };
            self.send(event, Some(version)).await;
            deadline = deadline.max(Instant::now() + OVERDUE);
        }
        if started.elapsed() < length / 2 {
            return Err(Error::Ended);
        }
        self.send(None, None).await;
        Ok(())
    }

    /// The version is updated only after the event is sent, because this future may be dropped at any
    /// `await`.
    async fn send(&mut self, event: Option<StoreEvent>, version: Option<String>) {
        if let Some(event) = event {
            let _ = self.context.updates.send(Update::Event(self.kind, event)).await;
        }
        self.version = version.or(self.version.take());
        let renewal = if self.kind == WatchKind::Services { 0 } else { *OTHER_SECONDS.end() };
        let until = Instant::now() + LIVE_FOR + Duration::from_secs(renewal.into());
        let _ = self.context.updates.send(Update::Current(self.kind, until)).await;
    }
}
