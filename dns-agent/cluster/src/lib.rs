//! Reads the cluster's objects into a `Store`: from an API server, from manifests, or from the
//! snapshot that the last agent left.
//!
//! This crate is a part of the `dns-agent` program. It is not an interface, and any release may
//! change it.
#![forbid(unsafe_code)]

pub mod api;
mod client;
mod credentials;
mod document;
mod evidence;
pub mod files;
mod health;
mod informer;
mod manifest_file;
pub mod manifests;
mod omissions;
mod outage;
mod outline;
mod proxy;
pub mod raw;
mod requests;
mod saver;
mod servers;
pub mod snapshot;
mod source;
mod spelling;
mod splitter;
mod target;
mod throttle;
mod update;
mod watch;

pub use self::{
    informer::{Delta, Informer},
    source::{ObjectSource, OpenError, SourceSettings},
};
