//! The node's network, as netlink has described it.

use std::{collections::HashSet, net::IpAddr};

#[derive(Clone, Debug, Default)]
pub struct NodeNetwork {
    pub interfaces: Vec<Interface>,
    /// The indices of the interfaces that have a default route.
    pub uplinks: HashSet<u32>,
    /// The node's own addresses, each with the index of its interface.
    pub addresses: Vec<(IpAddr, u32)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub is_ethernet: bool,
    pub has_xdp: bool,
    /// `None` for a virtual device, such as a veth, a bridge or a bond.
    pub driver: Option<String>,
    /// For a VLAN, the index of the interface that carries it.
    pub vlan_parent: Option<u32>,
    /// For a veth that leads into another namespace, its other end.
    pub peer: Option<VethPeer>,
    /// `None` if it has no qdisc for classic tc filters.
    pub filters: Option<Filters>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VethPeer {
    pub namespace: i32,
    pub index: u32,
}

/// The classic tc filters of an interface.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Filters {
    /// These two are an agent's: this one's, or those that a killed one has left.
    pub has_own_ingress: bool,
    pub has_own_egress: bool,
    pub has_foreign: bool,
}

impl Interface {
    pub fn has_foreign_filter(&self) -> bool {
        self.filters.is_some_and(|filters| filters.has_foreign)
    }
}
