//! A traced packet, and the DNS messages in it.

use std::{
    net::SocketAddr,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use dns_common::{
    verdict::{AnyHook, Outcome},
    wire::flag,
};
use hickory_proto::op::ResponseCode;

use crate::{
    event::{Handler, QueryEvent},
    hooks::HookStatus,
    wire::{Query, Question},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PacketKind {
    /// A query over UDP. If the kernel has answered it, the payload is that answer.
    Query(Outcome),
    /// What a client sends on a connection that passes.
    Segment,
    Reply {
        is_over_tcp: bool,
        is_inside_pod: bool,
    },
}

#[derive(Clone, Debug)]
pub struct TracedPacket {
    pub kind: PacketKind,
    pub link: u32,
    pub hook: AnyHook,
    pub client: SocketAddr,
    pub server: SocketAddr,
    /// When the hook saw it, by two clocks.
    pub at: Instant,
    pub time: SystemTime,
    pub took: Duration,
    pub payload: Bytes,
    /// The payload's length before the datapath cut it.
    pub len: usize,
}

pub(super) struct TracedMessage {
    bytes: Bytes,
    is_whole: bool,
    pub id: u16,
    flags: u16,
    /// A server may leave it out of an error.
    pub question: Option<Question>,
}

impl TracedMessage {
    fn read(bytes: Bytes, len: usize) -> Option<Self> {
        let [id, flags] =
            [0, 2].map(|at| Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?)));
        let question = Question::first_in(&bytes);
        Some(Self { is_whole: bytes.len() == len, bytes, id: id?, flags: flags?, question })
    }

    pub fn is_reply(&self) -> bool {
        self.flags & flag::RESPONSE != 0
    }

    pub fn complete(self, event: &mut QueryEvent) {
        event.rcode = Some(ResponseCode::from_low((self.flags & flag::RCODE) as u8));
        event.is_truncated = self.flags & flag::TRUNCATED != 0;
        event.reply = self.is_whole.then_some(self.bytes);
    }

    /// The question with the options that an answer depends on, if the agent would answer it.
    pub fn lookup(&self) -> Option<Question> {
        Query::parse(&self.bytes).ok().filter(|query| !query.is_unusual).map(|query| query.question)
    }
}

impl TracedPacket {
    pub(super) fn is_over_tcp(&self) -> bool {
        matches!(self.kind, PacketKind::Segment | PacketKind::Reply { is_over_tcp: true, .. })
    }

    /// TCP is not reassembled. A message is found if its segment begins with it, with its length, or
    /// with other whole messages.
    pub(super) fn messages(&self) -> Vec<TracedMessage> {
        let alone = || TracedMessage::read(self.payload.clone(), self.len);
        if !self.is_over_tcp() {
            return Vec::from_iter(alone());
        }
        let is_reply = self.kind != PacketKind::Segment;
        let is_likely = |it: &TracedMessage| {
            it.is_reply() == is_reply && it.question.is_some() && it.bytes[4..6] == [0, 1]
        };
        let mut rest = self.payload.clone();
        let mut messages = Vec::from_iter(std::iter::from_fn(|| {
            let len = usize::from(u16::from_be_bytes(*rest.first_chunk()?));
            let framed = rest.split_to(rest.len().min(2 + len));
            TracedMessage::read(framed.slice(2..), len).filter(is_likely)
        }));
        if messages.is_empty() {
            messages.extend(alone().filter(is_likely));
        }
        messages
    }

    /// The event of a query in this packet, as yet without a reply.
    pub(super) fn event(
        &self,
        id: u16,
        question: Question,
        handler: Handler,
        hooks: &HookStatus,
    ) -> QueryEvent {
        // The node's queries to other servers have been through no NAT.
        let may_be_rewritten =
            !matches!(handler, Handler::Kernel(_, Outcome::PassNotServed) | Handler::Connection(_));
        let destination = match may_be_rewritten {
            true => hooks.asked_address(self.link, self.server.ip()),
            false => self.server.ip(),
        };
        QueryEvent {
            time: self.time,
            duration: self.took,
            pod: hooks.pod_on(self.link).cloned(),
            source: self.client.ip(),
            destination,
            ports: [self.client.port(), self.server.port()],
            id,
            question,
            is_over_tcp: self.is_over_tcp(),
            handler,
            rcode: None,
            reply: None,
            is_unanswered: false,
            is_truncated: false,
            server: None,
        }
    }
}
