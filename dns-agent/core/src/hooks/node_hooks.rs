//! Where the node's own queries are taken, and which of its addresses they may come from.

use std::{collections::BTreeSet, net::IpAddr};

use super::{
    goal::HookGoal,
    node::{Interface, NodeNetwork},
    placement::{AttachPoint, PlannedHook, TrustedClients},
};

const MAX_ADDRESSES: usize = 512;
/// IPVS puts every Service's address here.
const SERVICES_INTERFACE: &str = "kube-ipvs0";

/// The interfaces that lead to a backend, or once did. Replies to queries in flight need their hook,
/// and connections stay with a backend that has left the Service.
#[derive(Default)]
pub struct NodeHooks(BTreeSet<u32>);

impl NodeHooks {
    pub fn plan(&mut self, node: &NodeNetwork, goal: &HookGoal) -> Vec<PlannedHook> {
        self.0.extend(&node.dns_exits);
        self.0.retain(|&index| node.interfaces.iter().any(|it| it.index == index));
        let is_wanted = |it: &&Interface| {
            goal.serves_node && self.0.contains(&it.index) && (it.is_ethernet || it.is_bare)
        };
        let hook = |interface: &Interface| PlannedHook {
            link: interface.node_link(),
            interface: interface.clone(),
            attach_point: AttachPoint::Node,
            trusted: TrustedClients::Node { no_check: goal.no_check },
            pod_side: None,
        };
        node.interfaces.iter().filter(is_wanted).map(hook).collect()
    }
}

pub fn source_addresses(node: &NodeNetwork, goal: &HookGoal) -> BTreeSet<IpAddr> {
    let services = node.interfaces.iter().find(|it| it.name == SERVICES_INTERFACE);
    let is_source = |&&(address, index): &&(IpAddr, u32)| {
        let is_link_local = matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
        goal.serves_node && !is_link_local && services.is_none_or(|it| it.index != index)
    };
    let all = node.addresses.iter().filter(is_source).map(|&(address, _)| address);
    BTreeSet::from_iter(all).into_iter().take(MAX_ADDRESSES).collect()
}
