//! What the serving of a pod rests on.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use dns_common::maps::{
    ON_NODE, PERMIT_ASSUMED, PERMIT_DENIED, PERMIT_GRANTED, PERMIT_IDLE, PERMIT_PENDING,
};

use crate::hooks::NoCheck;

/// One of a pod's addresses at its hook. Each has a permit of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PodAddress {
    pub link: u32,
    pub address: IpAddr,
}

impl PodAddress {
    /// The node has one permit for each family, whichever of its addresses and hooks a query has.
    pub const NODE: [Self; 2] = [
        Self { link: ON_NODE, address: IpAddr::V4(Ipv4Addr::UNSPECIFIED) },
        Self { link: ON_NODE, address: IpAddr::V6(Ipv6Addr::UNSPECIFIED) },
    ];

    /// Whose permit a packet from `address` at this hook needs.
    pub fn of(link: u32, address: IpAddr) -> Self {
        let own = Self { link, address };
        if own.is_node() { Self::NODE[usize::from(address.is_ipv6())] } else { own }
    }

    pub fn is_node(self) -> bool {
        self.link & ON_NODE != 0
    }
}

/// In order from the best served to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Basis {
    Permit,
    /// It has no check that still holds, so its next query waits for one.
    Idle,
    /// No check is to be had.
    Fallback(NoCheck),
    /// Policy has changed since its last check.
    Pending,
    Denied,
}

impl Basis {
    /// The `PERMIT_*` state for the datapath.
    pub fn state(self, has_foreign_policy: bool) -> u8 {
        match self {
            Self::Permit => PERMIT_GRANTED,
            Self::Idle => PERMIT_IDLE,
            Self::Fallback(_) if !has_foreign_policy => PERMIT_ASSUMED,
            Self::Pending => PERMIT_PENDING,
            Self::Fallback(_) | Self::Denied => PERMIT_DENIED,
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Permit => "permit",
            Self::Idle => "idle",
            Self::Fallback(NoCheck::Assumed) => "assumed",
            Self::Fallback(_) => "fallback",
            Self::Pending => "pending",
            Self::Denied => "denied",
        }
    }

    pub fn meaning(self) -> String {
        let why = match self {
            Self::Permit => return "cluster DNS has answered a check from inside it".into(),
            Self::Idle => return "it has not asked lately, so its next query is checked".into(),
            Self::Pending => return "a policy or label has changed since its last check".into(),
            Self::Denied => return "cluster DNS answers others, but not its checks".into(),
            Self::Fallback(NoCheck::Assumed) => return "--assume-dns-allowed skips checks".into(),
            Self::Fallback(NoCheck::NoTarget) => "there is no DNS Service that it could ask",
            Self::Fallback(NoCheck::NoNamespace) => "its network namespace cannot be entered",
            Self::Fallback(NoCheck::ControlsNetwork) => "it has NET_ADMIN",
            Self::Fallback(NoCheck::IsBackend) => "it is a backend of cluster DNS",
            Self::Fallback(NoCheck::OwnStack) => "it has a network stack of its own",
            Self::Fallback(NoCheck::Captured) => "a proxy inside it takes DNS",
            Self::Fallback(NoCheck::Outage) => "cluster DNS answers nobody on this node",
        };
        format!("the policy objects decide, with no check: {why}")
    }
}
