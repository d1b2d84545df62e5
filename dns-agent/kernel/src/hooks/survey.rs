//! Gathers all that the planner needs to know about the node, and has it plan.

use std::time::{Duration, Instant};

use reflex_core::hooks::{HookGoal, HookPlan, HookSettings, NodeNetwork, Planner};

use super::{netlink::Netlink, sandboxes::Sandboxes, services};
use crate::namespace;

/// How long a finding about a socket load balancer stands.
const BALANCER_RECHECK: Duration = Duration::from_secs(10);

pub struct Survey {
    pub netlink: Netlink,
    pub sandboxes: Sandboxes,
    pub planner: Planner,
    balances_in_socket: bool,
    balances_on_node: bool,
    /// When that was found, and whether from inside a pod.
    balancer_seen: Option<(Instant, bool)>,
}

impl Survey {
    pub fn new(netlink: Netlink, settings: HookSettings, has_tcx: bool) -> Self {
        Self {
            netlink,
            sandboxes: Sandboxes::new(&settings),
            planner: Planner::new(settings, has_tcx),
            balances_in_socket: false,
            balances_on_node: false,
            balancer_seen: None,
        }
    }

    pub async fn plan(
        &mut self,
        goal: &HookGoal,
    ) -> Result<(NodeNetwork, HookPlan), rtnetlink::Error> {
        // Listing a veth is what gives the namespace at its far end a number, so this comes first.
        let mut node = self.netlink.node_network().await?;
        self.sandboxes.refresh(&self.netlink, &goal.served, true).await;
        node.sandboxes = self.sandboxes.all();
        node.answered_locally = services::answered_locally(node.cache_candidates(&goal.served));
        let now = Instant::now();
        self.look_for_balancer(&node, goal, now);
        node.balances_in_socket = self.balances_in_socket;
        node.balances_on_node = self.balances_on_node;
        for &address in goal.backends.iter().chain(&goal.extra).filter(|_| goal.serves_node) {
            node.dns_exits.extend(self.netlink.route_to(address).await);
        }
        let evidence = self.netlink.evidence(self.planner.evidence_needed(&node, goal, now)).await;
        let plan = self.planner.plan(&node, goal, evidence, now);
        self.sandboxes.set_bound(&plan.bound_sandboxes);
        Ok((node, plan))
    }

    /// A load balancer may apply to the node's sockets alone, so a pod's namespace tells more. With
    /// no backend it refuses to connect, and the last finding stands.
    fn look_for_balancer(&mut self, node: &NodeNetwork, goal: &HookGoal, now: Instant) {
        let sandbox = node.sandboxes.iter().find(|sandbox| sandbox.exit.is_some());
        let is_recent =
            |(at, was_inside)| now < at + BALANCER_RECHECK && was_inside >= sandbox.is_some();
        if self.balancer_seen.is_some_and(is_recent) {
            return;
        }
        let look = || goal.service.iter().find_map(|&it| services::balances_in_socket(it));
        let found = match sandbox {
            Some(sandbox) => namespace::enter(&sandbox.namespace, look).ok().flatten(),
            None => look(),
        };
        if let Some(is_so) = found {
            self.balances_on_node = look().unwrap_or(self.balances_on_node);
            self.balances_in_socket = is_so;
            self.balancer_seen = Some((now, sandbox.is_some()));
        }
    }
}
