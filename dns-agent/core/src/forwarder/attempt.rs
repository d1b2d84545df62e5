//! One packet to one server, and what can come of it.

use std::time::{Duration, Instant};

use super::shares::Origin;
use crate::{
    routes::Route,
    upstream::Upstream,
    wire::{Question, Sections},
};

/// Just short of the 5 s after which glibc and musl give up on an attempt.
pub const DEADLINE: Duration = Duration::from_millis(4500);

/// The key of open questions and of cached replies. Since it includes the route, a reply is only
/// ever used for the route that it came by.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RoutedQuestion {
    pub route: Route,
    pub question: Question,
    /// Set if clients must not share a reply. A client's own retries have the same value.
    pub asker: Option<(Origin, u16)>,
    /// The link of the pod under whose address it is asked, if not under the node's.
    pub as_pod: Option<u32>,
    /// Set if TCP clients ask cluster DNS. CoreDNS forwards a query as it came, and either transport
    /// may fail beyond it while the other works, so they never wait for the same attempts.
    pub is_for_tcp: bool,
}

impl RoutedQuestion {
    pub fn new(route: Route, question: Question) -> Self {
        Self { route, question, asker: None, as_pod: None, is_for_tcp: false }
    }

    /// Only its route, name and type, which are what a server that forwards it keeps.
    pub(super) fn name_key(&self) -> Self {
        let Question { name, qtype, .. } = &self.question;
        Self::new(self.route.clone(), Question::new(name.clone(), *qtype))
    }
}

/// Identifies an open question. It is never reused.
pub type QuestionId = u64;

/// One packet to send. If it has a result by `expires_at`, that is reported together with it.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub route: Route,
    pub server: Upstream,
    pub question: Question,
    pub purpose: Purpose,
    /// As in `RoutedQuestion`.
    pub as_pod: Option<u32>,
    /// This is in the future if the server's packet rate holds the packet back.
    pub sent_at: Instant,
    pub expires_at: Instant,
    pub delivery: Delivery,
}

/// What the clients that wait for an attempt need of it.
#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    /// Whose share of the connections it counts against.
    pub origin: Origin,
    /// Whether the rest of a truncated reply is worth a long wait.
    pub needs_whole_reply: bool,
    /// UDP is then used only if no connection is to be had.
    pub prefers_tcp: bool,
}

impl Delivery {
    /// For the agent's own questions.
    pub const OWN: Self =
        Self { origin: Origin::Agent, needs_whole_reply: false, prefers_tcp: false };
    pub const OWN_WHOLE: Self = Self { needs_whole_reply: true, ..Self::OWN };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Query(QuestionId, AttemptKind),
    HealthProbe,
    LoopProbe,
    /// Compares a backend's answer with the zone's.
    Audit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttemptKind {
    First,
    /// Sent to another server while an earlier attempt is overdue.
    Hedge,
    /// The earlier attempts went to servers that have failed since.
    Failover,
    Retry,
}

impl AttemptKind {
    /// Whether it is sent although the servers that were asked before may be sound.
    pub(super) fn is_extra(self) -> bool {
        matches!(self, Self::Hedge | Self::Retry)
    }
}

impl Purpose {
    /// The value of `kind` in `reflex_resolver_attempts_total`.
    pub fn label(self) -> &'static str {
        match self {
            Self::Query(_, AttemptKind::First) => "first",
            Self::Query(_, AttemptKind::Hedge) => "hedge",
            Self::Query(_, AttemptKind::Failover) => "failover",
            Self::Query(_, AttemptKind::Retry) => "retry",
            Self::HealthProbe | Self::LoopProbe => "probe",
            Self::Audit => "audit",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum AttemptResult {
    Reply(Sections),
    /// The server's reply cannot be parsed, or is about another question.
    Garbled,
    Unreachable,
    /// The agent could not open a socket. That says nothing about the server.
    NotSent,
}

/// Why a question ended without an answer.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// This server said SERVFAIL or REFUSED, and no other did better.
    ErrorReply(Upstream, Box<Sections>),
    Garbled,
    Unreachable,
    Timeout,
    /// The agent has no room, socket or time for it. That says nothing about the servers.
    Overload,
    /// Its domain is flooded, and answers nothing.
    Flood,
}

impl Failure {
    /// A copy of bounded size.
    pub fn without_records(&self) -> Self {
        let Self::ErrorReply(server, reply) = self else { return self.clone() };
        let Sections { flags, extended_error, .. } = **reply;
        Self::ErrorReply(*server, Sections { flags, extended_error, ..Sections::default() }.into())
    }
}
