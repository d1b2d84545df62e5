//! What a Pod says about its resolver. The kubelet writes the pod's `resolv.conf` from this.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// The variants are spelt as in the API.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DnsPolicy {
    /// Cluster DNS. A pod on the host's network gets the node's resolver instead.
    #[default]
    ClusterFirst,
    ClusterFirstWithHostNet,
    /// The node's resolver.
    Default,
    /// Only what `dnsConfig` says.
    None,
}

/// A Pod's `dnsConfig`, which the kubelet merges into what the policy gives.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodDnsConfig {
    pub nameservers: Vec<IpAddr>,
    pub searches: Vec<String>,
    /// As `resolv.conf` has them, such as `ndots:2` and `use-vc`. No name is there twice.
    pub options: Vec<String>,
}

impl PodDnsConfig {
    /// These three are the API's own limits.
    const MAX_NAMESERVERS: usize = 3;
    const MAX_SEARCHES: usize = 32;
    const MAX_SEARCH_LEN: usize = 254;
    /// The API has no limit on options. glibc knows fewer than this, and none so long.
    const MAX_OPTIONS: usize = 32;
    const MAX_OPTION_LEN: usize = 64;

    /// Leaves out what is past the limits. Of two options with one name the later holds, as in the
    /// kubelet.
    pub fn new(
        nameservers: impl Iterator<Item = IpAddr>,
        searches: impl Iterator<Item = String>,
        options: impl Iterator<Item = String>,
    ) -> Self {
        fn name(option: &str) -> Option<&str> {
            option.split(':').next()
        }
        let mut kept = Vec::<String>::new();
        for option in options.filter(|option| option.len() <= Self::MAX_OPTION_LEN) {
            kept.retain(|earlier| name(earlier) != name(&option));
            if kept.len() < Self::MAX_OPTIONS {
                kept.push(option);
            }
        }
        let searches = searches.filter(|domain| domain.len() <= Self::MAX_SEARCH_LEN);
        Self {
            nameservers: nameservers.take(Self::MAX_NAMESERVERS).collect(),
            searches: searches.take(Self::MAX_SEARCHES).collect(),
            options: kept,
        }
    }
}
