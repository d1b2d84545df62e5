//! Works out what Reflex would have done with a query that has passed.
//!
//! It also says which records serving would have put in the kernel. So the datapath's own lookups,
//! with all their limits, show how much the kernel would answer.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use dns_common::verdict::{AnyHook, Outcome};
use hickory_proto::op::{Message, ResponseCode};
use quick_cache::unsync;

use super::{
    judgement::{Comparison, Judgement, Problem, STALL, Source},
    shadow_cache::ShadowCache,
};
use crate::{
    event::{Handler, QueryEvent},
    forwarder::{Health, Origin, Pool},
    resolver::{CachedReply, HotReply, overrides},
    routes::{Action, Arrival, Forward, Freshness, LocalAnswer, Retention, Route, RouteTable},
    traces::Passed,
    wire::{Answer, Question, Sections},
    zone::Scope,
};

const RECENT_ANSWERS: usize = 16_384;
const RECENT_CHANGES: usize = 4096;
/// After a change, cluster DNS may give the old answer for its TTL, and needs this long to hear of it.
const CHANGE_GRACE: Duration = Duration::from_secs(15);
/// What the cache of cluster DNS, or of a node, usually keeps a cluster name for at the most.
const USUAL_TTL: u32 = 30;

pub enum KernelUpdate {
    Record(Question, LocalAnswer),
    Hot(HotReply),
}

pub struct Shadow {
    cache: ShadowCache,
    /// By link and question: when the last query was sent that got a real answer, and whether that
    /// came promptly.
    answered: unsync::Cache<(u32, Question), (Instant, bool)>,
    changed: unsync::Cache<Scope, Instant>,
    /// For IPv4 and IPv6, when one backend was last seen to work while another did not.
    partly_down_at: [Option<Instant>; 2],
}

impl Default for Shadow {
    fn default() -> Self {
        Self {
            cache: ShadowCache::default(),
            answered: unsync::Cache::new(RECENT_ANSWERS),
            changed: unsync::Cache::new(RECENT_CHANGES),
            partly_down_at: [None; 2],
        }
    }
}

fn is_conclusive(rcode: ResponseCode) -> bool {
    matches!(rcode, ResponseCode::NoError | ResponseCode::NXDomain)
}

impl Shadow {
    /// For when the agent drops its own cache.
    pub fn clear_cache(&mut self) {
        self.cache.clear();
    }

    pub fn note_changes<'a>(
        &mut self,
        scopes: impl IntoIterator<Item = &'a Scope>,
        routes: &RouteTable,
        now: Instant,
    ) {
        // The first list changes every name, and none of them is new.
        if routes.freshness() == Freshness::Live {
            scopes.into_iter().for_each(|scope| self.changed.insert(scope.clone(), now));
        }
    }

    pub fn note_backends(&mut self, backends: &Pool, now: Instant) {
        for (is_ipv6, at) in [false, true].into_iter().zip(&mut self.partly_down_at) {
            let own = backends.members().iter().filter(|it| it.server.address.is_ipv6() == is_ipv6);
            let has = |is_up| own.clone().any(|it| (it.health == Health::Up) == is_up);
            if has(true) && has(false) {
                *at = Some(now);
            }
        }
    }

    /// Stands in for the refresh of a hot reply, and sends nothing.
    pub fn refresh(
        &mut self,
        question: &Question,
        routes: &RouteTable,
        now: Instant,
    ) -> Option<HotReply> {
        let Action::Forward(forward) = routes.decide(question, Arrival::Direct).action else {
            return None;
        };
        if !forward.aliases.is_empty() || routes.is_kept_briefly(&forward.route, question) {
            return None;
        }
        Some(self.cache.refresh(question, now)?.to_hot(question, forward.scopes, Origin::Agent))
    }

    /// `query` was sent to cluster DNS.
    pub fn judge(
        &mut self,
        query: &Passed,
        routes: &RouteTable,
    ) -> (Judgement, Option<KernelUpdate>) {
        let QueryEvent { question, handler, reply, .. } = &query.event;
        let reply = reply.as_ref().and_then(|it| Message::from_vec(it).ok()).map(Sections::from);
        let mut judgement = Judgement {
            comparison: Comparison::Forwarded,
            problem: self.find_problem(query),
            is_avoidable: false,
            source: Source::Backend,
            answer: None,
        };
        let (is_hit, hook) = match *handler {
            _ if query.is_unusual => return (judgement, None),
            Handler::Kernel(hook, Outcome::PassObservedHit) => (true, hook),
            Handler::Kernel(hook, Outcome::PassObservedMiss) | Handler::Connection(hook) => {
                (false, hook)
            }
            _ => return (judgement, None),
        };
        let (origin, arrival) = match hook {
            AnyHook::Pod => (Origin::Pod(query.link), Arrival::PermittedPod),
            AnyHook::Node => (Origin::Node, Arrival::Hook),
            _ => (Origin::Host(query.event.source), Arrival::Hook),
        };
        let mut is_changing = false;
        let update = match routes.decide(question, arrival).action {
            Action::Answer(local) => {
                is_changing = self.has_just_changed(&local.scopes, routes, query.asked_at);
                (judgement.source, judgement.answer) = (Source::Zone, Some(local.answer.clone()));
                Some(KernelUpdate::Record(question.clone(), local))
            }
            Action::Deny(denial) => {
                (judgement.source, judgement.answer) = (Source::Flag, Some(denial.clone()));
                let ttl = denial.ttl();
                let retention = Retention { ttl, lifetime: ttl, ..Retention::default() };
                let cached = CachedReply::new(denial, retention, query.asked_at);
                cached.map(|it| KernelUpdate::Hot(it.to_hot(question, Vec::new(), origin)))
            }
            Action::Forward(forward) if !routes.steers_all_misses() => {
                is_changing = true;
                self.consult_cache(query, &forward, reply.as_ref(), routes, &mut judgement);
                let hot = self.learn(query, &forward, reply.as_ref(), routes);
                hot.map(|it| KernelUpdate::Hot(it.to_hot(question, forward.scopes, origin)))
            }
            Action::Forward(_) | Action::OrdinaryPath => None,
        };
        if let Some(answer) =
            judgement.answer.as_ref().filter(|_| judgement.source != Source::Stale)
        {
            judgement.comparison = compare(answer.unpack(question), reply, is_changing);
        } else if query.event.rcode.is_none() && !query.event.is_unanswered {
            judgement.comparison = Comparison::Unknown;
        }
        // REFUSED is a decision, so another answer in its place is a difference and no cure.
        let is_cured = judgement.answer.is_some() && judgement.comparison != Comparison::Differs;
        judgement.is_avoidable =
            judgement.problem.is_some() && (is_cured || self.had_other_way(query));
        (judgement, update.filter(|_| !is_hit && !routes.steers_all_misses()))
    }

    fn find_problem(&mut self, Passed { event, link, asked_at, .. }: &Passed) -> Option<Problem> {
        let key = (*link, event.question.clone());
        match event.rcode {
            Some(rcode) if is_conclusive(rcode) => {
                self.answered.insert(key, (*asked_at, event.duration <= STALL));
                (event.duration > STALL).then_some(Problem::Stalled)
            }
            Some(_) => Some(Problem::Failed),
            None if !event.is_unanswered => None,
            None if self.answered.peek(&key).is_some_and(|(at, _)| at > asked_at) => {
                Some(Problem::Stalled)
            }
            None => Some(Problem::Failed),
        }
    }

    /// Whether a query that was lost or slow would have been answered by another try, which Reflex
    /// makes within milliseconds.
    fn had_other_way(&self, Passed { event, link, asked_at, .. }: &Passed) -> bool {
        let later = self.answered.peek(&(*link, event.question.clone()));
        let was_lost =
            event.is_unanswered && later.is_some_and(|(at, is_prompt)| at > asked_at && *is_prompt);
        let was_slow = event.duration > STALL && event.rcode.is_none_or(is_conclusive);
        let partly_down_at = self.partly_down_at[usize::from(event.source.is_ipv6())];
        was_lost || was_slow && partly_down_at >= Some(*asked_at)
    }

    fn has_just_changed(&self, scopes: &[Scope], routes: &RouteTable, asked_at: Instant) -> bool {
        let ttl = routes.rules().ttl.unwrap_or(USUAL_TTL);
        let window = CHANGE_GRACE + Duration::from_secs(ttl.into());
        scopes.iter().filter_map(|it| self.changed.peek(it)).any(|&at| asked_at < at + window)
    }

    fn consult_cache(
        &self,
        Passed { event, asked_at, .. }: &Passed,
        forward: &Forward,
        reply: Option<&Sections>,
        routes: &RouteTable,
        judgement: &mut Judgement,
    ) {
        let entry = self.cache.get(&event.question).filter(|it| it.known_since <= *asked_at);
        let Some(held) = entry.map(|it| &it.held) else { return };
        let age = asked_at.saturating_duration_since(held.expires_at);
        let has_failed = event.is_unanswered
            || reply.is_some_and(|it| {
                !is_conclusive(it.rcode()) && !overrides(it, &forward.route, held)
            });
        judgement.source = match held.ttl(*asked_at) {
            Some(_) => Source::Cache,
            None if has_failed && age < routes.cache_settings().serve_stale => Source::Stale,
            None => return,
        };
        judgement.answer = Some(held.answer.clone());
    }

    /// The reply of cluster DNS also stands in for that of an upstream or a stub zone's server.
    fn learn(
        &mut self,
        Passed { event, asked_at, .. }: &Passed,
        forward: &Forward,
        reply: Option<&Sections>,
        routes: &RouteTable,
    ) -> Option<CachedReply> {
        let question = &event.question;
        let reply = reply.filter(|it| is_conclusive(it.rcode()) && !it.is_truncated())?;
        let answer = Answer::relay(question, reply).with_rotation(routes.rotates(&question.name));
        let mut retention = routes.retention(&forward.route, &forward.question, &answer);
        let is_covered = |name| routes.needs_client(&Question { name, ..question.clone() });
        if forward.route == Route::ClusterDns && reply.alias_targets().any(is_covered) {
            retention = Retention::default();
        }
        self.cache.learn(question, Arc::new(answer), retention, *asked_at + event.duration)
    }
}

/// With `is_changing`, a cache on either side may explain a difference.
fn compare(ours: Option<Sections>, theirs: Option<Sections>, is_changing: bool) -> Comparison {
    let theirs = theirs.filter(|it| !it.is_truncated() && it.rcode() != ResponseCode::ServFail);
    match ours.zip(theirs) {
        None => Comparison::Unknown,
        Some((ours, theirs)) if ours.summary() == theirs.summary() => Comparison::Same,
        Some((_, theirs)) if is_changing && is_conclusive(theirs.rcode()) => {
            Comparison::DiffersCached
        }
        Some(_) => Comparison::Differs,
    }
}
