//! Pairs each query that takes the ordinary path with the reply that its client gets.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::IpAddr,
    time::{Duration, Instant},
};

use dns_common::{
    maps::ON_NODE,
    verdict::{Outcome, Verdict},
};

use super::packet::{PacketKind, TracedMessage, TracedPacket};
use crate::{
    event::{Handler, QueryEvent},
    hooks::{HookStatus, TrustedClients},
    wire::Question,
};

/// CoreDNS gives up on its upstreams after six seconds, and glibc asks again after five.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(7);
/// Beyond this many, the oldest query is reported at once, with its reply unknown.
const MAX_WAITING: usize = 16_384;
/// A client's attempts may share a port and an ID, and so may its A and AAAA queries.
const MAX_ALIKE: usize = 16;

/// A query that has been left to another server.
#[derive(Clone, Debug)]
pub struct Passed {
    pub event: QueryEvent,
    pub link: u32,
    pub asked_at: Instant,
    /// The agent would leave it to cluster DNS, whatever its name.
    pub is_unusual: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Flow {
    link: u32,
    client: IpAddr,
    port: u16,
    id: u16,
    is_over_tcp: bool,
}

/// The node's reply may come back by another interface than its query has left by.
fn place(link: u32) -> u32 {
    if link & ON_NODE != 0 { ON_NODE } else { link }
}

impl Flow {
    fn of(Passed { event, link, .. }: &Passed) -> Self {
        let QueryEvent { source: client, ports: [port, _], id, is_over_tcp, .. } = *event;
        Self { link: place(*link), client, port, id, is_over_tcp }
    }
}

/// Each query comes out once, through the function `done` that the methods take.
#[derive(Default)]
pub struct Pairing {
    /// By a number that grows with time.
    waiting: BTreeMap<u64, Passed>,
    by_flow: BTreeSet<(Flow, u64)>,
    count: u64,
    /// The hooks that have shown that replies cross them.
    replied_at: HashSet<u32>,
    /// Until this time, a reply may have gone untraced.
    blind_until: Option<Instant>,
}

impl Pairing {
    /// When the query was sent that has waited longest.
    pub fn oldest(&self) -> Option<Instant> {
        self.waiting.values().next().map(|query| query.asked_at)
    }

    pub fn take(
        &mut self,
        packet: &TracedPacket,
        hooks: &HookStatus,
        done: &mut impl FnMut(Passed),
    ) {
        for mut message in packet.messages() {
            let handler = match packet.kind {
                PacketKind::Query(outcome) => Handler::Kernel(packet.hook, outcome),
                PacketKind::Segment => Handler::Connection(packet.hook),
                PacketKind::Reply { is_inside_pod, .. } => {
                    let has_inner_hook =
                        hooks.at(packet.link).is_some_and(|it| it.pod_side.is_some());
                    let is_last_sight = is_inside_pod || !has_inner_hook;
                    self.take_reply(packet, message, is_last_sight)
                        .into_iter()
                        .for_each(&mut *done);
                    continue;
                }
            };
            let is_answered =
                matches!(handler, Handler::Kernel(_, it) if it.verdict() == Verdict::Answer);
            let lookup = (!is_answered).then(|| message.lookup()).flatten();
            let is_unusual = !is_answered && lookup.is_none();
            let Some(question) = lookup.or(message.question.take()) else { continue };
            let event = packet.event(message.id, question, handler, hooks);
            let mut query = Passed { event, link: packet.link, asked_at: packet.at, is_unusual };
            if is_answered {
                message.complete(&mut query.event);
                done(query);
            } else if !self.is_known(&query) {
                self.wait_for(query, done);
            }
        }
    }

    /// For a query that the agent hands back, this must come before the hook's trace of it.
    pub fn wait_for(&mut self, query: Passed, done: &mut impl FnMut(Passed)) {
        self.count += 1;
        self.by_flow.insert((Flow::of(&query), self.count));
        self.waiting.insert(self.count, query);
        if self.waiting.len() > MAX_WAITING {
            self.remove_oldest().into_iter().for_each(done);
        }
    }

    /// Some packets have not been traced up to now.
    pub fn note_loss(&mut self, now: Instant) {
        self.blind_until = Some(now);
    }

    /// Gives up on the replies that are overdue. Every packet up to `now` must have been taken.
    pub fn expire(&mut self, hooks: &HookStatus, now: Instant, done: &mut impl FnMut(Passed)) {
        self.replied_at.retain(|&link| link == ON_NODE || hooks.at(link).is_some());
        while self.oldest().is_some_and(|asked_at| now >= asked_at + REPLY_TIMEOUT)
            && let Some(mut query) = self.remove_oldest()
        {
            if self.would_see_reply(&query, hooks) {
                query.event.is_unanswered = true;
                query.event.duration = REPLY_TIMEOUT;
            }
            done(query);
        }
    }

    /// Reports all that still wait, with their replies unknown.
    pub fn finish(&mut self, done: &mut impl FnMut(Passed)) {
        std::iter::from_fn(|| self.remove_oldest()).for_each(done);
    }

    /// A CNI may deliver a reply past the node's end of the veth. Only a hook inside the pod is sure
    /// to see it, or one that has the veth to itself and has seen others.
    fn would_see_reply(&self, query: &Passed, hooks: &HookStatus) -> bool {
        let is_on_path = hooks.at(query.link).is_some_and(|hook| {
            let is_shared = matches!(
                hook.trusted,
                TrustedClients::Pod { may_steer: false, .. } | TrustedClients::Nobody { .. }
            );
            hook.pod_side.is_some() || !is_shared && self.replied_at.contains(&place(query.link))
        });
        let may_be_lost = self.blind_until.is_some_and(|until| until >= query.asked_at);
        is_on_path && !may_be_lost && !query.event.is_over_tcp
    }

    /// A hook sees a query again when the agent hands it back, and when TCP retransmits it.
    fn is_known(&self, query: &Passed) -> bool {
        let mut alike = self.alike(Flow::of(query)).map(|(_, it)| &it.event);
        match query.event.handler {
            Handler::Kernel(_, Outcome::PassFromAgent) => {
                alike.any(|it| matches!(it.handler, Handler::Agent(..)))
            }
            Handler::Connection(_) => alike.any(|it| it.question == query.event.question),
            _ => false,
        }
    }

    /// The newest first: if a client has asked again, the earlier query is most likely lost.
    fn alike(&self, flow: Flow) -> impl Iterator<Item = (u64, &Passed)> {
        let numbers = self.by_flow.range((flow, 0)..=(flow, u64::MAX)).rev().take(MAX_ALIKE);
        numbers.map(|(_, number)| (*number, &self.waiting[number]))
    }

    /// A reply that crosses two hooks ends its query at the second. Only the first shows the backend
    /// of a steered query.
    fn take_reply(
        &mut self,
        packet: &TracedPacket,
        reply: TracedMessage,
        is_last_sight: bool,
    ) -> Option<Passed> {
        let number = self.find_query(packet, &reply)?;
        self.waiting.get_mut(&number)?.event.server.get_or_insert(packet.server.into());
        let mut query = is_last_sight.then(|| self.remove(number))??;
        self.replied_at.insert(place(packet.link));
        query.event.duration = packet.at.saturating_duration_since(query.asked_at);
        reply.complete(&mut query.event);
        Some(query)
    }

    /// musl sends the same query to all its servers at once, so the sender matters. It may differ
    /// from the address asked only for cluster DNS, where a hook may see it before NAT is undone.
    fn find_query(&self, packet: &TracedPacket, reply: &TracedMessage) -> Option<u64> {
        let (client, port) = (packet.client.ip(), packet.client.port());
        let (link, is_over_tcp) = (place(packet.link), packet.is_over_tcp());
        let find = |is_sender: &dyn Fn(&QueryEvent) -> bool| {
            let is_asked = |asked: &Question| {
                reply
                    .question
                    .as_ref()
                    .is_none_or(|it| it.name == asked.name && it.qtype == asked.qtype)
            };
            let mut alike = self.alike(Flow { link, client, port, id: reply.id, is_over_tcp });
            alike.find(|(_, query)| is_asked(&query.event.question) && is_sender(&query.event))
        };
        let found = find(&|query| query.destination == packet.server.ip()).or_else(|| {
            find(&|query| !matches!(query.handler, Handler::Kernel(_, Outcome::PassNotServed)))
        });
        found.filter(|_| reply.is_reply()).map(|(number, _)| number)
    }

    fn remove_oldest(&mut self) -> Option<Passed> {
        self.remove(*self.waiting.keys().next()?)
    }

    fn remove(&mut self, number: u64) -> Option<Passed> {
        let query = self.waiting.remove(&number)?;
        self.by_flow.remove(&(Flow::of(&query), number));
        Some(query)
    }
}
