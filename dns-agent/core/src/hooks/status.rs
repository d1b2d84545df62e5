//! What is hooked now.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use dns_common::verdict::Hook;

use super::placement::TrustedClients;
use crate::model::Key;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HookStatus {
    /// The generation of the last goal that has been carried out in full.
    pub generation: u64,
    /// By interface index.
    pub interfaces: HashMap<u32, AttachedHook>,
    pub served: Vec<IpAddr>,
    pub warnings: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttachedHook {
    pub interface: String,
    pub mtu: u32,
    pub hook: Hook,
    pub trusted: TrustedClients,
}

impl HookStatus {
    pub fn pod_on(&self, ifindex: u32) -> Option<&Key> {
        self.interfaces.get(&ifindex)?.trusted.pod()
    }

    pub fn serves(&self, pod: &Key) -> bool {
        self.interfaces.values().any(|attached| attached.trusted.pod() == Some(pod))
    }
}
