//! Gathers what `status` shows.

use dns_common::verdict::{Outcome, Verdict};

use super::Inspector;
use crate::{
    control::{self, Backend, MapFill, PassedPod, Queries, Status, ZoneStatus},
    kernel::Counters,
    resolver::Pool,
    server::engine::Engine,
};

fn queries(counters: &Counters) -> Queries {
    let [answer, punt, steer, pass] =
        [Verdict::Answer, Verdict::Punt, Verdict::Steer, Verdict::Pass]
            .map(|verdict| counters.of_verdict(verdict));
    let of_others = counters.sum([Outcome::PassNotServed, Outcome::PassFromAgent]);
    let ours = answer + punt + steer + pass.saturating_sub(of_others);
    Queries {
        answer,
        punt,
        steer,
        pass,
        kernel_share: (ours > 0).then(|| answer as f64 / ours as f64),
    }
}

fn backends(pool: &Pool) -> impl Iterator<Item = Backend> {
    pool.members.iter().map(|member| Backend {
        pool: pool.label(),
        server: member.server.to_string(),
        health: format!("{:?}", member.health).to_lowercase(),
        rtt_seconds: member.smoothed_rtt().map(|rtt| rtt.as_secs_f64()),
    })
}

fn of_engine(engine: &Engine) -> (ZoneStatus, Vec<Backend>, Vec<MapFill>) {
    let authority = engine.resolver.authority();
    let zone = ZoneStatus {
        domain: authority.zone.domain().to_string(),
        state: authority.state.label().to_owned(),
        age_seconds: engine.vitals.zone_age().map(|age| age.as_secs_f64()),
        services: authority.zone.service_count(),
        deferred: authority.deferral(),
    };
    let maps = engine.table.fill().map(|it| MapFill {
        map: it.map.to_owned(),
        entries: it.entries,
        capacity: it.capacity,
    });
    (zone, engine.resolver.pools().iter().flat_map(backends).collect(), maps.collect())
}

impl Inspector {
    pub(super) async fn status(&self) -> Result<Status, String> {
        let (zone, backends, maps) = self.look(of_engine).await?;
        let (standing, hooked) = (self.standing.borrow(), self.hooked.borrow());
        let mut hooks = Vec::from_iter(hooked.interfaces.values().map(|it| control::Hook {
            interface: it.interface.escape_default().to_string(),
            hook: it.hook.label().to_owned(),
            pod: it.pod.as_ref().map(ToString::to_string),
        }));
        hooks.sort_by_key(|it| (it.pod.clone(), it.interface.clone()));
        let passed = standing.pods.keys().filter_map(|pod| {
            let reason = standing.why_passed(pod, &hooked)?;
            let (reason, meaning) = (reason.label().to_owned(), reason.meaning().to_owned());
            Some(PassedPod { pod: pod.to_string(), reason, meaning })
        });
        Ok(Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node: self.node.clone(),
            uptime_seconds: self.started_at.elapsed().as_secs(),
            ready: self.vitals.is_ready(),
            mode: standing.mode.label().to_owned(),
            addresses: hooked.served.clone(),
            zone,
            queries: queries(&self.counters),
            hooks,
            passed_pods: passed.collect(),
            backends,
            maps,
            forbidden: standing.forbidden.iter().map(|feed| feed.resource()).collect(),
            warnings: hooked.complaints.iter().cloned().collect(),
        })
    }
}
