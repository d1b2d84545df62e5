//! Sets of IP addresses, of both families.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use iprange::IpRange;

/// Addresses that no other host can have as its own, such as loopback and multicast.
const MARTIANS: [&str; 7] =
    ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3", "::/8", "fe80::/10", "ff00::/8"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct IpSet(IpRange<Ipv4Net>, IpRange<Ipv6Net>);

impl IpSet {
    pub fn of(networks: &[IpNet]) -> Self {
        let mut set = Self::default();
        for network in networks {
            match network.trunc() {
                IpNet::V4(network) => _ = set.0.add(network),
                IpNet::V6(network) => _ = set.1.add(network),
            }
        }
        set
    }

    pub fn all() -> Self {
        Self::of(&[Ipv4Net::default().into(), Ipv6Net::default().into()])
    }

    pub fn martians() -> Self {
        Self::of(&Vec::from_iter(MARTIANS.iter().filter_map(|text| text.parse().ok())))
    }

    pub fn union(&self, other: &Self) -> Self {
        Self(self.0.merge(&other.0), self.1.merge(&other.1))
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.without(&self.without(other))
    }

    pub fn without(&self, other: &Self) -> Self {
        Self(self.0.exclude(&other.0), self.1.exclude(&other.1))
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.networks().any(|network| network.contains(&address))
    }

    pub fn networks(&self) -> impl Iterator<Item = IpNet> {
        self.0.iter().map(IpNet::from).chain(self.1.iter().map(IpNet::from))
    }
}
