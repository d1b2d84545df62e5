//! Reads the cluster as a starting agent would, and checks that it may.

use std::{collections::BTreeSet, time::Duration};

use reflex_cluster::{Informer, ObjectSource, SourceSettings, api};
use reflex_core::desired::{DesiredState, Mode};
use tokio::time::{Instant, timeout_at};

use super::report::{APPLY_RBAC, Level, Report};
use crate::{config::Config, sockets::own_sockets};

const CHECK: &str = "API";
const SYNC_TIMEOUT: Duration = Duration::from_secs(60);
/// After a refusal that rules out a sync, the other refusals get this long to arrive.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);

/// `None` if the cluster cannot be read in full.
pub async fn read_cluster(config: &Config, report: &mut Report) -> Option<DesiredState> {
    let mut settings = config.source.clone();
    if let SourceSettings::ApiServer(api) = &mut settings {
        api.list_jitter = Duration::ZERO;
        let fix = "Check that this node reaches it, or name another with --api-server";
        let url = api::check(api).await;
        let url = url.map_err(|error| report.add_error(CHECK, Level::Problem, error, fix)).ok()?;
        report.ok(CHECK, format!("{url} answers, and accepts the credentials"));
    }
    let source = ObjectSource::open(settings).await;
    let source = source
        .map_err(|error| report.add_error(CHECK, Level::Problem, error, "Correct that file"))
        .ok()?;
    let (mut informer, _) = Informer::start(source, config.cluster.clone(), None);
    wait_for_sync(&mut informer).await;
    let own = own_sockets(&config.sockets.listen);
    let desired =
        DesiredState::compute(informer.store(), &config.cluster, &own, &DesiredState::default());

    let forbidden = desired.forbidden.iter().map(|kind| (kind.is_optional(), kind.resource()));
    for (is_optional, resource) in BTreeSet::from_iter(forbidden) {
        let (level, effect) = match is_optional {
            true => (Level::Warning, "so it leaves more to the ordinary path"),
            false => (Level::Problem, "so it never turns ready"),
        };
        report.add(
            CHECK,
            level,
            format!("the agent may not list and watch {resource}, {effect}"),
            APPLY_RBAC,
        );
    }
    if !informer.is_synced() && !cannot_sync(&informer) {
        report.add(
            CHECK,
            Level::Problem,
            "the lists did not end within a minute",
            "Check the API server's load",
        );
    }
    if desired.mode != Mode::Serve {
        let config_map = &config.cluster.mode_config_map;
        let fix =
            format!("To serve, set --mode, or `mode` in the ConfigMap {config_map}, to serve");
        report.warn("mode", format!("the mode is {}", desired.mode.label()), &fix);
    }
    informer.is_synced().then_some(desired)
}

fn cannot_sync(informer: &Informer) -> bool {
    informer.store().forbidden().iter().any(|kind| !kind.is_optional())
}

async fn wait_for_sync(informer: &mut Informer) {
    let mut deadline = Instant::now() + SYNC_TIMEOUT;
    while !informer.is_synced() && timeout_at(deadline, informer.next()).await.is_ok() {
        if cannot_sync(informer) {
            deadline = deadline.min(Instant::now() + REFUSAL_TIMEOUT);
        }
    }
}
