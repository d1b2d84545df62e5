//! The cluster's objects as Reflex keeps them, and the store that holds them.

mod collection;
mod dns_server;
mod foreign;
mod labels;
mod limits;
pub mod network_policy;
mod objects;
mod pod_dns;
mod predicate;
mod reduce;
mod selector;
mod size;
mod store;
mod watch_kind;

pub use self::{
    collection::Change,
    dns_server::{DnsFiles, DnsServer, Mount, absolute_path},
    foreign::{Effect, Scope},
    labels::Labels,
    limits::{StoreLimits, USUAL_SERVICES},
    objects::{
        ConfigData, ConfigMap, DomainSet, Endpoint, ForeignOutline, Hints, Key, Namespace, Node,
        Object, Omission, Pod, Policy, Port, Service, ServiceKind, Slice, StandIn,
    },
    pod_dns::{DnsPolicy, PodDnsConfig},
    predicate::{Candidate, Field, Predicate, Test},
    selector::LabelSelector,
    store::{Store, StoreEvent},
    watch_kind::{ForeignPolicy, WatchKind},
};
