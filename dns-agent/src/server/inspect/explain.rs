//! Walks a name through the search list, and asks at each step who would say what.

use std::time::Instant;

use dns_common::verdict::Outcome;
use hickory_proto::rr::RecordType;

use super::Inspector;
use crate::{
    cli::Mode,
    cluster::objects::Key,
    control::{Explanation, Reply, Step},
    resolver::{Course, Kind, aliased, audit::gist, resolv_conf},
    server::{ask_once, engine::Engine, node_resolv_conf},
    wire::{Name, Question, text},
};

fn in_the_kernel(outcome: Outcome, why: String) -> String {
    match outcome {
        Outcome::AnswerHot => format!("{why}, and asked for often"),
        Outcome::AnswerProof => "it is under no Service or namespace that exists".to_owned(),
        _ => why,
    }
}

impl Inspector {
    pub(super) async fn explain(
        &self,
        name: &str,
        qtype: RecordType,
        pod: Option<Key>,
    ) -> Result<Explanation, String> {
        let bypass = self.why_bypassed(pod.as_ref())?;
        let domain = self.look(|engine| engine.resolver.authority().zone.domain().clone()).await?;
        let namespace = pod.as_ref().map_or("default", |pod| &pod.namespace);
        let own = [format!("{namespace}.svc"), "svc".to_owned()].map(|front| domain.under(&front));
        let mut search = Vec::from_iter(own.into_iter().flatten().chain([domain]));
        // The kubelet adds the node's domains, which the agent's pod has too.
        for domain in node_resolv_conf().search {
            search.extend((!search.contains(&domain)).then_some(domain));
        }
        search.retain(|_| !name.ends_with('.'));

        let mut steps = Vec::<Step>::new();
        let name: Name = name.parse().map_err(|error| format!("{error}"))?;
        for name in resolv_conf::walk(&name, &search) {
            steps.push(self.step(Question::new(name, qtype), bypass.as_deref()).await?);
            let answer = steps.last().and_then(|step| step.answer.as_ref());
            if answer.is_none_or(|reply| !["NXDOMAIN", "NODATA"].contains(&reply.gist())) {
                break;
            }
        }
        Ok(Explanation { search: search.iter().map(Name::to_string).collect(), steps })
    }

    /// Why a pod's queries are not taken at all, if they are not.
    fn why_bypassed(&self, pod: Option<&Key>) -> Result<Option<String>, String> {
        let (standing, hooked) = (self.standing.borrow(), self.hooked.borrow());
        if let Some(pod) = pod.filter(|pod| standing.knows_pods && !standing.pods.contains_key(pod))
        {
            return Err(format!(
                "there is no pod {pod} on {}. Ask the agent of its own node, which `kubectl get \
                 pod -o wide` shows",
                self.node
            ));
        }
        let passed = pod.and_then(|pod| Some((pod, standing.why_passed(pod, &hooked)?)));
        Ok(match passed {
            _ if standing.mode != Mode::Serve => {
                Some(format!("the mode is {}", standing.mode.label()))
            }
            Some((pod, reason)) => {
                Some(format!("{pod} takes the ordinary path: {}", reason.meaning()))
            }
            None if hooked.served.is_empty() => {
                Some("the hooks have no address to serve".to_owned())
            }
            None => None,
        })
    }

    async fn step(&self, question: Question, bypass: Option<&str>) -> Result<Step, String> {
        let asked = question.clone();
        let look = move |Engine { resolver, table, controls, .. }: &Engine| {
            let reasoning = resolver.reason(&asked, Instant::now());
            let outcome = table.outcome(&asked, resolver.authority());
            (reasoning, resolver.cluster_dns(), outcome, controls.steers_misses())
        };
        let (reasoning, backend, outcome, steers) = self.look(look).await?;
        let bypass =
            bypass.or((steers && outcome.is_none()).then_some("the kernel steers misses to it"));
        let backend = backend.filter(|_| bypass.is_some() || !reasoning.is_private);
        let theirs = ask_once(backend, &question).await;
        let (by, why, (ours, ttl)) = match (bypass, reasoning.course) {
            (Some(why), _) => (
                "cluster DNS",
                format!("{why}; otherwise {}", reasoning.why),
                (theirs.clone(), None),
            ),
            (_, Course::Known(reply, ttl)) => match outcome {
                Some(outcome) => {
                    ("kernel", in_the_kernel(outcome, reasoning.why), (Some(reply), ttl))
                }
                None => ("agent", reasoning.why, (Some(reply), ttl)),
            },
            (_, Course::Ask { kind, server, question, chain }) => {
                let reply = match kind {
                    Kind::Cluster if chain.is_empty() && server == backend => theirs.clone(),
                    _ if chain.is_empty() => ask_once(server, &question).await,
                    _ => Some(aliased(chain, ask_once(server, &question).await)),
                };
                let by = match kind {
                    Kind::Cluster => "cluster DNS",
                    Kind::Upstream => "upstream",
                    Kind::Stub => "stub zone",
                };
                (by, reasoning.why, (reply, None))
            }
        };
        Ok(Step {
            name: question.name.to_string(),
            r#type: text::qtype(question.qtype),
            by: by.to_owned(),
            why,
            behind: reasoning.behind,
            agrees: ours
                .as_ref()
                .zip(theirs.as_ref())
                .map(|(ours, theirs)| gist(ours) == gist(theirs)),
            answer: ours.map(|reply| Reply::new(&reply, ttl)),
            backend: backend.map(|server| server.to_string()),
            cluster_dns: theirs.map(|reply| Reply::new(&reply, None)),
        })
    }
}
