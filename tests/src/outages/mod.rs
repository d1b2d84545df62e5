//! Five outages, each run without Reflex and with it.
//!
//! Each makes assertions for the tests, and returns figures for the benchmark.

pub mod control_plane;
pub mod dead_backend;
pub mod forwarding_loop;
pub mod no_api_server;
pub mod overload;
pub mod report;
