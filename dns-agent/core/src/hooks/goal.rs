//! What the flags and the cluster's objects ask of the hooks.

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use glob::Pattern;

use super::placement::XdpMode;
use crate::{ip_set::IpSet, model::Pod};

#[derive(Clone, Debug)]
pub struct HookSettings {
    /// Empty for every veth that leads into another namespace.
    pub pod_interfaces: Vec<Pattern>,
    pub named_nics: Vec<String>,
    /// Whether the interfaces with a default route are hooked too.
    pub hooks_uplinks: bool,
    pub xdp_mode: XdpMode,
    /// The agent's own `--listen` sockets, so that it does not take them for another node cache.
    pub listen: Vec<SocketAddr>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HookGoal {
    /// If this is false, nothing is hooked.
    pub is_on: bool,
    /// All the node's pods. With manifests there are no Pod objects, so this is `None`, and each
    /// veth is served under the addresses at its far end.
    pub pods: Option<Vec<Arc<Pod>>>,
    /// The UIDs of the pods that are left to the ordinary path.
    pub bypassed: HashSet<String>,
    /// The addresses of cluster DNS, whose queries the hooks take.
    pub served: Vec<IpAddr>,
    pub backends: Vec<IpAddr>,
    pub serves_backends: bool,
    /// Whom the NIC hook serves.
    pub allowed_hosts: IpSet,
}
