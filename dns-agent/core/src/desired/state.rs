//! The desired state, and the function that computes it.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::SocketAddr,
    sync::Arc,
};

use dns_common::wire::PORT;

use super::{
    config_sources::ConfigSources,
    dns_config::DnsConfig,
    mode::{self, ModeSource},
    pods::{BypassReason, PodStanding},
    settings::{ClusterSettings, Mode, OwnSockets},
};
use crate::{
    dns_service::DnsService,
    hooks::{HookGoal, HookStatus, NoCheck, TrustedClients},
    ip_set::IpSet,
    model::{Key, Pod, Store, WatchKind},
    permits::{Basis, PodAddress},
    policy::{Policies, PolicyObstacle, Verdicts},
    routes::{Backends, ClusterDns},
    upstream::Upstream,
};

/// The default serves nothing.
#[derive(Clone, Debug, Default)]
pub struct DesiredState {
    pub dns_service: DnsService,
    pub cluster_dns: ClusterDns,
    pub config_sources: ConfigSources,
    pub dns_config: DnsConfig,
    pub mode: Mode,
    pub mode_source: ModeSource,
    /// Until then `mode` is only the last that was known, and no pod is hooked.
    pub knows_mode: bool,
    /// The value that the label or the ConfigMap sets, if it is not a valid mode.
    pub unknown_mode: Option<String>,
    /// The node's pods, each with the reason, if any, that the cluster's objects give for not
    /// serving it.
    pub pods: BTreeMap<Key, Option<BypassReason>>,
    pub verdicts: Arc<Verdicts>,
    pub hooks: HookGoal,
    pub skips_node: bool,
    /// What the API server refuses to list.
    pub forbidden: BTreeSet<WatchKind>,
}

impl DesiredState {
    /// Of the `previous` state only the rules count, which outlast a broken edit of their ConfigMap.
    /// Its verdicts on policy only save work.
    pub fn compute(
        store: &Store,
        settings: &ClusterSettings,
        own: &OwnSockets,
        previous: &Self,
    ) -> Self {
        let dns_service = DnsService::find(store, &settings.dns_services(), &settings.node);
        let cluster_dns = cluster_dns(&dns_service, settings, own);
        let sources = ConfigSources::find(store, &dns_service, settings, &previous.config_sources);
        let last_config = previous.dns_config.clone();
        let dns_config =
            DnsConfig::of(store, &sources, &cluster_dns, settings.domain.as_ref(), last_config);
        let (mode, mode_source) = mode::find(store, settings);
        // Whoever mistypes the mode most likely wants Reflex out of the way.
        let mode_in_force = *mode.as_ref().unwrap_or(&Mode::Observe);
        let policies = Policies::new(store, &dns_service, settings.assumes_dns_allowed);
        let verdicts = Arc::new(previous.verdicts.updated(&policies));
        let knows_mode = WatchKind::MODE_SOURCES.into_iter().all(|kind| store.is_settled(kind));
        let knows_config = sources.are_settled(store) && knows_mode;
        let (pods, mut hooks) =
            hook_goal(knows_config, settings, &dns_service, &verdicts, mode_in_force);
        hooks.is_on &= knows_mode || store.has_given_up_on_mode;
        hooks.no_check = match cluster_dns {
            _ if settings.assumes_dns_allowed => Some(NoCheck::Assumed),
            ClusterDns::Ready(_) | ClusterDns::NoReadyEndpoint { .. } if settings.watches_pods => {
                None
            }
            _ => Some(NoCheck::NoTarget),
        };
        hooks.serves_node &= hooks.no_check.is_none() || !verdicts.node.has_foreign_policy;
        Self {
            dns_service,
            cluster_dns,
            config_sources: sources,
            dns_config,
            mode: mode_in_force,
            mode_source,
            knows_mode,
            unknown_mode: mode.err(),
            pods,
            verdicts,
            hooks,
            skips_node: settings.skips_node,
            forbidden: store.forbidden().clone(),
        }
    }

    /// With manifests it does not.
    pub fn knows_pods(&self) -> bool {
        self.hooks.pods.is_some()
    }

    /// The node's Pods, those that have finished included, in the order of their keys.
    pub fn node_pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.verdicts.pods().map(|(pod, _)| pod)
    }

    pub fn pod(&self, key: &Key) -> Option<&Arc<Pod>> {
        self.node_pods().find(|pod| pod.key == *key)
    }

    pub fn pods_with(&self, reason: Option<BypassReason>) -> impl Iterator<Item = &Key> {
        self.pods.iter().filter(move |(_, own)| **own == reason).map(|(pod, _)| pod)
    }

    /// Whether the node's own queries are served, and why, in words.
    pub fn node_standing(&self, hooks: &HookStatus, bases: &BTreeMap<PodAddress, Basis>) -> String {
        let verdict = self.verdicts.node;
        let no_check = hooks.interfaces.values().find_map(|attached| match attached.trusted {
            TrustedClients::Node { no_check } => Some(no_check),
            _ => None,
        });
        let checked = PodAddress::NODE.iter().filter_map(|own| bases.get(own).copied());
        let checked = checked.min_by_key(|&basis| (basis == Basis::Idle, basis));
        let foreign = verdict.has_foreign_policy.then_some(PolicyObstacle::ForeignKind);
        let basis = no_check.map(|it| it.map(Basis::Fallback).or(checked).unwrap_or(Basis::Idle));
        let reason = match basis {
            Some(basis) => bypass_reason(basis, verdict.has_foreign_policy),
            None if self.mode == Mode::Off => Some(BypassReason::ModeOff),
            None if self.hooks.serves_node => Some(BypassReason::NotHooked),
            None if self.skips_node => return "passed: --skip-node is set".to_owned(),
            None => Some(BypassReason::Policy(
                verdict.obstacle.or(foreign).unwrap_or(PolicyObstacle::Unread),
            )),
        };
        let word = if reason.is_some() { "passed" } else { "served" };
        format!("{word}: {}", PodStanding { reason, basis }.meaning())
    }

    /// Each of the node's pods, given what is hooked and what the checks have shown.
    pub fn standings(
        &self,
        hooks: &HookStatus,
        bases: &BTreeMap<PodAddress, Basis>,
    ) -> BTreeMap<Key, PodStanding> {
        let mut best = BTreeMap::<&Key, Basis>::new();
        for (&link, attached) in &hooks.interfaces {
            let TrustedClients::Pod { key: Some(key), addresses, no_check, .. } = &attached.trusted
            else {
                continue;
            };
            let basis_of = |&address| {
                let checked = bases.get(&PodAddress { link, address }).copied();
                no_check.map(Basis::Fallback).or(checked).unwrap_or(Basis::Idle)
            };
            // A family in which nobody is answered says nothing about the pod.
            let says_nothing =
                |it: &Basis| matches!(it, Basis::Fallback(NoCheck::NoTarget | NoCheck::Outage));
            if let Some(basis) = addresses.iter().map(basis_of).min_by_key(says_nothing) {
                best.entry(key).and_modify(|known| *known = basis.min(*known)).or_insert(basis);
            }
        }
        let foreign = BypassReason::Policy(PolicyObstacle::ForeignKind);
        let standing = |pod: &Pod, has_foreign_policy: bool| {
            let basis = best.get(&pod.key).copied();
            let reason = match (self.pods[&pod.key], basis) {
                (Some(BypassReason::NoAddress) | None, Some(basis)) => {
                    bypass_reason(basis, has_foreign_policy)
                }
                (Some(reason), _) => return PodStanding { reason: Some(reason), basis: None },
                (None, None) if self.mode == Mode::Off => Some(BypassReason::ModeOff),
                (None, None) if has_foreign_policy => Some(foreign),
                (None, None) => Some(BypassReason::NotHooked),
            };
            PodStanding { reason, basis }
        };
        let pods = self.verdicts.pods();
        pods.map(|(pod, it)| (pod.key.clone(), standing(pod, it.has_foreign_policy))).collect()
    }
}

/// Why a client that is hooked is not served, if it is not.
fn bypass_reason(basis: Basis, has_foreign_policy: bool) -> Option<BypassReason> {
    match basis {
        Basis::Permit | Basis::Idle => None,
        Basis::Fallback(_) => {
            has_foreign_policy.then_some(BypassReason::Policy(PolicyObstacle::ForeignKind))
        }
        Basis::Pending => Some(BypassReason::AwaitsCheck),
        Basis::Denied => Some(BypassReason::CheckFailed),
    }
}

fn cluster_dns(dns: &DnsService, settings: &ClusterSettings, own: &OwnSockets) -> ClusterDns {
    if dns.endpoints.iter().any(|endpoint| own.contains(endpoint.address)) {
        return ClusterDns::ReflexOnly;
    }
    if !dns.endpoints.is_empty() {
        let (servers, distances) = (dns.endpoints.clone(), dns.distances.clone());
        return ClusterDns::Ready(Backends { servers, distances });
    }
    let addresses =
        if dns.addresses.is_empty() { &settings.extra_addresses } else { &dns.addresses };
    let sockets = addresses.iter().map(|&address| SocketAddr::new(address, PORT));
    let service = sockets.filter(|&socket| !own.contains(socket)).map(Upstream::from).collect();
    match dns.key {
        Some(_) => ClusterDns::NoReadyEndpoint { service },
        None => ClusterDns::NoService { addresses: service },
    }
}

fn hook_goal(
    knows_config: bool,
    settings: &ClusterSettings,
    dns: &DnsService,
    verdicts: &Verdicts,
    mode: Mode,
) -> (BTreeMap<Key, Option<BypassReason>>, HookGoal) {
    let objection = |pod: &Pod, obstacle: Option<PolicyObstacle>| {
        if pod.has_opted_out {
            return Some(BypassReason::OptedOut);
        }
        obstacle.or((!knows_config).then_some(PolicyObstacle::Unread)).map(BypassReason::Policy)
    };
    let mut reasons = BTreeMap::new();
    let (mut pods, mut bypassed, mut needs_permit) = (Vec::new(), HashSet::new(), HashSet::new());
    for (pod, verdict) in verdicts.pods() {
        let objection = objection(pod, verdict.obstacle);
        let no_address = pod.addresses.is_empty().then_some(BypassReason::NoAddress);
        reasons.insert(pod.key.clone(), no_address.or(objection));
        bypassed.extend(objection.map(|_| pod.uid.clone()));
        needs_permit.extend(verdict.has_foreign_policy.then(|| pod.uid.clone()));
        // The hooks get only what they read, so that no other edit of a pod has them planned again.
        pods.push(Arc::new(Pod {
            labels: Default::default(),
            udp_ports: Vec::new(),
            dns_server: None,
            dns_policy: None,
            dns_config: None,
            is_on_host_network: false,
            has_finished: false,
            search_shortcut: None,
            ..Pod::clone(pod)
        }));
    }
    let allowed_hosts = if knows_config || settings.assumes_dns_allowed {
        IpSet::of(&settings.allowed_hosts).intersection(verdicts.admitted_sources())
    } else {
        IpSet::default()
    };
    let goal = HookGoal {
        is_on: mode != Mode::Off,
        bypassed,
        needs_permit,
        no_check: None,
        service: dns.addresses.clone(),
        extra: settings.extra_addresses.clone(),
        pods: settings.watches_pods.then_some(pods),
        served: [&dns.addresses[..], &settings.extra_addresses, &dns.external_addresses].concat(),
        backends: dns.endpoints.iter().map(|endpoint| endpoint.address.ip()).collect(),
        serves_backends: settings.serves_backends,
        serves_node: !settings.skips_node && knows_config && verdicts.node.obstacle.is_none(),
        allowed_hosts,
    };
    (reasons, goal)
}
