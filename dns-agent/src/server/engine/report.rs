//! Turns what the engine sees into log lines and metrics.

use tracing::{info, warn};

use crate::{
    cluster::zone::State,
    kernel::hooks::Hooked,
    observe::Metrics,
    resolver::{Attempt, Health, Kind, Origin, Pool, Purpose, Reason, Server, audit::Finding},
};

pub fn zone_state(state: State) {
    match state {
        State::Live => info!("the zone is live"),
        State::Stale => {
            warn!("the zone is stale: cluster DNS is asked first, until an API server answers")
        }
        State::Empty => {}
    }
}

pub fn audit(finding: &Finding) {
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
