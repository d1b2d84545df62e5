//! Estimates the memory that an object takes, with all that the agent builds from it but its records.

use std::net::IpAddr;

use compact_str::CompactString;

use super::{
    dns_server::{DnsServer, Mount},
    foreign::Scope,
    labels::Labels,
    network_policy::{IpBlock, NumberOrName, PolicyPeer, PolicyPort, PolicyRule, PolicySpec},
    objects::{Endpoint, Hints, Key, Object, Port, ServiceKind},
    pod_dns::PodDnsConfig,
    predicate::{Field, Predicate, Test},
    selector::{LabelSelector, Requirement},
};

/// An object's entries in the store's two indexes, and the header of its `Arc`.
const IN_STORE: usize = 128;
/// The entries of a Service, a slice or a namespace in the zone and in the denial index, besides a
/// copy of its key.
const IN_ZONE: usize = 192;
/// The zone's entries for one cluster IP or endpoint.
const PER_ADDRESS: usize = 64;
/// A pod's entries in the desired state and the hooks, besides three copies of its key.
const IN_HOOKS: usize = 640;

impl Object {
    pub fn bytes(&self) -> usize {
        let key = self.key().heap();
        let in_zone = IN_ZONE + key;
        let rest = match self {
            Self::Namespace(own) => size_of_val(&**own) + own.labels.heap() + in_zone,
            Self::Service(own) => {
                let kind = match &own.kind {
                    ServiceKind::ClusterIp(addresses) => {
                        addresses.heap() + addresses.len() * PER_ADDRESS
                    }
                    ServiceKind::Headless { .. } => 0,
                    ServiceKind::ExternalName(target) => target.heap(),
                };
                let lists = own.ports.heap() + own.external_addresses.heap();
                size_of_val(&**own) + kind + lists + own.selector.heap() + in_zone
            }
            Self::Slice(own) => {
                let endpoints = own.endpoints.heap() + own.endpoints.len() * PER_ADDRESS;
                size_of_val(&**own) + own.service.heap() + own.ports.heap() + endpoints + in_zone
            }
            Self::Pod(own) => {
                let lists = own.addresses.heap() + own.labels.heap() + own.udp_ports.heap();
                let lists = lists
                    + own.dns_server.heap()
                    + own.dns_config.heap()
                    + own.static_uid.heap()
                    + own.service_account.heap();
                size_of_val(&**own) + own.uid.heap() + lists + IN_HOOKS + 3 * key
            }
            Self::Policy(own) => size_of_val(&**own) + own.spec.heap(),
            Self::ConfigMap(own) => {
                let entry = |(name, text): (&String, &String)| 96 + name.heap() + text.heap();
                size_of_val(&**own) + own.data.iter().map(entry).sum::<usize>()
            }
            Self::Node(own) => size_of_val(&**own) + own.zone.heap() + own.mode.heap(),
            Self::Foreign(own) => size_of_val(&**own) + own.scopes.heap(),
            Self::DomainSet(own) => size_of_val(&**own) + own.labels.heap(),
            Self::Irrelevant(own) | Self::Other(own) => size_of_val(&**own),
            Self::StandIn(own) => {
                let policy = own.policy.heap();
                let in_zone = if own.kind.is_zone_input() { in_zone } else { 0 };
                size_of_val(&**own) + own.service.heap() + policy + in_zone
            }
        };
        IN_STORE + key + rest
    }
}

/// What the allocator takes for a block of this size.
fn block(bytes: usize) -> usize {
    if bytes == 0 { 0 } else { (bytes + 8).next_multiple_of(16).max(32) }
}

pub(super) trait Heap {
    /// The memory that a value owns, beyond its own size.
    fn heap(&self) -> usize;
}

impl Heap for String {
    fn heap(&self) -> usize {
        block(self.capacity())
    }
}

impl Heap for CompactString {
    fn heap(&self) -> usize {
        if self.is_heap_allocated() { block(self.capacity()) } else { 0 }
    }
}

impl Heap for Box<str> {
    fn heap(&self) -> usize {
        block(self.len())
    }
}

impl Heap for IpAddr {
    fn heap(&self) -> usize {
        0
    }
}

impl<T: Heap> Heap for Option<T> {
    fn heap(&self) -> usize {
        self.as_ref().map_or(0, T::heap)
    }
}

impl<T: Heap> Heap for Vec<T> {
    fn heap(&self) -> usize {
        block(self.capacity() * size_of::<T>()) + self.iter().map(T::heap).sum::<usize>()
    }
}

impl<T: Heap> Heap for Box<T> {
    fn heap(&self) -> usize {
        block(size_of::<T>()) + T::heap(self)
    }
}

impl Heap for (String, String) {
    fn heap(&self) -> usize {
        self.0.heap() + self.1.heap()
    }
}

impl Heap for DnsServer {
    fn heap(&self) -> usize {
        if let Self::CoreDns(files) = self {
            files.corefile.heap() + files.mounts.heap()
        } else {
            0
        }
    }
}

impl Heap for Labels {
    fn heap(&self) -> usize {
        let texts = self.0.iter().map(|(key, value)| key.heap() + value.heap());
        block(size_of_val(&*self.0)) + texts.sum::<usize>()
    }
}

impl Heap for NumberOrName {
    fn heap(&self) -> usize {
        if let Self::Name(name) = self { name.heap() } else { 0 }
    }
}

impl Heap for Predicate {
    fn heap(&self) -> usize {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.heap(),
            Self::Not(inner) => inner.heap(),
            Self::Has(Field::Label(key) | Field::NamespaceLabel(key), test) => {
                key.heap() + test.heap()
            }
            Self::Has(_, test) => test.heap(),
            Self::Unknown => 0,
        }
    }
}

impl Heap for Test {
    fn heap(&self) -> usize {
        match self {
            Self::Exists => 0,
            Self::In(values) => values.heap(),
            Self::Contains(part) | Self::StartsWith(part) | Self::EndsWith(part) => part.heap(),
        }
    }
}

macro_rules! sum_of_fields {
    ($($type:ty: $($field:ident)*;)*) => {
        $(impl Heap for $type {
            fn heap(&self) -> usize {
                0 $(+ self.$field.heap())*
            }
        })*
    };
}

sum_of_fields! {
    Key: namespace name;
    Port: name protocol;
    Endpoint: hostname node hints;
    Hints: nodes zones;
    PodDnsConfig: nameservers searches options;
    Mount: path sub_path config_map items;
    LabelSelector: match_expressions match_labels;
    Requirement: key operator values;
    PolicySpec: egress ingress pod_selector policy_types;
    PolicyRule: from ports to;
    PolicyPeer: ip_block namespace_selector pod_selector;
    Scope: pods network_sets;
    IpBlock: cidr except;
    PolicyPort: port protocol;
}
