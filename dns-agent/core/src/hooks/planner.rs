//! Decides, from the goal and the node's network, what is to be hooked and served.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use dns_common::wire::PORT;

use super::{
    binding::{Bindings, Evidence},
    goal::{HookGoal, HookSettings},
    node::{Interface, NodeNetwork, VethPeer},
    placement::{AttachPoint, PlannedHook, TrustedClients, XdpMode},
};
use crate::{ip_set::IpSet, model::Pod};

const MAX_ADDRESSES_PER_POD: usize = 8;
/// In IPVS mode, kube-proxy puts every Service's address on this interface.
const IPVS_INTERFACE: &str = "kube-ipvs0";
/// Drivers that reset the link, or turn offloads off, when XDP is attached.
const DISRUPTED_BY_XDP: &[&str] = &[
    "bnxt_en",
    "ena",
    "gve",
    "hv_netvsc",
    "i40e",
    "ice",
    "igb",
    "igc",
    "ixgbe",
    "ixgbevf",
    "mana",
    "mlx4_core",
    "mlx5_core",
    "virtio_net",
    "vmxnet3",
];
/// Prefixes of the interfaces of CNIs that may need a NIC's only XDP slot.
const XDP_USERS: &[&str] = &["cilium_", "cali", "bpfin.cali", "vxlan.calico"];

#[derive(Debug, Default)]
pub struct HookPlan {
    pub hooks: Vec<PlannedHook>,
    pub served: Vec<IpAddr>,
    pub served_backends: Vec<IpAddr>,
    pub allowed_hosts: IpSet,
    /// A packet that arrives on a NIC from one of these is forged.
    pub own_addresses: Vec<IpAddr>,
    pub warnings: BTreeSet<String>,
    /// Set if a veth has no address yet. No event will say when it gets one.
    pub awaits_addresses: bool,
}

/// What has to be looked up before planning. It is empty while every pod is bound.
pub struct EvidenceRequest {
    /// The addresses at the far end of these veths.
    pub peers: Vec<(u32, VethPeer)>,
    /// The routes to these addresses.
    pub routes: Vec<IpAddr>,
}

pub struct Planner {
    settings: HookSettings,
    has_tcx: bool,
    bindings: Bindings,
}

impl Planner {
    pub fn new(settings: HookSettings, has_tcx: bool) -> Self {
        Self { settings, has_tcx, bindings: Bindings::default() }
    }

    pub fn evidence_needed(&mut self, node: &NodeNetwork, goal: &HookGoal) -> EvidenceRequest {
        let unbound = self.unbound_pods(node, goal);
        let needs_peers = goal.pods.is_none() || !unbound.is_empty();
        let veths = self.veths(node).filter(|veth| self.bindings.pod_on(veth.index).is_none());
        let peers = veths.filter(|_| needs_peers).filter_map(|veth| Some((veth.index, veth.peer?)));
        let peers = Vec::from_iter(peers);
        // With no veth left to bind, a route could tell nothing.
        let routes = unbound.iter().filter(|_| !peers.is_empty()).flat_map(|pod| &pod.addresses);
        EvidenceRequest { routes: routes.copied().collect(), peers }
    }

    pub fn plan(
        &mut self,
        node: &NodeNetwork,
        goal: &HookGoal,
        mut evidence: Evidence,
    ) -> HookPlan {
        let veths = HashSet::<u32>::from_iter(self.veths(node).map(|veth| veth.index));
        evidence.routes.retain(|_, index| veths.contains(index));
        let unbound = self.unbound_pods(node, goal);
        self.bindings.bind(&unbound, &evidence);

        let mut plan = HookPlan {
            hooks: self
                .veths(node)
                .filter_map(|veth| self.pod_hook(veth, goal, &evidence))
                .collect(),
            served_backends: if goal.serves_backends { goal.backends.clone() } else { Vec::new() },
            allowed_hosts: goal.allowed_hosts.clone(),
            awaits_addresses: goal.pods.is_none() && evidence.peers.values().any(Vec::is_empty),
            ..HookPlan::default()
        };
        let of_pods = goal.pods.iter().flatten().flat_map(|pod| &pod.addresses);
        let of_veths = plan.hooks.iter().flat_map(|hook| hook.trusted.pod_addresses());
        plan.own_addresses.extend(of_pods.chain(of_veths).chain(&goal.served));
        self.add_nics(node, &mut plan);
        self.add_served(node, goal, &mut plan);
        plan.hooks.retain(|_| goal.is_on);
        let is_blocked =
            |hook: &mut PlannedHook| !self.has_tcx && hook.interface.has_foreign_filter();
        for hook in plan.hooks.extract_if(.., is_blocked) {
            plan.warnings.insert(format!(
                "{:?} has another tc filter, which would shadow the hook or be bypassed by it. \
                 Without tcx, its queries take the ordinary path",
                hook.interface.name
            ));
        }
        plan
    }

    fn is_named(&self, interface: &Interface) -> bool {
        self.settings.named_nics.contains(&interface.name)
    }

    /// The veths that may lead to pods.
    fn veths<'a>(&'a self, node: &'a NodeNetwork) -> impl Iterator<Item = &'a Interface> {
        let patterns = &self.settings.pod_interfaces;
        node.interfaces.iter().filter(move |interface| {
            let is_nic = self.is_named(interface) || node.uplinks.contains(&interface.index);
            let is_wanted = patterns.is_empty()
                || patterns.iter().any(|pattern| pattern.matches(&interface.name));
            interface.is_ethernet && interface.peer.is_some() && !is_nic && is_wanted
        })
    }

    fn unbound_pods(&mut self, node: &NodeNetwork, goal: &HookGoal) -> Vec<Arc<Pod>> {
        let veths = self.veths(node).map(|veth| veth.index).collect();
        goal.pods.as_ref().map(|pods| self.bindings.revise(&veths, pods)).unwrap_or_default()
    }

    fn pod_hook(
        &self,
        veth: &Interface,
        goal: &HookGoal,
        evidence: &Evidence,
    ) -> Option<PlannedHook> {
        let pod = self.bindings.pod_on(veth.index);
        let addresses = match goal.pods {
            Some(_) => &pod.filter(|pod| !goal.bypassed.contains(&pod.uid))?.addresses,
            None => evidence.peers.get(&veth.index).filter(|addresses| !addresses.is_empty())?,
        };
        let addresses = Vec::from_iter(addresses.iter().copied().take(MAX_ADDRESSES_PER_POD));
        // A backend's own queries must not be steered back to it.
        let is_backend = addresses.iter().any(|address| goal.backends.contains(address));
        let may_steer = !is_backend && !veth.has_foreign_filter();
        Some(PlannedHook {
            interface: veth.clone(),
            attach_point: AttachPoint::Veth,
            trusted: TrustedClients::Pod {
                key: pod.map(|pod| pod.key.clone()),
                addresses,
                may_steer,
            },
        })
    }

    fn add_nics(&self, node: &NodeNetwork, plan: &mut HookPlan) {
        let is_wanted = |nic: &&Interface| {
            let is_uplink = self.settings.hooks_uplinks && node.uplinks.contains(&nic.index);
            nic.is_ethernet && (is_uplink || self.is_named(nic))
        };
        let nics = Vec::from_iter(node.interfaces.iter().filter(is_wanted));
        for name in &self.settings.named_nics {
            if nics.iter().all(|nic| nic.name != *name) {
                plan.warnings.insert(format!(
                    "there is no Ethernet interface {name:?}: it will be hooked if it appears. \
                     Check --nic against `ip link`"
                ));
            }
        }
        plan.hooks.extend(nics.into_iter().map(|nic| PlannedHook {
            interface: nic.clone(),
            attach_point: AttachPoint::Nic(self.xdp_mode(nic, node)),
            trusted: TrustedClients::AllowedHosts,
        }));
    }

    fn xdp_mode(&self, nic: &Interface, node: &NodeNetwork) -> XdpMode {
        if self.settings.xdp_mode != XdpMode::Auto {
            return self.settings.xdp_mode;
        }
        // A NIC may strip a VLAN tag before XDP runs, and the reply would then leave without it.
        let has_vlans = node.interfaces.iter().any(|other| other.vlan_parent == Some(nic.index));
        let names = || node.interfaces.iter().map(|other| &other.name);
        let is_contested = XDP_USERS.iter().any(|cni| names().any(|name| name.starts_with(cni)));
        let is_harmless = !is_contested
            && nic.driver.as_deref().is_some_and(|driver| !DISRUPTED_BY_XDP.contains(&driver));
        if !has_vlans && (is_harmless || self.is_named(nic)) {
            XdpMode::Native
        } else {
            XdpMode::Tc
        }
    }

    /// A served address that is on one of the node's own interfaces belongs to another node cache.
    fn add_served(&self, node: &NodeNetwork, goal: &HookGoal, plan: &mut HookPlan) {
        let names = node.interfaces.iter().map(|interface| (interface.index, &*interface.name));
        let names = HashMap::<u32, &str>::from_iter(names);
        let name_of = |index| names.get(&index).copied().unwrap_or_default();
        let named = node.addresses.iter().map(|&(address, index)| (address, name_of(index)));
        let local = Vec::from_iter(named.filter(|&(_, name)| name != IPVS_INTERFACE));
        plan.own_addresses.extend(local.iter().map(|&(address, _)| address));
        for &served in &goal.served {
            let covers = |own: &SocketAddr| {
                own.port() == PORT && (own.ip() == served || own.ip().is_unspecified())
            };
            match local.iter().find(|&&(address, _)| address == served) {
                Some((_, name)) if !self.settings.listen.iter().any(covers) => {
                    plan.warnings.insert(format!(
                        "{served} is on {name:?}, so another node cache owns it: queries to it \
                         take the ordinary path"
                    ));
                }
                _ => plan.served.push(served),
            }
        }
    }
}
