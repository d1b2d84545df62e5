//! Reflex's logic: what to answer, where to forward, what to hook and what the kernel holds.
//!
//! Nothing here does I/O or reads a clock. The time and a random seed come in as arguments, so the
//! tests need no root and never sleep.
//!
//! This crate is a part of the `dns-agent` program. It is not an interface, and any release may
//! change it.
#![forbid(unsafe_code)]

pub mod corefile;
pub mod desired;
pub mod dns_service;
pub mod event;
pub mod forwarder;
pub mod hooks;
pub mod ip_set;
pub mod model;
pub mod permits;
pub mod policy;
pub mod promptness;
pub mod records;
pub mod resolv_conf;
pub mod resolver;
pub mod routes;
pub mod rules;
pub mod search_list;
pub mod streams;
pub mod traces;
pub mod trial;
pub mod upstream;
pub mod wire;
pub mod zone;
