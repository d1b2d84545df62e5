//! The node's network, as netlink has described it.

use std::{collections::HashSet, net::IpAddr, path::Path, sync::Arc};

use dns_common::maps::{NO_LINK_HEADER, ON_NODE};

#[derive(Clone, Debug, Default)]
pub struct NodeNetwork {
    pub interfaces: Vec<Interface>,
    /// The indices of the interfaces that have a default route.
    pub uplinks: HashSet<u32>,
    /// The node's own addresses, each with the index of its interface.
    pub addresses: Vec<(IpAddr, u32)>,
    /// Those of them at which a socket gets queries, and no proxy takes them first. Only
    /// `cache_candidates` are looked at.
    pub answered_locally: Vec<IpAddr>,
    /// Whether a socket that connects to the DNS Service is given a backend in its place.
    pub balances_in_socket: bool,
    /// The same, for the node's own sockets.
    pub balances_on_node: bool,
    /// The indices of the interfaces by which the node reaches cluster DNS.
    pub dns_exits: HashSet<u32>,
    pub sandboxes: Vec<Sandbox>,
}

/// Where NodeLocal DNSCache puts its addresses.
const NODE_CACHE_INTERFACE: &str = "nodelocaldns";

impl NodeNetwork {
    /// The node's addresses at which a node cache may be: a `served` one, or one of its own.
    pub fn cache_candidates(&self, served: &[IpAddr]) -> Vec<IpAddr> {
        let device = self.interfaces.iter().find(|it| it.name == NODE_CACHE_INTERFACE);
        let is_candidate = |&&(address, index): &&(IpAddr, u32)| {
            served.contains(&address)
                || device.is_some_and(|it| it.index == index)
                || matches!(address, IpAddr::V4(it) if it.is_link_local())
        };
        self.addresses.iter().filter(is_candidate).map(|&(address, _)| address).collect()
    }
}

/// A network namespace, by its name. A descriptor would keep it alive after its pod.
#[derive(Clone, Debug, PartialEq)]
pub struct NamedNamespace {
    pub path: Arc<Path>,
    pub inode: u64,
}

/// A named network namespace that the agent can enter. As a rule it is a pod's.
#[derive(Clone, Debug, PartialEq)]
pub struct Sandbox {
    /// The link of a hook inside it. No other sandbox ever has the same.
    pub link: u32,
    pub namespace: NamedNamespace,
    /// The number by which the node's interfaces refer to it, if any does.
    pub id_on_node: Option<i32>,
    pub interfaces: Vec<Interface>,
    pub addresses: Vec<(IpAddr, u32)>,
    /// The index of the interface by which it reaches cluster DNS.
    pub exit: Option<u32>,
    /// The UIDs in the cgroups of the processes in it.
    pub owners: Vec<String>,
}

impl Sandbox {
    pub fn interface(&self, index: u32) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.index == index)
    }

    pub fn addresses_on(&self, index: u32) -> impl Iterator<Item = IpAddr> {
        let on_it = self.addresses.iter().filter(move |(_, own)| *own == index);
        on_it.map(|&(address, _)| address).filter(|address| match address {
            IpAddr::V4(address) => !address.is_link_local(),
            IpAddr::V6(address) => !address.is_unicast_link_local(),
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub is_ethernet: bool,
    /// Its packets have no link header, as on a tunnel.
    pub is_bare: bool,
    pub has_xdp: bool,
    /// `None` for a virtual device, such as a veth, a bridge or a bond.
    pub driver: Option<String>,
    /// For a VLAN, the index of the interface that carries it.
    pub vlan_parent: Option<u32>,
    /// For a veth that leads into another namespace, its other end.
    pub peer: Option<VethPeer>,
    /// For netkit, ipvlan and macvlan, the index of its peer or parent in another namespace.
    pub outer_index: Option<u32>,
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
    /// The same, for the node's own queries.
    pub has_node_ingress: bool,
    pub has_node_egress: bool,
    pub has_foreign: bool,
}

impl Interface {
    /// What the datapath knows the hook for the node's own queries by.
    pub fn node_link(&self) -> u32 {
        ON_NODE | self.index | if self.is_bare { NO_LINK_HEADER } else { 0 }
    }

    pub fn has_foreign_filter(&self) -> bool {
        self.filters.is_some_and(|filters| filters.has_foreign)
    }
}
