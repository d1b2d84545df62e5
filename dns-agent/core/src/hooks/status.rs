//! What is hooked now.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use dns_common::{maps::ON_NODE, verdict::AnyHook};

use super::placement::{PodSide, TrustedClients};
use crate::model::Key;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HookStatus {
    /// The generation of the last goal that has been carried out in full.
    pub generation: u64,
    /// By link.
    pub interfaces: HashMap<u32, AttachedHook>,
    /// By link, the hooks that only trace.
    pub tracing: HashMap<u32, AttachedHook>,
    /// Whether every pod that can have such a hook has it.
    pub traces_all_pods: bool,
    /// The links that have just been unhooked, and can still take replies.
    pub leaving: HashMap<u32, PodSide>,
    pub served: Vec<IpAddr>,
    /// As `HookPlan::node_caches`.
    pub node_caches: Vec<IpAddr>,
    /// As `HookPlan::extra`.
    pub extra: Vec<IpAddr>,
    /// As `HookPlan::node_addresses`.
    pub node_addresses: BTreeSet<IpAddr>,
    pub balances_in_socket: bool,
    /// Whether the node's own packets to a pod on another node would miss an encryption that pods'
    /// packets get.
    pub encrypts_only_pods: bool,
    pub warnings: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttachedHook {
    pub interface: String,
    pub mtu: u32,
    pub hook: AnyHook,
    pub trusted: TrustedClients,
    pub pod_side: Option<PodSide>,
}

impl HookStatus {
    /// The hook at a link, whether it serves or only traces.
    pub fn at(&self, link: u32) -> Option<&AttachedHook> {
        self.interfaces.get(&link).or_else(|| self.tracing.get(&link))
    }

    pub fn pod_on(&self, link: u32) -> Option<&Key> {
        self.at(link)?.trusted.pod()
    }

    /// The address that a client has asked. The node's hook sees its packets only after NAT.
    pub fn asked_address(&self, link: u32, destination: IpAddr) -> IpAddr {
        let is_rewritten = link & ON_NODE != 0 && !self.served.contains(&destination);
        let mut served = self.served.iter().copied().filter(|_| is_rewritten);
        served.find(|it| it.is_ipv4() == destination.is_ipv4()).unwrap_or(destination)
    }

    pub fn pod_side(&self, link: u32) -> Option<&PodSide> {
        self.at(link).and_then(|it| it.pod_side.as_ref()).or_else(|| self.leaving.get(&link))
    }

    /// While its sandbox is being replaced, a pod may have two.
    pub fn hooks_of(&self, pod: &Key) -> impl Iterator<Item = (u32, &AttachedHook)> {
        let own = self.interfaces.iter().filter(move |(_, it)| it.trusted.pod() == Some(pod));
        own.map(|(&link, attached)| (link, attached))
    }
}
