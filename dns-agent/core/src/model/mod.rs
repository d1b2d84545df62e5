//! The cluster's objects as Reflex keeps them, and the store that holds them.

pub mod network_policy;
mod objects;
mod selector;
mod store;
mod watch_kind;

pub use self::{
    objects::{
        ConfigData, ConfigMap, Endpoint, Key, Namespace, Object, Omission, Pod, Policy, Port,
        Service, ServiceKind, Slice, StandIn,
    },
    selector::{LabelSelector, Labels},
    store::{Change, Store, StoreEvent},
    watch_kind::{ForeignPolicy, WatchKind},
};
