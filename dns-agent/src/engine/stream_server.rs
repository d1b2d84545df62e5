//! Ties the clients' TCP connections to the datapath: its map of them, and its hooks.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use reflex_core::{
    forwarder::Origin,
    streams::{NoRoom, Segment, StreamEffect, StreamRoute, Streams},
};
use reflex_kernel::{Injector, StreamMap};

use super::relays::Relays;
use crate::{
    observe::SynResult,
    sockets::{HookedLink, RelayPath, StreamQuery},
};

/// How soon a client follows a truncated reply with a connection.
const RETRY_TIME: Duration = Duration::from_millis(500);

/// What was decided about a connection when it was accepted.
pub struct Peer {
    pub link: HookedLink,
    pub origin: Origin,
    /// `None` if nothing may be relayed for it.
    pub relay_path: Option<RelayPath>,
}

pub struct StreamServer {
    pub streams: Streams,
    map: StreamMap,
    peers: HashMap<StreamRoute, Peer>,
    relays: Relays,
    /// Until when each pod is expected to ask for a private name.
    expected: HashMap<Origin, Instant>,
}

impl StreamServer {
    pub fn new(map: StreamMap) -> Self {
        let streams = Streams::new(rand::random());
        Self {
            streams,
            map,
            peers: HashMap::new(),
            relays: Relays::default(),
            expected: HashMap::new(),
        }
    }

    pub fn peer(&self, route: StreamRoute) -> Option<&Peer> {
        self.peers.get(&route)
    }

    /// The SYN-ACK is sent by `poll`, so the datapath knows the connection before the client does.
    /// `None` for a repeat of a SYN that was accepted.
    pub fn accept(&mut self, syn: &Segment, peer: Peer, now: Instant) -> Option<SynResult> {
        let route = StreamRoute::of(peer.link.id, syn);
        match self.streams.accept(route.link, syn, peer.origin, peer.link.mtu, now) {
            Ok(is_new) if self.map.record(route).is_ok() => {
                self.peers.insert(route, peer);
                is_new.then_some(SynResult::Accepted)
            }
            Ok(_) | Err(NoRoom) => Some(SynResult::NoRoom),
        }
    }

    /// Leaves the connection to the ordinary path. A SYN that cannot be put back counts as lost.
    pub fn decline(&mut self, link: u32, syn: &Segment, injector: &mut Injector) {
        let route = StreamRoute::of(link, syn);
        self.streams.forget(route);
        if self.peers.remove(&route).is_some() {
            self.map.forget(route);
        }
        let _ = injector.hand_back(link, &syn.hand_back());
    }

    /// Returns whether the message is now on the ordinary path.
    pub fn relay(&mut self, StreamQuery { id, route, message }: &StreamQuery) -> bool {
        let Some(Peer { origin, relay_path: Some(path), .. }) = self.peers.get(route) else {
            return false;
        };
        self.relays.start(*id, *origin, path.clone(), message.clone())
    }

    /// A pod has had a truncated reply for a private name, and will ask again over TCP.
    pub fn expect_private_query(&mut self, origin: Origin, now: Instant) {
        self.expected.retain(|_, until| now < *until);
        self.expected.insert(origin, now + RETRY_TIME);
    }

    pub fn expects_private_query(&self, origin: Origin) -> bool {
        self.expected.get(&origin).is_some_and(|&until| Instant::now() < until)
    }

    /// Waits for a relay, and takes what it brings. `poll` must follow.
    pub async fn next(&mut self, spend: impl FnOnce() -> bool) {
        self.relays.next(&mut self.streams, spend).await;
    }

    pub fn wind_down(&mut self, mut picks: impl FnMut(StreamRoute, &Peer) -> bool, now: Instant) {
        self.streams
            .wind_down(|route| self.peers.get(&route).is_none_or(|it| picks(route, it)), now);
    }

    pub fn poll(&mut self, injector: &mut Injector, now: Instant) {
        self.streams.poll(now, |effect| match effect {
            StreamEffect::Send { link, frame } => injector.reply(link, frame),
            StreamEffect::Ended(route) => {
                self.peers.remove(&route);
                self.map.forget(route);
            }
        });
        self.relays.resume(&self.streams);
    }
}
