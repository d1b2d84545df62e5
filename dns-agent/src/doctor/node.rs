//! The kernel, the process's privileges, and the interfaces.

use std::collections::BTreeSet;

use super::report::{Level, NO_OBJECTION, Report, some_of};
use crate::{
    cli::Run,
    control::Status,
    kernel::{
        Capacity, Datapath,
        hooks::{self, Prospect},
        preflight,
    },
    server::Survey,
};

/// One on the way in, and one on the way out.
const OWN_PROGRAMS: usize = 2;

/// Returns whether this process may look at the node's programs.
pub fn kernel(run: &Run, report: &mut Report) -> bool {
    let release = preflight::release();
    match preflight::check_kernel(&release) {
        Ok(()) if run.hooks().has_tcx() => {
            report.ok("kernel", format!("Linux {release}, with tcx"))
        }
        Ok(()) => report.warn(
            "kernel",
            format!("Linux {release}, without tcx: a veth with another tc filter is left alone"),
            "Use Linux 6.6 or later if the CNI attaches programs",
        ),
        Err(error) => report.relay("kernel", Level::Problem, error, ""),
    }
    if let Err(error) = preflight::check_capabilities() {
        report.relay("privileges", Level::Problem, error, "");
        return false;
    }
    report.ok("privileges", "CAP_BPF, CAP_PERFMON, CAP_NET_ADMIN and CAP_NET_RAW");
    let verified = Datapath::load(1, Capacity(run.max_records)).and_then(|mut datapath| {
        datapath.programs.verify()?;
        datapath.programs.xdp().map(drop)
    });
    match verified {
        Ok(()) => {
            report.ok("programs", "the kernel makes the maps, and its verifier accepts tc and XDP")
        }
        Err(error) => report.relay("programs", Level::Problem, error, ""),
    }
    true
}

pub async fn interfaces(run: &Run, survey: &Survey, agent: Option<&Status>, report: &mut Report) {
    const CHECK: &str = "interfaces";
    let (prospects, complaints) = match hooks::prospect(run.hooks(), &survey.wanted).await {
        Ok(found) => found,
        Err(error) => {
            let finding = format!("cannot list them: {error}");
            return report.note(CHECK, Level::Problem, finding, "Allow netlink sockets");
        }
    };
    let nics = prospects.iter().filter(|it| it.is_nic).count();
    report.ok(
        CHECK,
        format!("to be hooked: {} for pods, {nics} for other hosts", prospects.len() - nics),
    );
    let is_found = |pod| prospects.iter().any(|it| it.pod.as_ref() == Some(pod));
    let unfound =
        survey.standing.pods.iter().filter(|(pod, pass)| pass.is_none() && !is_found(pod));
    let unfound = Vec::from_iter(unfound.map(|(pod, _)| pod.to_string()));
    if !unfound.is_empty() && !survey.wanted.is_off {
        report.warn(
            CHECK,
            format!("no veth that can be hooked leads to {}", some_of(&unfound)),
            "Run in the node's network namespace, and check --interface. netkit and ipvlan pods \
             cannot be served",
        );
    }
    let running = agent.iter().flat_map(|status| &status.warnings);
    for complaint in BTreeSet::from_iter(complaints.iter().chain(running)) {
        report.relay(CHECK, Level::Warning, complaint, NO_OBJECTION);
    }

    let has_company = |it: &&Prospect| {
        let hook =
            agent.iter().flat_map(|it| &it.hooks).find(|hook| hook.interface == it.interface);
        let own = match hook {
            Some(_) if run.hooks().has_tcx() => OWN_PROGRAMS,
            hook => hook.is_some_and(|it| it.hook == "xdp").into(),
        };
        it.has_foreign_filter || it.programs > own
    };
    let shared =
        prospects.iter().filter(has_company).map(|it| it.interface.escape_default().to_string());
    match &Vec::from_iter(shared)[..] {
        [] => report.ok("neighbours", "no other program is attached to them"),
        shared => report.warn(
            "neighbours",
            format!(
                "other programs are attached to {}. They stay. Queries are not steered there, and \
                 a NIC whose XDP slot is taken is served at tc",
                some_of(shared)
            ),
            "Nothing, as a rule. If the CNI balances Services in the socket, as Cilium does, add \
             --serve-backends",
        ),
    }
}
