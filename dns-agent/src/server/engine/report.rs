//! Turns what the engine sees into log lines and metrics.

use tracing::{info, warn};

use super::Engine;
use crate::{
    cluster::{rules::Reach, zone::State},
    kernel::{Fill, hooks::Hooked},
    observe::Metrics,
    resolver::{Attempt, Health, Kind, Origin, Pool, Purpose, Reason, Server, audit::Finding},
};

pub fn zone_state(state: State, metrics: &Metrics) {
    match state {
        State::Live => info!("the zone is live"),
        State::Stale => {
            warn!("the zone is stale: cluster DNS is asked first, until an API server answers")
        }
        State::Empty => {}
    }
    for other in State::ALL {
        metrics.zone_state.get_or_create(&[("state", other.label())]).set((other == state).into());
    }
}

pub fn audit(finding: &Finding, metrics: &Metrics) {
    match finding {
        Finding::Agreement => {
            info!("cluster DNS agrees with the zone again, so the zone answers again")
        }
        Finding::Dispute { question, ours, theirs } => warn!(
            "cluster DNS lastingly disagrees about {question}: it says {theirs:?}, and the zone \
             {ours:?}. It is asked for every cluster name until they agree. Check that --corefile \
             names the Corefile that it runs"
        ),
    }
    metrics.disputed.set((*finding != Finding::Agreement).into());
}

/// Who sent a query. CoreDNS's own log shows only the node, and no metric may hold this.
pub fn sender(origin: Origin, hooked: &Hooked) -> String {
    match origin {
        Origin::Pod(index) => {
            hooked.interfaces.get(&index).map_or(format!("interface {index}"), |it| {
                it.pod.as_ref().map_or(it.interface.escape_debug().to_string(), ToString::to_string)
            })
        }
        Origin::Host(address) => address.to_string(),
        Origin::Agent => "the agent".to_owned(),
    }
}

pub fn attempt(attempt: &Attempt, metrics: &Metrics) {
    let kind = match attempt.purpose {
        Purpose::Query(_, Reason::First) => "first",
        Purpose::Query(_, Reason::Hedge) => "hedge",
        Purpose::Query(_, Reason::Failover) => "failover",
        Purpose::Query(_, Reason::Retry) => "retry",
        Purpose::Probe | Purpose::Tracer => "probe",
        Purpose::Audit => "audit",
    };
    metrics.attempts.get_or_create(&[("kind", kind)]).inc();
}

pub fn health(pool: &Pool, server: Server, health: Health) {
    let who = match pool.kind {
        Kind::Cluster => format!("the backend {server}"),
        Kind::Upstream => format!("the upstream {server}"),
        Kind::Stub => format!("the server {server} of {}", pool.zone),
    };
    match health {
        Health::Up => info!("{who} is up"),
        Health::Degraded => info!("{who} is slow or refusing: its equals are preferred"),
        Health::Down => warn!("{who} is down: it is left out until a probe succeeds"),
        Health::Looping => warn!(
            "forwarding loop: {who} sends queries back to this agent, and is left out until it \
             stops. Name a server that does not forward here"
        ),
    }
}

pub fn backends(pools: &[Pool], metrics: &Metrics) {
    metrics.backend_up.clear();
    metrics.backend_rtt.clear();
    round_trips(pools, metrics);
}

fn round_trips(pools: &[Pool], metrics: &Metrics) {
    for pool in pools {
        for member in &pool.members {
            let labels = [("pool", pool.label()), ("server", member.server.to_string())];
            metrics.backend_up.get_or_create(&labels).set((member.health == Health::Up).into());
            if let Some(rtt) = member.smoothed_rtt() {
                metrics.backend_rtt.get_or_create(&labels).set(rtt.as_secs_f64());
            }
        }
    }
}

/// Those that change too often to be set at each change.
pub fn gauges(engine: &Engine) {
    let Engine { metrics, table, resolver, .. } = engine;
    metrics.records.set(table.records() as i64);
    metrics.waiting.set(resolver.waiting() as i64);
    metrics.deferred.set((resolver.authority().rules.reach != Reach::Own).into());
    for Fill { map, entries, capacity } in table.fill() {
        metrics.map_entries.get_or_create(&[("map", map)]).set(entries as i64);
        metrics.map_capacity.get_or_create(&[("map", map)]).set(capacity as i64);
    }
    for (result, count) in ["agrees", "differs"].into_iter().zip(engine.audit.results) {
        let counter = metrics.audits.get_or_create(&[("result", result)]);
        counter.inc_by(count - counter.get());
    }
    round_trips(resolver.pools(), metrics);
}
