//! One step of `explain`: what a client would get for a question now, beside the answer of cluster
//! DNS.

use std::time::Instant;

use dns_common::verdict::Outcome;
use futures::future::join_all;
use hickory_proto::op::ResponseCode;
use reflex_core::{
    forwarder::{Failure, Health},
    resolver::{LastResort, ReplySource},
    routes::{Action, Arrival, Decision, Forward, Reason, Route, RouteTable},
    upstream::Upstream,
    wire::{Question, Sections, text},
};

use super::inspector::Inspector;
use crate::{
    control::{ReplyText, SearchStep},
    engine::EngineView,
    sockets::ask_once,
};

/// The most servers that are asked after the best one has failed.
const MAX_OTHER_SERVERS: usize = 3;
const CLUSTER_DNS: &str = "cluster DNS";

/// What the engine would do with a question now.
struct Prediction {
    answer: PredictedAnswer,
    reason: String,
    /// The flags, rules and objects that it depends on.
    causes: Vec<String>,
    /// Set if the kernel would answer.
    kernel_outcome: Option<Outcome>,
    steers_misses: bool,
    /// A backend to compare with.
    backend: Option<Upstream>,
    /// The name is in a stub zone, so cluster DNS must not be asked about it needlessly.
    is_private: bool,
}

enum PredictedAnswer {
    /// The agent has it. One from its cache comes with the TTL that is left.
    Known(Sections, Option<u32>),
    /// With the servers that may be asked, the best first.
    Forwarded(Forward, Vec<Upstream>),
    /// Forwarding is known to fail, so no server is waited for.
    Failing(Forward, Failure),
    OrdinaryPath,
}

/// What the client would get.
struct Given {
    by: &'static str,
    /// `None` if no reply would come.
    reply: Option<Sections>,
    /// If set, it replaces the TTL of every record.
    ttl: Option<u32>,
    is_stale: bool,
    /// How forwarding fails, if it does.
    failure: Option<String>,
}

impl Given {
    fn new(by: &'static str, reply: Option<Sections>) -> Self {
        Self { by, reply, ttl: None, is_stale: false, failure: None }
    }
}

/// The backend that has been asked for comparison, and its reply.
struct Comparison {
    backend: Option<Upstream>,
    reply: Option<Sections>,
}

fn predict(
    EngineView { resolver, records, .. }: EngineView,
    question: &Question,
    arrival: Arrival,
) -> Prediction {
    let routes = resolver.routes();
    let best_server = |route: &Route| resolver.healthiest(route, Health::Down).first().copied();
    let Decision { action, reason } = routes.decide(question, arrival);
    let mut causes = causes_of(routes, question, &reason);
    let mut reason = reason.to_string();
    let mut is_private = false;
    let answer = match action {
        Action::Answer(local) => {
            PredictedAnswer::Known(local.answer.unpack(question).unwrap_or_default(), None)
        }
        Action::Deny(denial) => {
            PredictedAnswer::Known(denial.unpack(question).unwrap_or_default(), None)
        }
        Action::OrdinaryPath => PredictedAnswer::OrdinaryPath,
        Action::Forward(forward) => {
            is_private = forward.route.stub_zone().is_some();
            if arrival == Arrival::PermittedPod && routes.needs_client(&forward.question) {
                reason += "; the agent asks as the pod, which may get another answer than this";
            }
            let is_alias = !forward.aliases.is_empty();
            if is_alias {
                let of_target = routes.decide(&forward.question, Arrival::Direct).reason;
                causes.extend(causes_of(routes, &forward.question, &of_target));
            }
            let cached = resolver.cached(&forward, Instant::now());
            match cached.and_then(|(reply, ttl)| {
                Some((forward.answer(question, &reply).unpack(question)?, ttl))
            }) {
                Some((reply, ttl)) => {
                    reason +=
                        if is_alias { "; its reply is cached" } else { "; the reply is cached" };
                    PredictedAnswer::Known(reply, Some(ttl))
                }
                None => match resolver.known_failure(&forward, Instant::now()) {
                    Some(failure) => PredictedAnswer::Failing(forward, failure),
                    None => {
                        let best = best_server(&forward.route);
                        let pools =
                            resolver.pools().iter().filter(|it| *it.route() == forward.route);
                        let others = (pools.flat_map(|pool| pool.members()))
                            .filter(|it| it.health < Health::Down && Some(it.server) != best)
                            .map(|it| it.server)
                            .take(MAX_OTHER_SERVERS);
                        let servers = best.into_iter().chain(others).collect();
                        PredictedAnswer::Forwarded(forward, servers)
                    }
                },
            }
        }
    };
    Prediction {
        answer,
        reason,
        causes,
        kernel_outcome: records.outcome(question, routes),
        steers_misses: routes.steers(&question.name, question.qtype, arrival),
        backend: best_server(&Route::ClusterDns).filter(|_| routes.cluster_dns().is_ready()),
        is_private,
    }
}

fn causes_of(routes: &RouteTable, question: &Question, reason: &Reason) -> Vec<String> {
    let zone = routes.zone();
    let rule = routes.rule_for(question).map(str::to_owned);
    let scopes = zone.lookup(question).map(|lookup| lookup.scopes).unwrap_or_default();
    let objects = scopes.iter().flat_map(|scope| zone.objects_behind(scope));
    reason.flag().into_iter().chain(rule).chain(objects).collect()
}

async fn ask(server: Option<Upstream>, question: &Question) -> Option<Sections> {
    ask_once(server?, question).await
}

/// As the agent does, it turns to other servers if the best one fails.
async fn forward_once(
    forward: &Forward,
    servers: &[Upstream],
    theirs: &Comparison,
) -> Result<Sections, Failure> {
    let (&best, others) = servers.split_first().ok_or(Failure::Unreachable)?;
    let is_asked = forward.route == Route::ClusterDns
        && forward.aliases.is_empty()
        && theirs.backend == Some(best);
    let is_answer =
        |reply: &Sections| !matches!(reply.rcode(), ResponseCode::ServFail | ResponseCode::Refused);
    let mut replies =
        vec![if is_asked { theirs.reply.clone() } else { ask_once(best, &forward.question).await }];
    if !replies.iter().flatten().any(is_answer) {
        replies.extend(join_all(others.iter().map(|&it| ask_once(it, &forward.question))).await);
    }
    let replies = servers.iter().zip(replies).filter_map(|(&server, it)| Some((server, it?)));
    match replies.min_by_key(|(_, reply)| !is_answer(reply)) {
        None => Err(Failure::Timeout),
        Some((server, error)) if !is_answer(&error) => {
            Err(Failure::ErrorReply(server, error.into()))
        }
        Some((_, reply)) if forward.aliases.is_empty() => Ok(reply),
        Some((_, reply)) => Ok(Sections::behind_aliases(forward.aliases.clone(), Some(reply))),
    }
}

async fn after_failure(
    inspector: &Inspector,
    question: &Question,
    (forward, failure): (Forward, Failure),
    arrival: Arrival,
    theirs: &Comparison,
) -> Result<Given, String> {
    let (asked, server) = (question.clone(), who_serves(&forward.route));
    let in_words = match &failure {
        Failure::ErrorReply(server, error) => {
            format!("{server} says {}", text::rcode(error.rcode()))
        }
        Failure::Timeout => "no server replies within a second".to_owned(),
        Failure::Garbled => "its server's reply cannot be relayed".to_owned(),
        _ => "its servers are down".to_owned(),
    };
    let choose = move |engine: EngineView| {
        engine.resolver.last_resort(&asked, &forward, arrival, &failure, Instant::now())
    };
    let (given, effect) = match inspector.read_engine(choose).await? {
        LastResort::NoReply => (Given::new(server, None), ""),
        LastResort::HandBack => {
            (Given::new(CLUSTER_DNS, theirs.reply.clone()), ", so the query is handed back")
        }
        LastResort::Reply(reply) => {
            let by = if reply.source == ReplySource::Backend { server } else { "agent" };
            let is_stale = reply.source == ReplySource::Stale;
            let given =
                Given { ttl: reply.ttl, is_stale, ..Given::new(by, reply.answer.unpack(question)) };
            (given, if is_stale { ", so the last known answer stands in" } else { "" })
        }
    };
    Ok(Given { failure: Some(in_words + effect), ..given })
}

pub async fn step(
    inspector: &Inspector,
    question: Question,
    arrival: Arrival,
    bypass: Option<&str>,
) -> Result<SearchStep, String> {
    let asked = question.clone();
    let Prediction { answer, reason, causes, kernel_outcome, steers_misses, backend, is_private } =
        inspector.read_engine(move |engine| predict(engine, &asked, arrival)).await?;
    let is_steered = steers_misses && kernel_outcome.is_none();
    let bypass = bypass.or(is_steered.then_some("the kernel steers misses to it"));
    let backend = backend.filter(|_| bypass.is_some() || !is_private);
    let theirs = Comparison { backend, reply: ask(backend, &question).await };
    let why = match (bypass, kernel_outcome) {
        (Some(bypass), _) => format!("{bypass}; otherwise {reason}"),
        (None, Some(Outcome::AnswerHot)) => format!("{reason}, and asked for often"),
        (None, Some(Outcome::AnswerProof)) => {
            "it is under no Service or namespace that exists".to_owned()
        }
        (None, _) => reason,
    };
    let given = match if bypass.is_some() { PredictedAnswer::OrdinaryPath } else { answer } {
        PredictedAnswer::OrdinaryPath => Given::new(CLUSTER_DNS, theirs.reply.clone()),
        PredictedAnswer::Known(reply, ttl) => {
            Given { ttl, ..Given::new(kernel_outcome.map_or("agent", |_| "kernel"), Some(reply)) }
        }
        PredictedAnswer::Failing(forward, failure) => {
            after_failure(inspector, &question, (forward, failure), arrival, &theirs).await?
        }
        PredictedAnswer::Forwarded(forward, servers) => {
            match forward_once(&forward, &servers, &theirs).await {
                Ok(reply) => Given::new(who_serves(&forward.route), Some(reply)),
                Err(failure) => {
                    after_failure(inspector, &question, (forward, failure), arrival, &theirs)
                        .await?
                }
            }
        }
    };
    let both = given.reply.as_ref().zip(theirs.reply.as_ref());
    Ok(SearchStep {
        name: question.name.to_string(),
        r#type: text::qtype(question.qtype),
        by: given.by.to_owned(),
        why: Vec::from_iter([why].into_iter().chain(given.failure)).join("; "),
        behind: causes,
        agrees: both.map(|(ours, theirs)| ours.summary() == theirs.summary()),
        answer: given.reply.map(|reply| ReplyText::new(&reply, given.ttl)),
        stale: given.is_stale,
        backend: backend.map(|server| server.to_string()),
        cluster_dns: theirs.reply.map(|reply| ReplyText::new(&reply, None)),
    })
}

fn who_serves(route: &Route) -> &'static str {
    match route {
        Route::ClusterDns => CLUSTER_DNS,
        Route::Outside | Route::KubeDnsOutside => "upstream",
        Route::Stub(_) | Route::KubeDnsStub(_) => "stub zone",
    }
}
