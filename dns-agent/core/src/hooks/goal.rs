//! What the flags and the cluster's objects ask of the hooks.

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
};

use glob::Pattern;

use super::placement::{NoCheck, XdpMode};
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
    /// Where pods' network namespaces are named.
    pub netns_dir: PathBuf,
    /// Where the node's processes are listed.
    pub proc_dir: PathBuf,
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
    /// The UIDs of the pods that the fallback rule does not serve, so that only a permit can.
    pub needs_permit: HashSet<String>,
    /// Set if no pod is checked.
    pub no_check: Option<NoCheck>,
    /// The cluster IPs of the DNS Service.
    pub service: Vec<IpAddr>,
    /// The addresses of cluster DNS, whose queries the hooks take.
    pub served: Vec<IpAddr>,
    /// The addresses of `--cluster-dns`.
    pub extra: Vec<IpAddr>,
    pub backends: Vec<IpAddr>,
    pub serves_backends: bool,
    /// Whether the node's own queries are taken, with those of its host-network pods.
    pub serves_node: bool,
    /// Whom the NIC hook serves.
    pub allowed_hosts: IpSet,
}
