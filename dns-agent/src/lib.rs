//! Reflex's agent: its configuration, threads, sockets, metrics and commands.
//!
//! This library is the inside of the `dns-agent` program, made public for its tests. It is not an
//! interface, and any release may change it.
#![doc(hidden)]
#![deny(unsafe_code)]

pub mod agent;
pub mod cli;
pub mod commands;
pub mod config;
pub mod control;
mod controller;
mod engine;
mod heap;
pub mod inert;
mod inspect;
mod lock;
pub mod logging;
mod observe;
pub mod query_log;
mod search_lists;
mod sockets;
mod threads;
mod upstreams;
