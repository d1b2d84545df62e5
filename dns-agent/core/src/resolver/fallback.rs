//! What a client gets when forwarding has failed.

use std::sync::Arc;

use dns_common::wire::flag;
use hickory_proto::op::ResponseCode;

use super::{
    cache::CachedReply,
    effect::{Client, Effect, Reply, ReplySource},
};
use crate::{
    forwarder::Failure,
    routes::{Arrival, Forward, Freshness, Route, RouteTable},
    wire::{Answer, Question, Sections},
};

/// This is short, so that clients soon come back for the real answer.
const STALE_TTL: u32 = 2;

/// What the ordinary path could do for a query that the agent forwards.
#[derive(Clone, Copy, PartialEq)]
pub enum OrdinaryPath {
    /// The query has none, or must not take it.
    Closed,
    /// Cluster DNS has no ready endpoint, as far as the agent knows.
    Doubtful,
    /// It leads to the very servers that the agent asks.
    SameServers,
    OtherServers,
}

impl OrdinaryPath {
    /// `is_looping` is set if the route's servers forward to the agent, where a loop has to end.
    pub fn of(routes: &RouteTable, route: &Route, arrival: Arrival, is_looping: bool) -> Self {
        match route {
            _ if arrival == Arrival::Direct || is_looping => Self::Closed,
            Route::Stub(_) => Self::Closed,
            Route::Outside if routes.has_encrypted_upstreams() => Self::Closed,
            _ if !routes.allows_hand_back(route) => Self::Doubtful,
            Route::ClusterDns => Self::SameServers,
            _ => Self::OtherServers,
        }
    }

    pub fn is_usable(self) -> bool {
        matches!(self, Self::SameServers | Self::OtherServers)
    }
}

pub enum LastResort {
    Reply(Reply),
    HandBack,
    /// The client has had no reply, as on the ordinary path, and has long since asked again.
    NoReply,
}

impl LastResort {
    pub fn into_effect<C>(self, client: Client<C>) -> Effect<C> {
        match self {
            Self::Reply(reply) => Effect::Reply(client, reply),
            Self::HandBack => Effect::HandBack(client),
            Self::NoReply => Effect::NoReply(client),
        }
    }
}

/// Whether an error is a decision about the name and no outage, so that no old answer stands in.
fn is_verdict(error: &Sections) -> bool {
    error.rcode() == ResponseCode::Refused || error.is_rejection()
}

/// Whether an error that came by `route` may mean that the `old` reply is wrong now. SERVFAIL for a
/// name that was signed may be a failure to validate it.
pub fn overrides(error: &Sections, route: &Route, old: &CachedReply) -> bool {
    let had = |flag| old.answer.flags() & flag != 0;
    // CoreDNS's cache sets AA, and drops AD unless its first asker wanted that. An error with RA is
    // not CoreDNS's own, but that of a resolver behind it.
    let may_have_lost_ad = had(flag::AUTHORITATIVE) && error.flags & flag::RECURSION_AVAILABLE != 0;
    is_verdict(error)
        || had(flag::AUTHENTIC_DATA)
        || *route == Route::ClusterDns && (may_have_lost_ad || old.yields_to_errors)
}

/// What there is for a client besides a fresh reply.
pub struct Fallback<'a> {
    pub routes: &'a RouteTable,
    pub asked: &'a Question,
    pub forward: &'a Forward,
    /// An expired reply to the forwarded question.
    pub stale: Option<&'a Arc<Answer>>,
    pub ordinary_path: OrdinaryPath,
}

impl Fallback<'_> {
    /// A live zone is newer than any cached reply, and a stale zone is older.
    pub fn old_answer(&self) -> Option<Arc<Answer>> {
        let from_zone = || {
            let reply = self.routes.last_known_answer(self.asked)?;
            Some(self.routes.zone().pack(self.asked, reply))
        };
        let from_cache = || self.stale.map(|reply| self.forward.answer(self.asked, reply));
        if self.routes.freshness() == Freshness::Live && self.forward.aliases.is_empty() {
            from_zone().or_else(from_cache)
        } else {
            from_cache().or_else(from_zone)
        }
    }

    pub fn choose(&self, failure: &Failure) -> LastResort {
        let path = self.ordinary_path;
        let hands_back = match failure {
            Failure::Overload => path != OrdinaryPath::Closed,
            Failure::Unreachable | Failure::Garbled => path.is_usable(),
            Failure::Timeout => path == OrdinaryPath::OtherServers,
            Failure::ErrorReply(..) | Failure::Flood => false,
        };
        // For an ExternalName with nothing cached, the old answer is only a CNAME with no address.
        let is_bare_alias = !self.forward.aliases.is_empty() && self.stale.is_none();
        let may_use_old = match failure {
            // No lookup has failed, so the ordinary path has a fresh answer.
            Failure::Overload | Failure::Garbled => !path.is_usable(),
            _ if is_bare_alias => !hands_back,
            Failure::ErrorReply(_, reply) => !is_verdict(reply),
            _ => true,
        };
        if let Some(answer) = may_use_old.then(|| self.old_answer()).flatten() {
            let reply = Reply::new(answer.to_stale().into(), ReplySource::Stale);
            return LastResort::Reply(Reply { ttl: Some(STALE_TTL), ..reply });
        }
        LastResort::Reply(match failure {
            _ if hands_back => return LastResort::HandBack,
            Failure::Timeout if path == OrdinaryPath::SameServers => return LastResort::NoReply,
            Failure::ErrorReply(server, reply) => {
                let answer = Answer::relay(self.asked, reply).into();
                Reply { server: Some(*server), ..Reply::new(answer, ReplySource::Backend) }
            }
            Failure::Overload | Failure::Flood => Reply::servfail(ReplySource::Shed),
            _ => Reply::servfail(ReplySource::Failed),
        })
    }
}
