//! What a client gets when forwarding has failed.

use std::sync::Arc;

use hickory_proto::op::ResponseCode;

use super::effect::{Reply, ReplySource};
use crate::{
    forwarder::Failure,
    routes::{Forward, Freshness, RouteTable},
    wire::{Answer, Question},
};

/// This is short, so that clients soon come back for the real answer.
const STALE_TTL: u32 = 2;

/// What there is for a client besides a fresh reply.
pub struct Fallback<'a> {
    pub routes: &'a RouteTable,
    pub asked: &'a Question,
    pub forward: &'a Forward,
    /// An expired reply to the forwarded question.
    pub stale: Option<&'a Arc<Answer>>,
    pub may_hand_back: bool,
}

impl Fallback<'_> {
    /// A live zone is newer than any cached reply, and a stale zone is older.
    pub fn old_answer(&self) -> Option<Arc<Answer>> {
        let from_zone = || {
            let reply = self.routes.last_known_answer(self.asked)?;
            Some(Answer::pack(self.asked, reply).into())
        };
        let from_cache = || self.stale.map(|reply| self.forward.answer(self.asked, reply));
        if self.routes.freshness() == Freshness::Live && self.forward.aliases.is_empty() {
            from_zone().or_else(from_cache)
        } else {
            from_cache().or_else(from_zone)
        }
    }

    /// `None` if the query should be handed back to the ordinary path.
    pub fn reply(&self, failure: &Failure) -> Option<Reply> {
        let hands_back =
            self.may_hand_back && matches!(failure, Failure::Unreachable | Failure::Garbled);
        // For an ExternalName with nothing cached, the old answer is only a CNAME with no address.
        let is_bare_alias = !self.forward.aliases.is_empty() && self.stale.is_none();
        let is_refusal = matches!(failure, Failure::ErrorReply(_, reply) if reply.rcode() == ResponseCode::Refused);
        // The ordinary path may do better than a bare CNAME. And REFUSED is a decision of the
        // server, not an outage, so old data must not override it.
        let may_use_old = if is_bare_alias { !hands_back } else { !is_refusal };
        if let Some(answer) = may_use_old.then(|| self.old_answer()).flatten() {
            return Some(Reply { ttl: Some(STALE_TTL), ..Reply::new(answer, ReplySource::Stale) });
        }
        Some(match failure {
            _ if hands_back => return None,
            Failure::ErrorReply(server, reply) => {
                let answer = Answer::pack(self.asked, reply.clone()).into();
                Reply { server: Some(*server), ..Reply::new(answer, ReplySource::Backend) }
            }
            Failure::Overload => Reply::servfail(ReplySource::Shed),
            _ => Reply::servfail(ReplySource::Failed),
        })
    }
}
