//! What would be hooked on this node, and what is there already. It attaches nothing.

use std::io;

use super::{
    Settings, Wanted, attach,
    netlink::Netlink,
    plan::{Planner, Role},
};
use crate::cluster::objects::Key;

pub struct Prospect {
    pub interface: String,
    pub pod: Option<Key>,
    pub is_nic: bool,
    /// At tcx and at XDP, a running agent's included.
    pub programs: usize,
    pub has_foreign_filter: bool,
}

/// Returns also what stands in the way.
pub async fn prospect(
    settings: Settings,
    wanted: &Wanted,
) -> io::Result<(Vec<Prospect>, Vec<String>)> {
    let ((netlink, _), has_tcx) = (Netlink::open()?, settings.has_tcx());
    let plan =
        Planner::new(settings, has_tcx).plan(&netlink, wanted).await.map_err(io::Error::other)?;
    let prospects = plan.hooks.into_iter().map(|(it, role)| Prospect {
        programs: attach::tcx_count(it.index) + usize::from(it.has_xdp),
        has_foreign_filter: plan.filters.get(&it.index).is_some_and(|(_, it)| it.has_foreign),
        is_nic: matches!(role, Role::Nic(_)),
        interface: it.name,
        pod: it.pod,
    });
    Ok((prospects.collect(), plan.complaints.into_iter().collect()))
}
