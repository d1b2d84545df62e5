//! Looks at the node, and decides what is to be hooked and served.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use super::{
    Settings, Wanted, XdpMode, attach,
    binding::{Bindings, Evidence},
    netlink::{Filters, Interface, Netlink},
};
use crate::sources::Sources;

const MAX_ADDRESSES_PER_POD: usize = 8;
/// kube-proxy in IPVS mode puts every Service's address there.
const IPVS_INTERFACE: &str = "kube-ipvs0";

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    Pod { addresses: Vec<IpAddr>, may_steer: bool },
    Nic(XdpMode),
}

impl Role {
    pub fn addresses(&self) -> &[IpAddr] {
        if let Self::Pod { addresses, .. } = self { addresses } else { &[] }
    }
}

#[derive(Default)]
pub struct Plan {
    pub hooks: Vec<(Interface, Role)>,
    /// The interfaces that have, or could have, classic filters.
    pub filters: HashMap<u32, (Interface, Filters)>,
    pub services: Vec<IpAddr>,
    pub backends: Vec<IpAddr>,
    pub sources: Sources,
    /// A packet that arrives on a NIC from one of these is forged.
    pub own_addresses: Vec<IpAddr>,
    pub complaints: HashSet<String>,
}

pub struct Planner {
    settings: Settings,
    has_tcx: bool,
    bindings: Bindings,
    /// The interfaces with a default route. Finding them takes a dump of every route.
    pub uplinks: Option<HashSet<u32>>,
    pub awaits_addresses: bool,
}

impl Planner {
    pub fn new(settings: Settings, has_tcx: bool) -> Self {
        Self {
            settings,
            has_tcx,
            bindings: Bindings::default(),
            uplinks: None,
            awaits_addresses: false,
        }
    }

    pub async fn plan(
        &mut self,
        netlink: &Netlink,
        goal: &Wanted,
    ) -> Result<Plan, rtnetlink::Error> {
        let (all, filters) = (netlink.interfaces().await?, netlink.filters().await?);
        if self.uplinks.is_none() {
            self.uplinks = Some(netlink.with_default_route().await?);
        }
        let mut plan = Plan { sources: goal.sources.clone(), ..Plan::default() };
        plan.filters.extend(
            all.iter().filter_map(|it| Some((it.index, (it.clone(), *filters.get(&it.index)?)))),
        );
        let has_foreign_filter =
            |interface: &Interface| filters.get(&interface.index).is_some_and(|it| it.has_foreign);

        let (nics, veths) = self.sort(&all);
        for name in self
            .settings
            .named_nics
            .iter()
            .filter(|name| nics.iter().all(|(nic, _)| nic.name != **name))
        {
            plan.complaints.insert(format!(
                "there is no Ethernet interface {name:?}: it will be hooked if it appears. Check \
                 --nic against `ip link`"
            ));
        }
        for (veth, addresses) in self.pod_addresses(netlink, veths, goal).await {
            // A backend's own queries must not be steered back to it.
            let may_steer = !addresses.iter().any(|it| goal.backends.contains(it))
                && !has_foreign_filter(&veth);
            plan.hooks.push((veth, Role::Pod { addresses, may_steer }));
        }
        let pods = goal.pods.iter().flatten().flat_map(|pod| &pod.addresses);
        plan.own_addresses.extend(
            pods.chain(plan.hooks.iter().flat_map(|(_, role)| role.addresses()))
                .chain(&goal.served),
        );
        plan.hooks.extend(nics);
        plan.hooks.retain(|_| !goal.is_off);
        for (interface, _) in plan
            .hooks
            .extract_if(.., |(interface, _)| !self.has_tcx && has_foreign_filter(interface))
        {
            plan.complaints.insert(format!(
                "{:?} has another tc filter, which would shadow the hook or be bypassed by it. \
                 Without tcx, its queries take the ordinary path",
                interface.name
            ));
        }

        let name_of = |index| all.iter().find(|it| it.index == index).map_or("", |it| &it.name);
        let mut local = netlink.local_addresses().await?;
        local.retain(|&(_, index)| name_of(index) != IPVS_INTERFACE);
        plan.own_addresses.extend(local.iter().map(|it| it.0));
        for &address in &goal.served {
            let is_listened_on = self.settings.listen.iter().any(|it| {
                it.port() == dns_common::wire::PORT
                    && (it.ip() == address || it.ip().is_unspecified())
            });
            match local.iter().find(|it| it.0 == address && !is_listened_on) {
                Some(&(_, index)) => {
                    _ = plan.complaints.insert(format!(
                        "{address} is on {:?}, so another node cache owns it: queries to it take \
                         the ordinary path",
                        name_of(index)
                    ))
                }
                None => plan.services.push(address),
            }
        }
        plan.backends.extend(goal.backends.iter().filter(|_| goal.serves_backends));
        Ok(plan)
    }

    /// The NICs, and the veths that may be pods'.
    fn sort(&self, all: &[Interface]) -> (Vec<(Interface, Role)>, Vec<Interface>) {
        let Settings { pod_interfaces, named_nics, finds_nics, xdp_mode, .. } = &self.settings;
        let (mut nics, mut veths) = (Vec::new(), Vec::new());
        for interface in all.iter().filter(|it| it.is_ethernet) {
            let is_named = named_nics.contains(&interface.name);
            if is_named
                || self.uplinks.as_ref().is_some_and(|uplinks| uplinks.contains(&interface.index))
            {
                // A NIC may strip a VLAN's tag before XDP, and the reply would then leave without it.
                let has_vlans = all.iter().any(|other| other.trunk == Some(interface.index));
                let avoids_xdp = *xdp_mode == XdpMode::Auto
                    && (has_vlans || !is_named && !attach::suits_xdp(interface, all));
                let role = Role::Nic(if avoids_xdp { XdpMode::Tc } else { *xdp_mode });
                nics.extend((is_named || *finds_nics).then(|| (interface.clone(), role)));
            } else if pod_interfaces.is_empty()
                || pod_interfaces.iter().any(|it| it.matches(&interface.name))
            {
                veths.extend(interface.peer.map(|_| interface.clone()));
            }
        }
        (nics, veths)
    }

    /// The veths to serve, each with the sources that are its pod's own.
    async fn pod_addresses(
        &mut self,
        netlink: &Netlink,
        veths: Vec<Interface>,
        goal: &Wanted,
    ) -> Vec<(Interface, Vec<IpAddr>)> {
        let indices = HashSet::from_iter(veths.iter().map(|veth| veth.index));
        let unbound = goal.pods.as_ref().map(|pods| self.bindings.revise(&indices, pods));
        let mut evidence = Evidence::default();
        if unbound.as_ref().is_none_or(|pods| !pods.is_empty()) {
            for veth in veths.iter().filter(|veth| self.bindings.pod_on(veth.index).is_none()) {
                if let Some(peer) = veth.peer {
                    evidence.peers.insert(veth.index, netlink.addresses_of(peer).await);
                }
            }
        }
        for &address in unbound.iter().flatten().flat_map(|pod| &pod.addresses) {
            let veth = netlink.route_to(address).await.filter(|index| indices.contains(index));
            evidence.routes.extend(veth.map(|veth| (address, veth)));
        }
        self.awaits_addresses = unbound.is_none() && evidence.peers.values().any(Vec::is_empty);
        self.bindings.bind(unbound.as_deref().unwrap_or_default(), &evidence);
        let served = |veth: Interface| {
            let mut addresses = match unbound {
                Some(_) => self
                    .bindings
                    .pod_on(veth.index)
                    .filter(|pod| !goal.passed.contains(&pod.uid))?
                    .addresses
                    .clone(),
                None => {
                    evidence.peers.remove(&veth.index).filter(|addresses| !addresses.is_empty())?
                }
            };
            addresses.truncate(MAX_ADDRESSES_PER_POD);
            let pod = self.bindings.pod_on(veth.index).map(|pod| pod.key.clone());
            Some((Interface { pod, ..veth }, addresses))
        };
        veths.into_iter().filter_map(served).collect()
    }
}
