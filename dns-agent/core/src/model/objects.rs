//! API objects, cut down to what Reflex reads.
//!
//! The snapshot stores these types. A new field needs a default that is safe for old snapshots.
//! They are `Eq`, so that two `Arc`s of the same object are compared by address alone.

use std::{collections::BTreeMap, fmt, net::IpAddr, ops::Not, sync::Arc};

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::{
    dns_server::DnsServer,
    foreign::Scope,
    labels::Labels,
    network_policy::PolicySpec,
    pod_dns::{DnsPolicy, PodDnsConfig},
    watch_kind::WatchKind,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub namespace: CompactString,
    pub name: CompactString,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Object {
    Namespace(Arc<Namespace>),
    Service(Arc<Service>),
    Slice(Arc<Slice>),
    Pod(Arc<Pod>),
    Policy(Arc<Policy>),
    ConfigMap(Arc<ConfigMap>),
    Node(Arc<Node>),
    Foreign(Arc<ForeignOutline>),
    DomainSet(Arc<DomainSet>),
    /// An object that has no bearing on DNS as it is now. The store takes it for deleted.
    Irrelevant(Arc<Key>),
    /// An object of which only the name is read. A cluster-wide one has an empty namespace.
    Other(Arc<Key>),
    StandIn(Arc<StandIn>),
}

impl Object {
    pub fn key(&self) -> &Key {
        match self {
            Self::Namespace(namespace) => &namespace.key,
            Self::Policy(policy) => &policy.key,
            Self::ConfigMap(map) => &map.key,
            Self::Node(node) => &node.key,
            Self::Foreign(outline) => &outline.key,
            Self::DomainSet(set) => &set.key,
            Self::Irrelevant(key) | Self::Other(key) => key,
            Self::Service(service) => &service.key,
            Self::Slice(slice) => &slice.key,
            Self::Pod(pod) => &pod.key,
            Self::StandIn(stand_in) => &stand_in.key,
        }
    }
}

/// Takes the place of an object that exists but is not stored. Whatever that object could affect is
/// left to the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StandIn {
    pub kind: WatchKind,
    /// Without a name, it stands for any number of objects in the namespace. Without a namespace
    /// either, for any number anywhere.
    pub key: Key,
    pub cause: Omission,
    /// The Service of a slice. Without it, the slice may belong to any in its namespace.
    pub service: Option<String>,
    /// A policy without its rules. Without it, the policy may isolate any pod in its namespace.
    pub policy: Option<Box<PolicySpec>>,
}

impl StandIn {
    pub fn new(kind: WatchKind, key: Key, cause: Omission) -> Self {
        Self { kind, key, cause, service: None, policy: None }
    }

    pub fn is_for_many(&self) -> bool {
        self.key.name.is_empty()
    }
}

impl fmt::Display for StandIn {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let resource = self.kind.resource();
        let Key { namespace, name } = &self.key;
        match (namespace.escape_debug().to_string().as_str(), name.escape_debug()) {
            ("", _) if self.is_for_many() => write!(formatter, "some {resource}"),
            (namespace, _) if self.is_for_many() => {
                write!(formatter, "some {resource} in {namespace}")
            }
            ("", name) => write!(formatter, "{name} ({resource})"),
            (namespace, name) => write!(formatter, "{namespace}/{name} ({resource})"),
        }?;
        formatter.write_str(match self.cause {
            Omission::TooLarge => ": too large to store",
            Omission::Unreadable => ": cannot be parsed",
            Omission::NoRoom => ": no room in the agent's memory",
        })
    }
}

/// Why an object is not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Omission {
    TooLarge,
    Unreadable,
    /// The objects of its kind took too much memory, and those of its namespace took the most.
    NoRoom,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub key: Key,
    pub kind: ServiceKind,
    pub ports: Vec<Port>,
    /// External and load balancer addresses that are open to every source.
    pub external_addresses: Vec<IpAddr>,
    /// `internalTrafficPolicy: Local`.
    pub is_node_local: bool,
    /// In the form of a request's `labelSelector`.
    #[serde(default)]
    pub selector: Option<Box<str>>,
}

impl Service {
    pub fn cluster_ips(&self) -> &[IpAddr] {
        match &self.kind {
            ServiceKind::ClusterIp(addresses) => addresses,
            _ => &[],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ServiceKind {
    /// Empty in a manifest that leaves the address to the API server.
    ClusterIp(Vec<IpAddr>),
    Headless {
        has_selector: bool,
    },
    ExternalName(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub name: CompactString,
    /// In lower case.
    pub protocol: CompactString,
    pub number: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub key: Key,
    pub service: String,
    /// The slice lists names, not addresses.
    pub is_fqdn: bool,
    pub ports: Vec<Port>,
    /// Only those that are ready.
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: IpAddr,
    pub hostname: Option<Box<str>>,
    pub node: Option<Box<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hints: Option<Box<Hints>>,
}

/// The nodes and the zones from which kube-proxy should use an endpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hints {
    pub nodes: Vec<String>,
    pub zones: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub key: Key,
    /// The label `topology.kubernetes.io/zone`.
    pub zone: Option<String>,
    /// The label `reflex.dns/mode`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    pub key: Key,
    pub uid: String,
    /// Empty for a pod on the host's network, and for one that has finished.
    pub addresses: Vec<IpAddr>,
    pub has_opted_out: bool,
    #[serde(default)]
    pub labels: Labels,
    #[serde(default)]
    pub udp_ports: Vec<Port>,
    /// Set only for a pod of the DNS Service that has not finished.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_server: Option<Box<DnsServer>>,
    /// Some container may change the pod's routes and filters, or forge its packets. That is assumed
    /// of a pod from a snapshot that does not say.
    #[serde(default = "assumed", skip_serializing_if = "bool::clone")]
    pub controls_network: bool,
    /// It may run in a sandbox with a network stack of its own, such as Kata's or gVisor's.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_runtime_class: bool,
    /// It has a network of its own and has not finished, but the kubelet has reported no address.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub awaits_address: bool,
    /// For a mirror pod, the UID that the kubelet uses, and so the one in the name of its cgroup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub static_uid: Option<String>,
    /// `None` if it is unknown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account: Option<Box<str>>,
    /// `None` for a pod from a snapshot that does not say. The next three are then unknown too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_policy: Option<DnsPolicy>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_config: Option<Box<PodDnsConfig>>,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_on_host_network: bool,
    /// Its phase is Succeeded or Failed.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_finished: bool,
    /// The annotation `reflex.dns/search-shortcut`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub search_shortcut: Option<bool>,
    /// No container mounts a `resolv.conf` of its own, or overrides it with a variable.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_plain_resolver: bool,
}

fn assumed() -> bool {
    true
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Namespace {
    #[serde(flatten)]
    pub key: Key,
    #[serde(default)]
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub key: Key,
    pub spec: PolicySpec,
}

/// A policy that Reflex does not evaluate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForeignOutline {
    pub key: Key,
    /// Of its spec, so that an edit shows although the rules are not kept.
    pub checksum: u32,
    pub scopes: Vec<Scope>,
}

/// A Calico network set that lists domains.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DomainSet {
    pub key: Key,
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfigMap {
    pub key: Key,
    pub data: ConfigData,
}

pub type ConfigData = BTreeMap<String, String>;
