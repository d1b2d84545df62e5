//! The API server, cluster DNS with its Corefile, and the policies.

use std::collections::BTreeSet;

use futures::future::join_all;
use hickory_proto::rr::RecordType;

use super::report::{Level, NO_OBJECTION, Report, some_of};
use crate::{
    cli::{Mode, Run},
    cluster::{api, policy::Doubt, rules::Reach},
    control::Status,
    server::{self, Pass, Survey},
    wire::Question,
};

const APPLY_RBAC: &str =
    "Apply the chart's RBAC rules, and check that `kubectl get` lists that kind";

/// `None` if the cluster cannot be read.
pub async fn access(run: &Run, report: &mut Report) -> Option<Survey> {
    const REACH: &str = "Check that this node reaches it, or name another with --api-server";
    if run.manifests.is_none() {
        let checked = api::check(&run.api()).await;
        let url =
            checked.map_err(|error| report.relay("API", Level::Problem, error, REACH)).ok()?;
        report.ok("API", format!("{url} answers, and accepts the credentials"));
    }
    let surveyed = server::survey(run).await;
    let survey = surveyed
        .map_err(|error| report.relay("API", Level::Problem, error, "Correct that file"))
        .ok()?;
    let forbidden =
        survey.standing.forbidden.iter().map(|feed| (feed.is_optional(), feed.resource()));
    for (is_optional, resource) in BTreeSet::from_iter(forbidden) {
        let (level, effect) = match is_optional {
            true => (Level::Warning, "so it leaves more to the ordinary path"),
            false => (Level::Problem, "so it never turns ready"),
        };
        let finding = format!("the agent may not list and watch {resource}, {effect}");
        report.note("API", level, finding, APPLY_RBAC);
    }
    if !survey.is_synced && survey.standing.forbidden.iter().all(|feed| feed.is_optional()) {
        report.note(
            "API",
            Level::Problem,
            "the lists did not end within a minute",
            "Check the API server's load",
        );
    }
    if survey.standing.mode != Mode::Serve {
        let fix = format!(
            "To serve, set --mode, or `mode` in the ConfigMap {}, to serve",
            run.config_map
        );
        report.warn("mode", format!("the mode is {}", survey.standing.mode.label()), &fix);
    }
    survey.is_synced.then_some(survey)
}

pub async fn backends(run: &Run, survey: &Survey, report: &mut Report) {
    const CHECK: &str = "cluster DNS";
    let Some(service) = survey.dns.key.as_ref().filter(|_| !survey.dns.addresses.is_empty()) else {
        let level = if run.cluster_dns.is_empty() && run.listen.is_empty() {
            Level::Problem
        } else {
            Level::Warning
        };
        return report.note(
            CHECK,
            level,
            "there is no DNS Service with a cluster IP",
            "Name it with --dns-service",
        );
    };
    let endpoints = &survey.dns.endpoints;
    if endpoints.is_empty() {
        return report.warn(
            CHECK,
            format!("{service} has no ready endpoint"),
            "Check the pods of cluster DNS",
        );
    }
    let name = run.zone(&survey.rules).domain.under("kubernetes.default.svc").unwrap_or_default();
    let probe = Question::new(name, RecordType::A);
    let replies = join_all(endpoints.iter().map(|&it| server::ask_once(Some(it), &probe))).await;
    let silent = endpoints.iter().zip(replies).filter(|(_, reply)| reply.is_none());
    match &Vec::from_iter(silent.map(|(server, _)| server.to_string()))[..] {
        [] => report.ok(CHECK, format!("all {} endpoints of {service} reply", endpoints.len())),
        silent => report.note(
            CHECK,
            if silent.len() == endpoints.len() { Level::Problem } else { Level::Warning },
            format!("{service} lists endpoints that do not reply: {}", some_of(silent)),
            "Check those pods, and that no policy or firewall keeps the node from them",
        ),
    }
}

pub fn rules(Survey { rules, .. }: &Survey, agent: Option<&Status>, report: &mut Report) {
    const CHECK: &str = "Corefile";
    const EITHER: &str = "Nothing, if the rule is needed. Without it, the kernel would answer";
    const ASKED: &str = "so cluster DNS is asked for every name";
    let disputed = agent.and_then(|status| status.zone.deferred.clone());
    match (&rules.reach, &rules.domain, disputed) {
        (Reach::Unread(why), ..) => report.warn(
            CHECK,
            format!("{why}, {ASKED}"),
            "Correct it, or name its ConfigMap with --corefile",
        ),
        (Reach::Ask(why), ..) => report.warn(CHECK, format!("{why}, {ASKED}"), EITHER),
        (Reach::StepAside(why), ..) => {
            report.warn(CHECK, format!("{why}, so every query goes on to cluster DNS"), EITHER)
        }
        (_, _, Some(why)) => {
            report.warn(CHECK, why, "Run `dns-agent explain` on the name in the agent's log")
        }
        (_, Some(domain), _) if !rules.allow_proof(domain) => report.warn(
            CHECK,
            format!("rules may add names to {domain}, so absent names are left to the agent"),
            EITHER,
        ),
        (_, Some(domain), _) => {
            report.ok(CHECK, format!("the kernel answers for {domain}, absent names included"))
        }
        (_, None, _) if rules.ttl.is_some() => {
            report.ok(CHECK, "the settings of kube-dns are followed")
        }
        (_, None, _) => report.warn(
            CHECK,
            "none was found, so only the audit guards its rules",
            "If cluster DNS has one, name its ConfigMap with --corefile",
        ),
    }
    let patterns = rules.asked.iter().chain(&rules.asked_outside).map(|pattern| &pattern.origin);
    for origin in BTreeSet::from_iter(patterns.chain(rules.asked_names.values())) {
        report.ok(CHECK, format!("cluster DNS is asked for the names of {origin}"));
    }
}

pub fn policies(run: &Run, Survey { standing, .. }: &Survey, report: &mut Report) {
    const CHECK: &str = "policies";
    if !standing.knows_pods {
        return report.ok(CHECK, "none is read from manifests");
    }
    if standing.pods.is_empty() {
        let finding = format!("no Pod is on the node {:?}", run.node());
        return report.warn(CHECK, finding, "Check --node-name against `kubectl get nodes`");
    }
    let with = |reason| {
        let pods = standing.pods.iter().filter(|(_, pass)| **pass == reason);
        Vec::from_iter(pods.map(|(pod, _)| pod.to_string()))
    };
    report.ok(
        CHECK,
        format!("{} of the node's {} pods may be served", with(None).len(), standing.pods.len()),
    );
    for reason in Pass::DECIDED {
        let fix = match reason {
            Pass::Policy(Doubt::Unread) => APPLY_RBAC,
            Pass::Policy(Doubt::ForeignKind) => {
                "If those policies allow DNS, add --assume-dns-allowed"
            }
            Pass::Policy(_) => {
                "If they should have DNS, allow UDP to the pods of cluster DNS, by their labels"
            }
            _ => NO_OBJECTION,
        };
        if let pods @ [_, ..] = &with(Some(reason))[..] {
            report.warn(CHECK, format!("{}: {}", some_of(pods), reason.meaning()), fix);
        }
    }
}
