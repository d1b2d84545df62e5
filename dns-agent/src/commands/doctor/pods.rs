//! Says what the serving of each pod rests on.

use std::collections::BTreeMap;

use dns_common::verdict::AnyHook;
use reflex_core::{
    desired::{BypassReason, DesiredState},
    hooks::{AttachedHook, HookPlan, HookStatus, NoCheck, PlannedHook},
    permits::Basis,
    policy::PolicyObstacle,
};

use super::report::{IF_INTENDED, Report, first_few};
use crate::{
    config::Config,
    control::{PodStatus, Status},
};

const CHECK: &str = "pods";

/// Only a running agent makes checks. Without one, this says which pods would be checked.
pub fn check(
    config: &Config,
    desired: &DesiredState,
    plan: Option<&HookPlan>,
    agent: Option<&Status>,
    report: &mut Report,
) {
    let Some(plan) = plan.filter(|_| desired.hooks.is_on) else { return };
    let standings = desired.standings(&as_if_attached(plan), &BTreeMap::new());
    let mut groups = BTreeMap::<_, Vec<String>>::new();
    // Pods that the cluster's objects leave out have been reported with the policies.
    for (pod, standing) in standings.iter().filter(|(pod, _)| desired.pods[pod].is_none()) {
        let mut expected = PodStatus::new(pod, *standing);
        if standing.basis == Some(Basis::Idle) {
            expected.meaning = "served while a check from inside it is answered".to_owned();
        }
        let mut running = agent.iter().flat_map(|status| &status.pods);
        let PodStatus { pod, basis, meaning, .. } =
            running.find(|it| it.pod == expected.pod).cloned().unwrap_or(expected);
        groups.entry((meaning, fix_for(&basis, standing.basis, config))).or_default().push(pod);
    }
    for ((meaning, fix), pods) in groups {
        let finding = format!("{}: {meaning}", first_few(&pods));
        match fix {
            Some(fix) => report.warn(CHECK, finding, &fix),
            None => report.ok(CHECK, finding),
        }
    }
}

fn fix_for(label: &str, expected: Option<Basis>, config: &Config) -> Option<String> {
    let enter = format!(
        "run privileged in the node's network namespace, with the runtime's namespaces in {}",
        config.hooks.netns_dir.display()
    );
    if label == BypassReason::NotHooked.label() {
        Some(format!("Check --interface, and {enter}"))
    } else if label == BypassReason::Policy(PolicyObstacle::ForeignKind).label() {
        Some(format!(
            "To check pods, {enter}. Or if those policies allow DNS, add --assume-dns-allowed"
        ))
    } else if label == Basis::Denied.label() {
        Some(IF_INTENDED.to_owned())
    } else if expected == Some(Basis::Fallback(NoCheck::NoNamespace)) {
        Some(format!("If anything but NetworkPolicy denies DNS here, {enter}"))
    } else {
        None
    }
}

fn as_if_attached(plan: &HookPlan) -> HookStatus {
    let attach = |PlannedHook { link, interface, trusted, pod_side, .. }| {
        let (mtu, interface) = (interface.mtu, interface.name);
        (link, AttachedHook { interface, mtu, hook: AnyHook::Pod, trusted, pod_side })
    };
    HookStatus {
        interfaces: plan.hooks.iter().cloned().map(attach).collect(),
        ..Default::default()
    }
}
