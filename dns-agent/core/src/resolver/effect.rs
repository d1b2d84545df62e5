//! What the resolver asks its caller to do.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use hickory_proto::op::ResponseCode;
use strum::{IntoStaticStr, VariantArray};

use super::audit::AuditNotice;
use crate::{
    forwarder::{Attempt, Health, Origin},
    routes::{Arrival, LocalAnswer, Route},
    search_list::SearchList,
    upstream::Upstream,
    wire::{Answer, Name, Query, Question},
    zone::Scope,
};

/// A hot reply is refreshed this long before it expires.
pub const REFRESH_LEAD: Duration = Duration::from_millis(500);

/// A query, and the means of replying to it.
pub struct Client<C> {
    pub query: Query,
    pub origin: Origin,
    pub arrival: Arrival,
    pub channel: C,
}

impl<C> Client<C> {
    pub(super) fn with_channel<T>(self, change: impl FnOnce(C) -> T) -> Client<T> {
        let Self { query, origin, arrival, channel } = self;
        Client { query, origin, arrival, channel: change(channel) }
    }
}

pub enum Effect<C> {
    Reply(Client<C>, Reply),
    /// Put the query back on the ordinary path.
    HandBack(Client<C>),
    /// No server has replied, so neither does the agent.
    NoReply(Client<C>),
    Send(Attempt),
    /// The kernel may lack this answer of the zone.
    InsertKernelRecord(Question, LocalAnswer),
    InsertHotReply(HotReply),
    /// The kernel must stop giving this name a search shortcut.
    RemoveShortcut(Name, Arc<SearchList>),
    HealthChanged {
        route: Route,
        server: Upstream,
        health: Health,
    },
    Audit(AuditNotice),
}

#[derive(Clone)]
pub struct Reply {
    pub answer: Arc<Answer>,
    /// If set, it replaces the TTL of every record.
    pub ttl: Option<u32>,
    pub source: ReplySource,
    /// The server that has just given this reply, if one has.
    pub server: Option<Upstream>,
}

impl Reply {
    pub fn new(answer: Arc<Answer>, source: ReplySource) -> Self {
        Self { answer, ttl: None, source, server: None }
    }

    pub fn servfail(source: ReplySource) -> Self {
        Self::new(Answer::empty(ResponseCode::ServFail).into(), source)
    }
}

/// Where a reply's content came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum ReplySource {
    Zone,
    Cache,
    Backend,
    /// An expired reply or the last known zone, because forwarding failed.
    Stale,
    /// SERVFAIL, because its domain is flooded, or because the agent has no room for a query that
    /// it cannot hand back.
    Shed,
    /// SERVFAIL or no reply, because no server answered.
    Failed,
    /// The agent gave no reply, and the query went back to the ordinary path.
    HandedBack,
}

impl ReplySource {
    pub fn label(self) -> &'static str {
        self.into()
    }
}

/// A reply that has been asked for more than once. The kernel serves it until it expires.
pub struct HotReply {
    pub question: Question,
    pub answer: Arc<Answer>,
    pub expires_at: Instant,
    /// Seconds of TTL that are left when it expires.
    pub ttl_surplus: u32,
    /// A change to one of these invalidates it.
    pub scopes: Vec<Scope>,
    pub origin: Origin,
    /// Set for a search shortcut, which only pods with this list get.
    pub search: Option<Arc<SearchList>>,
}
