//! Makes the hooks and their maps match a plan.
//!
//! Permissions are revoked first, since that is quick and must not wait. Each attach and detach waits
//! for the kernel, so after each one the work stops if there is a newer plan.

use std::{
    collections::{BTreeSet, HashMap, HashSet, hash_map::Entry},
    time::{Duration, Instant},
};

use dns_common::{
    maps::{
        INDEX_BITS, ON_NODE, SERVED_BACKEND, SERVED_BALANCED, SERVED_BALANCED_ON_NODE,
        SERVED_BEHIND_NAT, SERVED_BY_CACHE, SERVED_EXTRA, SERVED_SERVICE,
    },
    verdict::AnyHook,
};
use reflex_core::hooks::{
    AttachPoint, AttachedHook, HookPlan, HookStatus, Interface, NodeNetwork, PlannedHook, PodSide,
    TrustedClients,
};
use tokio::sync::watch;
use tracing::{debug, info};

use super::attach::{self, Attacher, Attachment, OtherPrograms, Stub};
use crate::permissions::Permissions;

/// The replies to a pod's open queries need its stubs, so those stay this long after it is unhooked.
const LEAVING: Duration = Duration::from_secs(5);

struct LeavingPod {
    side: PodSide,
    _stubs: Vec<Stub>,
    ends_at: Instant,
}

struct LiveHook {
    attachment: Attachment,
    attach_point: AttachPoint,
    pod_side: Option<PodSide>,
    trusted: TrustedClients,
    /// `None` until the maps describe the interface and its clients.
    mtu: Option<u32>,
}

pub struct AttachedHooks {
    attacher: Attacher,
    permissions: Permissions,
    /// By link.
    hooks: HashMap<u32, LiveHook>,
    leaving: HashMap<u32, LeavingPod>,
    status: watch::Sender<HookStatus>,
}

impl AttachedHooks {
    pub fn new(
        attacher: Attacher,
        permissions: Permissions,
        status: watch::Sender<HookStatus>,
    ) -> Self {
        Self { attacher, permissions, hooks: HashMap::new(), leaving: HashMap::new(), status }
    }

    pub fn publish_warnings(&self, warnings: BTreeSet<String>) {
        self.status.send_modify(|status| status.warnings = warnings);
    }

    /// A trace that begins from now on has to wait for the hooks that are about to go to come back.
    pub fn publish_end_of_tracing(&self) {
        self.status.send_if_modified(|status| std::mem::take(&mut status.traces_all_pods));
    }

    /// Returns the plan's warnings, and those about whatever has failed here.
    pub fn apply(
        &mut self,
        node: &NodeNetwork,
        mut plan: HookPlan,
        generation: u64,
        is_outdated: impl Fn() -> bool,
    ) -> BTreeSet<String> {
        let mut warnings = std::mem::take(&mut plan.warnings);
        // Serving is more urgent than tracing.
        plan.hooks.sort_by_key(|hook| hook.trusted.is_nobody());
        let planned = HashMap::from_iter(plan.hooks.iter().map(|hook| (hook.link, hook)));
        self.revoke_addresses(&planned);
        warnings.extend(self.set_addresses(node, &plan));

        let with_filters = node.interfaces.iter().filter(|interface| interface.filters.is_some());
        let with_filters = with_filters.flat_map(|it| [(it.index, it), (it.node_link(), it)]);
        let with_filters = HashMap::<_, _>::from_iter(with_filters);
        for index in
            HashSet::<u32>::from_iter(self.hooks.keys().chain(with_filters.keys()).copied())
        {
            let interface = with_filters.get(&index).copied();
            let wanted = planned.get(&index).map(|hook| (hook.attach_point, &hook.pod_side));
            let is_wanted = |live: &&LiveHook| Some((live.attach_point, &live.pod_side)) == wanted;
            if let Some(live) = self.hooks.get(&index).filter(is_wanted) {
                let is_inside = live.attach_point == AttachPoint::Inside;
                if self.attacher.has_tcx || is_inside || has_its_filters(live, interface) {
                    continue;
                }
                warnings.insert(format!(
                    "the filter on interface {} was removed by someone else, and is put back",
                    index & INDEX_BITS
                ));
            }
            // This also removes the filters that a killed agent has left.
            interface.into_iter().for_each(|it| attach::remove_filters(it, index & ON_NODE != 0));
            if self.detach(index) && is_outdated() {
                return warnings;
            }
        }

        // A new stub takes the same place as the old, so the old one has to go first.
        let is_back =
            |side: &PodSide| plan.hooks.iter().any(|it| it.pod_side.as_ref() == Some(side));
        let is_over = |pod: &LeavingPod| Instant::now() >= pod.ends_at || is_back(&pod.side);
        for index in Vec::from_iter(self.leaving.iter().filter(|it| is_over(it.1)).map(|it| *it.0))
        {
            self.status.send_modify(|status| _ = status.leaving.remove(&index));
            self.leaving.remove(&index);
            if is_outdated() {
                return warnings;
            }
        }

        for hook in &plan.hooks {
            let (index, name) = (&hook.link, &hook.interface.name);
            let is_new = !self.hooks.contains_key(index);
            warnings.extend(match self.attach_or_update(hook) {
                Ok(OtherPrograms::InFront) if !hook.trusted.is_nobody() => Some(format!(
                    "another program runs ahead of the hook on {name:?}, and may shadow it"
                )),
                Ok(_) => None,
                Err(error) => Some(format!(
                    "cannot hook {name:?}, so its queries take the ordinary path: {error}"
                )),
            });
            if is_new && self.hooks.contains_key(index) && is_outdated() {
                return warnings;
            }
        }
        self.status.send_modify(|status| {
            status.generation = generation;
            status.traces_all_pods = plan.traces_all_pods;
        });
        warnings
    }

    /// Returns a warning for each map that could not be written.
    fn set_addresses(&mut self, node: &NodeNetwork, plan: &HookPlan) -> Vec<String> {
        let mut of_node = plan.hooks.iter().filter(|hook| hook.attach_point == AttachPoint::Node);
        let checks_node = of_node.all(|hook| hook.trusted.is_checked());
        let on_node =
            if node.balances_on_node { SERVED_BALANCED_ON_NODE } else { SERVED_BEHIND_NAT };
        let results = [
            self.permissions.set_allowed_hosts(&plan.allowed_hosts, &plan.own_addresses),
            self.permissions.set_node_addresses(&plan.node_addresses, checks_node),
            self.permissions.set_served(&[
                (&plan.served, SERVED_SERVICE),
                (&plan.extra, SERVED_EXTRA),
                (&plan.served_backends, SERVED_BACKEND),
                (&plan.balanced_backends, SERVED_BALANCED),
                (&plan.node_backends, on_node),
                (&plan.node_caches, SERVED_BY_CACHE),
            ]),
        ];
        self.status.send_modify(|status| {
            status.served = plan.served.clone();
            status.node_caches = plan.node_caches.clone();
            status.extra = plan.extra.clone();
            status.node_addresses = plan.node_addresses.clone();
            status.balances_in_socket = node.balances_in_socket;
            status.encrypts_only_pods = plan.encrypts_only_pods;
        });
        let errors = results.into_iter().filter_map(Result::err);
        errors.map(|error| format!("some queries take the ordinary path: {error}")).collect()
    }

    fn revoke_addresses(&mut self, planned: &HashMap<u32, &PlannedHook>) {
        for (&index, live) in &mut self.hooks {
            let TrustedClients::Pod { addresses, .. } = &mut live.trusted else { continue };
            let kept = planned.get(&index).map_or(&[][..], |hook| hook.trusted.pod_addresses());
            for address in addresses.extract_if(.., |address| !kept.contains(address)) {
                self.permissions.disallow(index, address);
            }
        }
    }

    /// Returns whether the interface was hooked.
    fn detach(&mut self, index: u32) -> bool {
        let Some(mut live) = self.hooks.remove(&index) else { return false };
        for &address in live.trusted.pod_addresses() {
            self.permissions.disallow(index, address);
        }
        self.permissions.remove_link(index);
        if let Some(side) = live.pod_side.take() {
            self.status.send_modify(|status| _ = status.leaving.insert(index, side.clone()));
            let (_stubs, ends_at) =
                (std::mem::take(&mut live.attachment.inside), Instant::now() + LEAVING);
            self.leaving.insert(index, LeavingPod { side, _stubs, ends_at });
        }
        drop(live);
        self.status.send_modify(|status| {
            status.interfaces.remove(&index);
            status.tracing.remove(&index);
        });
        debug!("released interface {index}");
        true
    }

    /// A pod's addresses are allowed last, so none of its queries is taken until all else is ready.
    fn attach_or_update(&mut self, hook: &PlannedHook) -> Result<OtherPrograms, attach::Error> {
        let PlannedHook { link: index, interface, attach_point, mut trusted, pod_side } =
            hook.clone();
        let Interface { ref name, mtu, .. } = interface;
        let live = match self.hooks.entry(index) {
            Entry::Occupied(live) => live.into_mut(),
            Entry::Vacant(place) => {
                let attachment = self.attacher.attach(hook)?;
                match &trusted {
                    TrustedClients::Pod { addresses, .. } => {
                        debug!("serving {addresses:?} on {name:?}")
                    }
                    TrustedClients::Nobody { key } => debug!("tracing {key} on {name:?}"),
                    TrustedClients::Node { .. } => debug!("serving the node on {name:?}"),
                    TrustedClients::AllowedHosts => {
                        info!("serving other hosts on {name:?}, hook {}", attachment.hook.label());
                    }
                }
                place.insert(LiveHook {
                    attachment,
                    attach_point,
                    pod_side: pod_side.clone(),
                    trusted: trusted.clone(),
                    mtu: None,
                })
            }
        };
        let others = self.attacher.other_programs(index, attach_point);
        // A steered query would bypass or confuse another program on the interface.
        if let TrustedClients::Pod { may_steer, .. } = &mut trusted {
            *may_steer &= others == OtherPrograms::None;
        }
        if live.trusted != trusted || live.mtu != Some(mtu) {
            let may_steer = matches!(trusted, TrustedClients::Pod { may_steer: true, .. });
            self.permissions.set_link(index, mtu, may_steer)?;
            live.trusted = trusted.clone();
            live.mtu = None;
            let is_checked = trusted.is_checked();
            let hook = live.attachment.hook;
            let attached = AttachedHook { interface: interface.name, mtu, hook, trusted, pod_side };
            // The engine must know the link before it handles a query from there, and nobody may be
            // told that it is served before it is. So both happen under the status's lock.
            let mut allowed = Ok(());
            self.status.send_modify(|status| {
                let HookStatus { interfaces, tracing, .. } = status;
                let (own, other) = if live.trusted.is_nobody() {
                    (tracing, interfaces)
                } else {
                    (interfaces, tracing)
                };
                other.remove(&index);
                own.insert(index, attached);
                let mut addresses = live.trusted.pod_addresses().iter();
                allowed =
                    addresses.try_for_each(|&it| self.permissions.allow(index, it, is_checked));
            });
            allowed?;
            live.mtu = Some(mtu);
        }
        Ok(others)
    }
}

/// Without tcx, a hook is one classic filter at egress, and one at ingress unless that side is XDP.
fn has_its_filters(live: &LiveHook, interface: Option<&Interface>) -> bool {
    let hook = live.attachment.hook;
    interface.is_some_and(|it| {
        attach::own_filters(it, hook == AnyHook::Node) == [hook != AnyHook::NicXdp, true]
    })
}
