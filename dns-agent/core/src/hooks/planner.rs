//! Decides, from the goal and the node's network, what is to be hooked and served.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
    time::Instant,
};

use dns_common::{maps::INDEX_BITS, wire::PORT};

use super::{
    binding::{self, Bindings, Evidence, Owner},
    candidates::{self, Candidate},
    goal::{HookGoal, HookSettings},
    nics,
    node::{NodeNetwork, VethPeer},
    node_hooks::{self, NodeHooks},
    placement::{AttachPoint, NoCheck, PlannedHook, TrustedClients},
};
use crate::{ip_set::IpSet, model::Pod};

const MAX_ADDRESSES_PER_POD: usize = 8;
/// Cilium's WireGuard device. Unlike Calico's and Antrea's, it need not take what the node sends.
const POD_TUNNEL: &str = "cilium_wg0";

#[derive(Debug, Default)]
pub struct HookPlan {
    pub hooks: Vec<PlannedHook>,
    pub served: Vec<IpAddr>,
    /// Those of `served` that may have nothing behind them.
    pub extra: Vec<IpAddr>,
    /// The addresses at which another node cache answers. Only observe mode looks at their queries.
    pub node_caches: Vec<IpAddr>,
    /// Whether the pods that are not served have hooks too, which only trace.
    pub traces_all_pods: bool,
    /// The backends whose hits every hook answers.
    pub served_backends: Vec<IpAddr>,
    /// The backends that pods' sockets are given in place of the DNS Service.
    pub balanced_backends: Vec<IpAddr>,
    /// The backends that the node's queries to the DNS Service may be on their way to.
    pub node_backends: Vec<IpAddr>,
    /// The sources of those queries.
    pub node_addresses: BTreeSet<IpAddr>,
    pub encrypts_only_pods: bool,
    pub allowed_hosts: IpSet,
    /// A packet that arrives on a NIC from one of these is forged.
    pub own_addresses: Vec<IpAddr>,
    pub warnings: BTreeSet<String>,
    /// Set if a veth has no address yet. No event will say when it gets one.
    pub awaits_addresses: bool,
    /// The links of the sandboxes whose pod is known.
    pub bound_sandboxes: HashSet<u32>,
}

/// What has to be looked up before planning. It is empty while every pod is bound.
pub struct EvidenceRequest {
    /// The addresses at the far end of these veths.
    pub peers: Vec<(u32, VethPeer)>,
    /// The routes to these addresses.
    pub routes: Vec<IpAddr>,
}

/// The candidates, as far as the cgroups of their processes settle them.
struct Ownership<'a> {
    owned: Vec<(Candidate<'a>, &'a Arc<Pod>)>,
    open: Vec<Candidate<'a>>,
    /// The pods that have an address and no link.
    unbound: Vec<Arc<Pod>>,
}

pub struct Planner {
    settings: HookSettings,
    has_tcx: bool,
    bindings: Bindings,
    node_hooks: NodeHooks,
    pub traces_all_pods: bool,
}

impl Planner {
    pub fn new(settings: HookSettings, has_tcx: bool) -> Self {
        Self {
            settings,
            has_tcx,
            bindings: Bindings::default(),
            node_hooks: NodeHooks::default(),
            traces_all_pods: false,
        }
    }

    pub fn evidence_needed(
        &mut self,
        node: &NodeNetwork,
        goal: &HookGoal,
        now: Instant,
    ) -> EvidenceRequest {
        let Ownership { mut open, unbound, .. } = self.ownership(node, goal, now);
        let needs_peers = goal.pods.is_none() || !unbound.is_empty();
        open.retain(|candidate| needs_peers && self.bindings.pod_on(candidate.link).is_none());
        let peers = open.iter().filter_map(|it| Some((it.link, it.veth?.peer?)));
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
        now: Instant,
    ) -> HookPlan {
        let Ownership { mut owned, open, unbound } = self.ownership(node, goal, now);
        evidence.routes.retain(|_, index| open.iter().any(|candidate| candidate.link == *index));
        let without_veth = open.iter().filter(|candidate| candidate.veth.is_none());
        evidence.peers.extend(without_veth.filter_map(|it| Some((it.link, it.inner_addresses()?))));
        self.bindings.bind(&unbound, &evidence, now);
        owned.extend(open.iter().filter_map(|&it| Some((it, self.bindings.pod_on(it.link)?))));

        let backends_if = |is_so| if is_so { goal.backends.clone() } else { Vec::new() };
        let mut plan = HookPlan {
            served_backends: backends_if(goal.serves_backends),
            balanced_backends: backends_if(node.balances_in_socket),
            node_backends: backends_if(goal.serves_node),
            node_addresses: node_hooks::source_addresses(node, goal),
            encrypts_only_pods: node.interfaces.iter().any(|it| it.name == POD_TUNNEL),
            allowed_hosts: goal.allowed_hosts.clone(),
            traces_all_pods: self.traces_all_pods,
            awaits_addresses: goal.pods.is_none() && evidence.peers.values().any(Vec::is_empty),
            ..HookPlan::default()
        };
        let mut clients = Vec::from_iter(
            owned.into_iter().map(|(it, pod)| (it, Some(&**pod), addresses_of(pod, &it))),
        );
        for &candidate in open.iter().filter(|_| goal.pods.is_none()) {
            let addresses = evidence.peers.get(&candidate.link).filter(|it| !it.is_empty());
            clients.extend(addresses.map(|addresses| (candidate, None, addresses.clone())));
        }
        for (candidate, pod, addresses) in clients {
            plan.bound_sandboxes.extend(candidate.inside.map(|(sandbox, _)| sandbox.link));
            plan.hooks.extend(self.pod_hook(candidate, pod, addresses, goal));
        }
        let of_pods = goal.pods.iter().flatten().flat_map(|pod| &pod.addresses);
        let of_hooks = plan.hooks.iter().flat_map(|hook| hook.trusted.pod_addresses());
        plan.own_addresses.extend(of_pods.chain(of_hooks).chain(&goal.served));
        plan.own_addresses.extend(node.addresses.iter().map(|&(address, _)| address));
        plan.hooks.extend(nics::plan(node, &self.settings, &mut plan.warnings));
        plan.hooks.extend(self.node_hooks.plan(node, goal));
        self.add_served(node, goal, &mut plan);
        let is_extra = |it: &&IpAddr| goal.extra.contains(it) && !goal.service.contains(it);
        plan.extra = plan.served.iter().filter(is_extra).copied().collect();
        plan.hooks.retain(|hook| goal.is_on && hook.interface.index <= INDEX_BITS);
        let is_blocked =
            |hook: &mut PlannedHook| !self.has_tcx && hook.interface.has_foreign_filter();
        for hook in plan.hooks.extract_if(.., is_blocked).filter(|it| !it.trusted.is_nobody()) {
            plan.warnings.insert(format!(
                "{:?} has another tc filter, which would shadow the hook or be bypassed by it. \
                 Without tcx, its queries take the ordinary path",
                hook.interface.name
            ));
        }
        plan
    }

    fn ownership<'a>(
        &mut self,
        node: &'a NodeNetwork,
        goal: &'a HookGoal,
        now: Instant,
    ) -> Ownership<'a> {
        let candidates = candidates::find(node, &self.settings);
        let Some(pods) = &goal.pods else {
            return Ownership { owned: Vec::new(), open: candidates, unbound: Vec::new() };
        };
        let (mut owned, mut open) = (Vec::new(), Vec::new());
        for candidate in candidates {
            match binding::owner(candidate.owners(), pods) {
                Owner::Pod(pod) => owned.push((candidate, pod)),
                Owner::Unknown => open.push(candidate),
                Owner::InDoubt => {}
            }
        }
        let settled = HashSet::<&str>::from_iter(owned.iter().map(|(_, pod)| &*pod.uid));
        let others = Vec::from_iter(pods.iter().filter(|it| !settled.contains(&*it.uid)).cloned());
        let unbound = self.bindings.revise(&open.iter().map(|it| it.link).collect(), &others, now);
        Ownership { owned, open, unbound }
    }

    /// `pod` is `None` with manifests.
    fn pod_hook(
        &self,
        candidate: Candidate,
        pod: Option<&Pod>,
        mut addresses: Vec<IpAddr>,
        goal: &HookGoal,
    ) -> Option<PlannedHook> {
        addresses.truncate(MAX_ADDRESSES_PER_POD);
        let is_backend = addresses.iter().any(|address| goal.backends.contains(address));
        let no_check = goal
            .no_check
            .or_else(|| why_no_check(&candidate, pod, &addresses, self.has_tcx))
            .or(is_backend.then_some(NoCheck::IsBackend));
        let left_out = pod.filter(|pod| {
            goal.bypassed.contains(&pod.uid)
                || no_check.is_some() && goal.needs_permit.contains(&pod.uid)
        });
        if addresses.is_empty() || left_out.is_some() && !self.traces_all_pods {
            return None;
        }
        let inside = candidate.inside.filter(|_| no_check != Some(NoCheck::OwnStack));
        let (link, interface, attach_point) = match (candidate.veth, inside) {
            (Some(veth), Some(_)) if self.has_tcx || !veth.has_foreign_filter() => {
                (veth.index, veth, AttachPoint::Veth)
            }
            (_, Some((sandbox, own))) => (sandbox.link, own, AttachPoint::Inside),
            (veth, None) => (candidate.link, veth?, AttachPoint::Veth),
        };
        // A backend's own queries must not be steered back to it.
        let may_steer = !is_backend && !interface.has_foreign_filter();
        let key = pod.map(|pod| pod.key.clone());
        let namespace = inside.map(|(sandbox, _)| sandbox.namespace.inode);
        let needs_pod_side = no_check.is_none() || attach_point == AttachPoint::Inside;
        Some(PlannedHook {
            link,
            interface: interface.clone(),
            attach_point,
            trusted: match left_out {
                Some(pod) => TrustedClients::Nobody { key: pod.key.clone() },
                None => TrustedClients::Pod { key, addresses, may_steer, no_check, namespace },
            },
            pod_side: candidate.pod_side().filter(|_| needs_pod_side),
        })
    }

    /// A proxy may put a Service's address on the node too, but only a cache has a socket there.
    fn add_served(&self, node: &NodeNetwork, goal: &HookGoal, plan: &mut HookPlan) {
        let names = node.interfaces.iter().map(|interface| (interface.index, &*interface.name));
        let names = HashMap::<u32, &str>::from_iter(names);
        let is_agents = |address: &IpAddr| {
            let mut own = self.settings.listen.iter().filter(|own| own.port() == PORT);
            own.any(|own| own.ip() == *address || own.ip().is_unspecified())
        };
        plan.node_caches.extend(node.answered_locally.iter().filter(|it| !is_agents(it)));
        for &served in &goal.served {
            let is_cache = plan.node_caches.contains(&served);
            match node.addresses.iter().find(|&&(address, _)| is_cache && address == served) {
                Some((_, index)) => {
                    let name = names.get(index).copied().unwrap_or_default();
                    plan.warnings.insert(format!(
                        "{served} is on {name:?}, so another node cache owns it: queries to it \
                         take the ordinary path"
                    ));
                }
                None => plan.served.push(served),
            }
        }
    }
}

/// The kubelet reports a sandbox's addresses late. Until then its interface has them, unless the pod
/// could have set those itself, or a runtime has yet to take them for a stack of its own.
fn addresses_of(pod: &Pod, candidate: &Candidate) -> Vec<IpAddr> {
    let is_plain = !pod.controls_network && !pod.has_runtime_class;
    let is_unreported = |own: &Vec<IpAddr>| !own.iter().any(|it| pod.addresses.contains(it));
    let inner = candidate.inner_addresses().filter(|own| !own.is_empty());
    inner.filter(|own| is_plain && is_unreported(own)).unwrap_or_else(|| pod.addresses.clone())
}

fn why_no_check(
    candidate: &Candidate,
    pod: Option<&Pod>,
    addresses: &[IpAddr],
    has_tcx: bool,
) -> Option<NoCheck> {
    let Some((sandbox, own)) = candidate.inside else { return Some(NoCheck::NoNamespace) };
    // gVisor takes the addresses off the interface, and Kata redirects its packets with a filter.
    let has_address = sandbox.addresses_on(own.index).any(|address| addresses.contains(&address));
    match pod {
        None => Some(NoCheck::NoTarget),
        Some(_) if !has_address => Some(NoCheck::OwnStack),
        Some(pod) if pod.controls_network => Some(NoCheck::ControlsNetwork),
        // Without tcx, any filter there could hide a reply from the agent's.
        Some(pod) => (own.has_foreign_filter() && (pod.has_runtime_class || !has_tcx))
            .then_some(NoCheck::OwnStack),
    }
}
