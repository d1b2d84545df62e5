//! What the cluster says: from an API server or manifests, through a store, into the zone.

pub mod api;
pub mod dns_service;
mod document;
pub mod manifests;
pub mod objects;
mod raw;
pub mod snapshot;
pub mod store;
mod watch;
pub mod zone;
