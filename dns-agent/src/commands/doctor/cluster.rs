//! Checks cluster DNS, its Corefile, and the policies.

use futures::future::join_all;
use hickory_proto::rr::RecordType;
use reflex_core::{
    desired::{BypassReason, DesiredState, Mode},
    model::Key,
    policy::PolicyObstacle,
    routes::ClusterDns,
    rules::{Deferral, Exemptions, RuleSummary},
    wire::Question,
};

use super::report::{APPLY_RBAC, IF_INTENDED, Level, Report, first_few};
use crate::{config::Config, control::Status, sockets::ask_once};

pub async fn check_backends(config: &Config, desired: &DesiredState, report: &mut Report) {
    const CHECK: &str = "cluster DNS";
    let dns = &desired.dns_service;
    let Some(service) = dns.key.as_ref().filter(|_| !dns.addresses.is_empty()) else {
        let serves_nothing =
            config.cluster.extra_addresses.is_empty() && config.sockets.listen.is_empty();
        let level = if serves_nothing { Level::Problem } else { Level::Warning };
        let finding = "there is no DNS Service with a cluster IP";
        return report.add(CHECK, level, finding, "Name it with --dns-service");
    };
    let endpoints = &dns.endpoints;
    if endpoints.is_empty() {
        let finding = format!("{service} has no ready endpoint");
        return report.add(CHECK, Level::Problem, finding, "Check the pods of cluster DNS");
    }
    let domain = config.cluster.zone(&desired.dns_config.rules).domain;
    let probe =
        Question::new(domain.under("kubernetes.default.svc").unwrap_or_default(), RecordType::A);
    let replies = join_all(endpoints.iter().map(|&endpoint| ask_once(endpoint, &probe))).await;
    let silent = endpoints.iter().zip(replies).filter(|(_, reply)| reply.is_none());
    match &Vec::from_iter(silent.map(|(server, _)| server.to_string()))[..] {
        [] => report.ok(CHECK, format!("all {} endpoints of {service} reply", endpoints.len())),
        silent => report.add(
            CHECK,
            if silent.len() == endpoints.len() { Level::Problem } else { Level::Warning },
            format!("{service} lists endpoints that do not reply: {}", first_few(silent)),
            "Check those pods, and that no policy or firewall keeps the node from them",
        ),
    }
}

pub fn check_rules(desired: &DesiredState, agent: Option<&Status>, report: &mut Report) {
    const CHECK: &str = "Corefile";
    const IF_NEEDED: &str = "Nothing, if the rule is needed. Without it, the kernel would answer";
    let rules = &desired.dns_config.rules;
    let consequence = match rules.all_need_client() {
        true => "so every query goes on to cluster DNS",
        false => "so cluster DNS is asked for every name",
    };
    // Only a running agent knows what its audit has found.
    let dispute = agent.and_then(|status| status.zone.deferred.clone());
    match (&rules.deferral, &rules.domain, dispute) {
        (Some(Deferral::Unreadable(why)), ..) => report.warn(
            CHECK,
            format!("{why}, {consequence}"),
            "Correct it, or name its ConfigMap with --corefile",
        ),
        (Some(Deferral::Unsupported(why) | Deferral::ReadsClient(why)), ..) => {
            report.warn(CHECK, format!("{why}, {consequence}"), IF_NEEDED)
        }
        (_, _, Some(why)) => {
            report.warn(CHECK, why, "Run `dns-agent explain` on the name in the agent's log");
        }
        (_, Some(domain), _) if Exemptions::of(rules, domain, [].iter()).is_none() => report.warn(
            CHECK,
            format!("rules may add names to {domain}, so absent names are left to the agent"),
            IF_NEEDED,
        ),
        (_, Some(domain), _) => {
            report.ok(CHECK, format!("the kernel answers for {domain}, absent names included"));
        }
        _ if rules.is_from_kube_dns() => report.ok(CHECK, "the settings of kube-dns are followed"),
        _ if desired.cluster_dns == ClusterDns::ReflexOnly => {
            report.ok(CHECK, "none is needed, since Reflex is the only DNS");
        }
        _ => report.warn(
            CHECK,
            "none was found, so only the audit guards its rules",
            "If cluster DNS has one, name its ConfigMap with --corefile",
        ),
    }
    for RuleSummary { source, covers, .. } in &rules.summaries {
        report.ok(CHECK, format!("cluster DNS is asked for the names of {source} ({covers})"));
    }
}

/// CoreDNS cannot log a query that Reflex has answered, and sees the others come from the node.
pub fn check_query_logs(config: &Config, desired: &DesiredState, report: &mut Report) {
    const CHECK: &str = "query log";
    const FIX: &str = "Set --query-log, which records every query with its pod";
    let rules = &desired.dns_config.rules;
    let serves_nothing = desired.hooks.served.is_empty() && config.sockets.listen.is_empty();
    if rules.query_logs.is_empty() || serves_nothing {
        return;
    }
    let lines = first_few(&Vec::from_iter(rules.query_logs.iter().map(ToString::to_string)));
    if config.query_log.is_some() {
        report
            .ok(CHECK, format!("--query-log has the queries that CoreDNS does not see ({lines})"));
    } else if desired.mode != Mode::Serve && config.sockets.listen.is_empty() {
        let finding =
            format!("CoreDNS logs queries ({lines}), and will miss most once Reflex serves");
        report.warn(CHECK, finding, FIX);
    } else {
        let finding = format!(
            "CoreDNS logs queries ({lines}), but misses those that Reflex answers, and may see the \
             rest come from the node"
        );
        report.warn(CHECK, finding, FIX);
    }
}

pub fn check_policies(config: &Config, desired: &DesiredState, report: &mut Report) {
    const CHECK: &str = "policies";
    if !desired.knows_pods() {
        return report.ok(CHECK, "none is read from manifests");
    }
    if desired.pods.is_empty() {
        let finding = format!("no Pod is on the node {:?}", config.cluster.node);
        return report.warn(CHECK, finding, "Check --node-name against `kubectl get nodes`");
    }
    let servable = desired.pods_with(None).count();
    let running = desired.node_pods().filter(|pod| !pod.has_finished).count();
    report.ok(CHECK, format!("{servable} of the node's {running} pods may be served"));
    for reason in BypassReason::COUNTED {
        let fix = match reason {
            BypassReason::Policy(PolicyObstacle::Unread) => APPLY_RBAC,
            BypassReason::Policy(PolicyObstacle::Egress | PolicyObstacle::Ingress) => {
                "If they should have DNS, allow UDP to the pods of cluster DNS, by their labels"
            }
            _ => IF_INTENDED,
        };
        let pods = Vec::from_iter(desired.pods_with(Some(reason)).map(Key::to_string));
        if !pods.is_empty() {
            report.warn(CHECK, format!("{}: {}", first_few(&pods), reason.meaning()), fix);
        }
    }
}
