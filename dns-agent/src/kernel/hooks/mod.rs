//! Hooks interfaces as pods appear, and lets go of them as they leave.
//!
//! Verifying and attaching block for a long time, so this runs on a thread of its own.

mod attach;
mod binding;
mod held;
mod netlink;
mod permissions;
mod plan;
mod prospect;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use dns_common::verdict::Hook;
use futures::{FutureExt, StreamExt};
use glob::Pattern;
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use self::{
    attach::Attacher,
    held::Holder,
    netlink::{Netlink, Notice},
    plan::Planner,
};
pub use self::{
    attach::{TcMode, XdpMode},
    permissions::Permissions,
    prospect::{Prospect, prospect},
};
use super::{Programs, preflight};
use crate::{
    cluster::objects::{Key, Pod},
    sources::Sources,
};

/// Nothing announces a foreign tcx program, or an address inside a pod.
const RECHECK: Duration = Duration::from_secs(3);
const RECHECK_NEW_VETH: Duration = Duration::from_millis(200);
/// A CNI makes several changes in a row.
const SETTLE: Duration = Duration::from_millis(10);

#[derive(Clone, Debug)]
pub struct Settings {
    /// Empty for every veth that leads into another namespace.
    pub pod_interfaces: Vec<Pattern>,
    pub named_nics: Vec<String>,
    pub finds_nics: bool,
    pub xdp_mode: XdpMode,
    pub tc_mode: TcMode,
    /// A local address at which the agent itself listens is no one else's.
    pub listen: Vec<SocketAddr>,
}

impl Settings {
    pub fn has_tcx(&self) -> bool {
        self.tc_mode == TcMode::Tcx || self.tc_mode == TcMode::Auto && preflight::has_tcx()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wanted {
    pub is_off: bool,
    /// `None` with no API server: each veth is then served under the addresses at its far end.
    pub pods: Option<Vec<Arc<Pod>>>,
    /// The UIDs of those that are left to the ordinary path.
    pub passed: HashSet<String>,
    pub served: Vec<IpAddr>,
    pub backends: Vec<IpAddr>,
    pub serves_backends: bool,
    /// Whom the NIC hook serves.
    pub sources: Sources,
    /// Counts up, and comes back in `Hooked` once this has been acted on.
    pub generation: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hooked {
    pub generation: u64,
    /// By interface index.
    pub interfaces: HashMap<u32, Served>,
    pub served: Vec<IpAddr>,
    pub complaints: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Served {
    pub hook: Hook,
    pub mtu: u32,
    pub interface: String,
    pub pod: Option<Key>,
}

pub struct Hooks {
    planner: Planner,
    holder: Holder,
}

impl Hooks {
    pub fn new(
        settings: Settings,
        programs: Programs,
        permissions: Permissions,
        hooked: watch::Sender<Hooked>,
    ) -> Self {
        let has_tcx = settings.has_tcx();
        Self {
            planner: Planner::new(settings, has_tcx),
            holder: Holder::new(Attacher { programs, has_tcx }, permissions, hooked),
        }
    }

    /// Runs until the sender of `wanted` is dropped, and then detaches.
    pub async fn run(mut self, mut wanted: watch::Receiver<Wanted>) -> io::Result<()> {
        let (netlink, notices) = Netlink::open()?;
        let (mut notices, mut said) = (pin!(notices.fuse()), HashSet::new());
        while wanted.has_changed().is_ok() {
            let goal = wanted.borrow_and_update().clone();
            let complaints = match self.planner.plan(&netlink, &goal).await {
                Ok(plan) => self
                    .holder
                    .carry_out(plan, goal.generation, || wanted.has_changed().unwrap_or(true)),
                Err(error) => {
                    [format!("cannot read the node's interfaces, and will try again: {error}")]
                        .into()
                }
            };
            complaints.difference(&said).for_each(|complaint| warn!("{complaint}"));
            self.holder.announce(|hooked| hooked.complaints = complaints.iter().cloned().collect());
            said = complaints;
            let mut notice = tokio::select! {
                _ = wanted.changed() => None,
                Some(notice) = notices.next() => Some(notice),
                () = sleep(if self.planner.awaits_addresses { RECHECK_NEW_VETH } else { RECHECK }) => None,
            };
            if notice.is_some() {
                sleep(SETTLE).await;
            }
            while let Some(seen) = notice {
                self.planner.uplinks.take_if(|_| seen == Notice::DefaultRouteChange);
                notice = notices.next().now_or_never().flatten();
            }
        }
        let nothing = Wanted { is_off: true, ..Wanted::default() };
        self.holder.carry_out(
            self.planner.plan(&netlink, &nothing).await.map_err(io::Error::other)?,
            0,
            || false,
        );
        Ok(())
    }
}
