//! Checks the kernel, the process's privileges, and the interfaces.

use std::collections::BTreeSet;

use reflex_core::{
    desired::DesiredState,
    hooks::{AttachPoint, HookPlan, Interface, TrustedClients},
};
use reflex_kernel::{Datapath, hooks, preflight};

use super::report::{IF_INTENDED, Level, Report, first_few};
use crate::{
    config::{Config, DatapathSettings},
    control::Status,
};

/// With tcx, a hook is one program at ingress or XDP and one at egress.
const PROGRAMS_PER_HOOK: usize = 2;

/// Returns whether this process may list the node's programs.
pub fn check_kernel(config: &Config, report: &mut Report) -> bool {
    let release = preflight::release();
    if let Err(error) = preflight::check_capabilities() {
        report.ok("kernel", format!("Linux {release}, whose features only root can probe"));
        report.add_error("privileges", Level::Problem, error, "");
        return false;
    }
    if config.datapath.tc_mode.uses_tcx() {
        report.ok("kernel", format!("Linux {release}, with tcx"));
    } else {
        report.warn(
            "kernel",
            format!("Linux {release}, without tcx: a veth with another tc filter is left alone"),
            "Use Linux 6.6 or later if the CNI attaches programs",
        );
    }
    report.ok("privileges", "CAP_BPF, CAP_PERFMON, CAP_NET_ADMIN and CAP_NET_RAW");
    true
}

pub fn check_programs(settings: DatapathSettings, report: &mut Report) {
    let verified = Datapath::load(1, settings.capacity).and_then(|mut datapath| {
        datapath.programs.verify()?;
        datapath.programs.tc("reflex_node")?;
        datapath.programs.xdp().map(drop)
    });
    match verified {
        Ok(()) => {
            report.ok("programs", "the kernel makes the maps, and its verifier accepts tc and XDP");
        }
        Err(error) => report.add_error("programs", Level::Problem, error, ""),
    }
}

pub async fn check_interfaces(
    config: &Config,
    desired: &DesiredState,
    agent: Option<&Status>,
    report: &mut Report,
) -> Option<HookPlan> {
    const CHECK: &str = "interfaces";
    let plan =
        match hooks::preview(config.hooks.clone(), config.datapath.tc_mode, &desired.hooks).await {
            Ok(plan) => plan,
            Err(error) => {
                let finding = format!("cannot list them: {error}");
                report.add(CHECK, Level::Problem, finding, "Allow netlink sockets");
                return None;
            }
        };
    let count = |is_one: fn(&TrustedClients) -> bool| {
        plan.hooks.iter().filter(|it| is_one(&it.trusted)).count()
    };
    let for_hosts = count(|trusted| *trusted == TrustedClients::AllowedHosts);
    let for_node = count(|trusted| matches!(trusted, TrustedClients::Node { .. }));
    let for_pods = plan.hooks.len() - for_hosts - for_node;
    report.ok(CHECK, format!("to be hooked: {for_pods} for pods, {for_hosts} for other hosts, {for_node} for the node"));
    if !plan.balanced_backends.is_empty() {
        report.ok(CHECK, "a socket load balancer is in use, so the backends' addresses are served");
    }
    let of_agent = agent.iter().flat_map(|status| &status.warnings);
    for warning in BTreeSet::from_iter(plan.warnings.iter().chain(of_agent)) {
        report.add_error(CHECK, Level::Warning, warning, IF_INTENDED);
    }
    check_other_programs(config, &plan, agent, report);
    Some(plan)
}

fn check_other_programs(
    config: &Config,
    plan: &HookPlan,
    agent: Option<&Status>,
    report: &mut Report,
) {
    const CHECK: &str = "neighbours";
    let has_others = |interface: &&Interface| {
        let hooked = agent.iter().flat_map(|status| &status.hooks);
        let hooked = hooked.filter(|it| it.interface == interface.name && !it.inside_pod);
        let own = match config.datapath.tc_mode.uses_tcx() {
            true => PROGRAMS_PER_HOOK * hooked.count(),
            false => hooked.filter(|it| it.hook == "xdp").count(),
        };
        interface.has_foreign_filter() || hooks::program_count(interface) > own
    };
    let on_node = plan.hooks.iter().filter(|hook| hook.attach_point != AttachPoint::Inside);
    let shared = on_node.map(|hook| &hook.interface).filter(has_others);
    let shared = BTreeSet::from_iter(shared.map(|it| it.name.escape_default().to_string()));
    match &Vec::from_iter(shared)[..] {
        [] => report.ok(CHECK, "no other program is attached to them"),
        shared => report.warn(
            CHECK,
            format!(
                "other programs are attached to {}. They stay. Queries are not steered there, and \
                 a NIC whose XDP slot is taken is served at tc",
                first_few(shared)
            ),
            "Nothing, as a rule",
        ),
    }
}
