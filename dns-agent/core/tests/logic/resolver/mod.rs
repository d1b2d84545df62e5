//! The resolver on fake time.

mod as_pod;
mod backends;
mod caching;
mod limits;
mod load;
mod outside_domains;
mod retention;
mod routing;
mod shortcut;
mod shortcut_timing;
mod simulation;
mod transports;
mod upstreams;
