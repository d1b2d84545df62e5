//! The core's logic, tested without root, servers or a clock.
#![allow(
    clippy::disallowed_methods,
    reason = "tests read fixtures, and need an instant to start from"
)]

mod builders;
mod connections;
mod corefile;
mod desired;
mod frames;
mod hooks;
mod large_services;
mod permits;
mod policies;
mod promptness;
mod query_logs;
mod records;
mod resolv_conf;
mod resolver;
mod routes;
mod rules;
mod search_list;
mod store;
mod streams;
mod traces;
mod verdicts;
