//! Hooks interfaces as pods appear, and lets go of them as they leave.
//!
//! Verifying and attaching block for a long time, so this runs on a thread of its own.

mod attach;
mod binding;
mod netlink;
mod permissions;

use std::{
    collections::{HashMap, HashSet},
    io,
    net::IpAddr,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use dns_common::verdict::Hook;
use futures::{FutureExt, StreamExt};
use glob::Pattern;
use tokio::{sync::watch, time::sleep};
use tracing::{debug, info, warn};

use self::{
    attach::Attachment,
    binding::{Bindings, Evidence},
    netlink::{Interface, Netlink, Notice},
};
pub use self::{attach::XdpMode, permissions::Permissions};
use super::Programs;
use crate::cluster::objects::Pod;

/// Nothing announces a foreign tcx program, or an address inside a pod.
const RECHECK: Duration = Duration::from_secs(3);
const RECHECK_NEW_VETH: Duration = Duration::from_millis(200);
/// A CNI makes several changes in a row.
const SETTLE: Duration = Duration::from_millis(10);
const MAX_ADDRESSES_PER_POD: usize = 8;

#[derive(Clone, Debug)]
pub struct Settings {
    /// Empty for every veth that leads into another namespace.
    pub pod_interfaces: Vec<Pattern>,
    pub named_nics: Vec<String>,
    pub finds_nics: bool,
    pub xdp_mode: XdpMode,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wanted {
    /// `None` with no API server: each veth is then served under the addresses at its far end.
    pub pods: Option<Vec<Arc<Pod>>>,
    /// A backend's own queries must not be steered back to it.
    pub backends: Vec<IpAddr>,
    /// Counts up, and comes back in `Hooked` once this has been acted on.
    pub generation: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hooked {
    pub generation: u64,
    /// By interface index, with the MTU.
    pub interfaces: HashMap<u32, (Hook, u32)>,
}

#[derive(Clone, Debug, PartialEq)]
enum Role {
    Pod { addresses: Vec<IpAddr>, may_steer: bool },
    Nic(XdpMode),
}

struct Held {
    attachment: Attachment,
    role: Role,
    mtu: u32,
}

pub struct Hooks {
    settings: Settings,
    programs: Programs,
    permissions: Permissions,
    bindings: Bindings,
    held: HashMap<u32, Held>,
    with_default_route: Option<HashSet<u32>>,
    has_empty_veth: bool,
    /// What was wrong at the last look, so that it is said once.
    complaints: HashSet<String>,
}

impl Hooks {
    pub fn new(settings: Settings, programs: Programs, permissions: Permissions) -> Self {
        let (bindings, held, complaints) = Default::default();
        Self {
            settings,
            programs,
            permissions,
            bindings,
            held,
            with_default_route: None,
            has_empty_veth: false,
            complaints,
        }
    }

    /// Runs until the sender of `wanted` is dropped.
    pub async fn run(
        mut self,
        mut wanted: watch::Receiver<Wanted>,
        hooked: watch::Sender<Hooked>,
    ) -> io::Result<()> {
        let (netlink, notices) = Netlink::open()?;
        let mut notices = pin!(notices.fuse());
        loop {
            let goal = wanted.borrow_and_update().clone();
            match self.plan(&netlink, &goal).await {
                Ok(plan) => {
                    self.carry_out(plan, &hooked);
                    hooked.send_modify(|hooked| hooked.generation = goal.generation);
                }
                Err(error) => {
                    warn!("cannot read the node's interfaces, and will try again: {error}")
                }
            }
            let mut notice = tokio::select! {
                changed = wanted.changed() => if changed.is_ok() { None } else { return Ok(()) },
                Some(notice) = notices.next() => Some(notice),
                () = sleep(if self.has_empty_veth { RECHECK_NEW_VETH } else { RECHECK }) => None,
            };
            if notice.is_some() {
                sleep(SETTLE).await;
            }
            while let Some(seen) = notice {
                self.with_default_route.take_if(|_| seen == Notice::DefaultRouteChange);
                notice = notices.next().now_or_never().flatten();
            }
        }
    }

    async fn plan(
        &mut self,
        netlink: &Netlink,
        goal: &Wanted,
    ) -> Result<Vec<(Interface, Role)>, rtnetlink::Error> {
        let all = netlink.interfaces().await?;
        let uplinks = match self.with_default_route.clone() {
            Some(known) => known,
            None => self.with_default_route.insert(netlink.with_default_route().await?).clone(),
        };
        let (mut nics, mut veths) = (Vec::new(), Vec::new());
        for interface in all.iter().filter(|it| it.is_ethernet) {
            let Settings { pod_interfaces, named_nics, finds_nics, xdp_mode } = &self.settings;
            if named_nics.contains(&interface.name) {
                nics.push((interface.clone(), Role::Nic(*xdp_mode)));
            } else if uplinks.contains(&interface.index) {
                let avoids_xdp = *xdp_mode == XdpMode::Auto && !attach::suits_xdp(interface, &all);
                let role = Role::Nic(if avoids_xdp { XdpMode::Tc } else { *xdp_mode });
                nics.extend(finds_nics.then(|| (interface.clone(), role)));
            } else if pod_interfaces.is_empty()
                || pod_interfaces.iter().any(|it| it.matches(&interface.name))
            {
                veths.extend(interface.peer.map(|_| interface.clone()));
            }
        }
        let filtered = netlink.with_filter_qdisc().await?;
        let mut plan = Vec::new();
        for (veth, addresses) in self.pod_addresses(netlink, veths, goal).await {
            let is_backend = addresses.iter().any(|address| goal.backends.contains(address));
            let may_steer = !is_backend && !filtered.contains(&veth.index);
            plan.push((veth, Role::Pod { addresses, may_steer }));
        }
        plan.extend(nics);
        Ok(plan)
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
        self.has_empty_veth = unbound.is_none() && evidence.peers.values().any(Vec::is_empty);
        self.bindings.bind(unbound.as_deref().unwrap_or_default(), &evidence);
        let served = |veth: Interface| {
            let mut addresses = match unbound {
                Some(_) => self
                    .bindings
                    .pod_on(veth.index)
                    .filter(|pod| !pod.has_opted_out)?
                    .addresses
                    .clone(),
                None => {
                    evidence.peers.remove(&veth.index).filter(|addresses| !addresses.is_empty())?
                }
            };
            addresses.truncate(MAX_ADDRESSES_PER_POD);
            Some((veth, addresses))
        };
        veths.into_iter().filter_map(served).collect()
    }

    fn carry_out(&mut self, plan: Vec<(Interface, Role)>, hooked: &watch::Sender<Hooked>) {
        let stays = |index: &u32, held: &Held| {
            let is_pod = |role: &Role| matches!(role, Role::Pod { .. });
            plan.iter().any(|(it, role)| {
                it.index == *index && (*role == held.role || is_pod(role) && is_pod(&held.role))
            })
        };
        let gone = Vec::from_iter(self.held.extract_if(|index, held| !stays(index, held)));
        for (index, held) in gone {
            held.role
                .addresses()
                .iter()
                .for_each(|&address| self.permissions.disallow(index, address));
            self.permissions.forget(index);
            drop(held);
            hooked.send_modify(|hooked| _ = hooked.interfaces.remove(&index));
            debug!("released interface {index}");
        }
        let is_planned =
            |name: &&String| plan.iter().any(|(interface, _)| interface.name == **name);
        let missing = self.settings.named_nics.iter().filter(|name| !is_planned(name));
        let mut complaints = HashSet::from_iter(missing.map(|name| {
            format!("there is no Ethernet interface {name:?}: it will be hooked if it appears. Check --nic against `ip link`")
        }));
        for (interface, role) in plan {
            if let Err(error) = self.hook(&interface, role, hooked) {
                complaints.insert(format!(
                    "cannot hook {:?}, so its queries take the ordinary path: {error}",
                    interface.name
                ));
            }
        }
        complaints.difference(&self.complaints).for_each(|complaint| warn!("{complaint}"));
        self.complaints = complaints;
    }

    /// Nothing is taken from a pod until all is in place, since its addresses are allowed last.
    fn hook(
        &mut self,
        interface: &Interface,
        mut role: Role,
        hooked: &watch::Sender<Hooked>,
    ) -> Result<(), attach::Error> {
        let index = interface.index;
        let held = match self.held.entry(index) {
            std::collections::hash_map::Entry::Occupied(held) => held.into_mut(),
            std::collections::hash_map::Entry::Vacant(place) => {
                let (attachment, role) = if let Role::Nic(mode) = role {
                    let attachment = Attachment::to_nic(&mut self.programs, interface, mode)?;
                    info!(
                        "serving other hosts on {:?}, hook {}",
                        interface.name,
                        attachment.hook.label()
                    );
                    (attachment, role.clone())
                } else {
                    debug!("serving {:?} on {:?}", role.addresses(), interface.name);
                    (
                        Attachment::to_pod(&mut self.programs, interface)?,
                        Role::Pod { addresses: Vec::new(), may_steer: false },
                    )
                };
                place.insert(Held { attachment, role, mtu: 0 })
            }
        };
        if let Role::Pod { may_steer, .. } = &mut role {
            *may_steer &= !attach::has_foreign_program(index);
        }
        if (&held.role, held.mtu) == (&role, interface.mtu) {
            return Ok(());
        }
        hooked.send_modify(|hooked| {
            _ = hooked.interfaces.insert(index, (held.attachment.hook, interface.mtu))
        });
        self.permissions.describe(
            index,
            interface.mtu,
            matches!(role, Role::Pod { may_steer: true, .. }),
        )?;
        let old = std::mem::replace(&mut held.role, role);
        held.mtu = 0;
        for &address in old.addresses().iter().filter(|it| !held.role.addresses().contains(it)) {
            self.permissions.disallow(index, address);
        }
        for &address in held.role.addresses() {
            self.permissions.allow(index, address)?;
        }
        held.mtu = interface.mtu;
        Ok(())
    }
}

impl Role {
    fn addresses(&self) -> &[IpAddr] {
        if let Self::Pod { addresses, .. } = self { addresses } else { &[] }
    }
}
