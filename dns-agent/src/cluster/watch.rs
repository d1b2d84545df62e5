//! Lists and watches one kind of object, and says how long what it has sent may be trusted.
//!
//! A watch that is silent looks like a cluster that is quiet. So each watch asks the server to end
//! it after a set time: an end that comes on time shows that nothing was missed.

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
use serde::Deserialize;
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout, timeout_at},
};
use tracing::{error, info};

use super::{
    api::Settings,
    feed::{Aim, Learnt, Target},
    objects::Object,
    raw::{self, Raw},
    store::{Event, Feed},
};

/// For how long after the last evidence a zone is live.
pub const TRUST: Duration = Duration::from_secs(15);
/// The watch of Services is the connection's pulse. The others are renewed less often.
const PULSE_SECONDS: u32 = 8;
const OTHER_SECONDS: std::ops::RangeInclusive<u32> = 50..=60;
const CATCH_UP_SECONDS: u32 = 1;
const OVERDUE: Duration = Duration::from_secs(3);
const PAGE: u32 = 250;
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);
const REFUSAL_RETRY: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub enum Update {
    Event(Feed, Event),
    /// The feed is up to date, and may be taken for that until then.
    Current(Feed, Instant),
    /// It is aimed elsewhere now, and will list again.
    Unknown(Feed),
    /// The server refuses it to the agent, or fails at this kind alone.
    Forbidden(Feed),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", with_causes(.0))]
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
fn with_causes(error: &kube::Error) -> String {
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

/// Cut down as soon as it is read, so that a page's objects are never all there in full.
#[derive(Deserialize)]
#[serde(bound = "R: Raw", from = "R")]
struct Item<R>(Object, PhantomData<R>);

impl<R: Raw> From<R> for Item<R> {
    fn from(raw: R) -> Self {
        Self(raw.cut_down(), PhantomData)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PageMetadata {
    pub resource_version: String,
    r#continue: Option<String>,
}

pub struct Watch {
    feed: Feed,
    settings: Arc<Settings>,
    learnt: watch::Receiver<Learnt>,
    aim: Aim,
    /// Where to resume. Without it, everything is listed.
    pub version: Option<String>,
    is_forbidden: bool,
    updates: mpsc::Sender<Update>,
}

impl Watch {
    pub fn new(
        feed: Feed,
        settings: Arc<Settings>,
        learnt: watch::Receiver<Learnt>,
        updates: mpsc::Sender<Update>,
    ) -> Self {
        Self {
            feed,
            settings,
            learnt,
            aim: Aim::Unknown,
            version: None,
            is_forbidden: false,
            updates,
        }
    }

    /// Runs until this server is of no more use.
    pub async fn run(&mut self, client: &Client) -> Error {
        let (feed, settings, mut learnt) = (self.feed, self.settings.clone(), self.learnt.clone());
        loop {
            let aim = feed.aim(&settings, &learnt.borrow());
            if aim != self.aim && self.aim != Aim::Unknown {
                let _ = self.updates.send(Update::Unknown(feed)).await;
                self.version = None;
            }
            self.aim = aim.clone();
            tokio::select! {
                error = self.follow(client, &aim) => return error,
                true = learnt.wait_for(|learnt| feed.aim(&settings, learnt) != aim).map(|it| it.is_ok()) => {}
            }
        }
    }

    async fn follow(&mut self, client: &Client, aim: &Aim) -> Error {
        if *aim == Aim::Nothing {
            self.send(Some(Event::Listed(Vec::new())), None).await;
        }
        let Aim::At(target) = aim else { return std::future::pending().await };
        let (mut seconds, is_custom) = (CATCH_UP_SECONDS, matches!(self.feed, Feed::Foreign(_)));
        let pause = || sleep(REFUSAL_RETRY.mul_f64(rand::random_range(0.1..0.4)));
        loop {
            let at = (client, target, seconds);
            let result = match self.feed {
                Feed::Namespaces => self.round::<raw::Namespace>(at).await,
                Feed::Services => self.round::<raw::Service>(at).await,
                Feed::Slices | Feed::ServerSlices => self.round::<raw::Slice>(at).await,
                Feed::Pods | Feed::DnsPods => self.round::<raw::Pod>(at).await,
                Feed::Policies => self.round::<raw::Policy>(at).await,
                Feed::Corefile | Feed::CustomRules | Feed::KubeDns | Feed::Switch => {
                    self.round::<raw::ConfigMap>(at).await
                }
                Feed::ApiGroups | Feed::Foreign(_) => self.round::<raw::Other>(at).await,
            };
            seconds = if self.feed == Feed::Services {
                PULSE_SECONDS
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
                    self.send(Some(Event::Listed(Vec::new())), None).await;
                    sleep(REFUSAL_RETRY).await;
                }
                Some(403) => {
                    let fix = format!("Let the agent's account list and watch {resource}");
                    self.report_refusal(was_forbidden, &error, &fix).await;
                    continue;
                }
                // An edit to a custom kind ends its watch, and its cache may never fill again. A
                // list goes round that, or says why not.
                _ if is_custom && self.version.is_some() => pause().await,
                // As when its conversion webhook is down.
                Some(500..) if is_custom => {
                    let fix = format!("Pods take the ordinary path until {resource} can be listed");
                    self.report_refusal(was_forbidden, &error, &fix).await;
                }
                // The server is busy, or filling a cache. Ending the other watches would add to that.
                Some(429) if self.feed != Feed::Services => {
                    pause().await;
                    continue;
                }
                _ => return error,
            }
            self.version = None;
        }
    }

    async fn report_refusal(&mut self, is_known: bool, error: &Error, advice: &str) {
        self.is_forbidden = true;
        if !is_known {
            error!("{error}. {advice}");
        }
        if self.feed.is_optional() {
            self.version = None;
        }
        let _ = self.updates.send(Update::Forbidden(self.feed)).await;
        sleep(REFUSAL_RETRY).await;
    }

    async fn round<R: Raw>(
        &mut self,
        (client, target, seconds): (&Client, &Target, u32),
    ) -> Result<(), Error> {
        match self.version.clone() {
            Some(version) => self.watch::<R>(client, target, &version, seconds).await,
            None => self.list::<R>(client, target).await,
        }
    }

    async fn list<R: Raw>(&mut self, client: &Client, target: &Target) -> Result<(), Error> {
        if self.feed.is_large() {
            sleep(self.settings.jitter.mul_f64(rand::random())).await;
        }
        let mut params = ListParams::default().limit(PAGE);
        (params.label_selector, params.field_selector) =
            (target.labels.clone(), target.fields.clone());
        let mut objects = Vec::new();
        let version = loop {
            let build = if self.feed.needs_only_metadata() {
                Request::list_metadata
            } else {
                Request::list
            };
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
        self.send(Some(Event::Listed(objects)), Some(version)).await;
        Ok(())
    }

    async fn watch<R: Raw>(
        &mut self,
        client: &Client,
        target: &Target,
        version: &str,
        seconds: u32,
    ) -> Result<(), Error> {
        let mut params = WatchParams::default().timeout(seconds);
        (params.label_selector, params.field_selector) =
            (target.labels.clone(), target.fields.clone());
        let build =
            if self.feed.needs_only_metadata() { Request::watch_metadata } else { Request::watch };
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
                WatchEvent::Added(it) | WatchEvent::Modified(it) => {
                    (version_of(&it), Some(Event::Put(it.cut_down())))
                }
                WatchEvent::Deleted(it) => (version_of(&it), Some(Event::Deleted(it.cut_down()))),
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

    /// The version moves only once the event is out: this future may be dropped at any wait.
    async fn send(&mut self, event: Option<Event>, version: Option<String>) {
        if let Some(event) = event {
            let _ = self.updates.send(Update::Event(self.feed, event)).await;
        }
        self.version = version.or(self.version.take());
        let renewal = if self.feed == Feed::Services { 0 } else { *OTHER_SECONDS.end() };
        let until = Instant::now() + TRUST + Duration::from_secs(renewal.into());
        let _ = self.updates.send(Update::Current(self.feed, until)).await;
    }
}
