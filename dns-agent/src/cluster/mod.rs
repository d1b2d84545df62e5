//! What the cluster says: from an API server or manifests, through a store, into the zone.

pub mod api;
pub mod dns_service;
mod document;
pub mod feed;
pub mod manifests;
pub mod objects;
pub mod policy;
mod raw;
pub mod rules;
pub mod snapshot;
pub mod store;
mod watch;
pub mod zone;
