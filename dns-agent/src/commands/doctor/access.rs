//! Reads the cluster as a starting agent would, and checks that it may.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use reflex_cluster::{Informer, ObjectSource, SourceSettings, api};
use reflex_core::{
    desired::{DesiredState, Mode, ModeSource},
    model::WatchKind,
};
use tokio::time::{Instant, timeout_at};

use super::{
    report::{APPLY_RBAC, Level, Report, first_few},
    timed::Timed,
};
use crate::{config::Config, sockets::own_sockets};

const CHECK: &str = "API";
/// After a refusal that rules out a sync, the other refusals get this long to arrive.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);
/// The part of the time limit that the lists may use. The rest is for judging what has come.
const SHARE_FOR_LISTS: f64 = 0.8;

/// As much of the cluster as could be read in time.
pub struct Cluster {
    pub desired: Arc<DesiredState>,
    pub has_dns_service: bool,
    pub has_dns_config: bool,
    pub has_pods: bool,
    pub is_complete: bool,
}

pub struct Reading(Timed<Option<Cluster>>);

impl Reading {
    pub fn start(config: Config, limit: Duration) -> Self {
        let deadline = Instant::now() + limit.mul_f64(SHARE_FOR_LISTS);
        Self(Timed::start(CHECK, limit, async move |report| read(&config, deadline, report).await))
    }

    pub fn finish(self, report: &mut Report) -> Option<Cluster> {
        let fix = "Check the API server's load, and any credential plugin. --timeout waits longer";
        self.0.finish(Level::Problem, fix, report)?
    }
}

async fn read(config: &Config, deadline: Instant, report: &mut Report) -> Option<Cluster> {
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
    wait_for_sync(&mut informer, deadline).await;
    let own = own_sockets(&config.sockets.listen);
    let desired =
        DesiredState::compute(informer.store(), &config.cluster, &own, &DesiredState::default());

    let sets_mode = |kind| WatchKind::MODE_SOURCES.contains(kind);
    let forbidden = desired.forbidden.iter();
    let forbidden = forbidden.map(|kind| (kind.is_optional(), kind.resource(), sets_mode(kind)));
    for (is_optional, resource, sets_mode) in BTreeSet::from_iter(forbidden) {
        let (level, effect) = match is_optional {
            true if sets_mode => (Level::Warning, "so it does not see the mode change there"),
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
    let is_complete = informer.is_synced();
    let has = |kind| is_complete || informer.store().is_settled(kind);
    if !is_complete && !cannot_sync(&informer) {
        let missing = WatchKind::all().filter(|&kind| !has(kind)).map(WatchKind::resource);
        let finding = match &Vec::from_iter(missing)[..] {
            [] => "timed out before the API server confirmed its lists".to_owned(),
            missing => format!("timed out while listing {}", first_few(missing)),
        };
        let fix = "Check the API server's load. --timeout waits longer";
        report.add(CHECK, Level::Problem, finding, fix);
    }
    if has(WatchKind::ModeOverride) && has(WatchKind::Node) {
        check_mode(config, &desired, report);
    }
    let has_dns_service = has(WatchKind::Services) && has(WatchKind::ServerSlices);
    let has_config_maps = is_complete || desired.config_sources.are_settled(informer.store());
    Some(Cluster {
        has_dns_service,
        has_dns_config: has_dns_service && has(WatchKind::DnsPods) && has_config_maps,
        has_pods: has(WatchKind::Pods),
        is_complete,
        desired: desired.into(),
    })
}

fn check_mode(config: &Config, desired: &DesiredState, report: &mut Report) {
    const CHECK: &str = "mode";
    let source = match desired.mode_source {
        ModeSource::Flag => "--mode".to_owned(),
        ModeSource::Label => "the Node's label reflex.dns/mode".to_owned(),
        ModeSource::ConfigMap => format!("the ConfigMap {}", config.cluster.mode_config_map),
    };
    let finding = format!("{source} sets it to {}", desired.mode.label());
    match (&desired.unknown_mode, desired.mode) {
        (Some(word), _) => report.warn(
            CHECK,
            format!("{source} sets it to {word:?}, which is unknown, so queries are only observed"),
            "Write serve, observe or off",
        ),
        (None, Mode::Off) => report.warn(CHECK, finding, "To serve, set that to serve"),
        (None, Mode::Observe) => {
            report.ok(CHECK, finding + ", so every query takes the ordinary path")
        }
        (None, Mode::Serve) => {}
    }
}

fn cannot_sync(informer: &Informer) -> bool {
    informer.store().forbidden().iter().any(|kind| !kind.is_optional())
}

async fn wait_for_sync(informer: &mut Informer, mut deadline: Instant) {
    while !informer.is_synced() && timeout_at(deadline, informer.next()).await.is_ok() {
        if cannot_sync(informer) {
            deadline = deadline.min(Instant::now() + REFUSAL_TIMEOUT);
        }
    }
}
