//! Makes the hooks and their maps match a plan.
//!
//! Taking a permission away is quick, and comes first. Attaching and detaching each wait for the
//! kernel, so those give way to a newer plan.

use std::collections::{HashMap, HashSet, hash_map::Entry};

use dns_common::verdict::Hook;
use tokio::sync::watch;
use tracing::{debug, info};

use super::{
    Hooked, Permissions, Served,
    attach::{self, Attacher, Attachment, Company},
    netlink::Interface,
    plan::{Plan, Role},
};

struct Held {
    attachment: Attachment,
    role: Role,
    /// Zero until the maps describe it.
    mtu: u32,
}

pub struct Holder {
    attacher: Attacher,
    permissions: Permissions,
    held: HashMap<u32, Held>,
    hooked: watch::Sender<Hooked>,
}

impl Holder {
    pub fn new(
        attacher: Attacher,
        permissions: Permissions,
        hooked: watch::Sender<Hooked>,
    ) -> Self {
        Self { attacher, permissions, held: HashMap::new(), hooked }
    }

    pub fn announce(&self, edit: impl FnOnce(&mut Hooked)) {
        self.hooked.send_modify(edit);
    }

    /// Returns what is wrong.
    pub fn carry_out(
        &mut self,
        plan: Plan,
        generation: u64,
        is_outdated: impl Fn() -> bool,
    ) -> HashSet<String> {
        let Plan { hooks, filters, services, backends, sources, own_addresses, mut complaints } =
            plan;
        let planned = HashMap::<u32, &Role>::from_iter(
            hooks.iter().map(|(interface, role)| (interface.index, role)),
        );
        for (&index, held) in &mut self.held {
            if let Role::Pod { addresses, .. } = &mut held.role {
                let is_kept = |address: &_| {
                    planned.get(&index).is_some_and(|role| role.addresses().contains(address))
                };
                addresses
                    .extract_if(.., |it| !is_kept(it))
                    .for_each(|address| self.permissions.disallow(index, address));
            }
        }
        let results = [
            self.permissions.set_sources(&sources, &own_addresses),
            self.permissions.set_served(&services, &backends),
        ];
        self.announce(|hooked| hooked.served = services);
        complaints.extend(results.into_iter().filter_map(|result| {
            Some(format!("some queries take the ordinary path: {}", result.err()?))
        }));

        for index in HashSet::<u32>::from_iter(self.held.keys().chain(filters.keys()).copied()) {
            let own = filters.get(&index).map_or([false; 2], |(_, filters)| filters.own);
            let held = self.held.get(&index);
            let is_wanted = held.zip(planned.get(&index)).is_some_and(|(held, role)| {
                matches!((&held.role, role), (Role::Pod { .. }, Role::Pod { .. }))
                    || held.role == **role
            });
            let is_intact = self.attacher.has_tcx
                || held.is_some_and(|held| own == [held.attachment.hook != Hook::NicXdp, true]);
            if is_wanted && !is_intact {
                complaints.insert(format!(
                    "the filter on interface {index} was removed by someone else, and is put back"
                ));
            }
            if !(is_wanted && is_intact) {
                // With no `held`, these are what a killed agent left.
                filters
                    .get(&index)
                    .into_iter()
                    .for_each(|(interface, filters)| attach::remove_filters(interface, *filters));
                if self.release(index) && is_outdated() {
                    return complaints;
                }
            }
        }
        for (interface, role) in &hooks {
            let is_new = !self.held.contains_key(&interface.index);
            match self.hook(interface, role.clone()) {
                Ok(Company::InFront) => {
                    _ = complaints.insert(format!(
                        "another program runs ahead of the hook on {:?}, and may shadow it",
                        interface.name
                    ))
                }
                Ok(_) => {}
                Err(error) => {
                    _ = complaints.insert(format!(
                        "cannot hook {:?}, so its queries take the ordinary path: {error}",
                        interface.name
                    ))
                }
            }
            if is_new && self.held.contains_key(&interface.index) && is_outdated() {
                return complaints;
            }
        }
        self.hooked.send_modify(|hooked| hooked.generation = generation);
        complaints
    }

    /// Returns whether it was held.
    fn release(&mut self, index: u32) -> bool {
        let Some(held) = self.held.remove(&index) else { return false };
        held.role.addresses().iter().for_each(|&address| self.permissions.disallow(index, address));
        self.permissions.forget(index);
        drop(held);
        self.hooked.send_modify(|hooked| _ = hooked.interfaces.remove(&index));
        debug!("released interface {index}");
        true
    }

    /// Nothing is taken from a pod until all is in place, since its addresses are allowed last.
    fn hook(&mut self, interface: &Interface, mut role: Role) -> Result<Company, attach::Error> {
        let index = interface.index;
        let held = match self.held.entry(index) {
            Entry::Occupied(held) => held.into_mut(),
            Entry::Vacant(place) => {
                let attachment = if let Role::Nic(mode) = role {
                    let attachment = self.attacher.hook_nic(interface, mode)?;
                    info!(
                        "serving other hosts on {:?}, hook {}",
                        interface.name,
                        attachment.hook.label()
                    );
                    attachment
                } else {
                    debug!("serving {:?} on {:?}", role.addresses(), interface.name);
                    self.attacher.hook_pod(interface)?
                };
                place.insert(Held { attachment, role: role.clone(), mtu: 0 })
            }
        };
        let company = self.attacher.company(index, held.attachment.hook);
        if let Role::Pod { may_steer, .. } = &mut role {
            *may_steer &= company == Company::None;
        }
        if (&held.role, held.mtu) != (&role, interface.mtu) {
            self.permissions.describe(
                index,
                interface.mtu,
                matches!(role, Role::Pod { may_steer: true, .. }),
            )?;
            (held.role, held.mtu) = (role, 0);
            held.role
                .addresses()
                .iter()
                .try_for_each(|&address| self.permissions.allow(index, address))?;
            held.mtu = interface.mtu;
            let Interface { mtu, name, pod, .. } = interface.clone();
            let served = Served { hook: held.attachment.hook, mtu, interface: name, pod };
            self.hooked.send_modify(|hooked| _ = hooked.interfaces.insert(index, served));
        }
        Ok(company)
    }
}
