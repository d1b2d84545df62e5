//! What the resolver asks its host to do.

use std::{sync::Arc, time::Instant};

use super::{Attempt, Health, Origin, Own, PoolId, Server};
use crate::{
    cluster::zone::Scope,
    wire::{Answer, Query, Question},
};

/// Where a reply's content came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Zone,
    Cache,
    Backend,
    /// An expired reply or the last known zone, because asking failed.
    Stale,
    /// SERVFAIL, because the pod or the zone has too many questions out.
    Shed,
    /// SERVFAIL, because no server answered.
    Failed,
    /// None of the agent's: the query went back to the ordinary path.
    HandedBack,
}

impl Source {
    pub const ALL: [Self; 7] = [
        Self::Zone,
        Self::Cache,
        Self::Backend,
        Self::Stale,
        Self::Shed,
        Self::Failed,
        Self::HandedBack,
    ];

    pub fn label(self) -> &'static str {
        match self {
            Self::Zone => "zone",
            Self::Cache => "cache",
            Self::Backend => "backend",
            Self::Stale => "stale",
            Self::Shed => "shed",
            Self::Failed => "failed",
            Self::HandedBack => "handed_back",
        }
    }
}

/// A query, and the means of replying to it.
pub struct Client<C> {
    pub query: Query,
    pub origin: Origin,
    pub channel: C,
}

/// A reply that has been asked for again, for the kernel to serve until it expires.
pub struct Hot {
    pub question: Question,
    pub answer: Arc<Answer>,
    pub expires_at: Instant,
    pub ttl_surplus: u32,
    /// A change to one of these makes it void.
    pub scopes: Vec<Scope>,
    pub origin: Origin,
}

pub enum Effect<C> {
    /// With `ttl`, that stands in for every record's own.
    Reply {
        client: Client<C>,
        answer: Arc<Answer>,
        ttl: Option<u32>,
        source: Source,
    },
    /// The agent cannot get an answer, but the ordinary path may.
    HandBack(Client<C>),
    Send(Attempt),
    /// An answer from the zone that the kernel may lack.
    Load(Question, Own),
    Promote(Hot),
    Health {
        pool: PoolId,
        server: Server,
        health: Health,
    },
}
