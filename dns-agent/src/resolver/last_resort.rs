//! What a client gets when asking has failed.

use std::{sync::Arc, time::Instant};

use hickory_proto::op::ResponseCode;

use super::{
    Client, Effect, Health, Kind, PoolId, Resolver, Source, authority::Forward, forwarder::Failure,
    serving::behind_chain,
};
use crate::{
    cluster::zone::State,
    wire::{Answer, Question},
};

/// Short, so that clients come back for the real answer soon.
const STALE_TTL: u32 = 2;

impl<C> Resolver<C> {
    pub(super) fn serve_late(&mut self, question: &Question, now: Instant) {
        self.cache.note_failure(question, now);
        if self.cache.stale(question, now).is_some()
            || self.authority.last_resort(question).is_some()
        {
            for (client, forward) in
                self.forwarder.take_waiters(question, Option::is_some).into_iter().flatten()
            {
                self.fail(client, &forward, &Failure::Timeout, now);
            }
        }
    }

    /// A live zone is newer than any cached reply. A stale one is older.
    pub(super) fn last_resort(
        &self,
        client: &Client<C>,
        forward: &Forward,
        now: Instant,
    ) -> Option<Arc<Answer>> {
        let question = &client.query.question;
        let from_zone = || {
            self.authority.last_resort(question).map(|reply| Answer::pack(question, reply).into())
        };
        let from_cache = || {
            self.cache
                .stale(&forward.question, now)
                .map(|it| behind_chain(client, forward, &it.answer))
        };
        if self.authority.state == State::Live && forward.chain.is_empty() {
            from_zone().or_else(from_cache)
        } else {
            from_cache().or_else(from_zone)
        }
    }

    /// A stub zone's names must never reach other servers, and a loop must end here.
    pub(super) fn may_hand_back(&self, pool: PoolId) -> bool {
        let pool = &self.pools()[pool];
        self.authority.has_backends
            && pool.kind != Kind::Stub
            && pool.best_health() != Some(Health::Looping)
    }

    pub(super) fn fail(
        &mut self,
        client: Client<C>,
        forward: &Forward,
        failure: &Failure,
        now: Instant,
    ) {
        let is_refusal =
            matches!(failure, Failure::Error(reply) if reply.rcode() == ResponseCode::Refused);
        let is_beyond_reach = matches!(failure, Failure::Unreachable | Failure::Garbled)
            && self.may_hand_back(forward.pool);
        // The bare CNAME of an ExternalName is worth less than a try on the ordinary path.
        let is_bare_alias =
            !forward.chain.is_empty() && self.cache.stale(&forward.question, now).is_none();
        let last_resort =
            self.last_resort(&client, forward, now).filter(|_| !(is_beyond_reach && is_bare_alias));
        let (answer, ttl, source) = match (last_resort, failure) {
            // A refusal is a decision of the cluster's, not an outage to be bridged.
            (Some(answer), _) if !is_refusal || is_bare_alias => {
                (answer, Some(STALE_TTL), Source::Stale)
            }
            _ if is_beyond_reach => return self.effects.push_back(Effect::HandBack(client)),
            (_, Failure::Error(reply)) => {
                (Answer::pack(&client.query.question, reply.clone()).into(), None, Source::Backend)
            }
            (_, Failure::Overload) => {
                (Answer::empty(ResponseCode::ServFail).into(), None, Source::Shed)
            }
            _ => (Answer::empty(ResponseCode::ServFail).into(), None, Source::Failed),
        };
        self.reply(client, answer, ttl, source);
    }
}
