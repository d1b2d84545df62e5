//! Gathers what `status` shows.

use dns_common::{maps::INSIDE_POD, verdict::Verdict};
use reflex_core::{forwarder::Pool, model::Key, routes::ZoneTrust};
use reflex_kernel::Counters;

use super::{
    history::Spans,
    inspector::Inspector,
    problems::{EngineProblems, problems},
    trial::trial,
};
use crate::{
    control::{
        DeferringRule, HookedInterface, MapFill, PassedPod, PodStatus, QueryCounts, ServerStatus,
        Status, ZoneStatus,
    },
    engine::EngineView,
    observe::Telemetry,
};

pub async fn status(inspector: &Inspector) -> Result<Status, String> {
    let Telemetry { counters, vitals, hooks, desired, .. } = &*inspector.telemetry;
    let (zone, backends, maps) = inspector.read_engine(engine_status).await?;
    let sender = inspector.read_engine(|engine| engine.resolver.sender()).await?;
    let trial = trial(inspector).await?;
    let of_engine = inspector.read_engine(EngineProblems::read).await?;
    let Spans { last_minute, latest } = inspector.history.spans();
    let mut standings = inspector.telemetry.standings();
    let bases = inspector.telemetry.bases.borrow().clone();
    let desired = desired.borrow();
    let hooks = hooks.borrow();
    desired.node_pods().filter(|pod| pod.has_finished).for_each(|it| _ = standings.remove(&it.key));
    let mut interfaces =
        Vec::from_iter(hooks.interfaces.iter().map(|(link, attached)| HookedInterface {
            interface: attached.interface.escape_default().to_string(),
            hook: attached.hook.label().to_owned(),
            pod: attached.trusted.pod().map(Key::to_string),
            inside_pod: link & INSIDE_POD != 0,
        }));
    interfaces.sort_by_key(|hooked| (hooked.pod.clone(), hooked.interface.clone()));
    let passed_pods = standings.iter().filter_map(|(pod, standing)| {
        let reason = standing.reason?;
        Some(PassedPod {
            pod: pod.to_string(),
            reason: reason.label().to_owned(),
            meaning: reason.meaning().to_owned(),
        })
    });
    let rules = desired.dns_config.rules.summaries.iter().map(|summary| DeferringRule {
        rule: summary.source.to_string(),
        covers: summary.covers.clone(),
        as_client: summary.needs_client,
    });
    let status = Status {
        problems: Vec::new(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        node: inspector.node.clone(),
        uptime_seconds: inspector.started_at.elapsed().as_secs(),
        ready: vitals.is_ready(),
        mode: desired.mode.label().to_owned(),
        mode_source: desired.mode_source.label().to_owned(),
        addresses: hooks.served.clone(),
        zone: ZoneStatus { age_seconds: vitals.zone_age().map(|age| age.as_secs_f64()), ..zone },
        rules: rules.collect(),
        queries: query_counts(counters),
        recent: last_minute.summary(),
        trial,
        hooks: interfaces,
        passed_pods: passed_pods.collect(),
        pods: standings.iter().map(|(pod, &standing)| PodStatus::new(pod, standing)).collect(),
        asks_as: sender.meaning().to_owned(),
        socket_balancer: hooks.balances_in_socket,
        node_clients: desired.node_standing(&hooks, &bases),
        backends,
        maps,
        forbidden: desired.forbidden.iter().map(|kind| kind.resource()).collect(),
        warnings: hooks.warnings.iter().cloned().collect(),
    };
    let mut problems = problems(&status, &desired, &hooks, of_engine, &latest);
    let log = inspector.telemetry.tracer.log.as_ref();
    problems.extend(log.and_then(|log| log.problem()).map(str::to_owned));
    Ok(Status { problems, ..status })
}

fn engine_status(
    EngineView { resolver, records, .. }: EngineView,
) -> (ZoneStatus, Vec<ServerStatus>, Vec<MapFill>) {
    let routes = resolver.routes();
    let zone = ZoneStatus {
        domain: routes.zone().domain().to_string(),
        state: routes.freshness().label().to_owned(),
        age_seconds: None,
        services: routes.zone().service_count(),
        deferred: match routes.trust() {
            ZoneTrust::Trusted | ZoneTrust::NotLive(_) => None,
            distrust => Some(distrust.to_string()),
        },
    };
    let maps = records.usage().map(|usage| MapFill {
        map: usage.map.to_owned(),
        entries: usage.entries,
        capacity: usage.capacity,
    });
    (zone, resolver.pools().iter().flat_map(servers).collect(), maps.collect())
}

fn servers(pool: &Pool) -> impl Iterator<Item = ServerStatus> {
    pool.members().iter().map(|member| ServerStatus {
        pool: pool.route().label(),
        server: member.server.to_string(),
        health: <&str>::from(member.health).to_owned(),
        rtt_seconds: member.smoothed_rtt().map(|rtt| rtt.as_secs_f64()),
    })
}

fn query_counts(counters: &Counters) -> QueryCounts {
    let [answer, punt, steer, pass] =
        [Verdict::Answer, Verdict::Punt, Verdict::Steer, Verdict::Pass]
            .map(|verdict| counters.of_verdict(verdict));
    let to_served = counters.client_queries();
    let kernel_share = (to_served > 0).then(|| answer as f64 / to_served as f64);
    QueryCounts { answer, punt, steer, pass, kernel_share }
}
