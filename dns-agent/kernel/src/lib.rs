//! The agent's side of the datapath: loads it, writes its maps, and attaches it to interfaces.
//!
//! This crate is a part of the `dns-agent` program. It is not an interface, and any release may
//! change it.

mod clock;
mod conntrack;
mod controls;
mod counters;
mod error;
mod exchanges;
mod flows;
pub mod hooks;
mod inject;
mod lease;
mod load;
mod miss_zones;
pub mod namespace;
mod permissions;
mod permits;
mod plain;
pub mod preflight;
mod programs;
mod record_maps;
mod resolver_files;
mod rings;
mod search_map;
mod sentinel;
mod state;
mod streams;
mod syscall;
mod traces;

pub use self::{
    clock::monotonic_ns,
    conntrack::Conntrack,
    controls::{Controls, SteeringResult},
    counters::Counters,
    error::Error,
    exchanges::{Exchanges, SeenExchange, WatchedExchange},
    flows::Flows,
    inject::{Injector, Senders},
    lease::Lease,
    load::{Datapath, Loader},
    permissions::Permissions,
    permits::PermitMap,
    programs::Programs,
    record_maps::{BpfRecordMaps, RecordReader},
    resolver_files::ResolverFiles,
    rings::{AsyncRing, DatapathLog, Punt, Punted, ReadyRing, Ring, relay_log},
    search_map::{SearchLists, SearchMap},
    sentinel::Sentinel,
    streams::StreamMap,
    traces::{TraceClock, read_trace},
};
