//! What would be hooked on this node, and what is attached there already. It changes nothing.

use std::io;

use reflex_core::hooks::{HookGoal, HookPlan, HookSettings, Interface, Planner};

use super::{attach::TcMode, netlink::Netlink, tcx};

pub async fn preview(
    settings: HookSettings,
    tc_mode: TcMode,
    goal: &HookGoal,
) -> io::Result<HookPlan> {
    let (mut netlink, _) = Netlink::open()?;
    let node = netlink.node_network().await.map_err(io::Error::other)?;
    let mut planner = Planner::new(settings, tc_mode.uses_tcx());
    let evidence = netlink.evidence(planner.evidence_needed(&node, goal)).await;
    Ok(planner.plan(&node, goal, evidence))
}

/// The programs at tcx and at XDP, including those of a running agent.
pub fn program_count(interface: &Interface) -> usize {
    let at_tcx = tcx::programs(interface.index).into_iter().flatten().flatten().count();
    at_tcx + usize::from(interface.has_xdp)
}
