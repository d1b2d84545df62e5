//! The loop that plans the hooks again whenever the goal or the node's network changes.
//!
//! Verifying and attaching a program block for a long time, so it needs a thread of its own.

use std::{collections::BTreeSet, io, pin::pin, time::Duration};

use futures::{FutureExt, StreamExt};
use reflex_core::hooks::{HookGoal, HookPlan, HookSettings, HookStatus};
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use super::{
    attach::{Attacher, TcMode},
    attached::AttachedHooks,
    netlink::Netlink,
    survey::Survey,
};
use crate::{permissions::Permissions, programs::Programs};

/// Netlink announces neither another tcx program nor an address inside a pod, so those are polled.
const RECHECK: Duration = Duration::from_secs(3);
const RECHECK_NEW_VETH: Duration = Duration::from_millis(200);
/// A CNI makes several changes in a row, and this wait lets one pass see them all.
const DEBOUNCE: Duration = Duration::from_millis(10);

#[derive(Clone, Default)]
pub struct HookRequest {
    pub goal: HookGoal,
    /// It comes back in `HookStatus` once this request has been carried out.
    pub generation: u64,
}

pub struct HookManager {
    settings: HookSettings,
    has_tcx: bool,
    attached: AttachedHooks,
}

impl HookManager {
    pub fn new(
        settings: HookSettings,
        tc_mode: TcMode,
        programs: Programs,
        permissions: Permissions,
        status: watch::Sender<HookStatus>,
    ) -> Self {
        let has_tcx = tc_mode.uses_tcx();
        let attached = AttachedHooks::new(Attacher::new(programs, has_tcx), permissions, status);
        Self { settings, has_tcx, attached }
    }

    /// Runs until the sender of `requests` is dropped, and then detaches everything. While
    /// `is_tracing`, the pods that are not served are hooked too.
    pub async fn run(
        mut self,
        mut requests: watch::Receiver<HookRequest>,
        mut is_tracing: watch::Receiver<bool>,
    ) -> io::Result<()> {
        let (netlink, notices) = Netlink::open()?;
        let mut survey = Survey::new(netlink, self.settings, self.has_tcx);
        let mut notices = pin!(notices.fuse());
        let mut logged = BTreeSet::new();
        while requests.has_changed().is_ok() {
            let HookRequest { goal, generation } = requests.borrow_and_update().clone();
            survey.planner.traces_all_pods = *is_tracing.borrow_and_update();
            if !survey.planner.traces_all_pods {
                self.attached.publish_end_of_tracing();
            }
            let mut recheck = RECHECK;
            let warnings = match survey.plan(&goal).await {
                Ok((node, plan)) => {
                    recheck = if plan.awaits_addresses { RECHECK_NEW_VETH } else { RECHECK };
                    let is_outdated = || requests.has_changed().unwrap_or(true);
                    self.attached.apply(&node, plan, generation, is_outdated)
                }
                Err(error) => {
                    [format!("cannot read the node's interfaces, and will try again: {error}")]
                        .into()
                }
            };
            warnings.difference(&logged).for_each(|warning| warn!("{warning}"));
            self.attached.publish_warnings(warnings.clone());
            logged = warnings;
            let mut timer = pin!(sleep(recheck));
            let mut notice = loop {
                tokio::select! {
                    _ = requests.changed() => break None,
                    Ok(()) = is_tracing.changed() => break None,
                    Some(notice) = notices.next() => break Some(notice),
                    () = &mut timer => break None,
                    () = survey.sandboxes.wait() => {}
                }
                if survey.sandboxes.refresh(&survey.netlink, &goal.served, false).await {
                    break None;
                }
            };
            if notice.is_some() {
                sleep(DEBOUNCE).await;
            }
            while let Some(seen) = notice {
                survey.netlink.take_note(&seen);
                notice = notices.next().now_or_never().flatten();
            }
        }
        let node = survey.netlink.node_network().await.map_err(io::Error::other)?;
        self.attached.apply(&node, HookPlan::default(), 0, || false);
        Ok(())
    }
}
