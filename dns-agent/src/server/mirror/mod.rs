//! Holds what is known of the cluster, and passes each change on to the engine and the hooks.

mod publish;
mod saver;
mod source;
mod standing;
mod survey;

use std::{sync::Arc, time::SystemTime};

use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinSet,
};
use tracing::{info, warn};

use self::publish::Published;
pub use self::{
    source::Source,
    standing::{Pass, Standing},
    survey::{Survey, survey},
};
use super::{engine::Command, heap};
use crate::{
    cli::Run,
    cluster::{
        feed::{Feed, Learnt},
        objects::Key,
        store::{Change, Event, Store},
        zone::State,
    },
    kernel::hooks::{Hooked, Wanted},
    observe::{Metrics, Vitals},
};

/// Changes that the engine takes in one go.
const CHUNK: usize = 128;

pub struct Outputs {
    pub engine: mpsc::Sender<Command>,
    pub wanted: watch::Sender<Wanted>,
    pub standing: watch::Sender<Standing>,
    pub hooked: watch::Receiver<Hooked>,
    pub vitals: Arc<Vitals>,
    pub metrics: Metrics,
}

pub struct Mirror {
    pub store: Store,
    pub state: State,
    pub learnt: watch::Sender<Learnt>,
    run: Run,
    outputs: Outputs,
    published: Published,
    /// Dropped with the mirror, so that a stopping agent never turns ready.
    readiness: JoinSet<()>,
}

impl Mirror {
    pub fn new(run: &Run, outputs: Outputs) -> Self {
        let (store, state, learnt, published, readiness) = Default::default();
        Self { store, state, learnt, run: run.clone(), outputs, published, readiness }
    }

    pub fn into_store(self) -> Store {
        self.store
    }

    /// If the engine has gone, the process is about to end.
    async fn tell(&self, command: Command) {
        let _ = self.outputs.engine.send(command).await;
    }

    /// Whether there is no use in waiting for a feed.
    pub fn is_barred(&self, feed: Feed) -> bool {
        let forbidden = &self.outputs.standing.borrow().forbidden;
        let is_unknowable =
            matches!(feed, Feed::Foreign(_)) && forbidden.contains(&Feed::ApiGroups);
        is_unknowable || feed.is_optional() && forbidden.contains(&feed)
    }

    pub fn set_forbidden(&self, feed: Feed, is_forbidden: bool) {
        self.outputs.standing.send_if_modified(|Standing { forbidden, .. }| {
            if is_forbidden { forbidden.insert(feed) } else { forbidden.remove(&feed) }
        });
    }

    /// An API server has shown that the zone was current then.
    pub fn confirm(&self, at: SystemTime) {
        self.outputs.vitals.confirm_zone(at);
    }

    fn is_settled(&self, feed: Feed) -> bool {
        self.store.has_listed(feed) || self.is_barred(feed)
    }

    pub fn knows_the_rules(&self) -> bool {
        [Feed::Corefile, Feed::CustomRules, Feed::KubeDns]
            .into_iter()
            .all(|feed| self.is_settled(feed))
    }

    /// Returns whether anything changed.
    pub async fn apply(&mut self, events: impl IntoIterator<Item = (Feed, Event)>) -> bool {
        let (mut has_changed, mut is_more_than_names, mut has_listed) = (false, false, false);
        let candidates = self.run.dns_services();
        let is_candidate = |change: &Change| {
            change.new.iter().chain(&change.old).any(|it| candidates.contains(it.key()))
        };
        for (feed, event) in events {
            self.set_forbidden(feed, false);
            let is_first = !self.store.has_listed(feed);
            has_listed |= feed.is_large() && matches!(event, Event::Listed(_));
            let changes = self.store.apply(feed, event);
            if feed.shapes_the_zone() {
                for chunk in changes.chunks(CHUNK) {
                    self.tell(Command::Change(chunk.to_vec())).await;
                }
            }
            has_changed |= is_first || !changes.is_empty();
            is_more_than_names |= match feed {
                Feed::Slices => false,
                Feed::Services => is_first || changes.iter().any(is_candidate),
                _ => is_first || !changes.is_empty(),
            };
        }
        if is_more_than_names {
            self.publish().await;
        }
        if has_listed {
            heap::trim();
        }
        has_changed
    }

    pub async fn forget(&mut self, feed: Feed, is_forbidden: bool) {
        self.store.forget(feed);
        self.set_forbidden(feed, is_forbidden);
        self.publish().await;
    }

    pub async fn set_state(&mut self, state: State) {
        if std::mem::replace(&mut self.state, state) != state {
            self.tell(Command::Zone(state)).await;
        }
    }

    /// The first sync is complete. The agent is ready once that is in the maps and the hooks.
    pub async fn become_ready(&mut self) {
        if self.outputs.wanted.borrow().served.is_empty() {
            let names =
                Vec::from_iter(self.run.dns_services().iter().map(Key::to_string)).join(" or ");
            warn!(
                "there is no Service {names} with a cluster IP, so the hooks have no address to \
                 serve. Name one with --dns-service or --cluster-dns"
            );
        }
        let (done, settled) = oneshot::channel();
        self.tell(Command::Settle(done)).await;
        self.outputs.wanted.send_modify(|wanted| wanted.generation += 1);
        let generation = self.outputs.wanted.borrow().generation;
        let (mut hooked, vitals) = (self.outputs.hooked.clone(), self.outputs.vitals.clone());
        self.readiness.spawn(async move {
            if settled.await.is_ok()
                && hooked.wait_for(|hooked| hooked.generation >= generation).await.is_ok()
            {
                heap::trim();
                vitals.set_ready(true);
                info!("ready, with {} interfaces hooked", hooked.borrow().interfaces.len());
            }
        });
    }
}
