//! Holds what is known of the cluster, and passes each change on to the engine and the hooks.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use dns_common::{limits::SERVED_ADDRESSES, wire::PORT};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinSet,
};
use tracing::{info, warn};

use super::{engine::Command, upstreams::is_own};
use crate::{
    cli::Run,
    cluster::{
        dns_service::{self, DnsService},
        objects::{Key, Object},
        store::{Change, Event, Feed, Store},
        zone::State,
    },
    kernel::hooks::{Hooked, Wanted},
    observe::Status,
    resolver::Server,
};

/// Changes that the engine takes in one go.
const CHUNK: usize = 128;

pub struct Outputs {
    pub engine: mpsc::Sender<Command>,
    pub wanted: watch::Sender<Wanted>,
    pub hooked: watch::Receiver<Hooked>,
    pub status: Arc<Status>,
}

pub struct Mirror {
    pub store: Store,
    pub state: State,
    pub api_endpoints: watch::Sender<Vec<SocketAddr>>,
    outputs: Outputs,
    dns_service: Option<DnsService>,
    candidates: Vec<Key>,
    node: String,
    cluster_dns: Vec<IpAddr>,
    listen: Vec<SocketAddr>,
    /// Dropped with the mirror, so that a stopping agent never turns ready.
    readiness: JoinSet<()>,
}

impl Mirror {
    pub fn new(run: &Run, outputs: Outputs) -> Self {
        Self {
            store: Store::default(),
            state: State::Empty,
            api_endpoints: watch::Sender::default(),
            outputs,
            dns_service: None,
            candidates: run.dns_services(),
            node: run.node(),
            cluster_dns: run.cluster_dns.clone(),
            listen: run.listen.clone(),
            readiness: JoinSet::new(),
        }
    }

    pub fn into_store(self) -> Store {
        self.store
    }

    /// If the engine has gone, the process is about to end.
    async fn tell(&self, command: Command) {
        let _ = self.outputs.engine.send(command).await;
    }

    /// Returns whether anything changed.
    pub async fn apply(&mut self, feed: Feed, event: Event) -> bool {
        let changes = self.store.apply(feed, event);
        if feed.shapes_the_zone() {
            for chunk in changes.chunks(CHUNK) {
                self.tell(Command::Change(chunk.to_vec())).await;
            }
        }
        let is_candidate = |change: &Change| {
            change.new.iter().chain(&change.old).any(|it| self.candidates.contains(it.key()))
        };
        match feed {
            _ if changes.is_empty() => return false,
            Feed::Pods => self.want_pods(),
            Feed::ServerSlices => {
                self.api_endpoints.send_replace(dns_service::api_endpoints(&self.store));
                self.serve().await;
            }
            Feed::Services if changes.iter().any(is_candidate) => self.serve().await,
            Feed::Services | Feed::Namespaces | Feed::Slices => {}
        }
        true
    }

    fn want_pods(&self) {
        let pods = self
            .store
            .objects(Feed::Pods)
            .filter_map(|it| if let Object::Pod(pod) = it { Some(pod.clone()) } else { None });
        self.outputs.wanted.send_modify(|wanted| wanted.pods = Some(pods.collect()));
    }

    /// Tells the engine which addresses to serve and which backends to ask, if that has changed.
    pub async fn serve(&mut self) {
        let found = DnsService::find(&self.store, &self.candidates, &self.node);
        let old = self.dns_service.replace(found.clone());
        if old.as_ref() == Some(&found) {
            return;
        }
        if let Some(key) =
            found.key.as_ref().filter(|_| old.is_none_or(|old| old.addresses != found.addresses))
        {
            info!("serving {:?}, the addresses of {key}", found.addresses);
        }
        let addresses =
            found.addresses.iter().chain(&self.cluster_dns).chain(&found.external_addresses);
        let addresses = BTreeSet::from_iter(addresses.copied().take(SERVED_ADDRESSES));
        let service = if found.addresses.is_empty() { &self.cluster_dns } else { &found.addresses };
        let mut service = Vec::from_iter(
            service.iter().map(|&address| Server::from(SocketAddr::new(address, PORT))),
        );
        let mut endpoints = found.endpoints;
        // If the Service leads to this agent, its other endpoints are agents too, and know no more.
        if endpoints.iter().any(|server| is_own(server.address, &self.listen)) {
            (endpoints, service) = Default::default();
        }
        service.retain(|server| !is_own(server.address, &self.listen));
        self.outputs.wanted.send_modify(|wanted| {
            wanted.backends = endpoints.iter().map(|it| it.address.ip()).collect()
        });
        self.tell(Command::Serve { addresses, endpoints, service }).await;
    }

    pub async fn set_state(&mut self, state: State) {
        if std::mem::replace(&mut self.state, state) != state {
            self.tell(Command::Zone(state)).await;
        }
    }

    /// The first sync is complete. The agent is ready once that is in the maps and the hooks.
    pub async fn become_ready(&mut self) {
        if self.dns_service.as_ref().is_none_or(|it| it.addresses.is_empty())
            && self.cluster_dns.is_empty()
        {
            let names = Vec::from_iter(self.candidates.iter().map(Key::to_string)).join(" or ");
            warn!(
                "there is no Service {names} with a cluster IP, so the hooks have no address to serve. Name one with --dns-service or --cluster-dns"
            );
        }
        let (done, settled) = oneshot::channel();
        self.tell(Command::Settle(done)).await;
        self.outputs.wanted.send_modify(|wanted| wanted.generation += 1);
        let generation = self.outputs.wanted.borrow().generation;
        let (mut hooked, status) = (self.outputs.hooked.clone(), self.outputs.status.clone());
        self.readiness.spawn(async move {
            if settled.await.is_ok()
                && hooked.wait_for(|hooked| hooked.generation >= generation).await.is_ok()
            {
                status.set_ready(true);
                info!("ready, with {} interfaces hooked", hooked.borrow().interfaces.len());
            }
        });
    }
}
