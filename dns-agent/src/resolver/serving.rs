//! A query's way to an answer: the zone, the cache, or a server's reply.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use hickory_proto::op::ResponseCode;

use super::{
    CLUSTER, Client, Effect, Hot, Origin, Own, Resolver, Source,
    authority::{Forward, Plan, aliased},
    cache::Entry,
    forwarder::{Failure, Request},
};
use crate::{
    cluster::zone::Scope,
    wire::{Answer, Question, Sections},
};

/// A smaller answer is quick to build anew.
const WORTH_KEEPING: usize = 256;

impl<C> Resolver<C> {
    pub fn ask(&mut self, client: Client<C>, now: Instant) {
        let question = &client.query.question;
        if self.forwarder.catch_loop(question, now) {
            return self.reply(
                client,
                Answer::empty(ResponseCode::ServFail).into(),
                None,
                Source::Failed,
            );
        }
        match self
            .packed
            .get(question)
            .cloned()
            .map_or_else(|| self.authority.plan(question), Plan::Own)
        {
            Plan::Own(own) => self.serve_own(client, own),
            Plan::Deny(denial) => {
                let answer = Arc::new(Answer::pack(question, denial));
                let is_repeat = self.cache.get(question).is_some();
                if let Some(entry) =
                    self.cache.put(question, answer.clone(), false, now).filter(|_| is_repeat)
                {
                    self.promote(question, &entry, Vec::new(), client.origin);
                }
                self.reply(client, answer, None, Source::Zone);
            }
            Plan::Forward(forward) => self.forward(client, forward, now),
        }
    }

    fn serve_own(&mut self, client: Client<C>, own: Own) {
        let (question, answer) = (client.query.question.clone(), own.answer.clone());
        if answer.body().len() >= WORTH_KEEPING && self.packed.peek(&question).is_none() {
            self.packed.insert(question.clone(), own.clone());
        }
        self.effects.push_back(Effect::Load(question, own));
        self.reply(client, answer, None, Source::Zone);
    }

    fn forward(&mut self, client: Client<C>, forward: Forward, now: Instant) {
        let Forward { question, pool, .. } = forward.clone();
        if let Some(entry) =
            self.cache.get(&question).filter(|entry| entry.ttl(now).is_some()).cloned()
        {
            return self.serve_entry(client, &forward, &entry, Source::Cache, true, now);
        }
        let has_last_resort = || self.last_resort(&client, &forward, now).is_some();
        if self.pools()[pool].is_down() && (self.may_hand_back(pool) || has_last_resort()) {
            return self.fail(client, &forward, &Failure::Unreachable, now);
        }
        let request =
            Request { question: &question, pool, query_id: client.query.id, origin: client.origin };
        let waiter =
            if self.cache.stale(&question, now).is_some_and(|entry| entry.has_failed_lately(now)) {
                self.fail(client, &forward, &Failure::Timeout, now);
                None
            } else {
                Some((client, forward))
            };
        if let Err(Some((client, forward))) = self.forwarder.join(request, waiter, now) {
            self.fail(client, &forward, &Failure::Overload, now);
        }
    }

    pub(super) fn accept(
        &mut self,
        question: &Question,
        reply: Sections,
        waiters: Vec<(Client<C>, Forward)>,
        origin: Origin,
        now: Instant,
    ) {
        let plan = self.authority.plan(question);
        let Plan::Forward(asked) = plan else {
            // The zone has learnt the name meanwhile, and knows better.
            return waiters.into_iter().for_each(|(client, _)| self.ask(client, now));
        };
        let answer = Arc::new(Answer::pack(question, reply));
        let is_repeat = waiters.len() > 1 || self.cache.get(question).is_some();
        let is_cluster_name = self.authority.is_cluster_name(question, asked.pool);
        let rules = &self.authority.rules;
        let may_keep = !(rules.steps_aside() && asked.pool == CLUSTER
            || rules.forbids_caching && is_cluster_name);
        let entry = if may_keep {
            self.cache.put(question, answer.clone(), is_cluster_name, now)
        } else {
            None
        };
        if let Some(entry) = entry.as_ref().filter(|_| origin == Origin::Agent) {
            self.promote(question, entry, asked.scopes, origin);
        }
        for (client, forward) in waiters {
            // The chain may have changed since the client asked, so only a cache hit promotes it.
            let is_hot = is_repeat && forward.chain.is_empty();
            match &entry {
                Some(entry) => {
                    self.serve_entry(client, &forward, entry, Source::Backend, is_hot, now)
                }
                None => {
                    let answer = behind_chain(&client, &forward, &answer);
                    self.reply(client, answer, None, Source::Backend);
                }
            }
        }
    }

    fn serve_entry(
        &mut self,
        client: Client<C>,
        forward: &Forward,
        entry: &Entry,
        source: Source,
        is_hot: bool,
        now: Instant,
    ) {
        let mut entry = entry.clone();
        entry.answer = behind_chain(&client, forward, &entry.answer);
        if let Some(alias) = forward.chain.first() {
            entry.expires_at = entry.expires_at.min(now + Duration::from_secs(alias.ttl.into()));
        }
        if is_hot {
            self.promote(&client.query.question, &entry, forward.scopes.clone(), client.origin);
        }
        let ttl = entry.ttl(now).unwrap_or(0);
        self.reply(client, entry.answer, Some(ttl), source);
    }

    fn promote(&mut self, question: &Question, entry: &Entry, scopes: Vec<Scope>, origin: Origin) {
        let Entry { answer, expires_at, ttl_surplus, .. } = entry.clone();
        let hot =
            Hot { question: question.clone(), answer, expires_at, ttl_surplus, scopes, origin };
        self.effects.push_back(Effect::Promote(hot));
    }

    pub(super) fn reply(
        &mut self,
        client: Client<C>,
        answer: Arc<Answer>,
        ttl: Option<u32>,
        source: Source,
    ) {
        self.effects.push_back(Effect::Reply { client, answer, ttl, source });
    }
}

/// The answer to what the client asked, given the answer to what was forwarded.
pub(super) fn behind_chain<C>(
    client: &Client<C>,
    forward: &Forward,
    answer: &Arc<Answer>,
) -> Arc<Answer> {
    if forward.chain.is_empty() {
        return answer.clone();
    }
    Answer::pack(
        &client.query.question,
        aliased(forward.chain.clone(), answer.unpack(&forward.question)),
    )
    .into()
}
