//! The thread that answers queries. It owns the resolver, the kernel's records and the lease.

mod command;
mod event_loop;
mod log;
mod responder;

pub use self::{
    command::{Command, EngineView},
    event_loop::Engine,
};
