//! The maps that say whose queries are taken on which interface.

use std::net::IpAddr;

use dns_common::maps::{Link, PodKey};

use crate::kernel::{
    Error, Programs,
    plain::{HashMap, Plain},
};

pub struct Permissions {
    pods: HashMap<PodKey, u8>,
    links: HashMap<u32, Link>,
}

fn pod_key(ifindex: u32, address: IpAddr) -> Plain<PodKey> {
    Plain(PodKey { address: address.into(), ifindex: ifindex.into() })
}

impl Permissions {
    pub(in crate::kernel) fn new(programs: &mut Programs) -> Result<Self, Error> {
        Ok(Self { pods: programs.map("reflex_pods")?, links: programs.map("reflex_links")? })
    }

    pub fn describe(&mut self, ifindex: u32, mtu: u32, may_steer: bool) -> Result<(), Error> {
        Ok(self.links.insert(
            Plain(ifindex),
            Plain(Link { punt_due_ns: 0, mtu, may_steer: may_steer.into() }),
            0,
        )?)
    }

    pub fn allow(&mut self, ifindex: u32, address: IpAddr) -> Result<(), Error> {
        Ok(self.pods.insert(pod_key(ifindex, address), Plain(1), 0)?)
    }

    /// Removal fails only for a key that is not there.
    pub fn disallow(&mut self, ifindex: u32, address: IpAddr) {
        let _ = self.pods.remove(&pod_key(ifindex, address));
    }

    pub fn forget(&mut self, ifindex: u32) {
        let _ = self.links.remove(&Plain(ifindex));
    }
}
