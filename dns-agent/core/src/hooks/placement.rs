//! Where a hook is attached, and whom it trusts.

use std::net::IpAddr;

use strum::{EnumString, VariantNames};

use super::node::{Interface, NamedNamespace};
use crate::model::Key;

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum XdpMode {
    Auto,
    Native,
    Generic,
    Tc,
}

/// Where a hook is attached. Changing it means detaching the hook and attaching a new one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttachPoint {
    /// tc on the node's end of a pod's veth.
    Veth,
    /// tc on a pod's own interface.
    Inside,
    /// XDP on a NIC, or tc there if the mode says so or XDP is refused.
    Nic(XdpMode),
    /// tc egress of an interface that leads to a backend.
    Node,
}

/// Why a pod is not checked. Except with `Assumed`, the fallback rule then decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NoCheck {
    Assumed,
    /// There is no cluster DNS to ask, or none in the pod's family.
    NoTarget,
    NoNamespace,
    ControlsNetwork,
    /// Its check may come back to it, and the reply would then look forged.
    IsBackend,
    /// The pod's traffic is not that of the namespace's own stack, as under Kata and gVisor.
    OwnStack,
    /// Something inside the pod answers the check, as a mesh's proxy does.
    Captured,
    Outage,
}

/// Whose queries a hook takes. Changing it only edits maps.
#[derive(Clone, Debug, PartialEq)]
pub enum TrustedClients {
    /// One pod, under its own addresses.
    Pod {
        /// `None` with manifests, which have no Pod objects.
        key: Option<Key>,
        addresses: Vec<IpAddr>,
        /// Whether the kernel may send its queries on to a backend.
        may_steer: bool,
        /// Unless this is set, an address is served only while its checks allow it.
        no_check: Option<NoCheck>,
        /// The inode of its network namespace, if that can be entered.
        namespace: Option<u64>,
    },
    /// The hook is there only to trace the queries of a pod that is not served.
    Nobody { key: Key },
    /// Other hosts, from the networks of `HookGoal::allowed_hosts`.
    AllowedHosts,
    /// The node's own sockets.
    Node { no_check: Option<NoCheck> },
}

impl TrustedClients {
    pub fn pod(&self) -> Option<&Key> {
        match self {
            Self::Pod { key, .. } => key.as_ref(),
            Self::Nobody { key } => Some(key),
            Self::AllowedHosts | Self::Node { .. } => None,
        }
    }

    pub fn is_nobody(&self) -> bool {
        matches!(self, Self::Nobody { .. })
    }

    /// Whether its clients are served only as far as their checks allow.
    pub fn is_checked(&self) -> bool {
        matches!(self, Self::Pod { no_check: None, .. } | Self::Node { no_check: None })
    }

    pub fn pod_addresses(&self) -> &[IpAddr] {
        if let Self::Pod { addresses, .. } = self { addresses } else { &[] }
    }
}

/// A pod's own interface.
#[derive(Clone, Debug, PartialEq)]
pub struct PodSide {
    pub namespace: NamedNamespace,
    pub index: u32,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlannedHook {
    /// What the datapath knows it by. For a veth or a NIC, that is the index of its interface.
    pub link: u32,
    pub interface: Interface,
    pub attach_point: AttachPoint,
    pub trusted: TrustedClients,
    /// Set if the hook is inside the pod, or if the pod is checked.
    pub pod_side: Option<PodSide>,
}
