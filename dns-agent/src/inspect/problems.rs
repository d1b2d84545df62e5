//! Says what is wrong on this node now. Each problem is a sentence, followed by what to do.

use reflex_core::{
    desired::{DesiredState, Mode, ModeSource},
    forwarder::{Health, Pool},
    hooks::HookStatus,
    resolver::ReplySource,
    routes::{ClusterDns, Freshness, Route, ZoneTrust},
    rules::Deferral,
};

use super::history::Counts;
use crate::{control::Status, engine::EngineView};

/// Every node sees the odd broken name, so fewer queries than this, or a smaller share, are none.
const MIN_AFFECTED: u64 = 3;
const MIN_SHARE: f64 = 0.05;
/// As for the alert `ReflexMapNearlyFull`.
const MAX_FILL: f64 = 0.7;
const MAX_NAMED: usize = 3;

/// What only the engine knows.
#[derive(Default)]
pub struct EngineProblems {
    servers: Vec<String>,
    zone: Vec<String>,
    is_ordinary_path_dead: bool,
}

impl EngineProblems {
    pub fn read(EngineView { resolver, .. }: EngineView) -> Self {
        let routes = resolver.routes();
        // Without endpoints, the pool of cluster DNS has only addresses that may lead nowhere.
        let is_real =
            |pool: &&Pool| *pool.route() != Route::ClusterDns || routes.cluster_dns().is_ready();
        let stale = (routes.freshness() == Freshness::Stale).then(|| {
            "The zone is stale, because no API server has confirmed it lately. Run `doctor`."
                .to_owned()
        });
        let distrust = match routes.trust() {
            ZoneTrust::Disputed => Some(
                "Cluster DNS disagrees with the zone, so it is asked for every name. Run `explain` \
                 on the name in the agent's log."
                    .to_owned(),
            ),
            ZoneTrust::Deferred(Deferral::Unreadable(why)) => {
                Some(format!("The Corefile cannot be followed: {why}. Run `doctor`."))
            }
            _ => None,
        };
        Self {
            servers: resolver.pools().iter().filter(is_real).filter_map(of_pool).collect(),
            zone: stale.into_iter().chain(distrust).collect(),
            is_ordinary_path_dead: match routes.cluster_dns() {
                ClusterDns::Ready(_) => !resolver.can_be_bypassed(),
                ClusterDns::NoReadyEndpoint { .. } => true,
                ClusterDns::NoService { .. } | ClusterDns::ReflexOnly => false,
            },
        }
    }
}

/// What hurts clients most comes first.
pub fn problems(
    status: &Status,
    desired: &DesiredState,
    hooks: &HookStatus,
    engine: EngineProblems,
    latest: &Counts,
) -> Vec<String> {
    let has_no_endpoint = matches!(desired.cluster_dns, ClusterDns::NoReadyEndpoint { .. });
    let no_endpoint =
        desired.dns_service.key.as_ref().filter(|_| has_no_endpoint).map(|service| {
            format!("Cluster DNS ({service}) has no ready endpoint. Check its pods.")
        });
    let not_ready = (!status.ready).then(|| "The agent is not ready. Run `doctor`.".to_owned());
    let all = (not_ready.into_iter().chain(no_endpoint).chain(engine.servers))
        .chain(of_queries(latest, engine.is_ordinary_path_dead))
        .chain(engine.zone)
        .chain(of_settings(status, desired))
        .chain(of_node(status, desired, hooks));
    all.map(|problem| problem.replace(char::is_control, " ")).collect()
}

fn first_few(names: impl Iterator<Item = impl ToString>) -> String {
    let mut names = names.map(|name| name.to_string());
    let shown = Vec::from_iter(names.by_ref().take(MAX_NAMED)).join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// A server that is only slow comes and goes, and shows in the clients' lookups if it matters.
fn of_pool(pool: &Pool) -> Option<String> {
    let (kind, fix) = match pool.route() {
        Route::ClusterDns => {
            ("backends of cluster DNS".to_owned(), "Check their pods, and run `doctor`")
        }
        Route::Outside | Route::KubeDnsOutside => ("upstreams".to_owned(), "Check those servers"),
        Route::Stub(zone) | Route::KubeDnsStub(zone) => {
            (format!("servers of the stub zone {zone}"), "Check those servers")
        }
    };
    let down = Vec::from_iter(pool.members().iter().filter(|it| it.health >= Health::Down));
    let (state, fix) = match down.iter().any(|it| it.health == Health::Looping) {
        true => ("down, or send queries back to the agent", "Run `doctor`"),
        false => ("down", fix),
    };
    let how_many = if pool.is_down() { "All" } else { "Some" };
    let names = first_few(down.iter().map(|it| it.server));
    (!down.is_empty()).then(|| format!("{how_many} {kind} are {state}: {names}. {fix}."))
}

fn of_queries(counts: &Counts, is_ordinary_path_dead: bool) -> Vec<String> {
    let seconds = counts.span.as_secs_f64().round().max(1.0);
    let matters =
        |part: u64, all: u64| part >= MIN_AFFECTED && part as f64 > MIN_SHARE * all as f64;
    let (lookups, queries) = (counts.lookups(), counts.queries());
    let of_lookups = [
        (counts.failed(), "failed", "Run `top --sort failures` to see which names"),
        (
            counts.from(ReplySource::Stale),
            "got a stale answer, because their servers fail",
            "Run `trace` to see which names",
        ),
        (counts.slow, "took over a second", "Run `trace --slower-than 1s` to see which names"),
    ];
    let mut problems = Vec::new();
    for (count, what, fix) in of_lookups.into_iter().filter(|it| matters(it.0, lookups)) {
        problems.push(format!(
            "In the last {seconds} s, {count} of {lookups} forwarded queries {what}. {fix}."
        ));
    }
    let lost = counts.from(ReplySource::HandedBack) + counts.left_alone;
    if is_ordinary_path_dead && lost > 0 {
        problems.push(format!(
            "Queries are left to cluster DNS, which does not answer: {lost} in the last {seconds} s. \
             Run `doctor`."
        ));
    }
    if matters(counts.bypassed, queries) {
        problems.push(format!(
            "In the last {seconds} s, {} of {queries} queries bypassed the agent, which is starved \
             or flooded. Check its CPU, and run `top`.",
            counts.bypassed
        ));
    }
    problems
}

fn of_settings(status: &Status, desired: &DesiredState) -> impl Iterator<Item = String> {
    let forbidden = (!status.forbidden.is_empty()).then(|| {
        let resources = first_few(status.forbidden.iter());
        format!("The agent may not read {resources}. Apply the chart's RBAC rules.")
    });
    let unknown_mode = desired.unknown_mode.as_ref().map(|word| {
        let place = match desired.mode_source {
            ModeSource::Label => "The Node's label",
            _ => "The mode's ConfigMap",
        };
        format!(
            "{place} sets the unknown mode {:?}, so queries are only observed. Write serve, observe \
             or off.",
            format!("{word:.63}")
        )
    });
    let kube_dns = desired.dns_config.kube_dns_mistake.as_ref().map(|mistake| {
        format!("The ConfigMap of kube-dns has a mistake: {mistake:.200}. Correct it.")
    });
    [forbidden, unknown_mode, kube_dns].into_iter().flatten()
}

fn of_node(status: &Status, desired: &DesiredState, hooks: &HookStatus) -> Vec<String> {
    let mut problems = Vec::new();
    if desired.mode == Mode::Off {
        return problems;
    }
    // With upstreams and no DNS Service, the agent is a resolver for `--listen` alone.
    let has_upstreams = status.backends.iter().any(|it| it.pool == Route::Outside.label());
    if status.ready && desired.hooks.served.is_empty() && !has_upstreams {
        problems.push("There is no DNS Service to serve. Name it with --dns-service.".to_owned());
    }
    // A trial is meant to run beside another node cache, whose warning begins with its address.
    let is_expected = |warning: &&String| {
        let subject = warning.split(' ').next().and_then(|word| word.parse().ok());
        desired.mode == Mode::Observe && subject.is_some_and(|it| hooks.node_caches.contains(&it))
    };
    let warnings = Vec::from_iter(status.warnings.iter().filter(|it| !is_expected(it)));
    if let [first, rest @ ..] = &warnings[..] {
        let more =
            if rest.is_empty() { String::new() } else { format!(" (and {} more)", rest.len()) };
        problems.push(format!("The hooks have a warning{more}: {first}. Run `doctor`."));
    }
    for map in status.maps.iter().filter(|it| it.entries as f64 > MAX_FILL * it.capacity as f64) {
        problems.push(format!(
            "The map {} holds {} of {} entries. Raise --max-records and the memory limit.",
            map.map, map.entries, map.capacity
        ));
    }
    problems
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// A million answers of the kernel, and a hundred of a backend, of which `failed` are SERVFAIL.
    fn counts(failed: u64) -> Counts {
        let mut counts =
            Counts { span: Duration::from_secs(10), in_kernel: 1_000_000, ..Counts::default() };
        counts.by_source[ReplySource::Backend as usize] = 100;
        counts.by_rcode[..3].copy_from_slice(&[1_000_100 - failed, 0, failed]);
        counts
    }

    #[test]
    fn the_kernels_answers_do_not_hide_failures_and_the_odd_one_is_no_problem() {
        assert_eq!(of_queries(&counts(5), false), [""; 0]);
        let problems = of_queries(&counts(6), false);
        assert!(problems[0].starts_with("In the last 10 s, 6 of 100 forwarded queries failed."));
    }

    #[test]
    fn slow_and_bypassed_queries_are_problems_and_passed_ones_only_on_a_dead_path() {
        let passing = Counts { left_alone: 200_000, ..counts(0) };
        assert_eq!(of_queries(&passing, false), [""; 0]);
        for (counts, is_dead, expected) in [
            (passing, true, "does not answer: 200000"),
            (Counts { bypassed: 200_000, ..passing }, false, "bypassed the agent"),
            (Counts { slow: 10, ..passing }, false, "10 of 100 forwarded queries took over"),
        ] {
            let problems = of_queries(&counts, is_dead);
            assert!(problems.len() == 1 && problems[0].contains(expected), "{problems:?}");
        }
    }
}
