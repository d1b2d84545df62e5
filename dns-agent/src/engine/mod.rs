//! The thread that answers queries. It owns the resolver, the kernel's records, the pods' permits
//! and the lease.

mod checker;
mod command;
mod event_loop;
mod intake;
mod log;
mod observing;
mod probes;
mod reach;
mod relays;
mod responder;
mod stream_server;
mod trial;

pub use self::{
    command::{Command, EngineView},
    event_loop::{Engine, EngineMaps},
};
