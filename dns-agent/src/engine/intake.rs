//! Decides whose a punted packet is and whether they are served, and passes its queries on to the
//! resolver.

use std::{net::SocketAddr, time::Instant};

use bytes::Bytes;
use dns_common::{
    limits::MAX_QUERY,
    maps::{ON_NODE, PERMIT_ASSUMED, PERMIT_GRANTED, Permit},
    verdict::{AnyHook, Outcome},
    wire::PORT,
};
use reflex_core::{
    desired::Mode,
    forwarder::Origin,
    hooks::TrustedClients,
    permits::{PodAddress, TcpStanding},
    resolver::{Client, Resolver, Sender},
    routes::Arrival,
    streams::{Segment, StreamRoute},
    wire::{Query, Question, frame::Datagram},
};
use reflex_kernel::{Punt, Punted};

use super::{event_loop::Engine, reach::LastQuery, responder::ReplyPath, stream_server::Peer};
use crate::{
    observe::SynResult,
    sockets::{Channel, HookedLink, RelayPath, StreamQuery, has_free_descriptor},
};

/// Assumed for an interface that has just been unhooked.
const MIN_MTU: u32 = 1280;
const QUERIES_AT_A_TIME: usize = 64;
/// The most SYNs that wait for the checks of one hook's clients.
const MAX_HELD_SYNS: usize = 256;

/// Whether a message that has to be relayed can go out under the node's address, in a pod's place.
fn may_relay_as_node<C>(resolver: &Resolver<C>) -> bool {
    let routes = resolver.routes();
    resolver.sender() == Sender::Node
        && !routes.rules().may_read_client()
        && !routes.steers_all_misses()
}

impl Engine {
    pub(super) fn handle_punt(&mut self, item: &[u8]) {
        let Some(Punt { link, may_be_direct, may_shortcut, packet }) = Punt::read(item) else {
            return;
        };
        match packet {
            Punted::Datagram(query) if may_be_direct && !self.was_sent_to_service(&query) => {
                self.telemetry.tracer.hand_back_unread(link, &query, Outcome::PassNotServed);
                query
                    .hand_back()
                    .iter()
                    .for_each(|it| _ = self.responder.injector.hand_back(link, it));
            }
            Punted::Datagram(query) => self.handle_datagram(link, query, may_shortcut),
            Punted::Segment(syn) if syn.is_syn => {
                let now = Instant::now();
                self.checker.note_tcp_use(PodAddress::of(link, syn.from.socket.ip()), now);
                self.handle_syn(link, syn, now);
            }
            Punted::Segment(segment) => {
                self.responder.tcp.streams.receive(link, &segment, Instant::now());
            }
        }
    }

    fn was_sent_to_service(&mut self, Datagram { from, to, .. }: &Datagram) -> bool {
        let conntrack = self.conntrack.as_mut();
        let asked = conntrack.and_then(|it| it.original_destination(from.socket, to.socket));
        asked.is_some_and(|asked| self.telemetry.hooks.borrow().served.contains(&asked))
    }

    fn hooked_link(&self, id: u32) -> HookedLink {
        let hooks = self.telemetry.hooks.borrow();
        let unhooked = (if id & ON_NODE != 0 { AnyHook::Node } else { AnyHook::Pod }, MIN_MTU);
        let (hook, mtu) = hooks.interfaces.get(&id).map_or(unhooked, |it| (it.hook, it.mtu));
        HookedLink { id, hook, mtu }
    }

    /// For a client that is served.
    fn arrival(&self, own: PodAddress, is_to_extra: bool) -> Arrival {
        if !own.is_node() && self.checker.permits().may_ask_backends(own) {
            Arrival::PermittedPod
        } else if is_to_extra && self.resolver.sender() != Sender::Node {
            // The resolver would hand such a query back, perhaps to nowhere.
            Arrival::Direct
        } else {
            Arrival::Hook
        }
    }

    fn handle_datagram(&mut self, id: u32, datagram: Datagram, may_shortcut: bool) {
        let Datagram { from, to, .. } = datagram;
        let link = self.hooked_link(id);
        let hooks = self.telemetry.hooks.borrow();
        let attached = hooks.interfaces.get(&id);
        let has_pod_side = attached.is_some_and(|it| it.pod_side.is_some());
        let own = PodAddress::of(id, from.socket.ip());
        let is_to_extra = hooks.extra.contains(&to.socket.ip());
        let is_served = |it: Permit| {
            matches!(it.state, PERMIT_ASSUMED | PERMIT_GRANTED)
                || is_to_extra && it.is_assumable != 0
        };
        let is_served = attached.is_none_or(|it| !it.trusted.is_checked())
            || self.checker.permits().entry(own).is_some_and(is_served);
        let origin = match attached.map(|it| &it.trusted) {
            Some(TrustedClients::AllowedHosts) => Origin::Host(own.address),
            _ => origin_of(own),
        };
        drop(hooks);
        if !is_served {
            let is_private = self.is_private(Question::first_in(&datagram.payload).as_ref());
            return self.checker.hold(id, datagram, is_private, &mut self.responder.injector);
        }
        if link.hook == AnyHook::Pod {
            let at = Instant::now();
            self.reach.last_query = Some(LastQuery { link: id, has_pod_side, from, to, at });
        }
        let (message, arrival) = (datagram.payload.clone(), self.arrival(own, is_to_extra));
        self.handle_query(&message, origin, arrival, Channel::Punt(link, datagram), may_shortcut);
    }

    /// A SYN that was handed back cannot be taken again, so it waits for the whole of a check.
    fn handle_syn(&mut self, link: u32, syn: Segment, now: Instant) {
        let route = StreamRoute::of(link, &syn);
        let has_private_zones = self.resolver.routes().has_private_zones();
        let result = match self.checker.tcp_standing(route) {
            _ if self.is_stopping => Some(SynResult::NoRoom),
            // Its queries could be neither forwarded nor relayed. A private name must rather fail.
            _ if !has_private_zones && !has_free_descriptor() => Some(SynResult::NoRoom),
            standing @ (TcpStanding::Checking | TcpStanding::Delayed)
                if standing == TcpStanding::Checking || has_private_zones =>
            {
                let held = self.held_syns.entry(link).or_default();
                held.retain(|other| StreamRoute::of(link, other) != route);
                if held.len() < MAX_HELD_SYNS {
                    return held.push(syn);
                }
                Some(SynResult::NoRoom)
            }
            standing => match self.peer(route, standing) {
                Some(peer) => self.responder.tcp.accept(&syn, peer, now),
                None => Some(SynResult::NoPermit),
            },
        };
        let Some(result) = result else { return };
        self.telemetry.metrics.count_syn(result);
        if result != SynResult::Accepted {
            self.responder.tcp.decline(link, &syn, &mut self.responder.injector);
        }
    }

    /// `None` if the connection is not to be served.
    fn peer(&self, route: StreamRoute, standing: TcpStanding) -> Option<Peer> {
        let own = PodAddress::of(route.link, route.client.ip());
        let (link, origin) = (self.hooked_link(route.link), origin_of(own));
        let hooks = self.telemetry.hooks.borrow();
        let pod = match standing {
            TcpStanding::Permitted | TcpStanding::Assumed if own.is_node() => None,
            TcpStanding::Permitted => {
                Some((hooks.pod_side(own.link)?.namespace.clone(), route.client))
            }
            TcpStanding::Assumed if may_relay_as_node(&self.resolver) => None,
            TcpStanding::Assumed if self.responder.tcp.expects_private_query(origin) => {
                return Some(Peer { link, origin, relay_path: None });
            }
            _ => return None,
        };
        let asked = hooks.asked_address(route.link, route.server.ip());
        let server =
            if asked == route.server.ip() { route.server } else { SocketAddr::new(asked, PORT) };
        Some(Peer { link, origin, relay_path: Some(RelayPath { server, pod }) })
    }

    /// Looks again at the SYNs whose checks have ended.
    pub(super) fn release_syns(&mut self, now: Instant) {
        let mut released = Vec::new();
        self.held_syns.retain(|&link, held| {
            let has_ended = |syn: &mut Segment| {
                self.checker.tcp_standing(StreamRoute::of(link, syn)) != TcpStanding::Checking
            };
            released.extend(held.extract_if(.., has_ended).map(|syn| (link, syn)));
            !held.is_empty()
        });
        released.into_iter().for_each(|(link, syn)| self.handle_syn(link, syn, now));
    }

    /// Closes the connections that would not be accepted any more.
    pub(super) fn review_streams(&mut self, now: Instant) {
        let is_serving = !self.is_stopping && self.telemetry.desired.borrow().mode == Mode::Serve;
        let may_relay_as_node = may_relay_as_node(&self.resolver);
        let has_to_end = |route, peer: &Peer| {
            let can_relay = peer.relay_path.as_ref().is_some_and(|path| {
                peer.origin == Origin::Node || path.pod.is_some() || may_relay_as_node
            });
            !(is_serving && can_relay) || self.checker.tcp_standing(route) == TcpStanding::NotServed
        };
        self.responder.tcp.wind_down(has_to_end, now);
    }

    /// Reads some of the queries that the connections have, and sends what is due on them.
    pub(super) fn serve_streams(&mut self, now: Instant) {
        for _ in 0..QUERIES_AT_A_TIME {
            let Some((id, route, message)) = self.responder.tcp.streams.next_query(now) else {
                break;
            };
            let Some(&Peer { link, origin, .. }) = self.responder.tcp.peer(route) else {
                self.responder.tcp.streams.end_query(id, false, now);
                continue;
            };
            let own = PodAddress::of(route.link, route.client.ip());
            self.checker.note_tcp_use(own, now);
            let is_to_extra = self.telemetry.hooks.borrow().extra.contains(&route.server.ip());
            let channel =
                Channel::Stream(link, StreamQuery { id, route, message: message.clone() });
            self.handle_query(&message, origin, self.arrival(own, is_to_extra), channel, false);
        }
        self.responder.tcp.poll(&mut self.responder.injector, now);
    }

    pub(super) fn handle_query(
        &mut self,
        message: &Bytes,
        origin: Origin,
        arrival: Arrival,
        channel: Channel,
        may_shortcut: bool,
    ) {
        let now = Instant::now();
        let id = message.first_chunk().copied().map_or(0, u16::from_be_bytes);
        let mut channel = ReplyPath { channel, arrived_at: now, id };
        match Query::parse(message) {
            Ok(mut query) => {
                query.is_over_tcp = channel.channel.is_tcp();
                // A long message must not wait in memory. It is relayed at once, or never.
                if let Channel::Stream(_, kept) = &mut channel.channel
                    && message.len() > MAX_QUERY
                {
                    query.is_unusual = true;
                    if arrival == Arrival::Direct || self.is_private(Some(&query.question)) {
                        kept.message = Bytes::new();
                    }
                }
                let link = channel.channel.punted_at().filter(|_| may_shortcut);
                let list = link.and_then(|link| self.search.get(link.id));
                let client = Client { query, origin, arrival, channel };
                self.shortcuts.ask(&mut self.resolver, client, list, now);
                self.apply_effects(now);
            }
            Err(rejection) => {
                let question = Question::first_in(message);
                let may_leave = !self.is_private(question.as_ref());
                self.responder.reject(channel, question, may_leave, rejection);
            }
        }
    }

    fn is_private(&self, question: Option<&Question>) -> bool {
        question.is_some_and(|question| self.resolver.routes().is_private(question))
    }
}

fn origin_of(own: PodAddress) -> Origin {
    if own.is_node() { Origin::Node } else { Origin::Pod(own.link) }
}
