//! The maps that say whose queries are taken on which interface.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::{Arc, Mutex, PoisonError},
};

use aya::maps::{
    MapData,
    lpm_trie::{Key, LpmTrie},
};
use dns_common::{
    limits::SERVED_ADDRESSES,
    maps::{Address, Link, ON_NODE, POD_CHECKED, POD_UNCHECKED, PodKey},
};
use ipnet::IpNet;
use reflex_core::ip_set::IpSet;

use crate::{
    error::Error,
    plain::{Array, HashMap, Plain},
    programs::Programs,
};

/// The values of `reflex_allowed`. The longest matching prefix decides.
const DENIED: u8 = 0;
const ALLOWED: u8 = 1;

pub struct Permissions {
    pods: HashMap<PodKey, u8>,
    pub(crate) revocations: Revocations,
    links: HashMap<u32, Link>,
    /// Each with whether it is checked.
    node_addresses: BTreeSet<(IpAddr, bool)>,
    served: BTreeMap<IpAddr, u8>,
    served_map: HashMap<Address, u8>,
    sources: BTreeMap<IpNet, u8>,
    sources_map: LpmTrie<MapData, [u8; 16], u8>,
}

/// The datapath caches the last client that it admitted, until this count changes.
#[derive(Clone)]
pub(crate) struct Revocations(Arc<Mutex<(u64, Array<u64>)>>);

impl Revocations {
    /// Writing to an array cannot fail.
    pub fn note(&self) {
        let (count, map) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *count += 1;
        let _ = map.set(0, Plain(*count), 0);
    }
}

pub(crate) fn pod_key(ifindex: u32, address: IpAddr) -> Plain<PodKey> {
    Plain(PodKey { address: address.into(), ifindex: ifindex.into() })
}

impl Permissions {
    pub(crate) fn new(programs: &mut Programs) -> Result<Self, Error> {
        Ok(Self {
            pods: programs.map("reflex_pods")?,
            revocations: Revocations(Arc::new(Mutex::new((0, programs.map("reflex_revoked")?)))),
            links: programs.map("reflex_links")?,
            node_addresses: BTreeSet::new(),
            served: BTreeMap::new(),
            served_map: programs.map("reflex_served")?,
            sources: BTreeMap::new(),
            sources_map: programs.map("reflex_allowed")?,
        })
    }

    /// Each list of addresses comes with its `SERVED_*` bit. Where room is short, the first win.
    pub fn set_served(&mut self, lists: &[(&[IpAddr], u8)]) -> Result<(), Error> {
        let mut wanted = BTreeMap::new();
        for &(addresses, bit) in lists {
            for &address in addresses {
                if wanted.len() < SERVED_ADDRESSES || wanted.contains_key(&address) {
                    *wanted.entry(address).or_insert(0) |= bit;
                }
            }
        }
        let gone = self.served.extract_if(.., |address, kind| wanted.get(address) != Some(kind));
        for (gone, _) in Vec::from_iter(gone) {
            self.served_map.remove(&Plain(gone.into()))?;
            self.revocations.note();
        }
        for (address, kind) in wanted {
            if !self.served.contains_key(&address) {
                self.served_map.insert(Plain(address.into()), Plain(kind), 0)?;
                self.served.insert(address, kind);
            }
        }
        Ok(())
    }

    /// Lets the NIC hook serve `hosts`, except for martians and for the node's `own` addresses.
    pub fn set_allowed_hosts(&mut self, hosts: &IpSet, own: &[IpAddr]) -> Result<(), Error> {
        let key = |network: IpNet| {
            let bits =
                u32::from(network.prefix_len()) + if network.addr().is_ipv4() { 96 } else { 0 };
            Key::new(bits, bytemuck::cast(Address::from(network.network())))
        };
        let mut wanted = BTreeMap::from_iter(
            hosts.without(&IpSet::martians()).networks().map(|network| (network, ALLOWED)),
        );
        wanted.extend(own.iter().map(|&address| (address.into(), DENIED)));
        for (gone, _) in
            self.sources.extract_if(.., |network, value| wanted.get(network) != Some(value))
        {
            self.sources_map.remove(&key(gone))?;
        }
        // Denials are written first, so that a full map serves too few hosts and never too many.
        for value in [DENIED, ALLOWED] {
            for (&network, _) in wanted.iter().filter(|(_, own)| **own == value) {
                if !self.sources.contains_key(&network) {
                    self.sources_map.insert(&key(network), value, 0)?;
                    self.sources.insert(network, value);
                }
            }
        }
        Ok(())
    }

    /// The sources that the node's hooks take.
    pub fn set_node_addresses(
        &mut self,
        addresses: &BTreeSet<IpAddr>,
        is_checked: bool,
    ) -> Result<(), Error> {
        let wanted = BTreeSet::from_iter(addresses.iter().map(|&address| (address, is_checked)));
        for (gone, _) in
            Vec::from_iter(self.node_addresses.extract_if(.., |it| !wanted.contains(it)))
        {
            self.disallow(ON_NODE, gone);
        }
        for (address, _) in &wanted - &self.node_addresses {
            self.allow(ON_NODE, address, is_checked)?;
            self.node_addresses.insert((address, is_checked));
        }
        Ok(())
    }

    pub fn set_link(&mut self, ifindex: u32, mtu: u32, may_steer: bool) -> Result<(), Error> {
        Ok(self.links.insert(
            Plain(ifindex),
            Plain(Link { punt_due_ns: 0, mtu, may_steer: may_steer.into() }),
            0,
        )?)
    }

    /// With `is_checked`, the address is served only as far as `PermitMap` says.
    pub fn allow(&mut self, link: u32, address: IpAddr, is_checked: bool) -> Result<(), Error> {
        let value = if is_checked { POD_CHECKED } else { POD_UNCHECKED };
        self.pods.insert(pod_key(link, address), Plain(value), 0)?;
        self.revocations.note();
        Ok(())
    }

    /// Removal fails only for a key that is not there.
    pub fn disallow(&mut self, ifindex: u32, address: IpAddr) {
        let _ = self.pods.remove(&pod_key(ifindex, address));
        self.revocations.note();
    }

    pub fn remove_link(&mut self, ifindex: u32) {
        let _ = self.links.remove(&Plain(ifindex));
    }
}
