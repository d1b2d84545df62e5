//! Where a hook is attached, and whom it trusts.

use std::net::IpAddr;

use strum::{EnumString, VariantNames};

use super::node::Interface;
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
    /// XDP on a NIC, or tc there if the mode says so or XDP is refused.
    Nic(XdpMode),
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
    },
    /// Other hosts, from the networks of `HookGoal::allowed_hosts`.
    AllowedHosts,
}

impl TrustedClients {
    pub fn pod(&self) -> Option<&Key> {
        if let Self::Pod { key, .. } = self { key.as_ref() } else { None }
    }

    pub fn pod_addresses(&self) -> &[IpAddr] {
        if let Self::Pod { addresses, .. } = self { addresses } else { &[] }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlannedHook {
    pub interface: Interface,
    pub attach_point: AttachPoint,
    pub trusted: TrustedClients,
}
