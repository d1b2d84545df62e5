//! The resolver on fake time.

mod backends;
mod caching;
mod limits;
mod upstreams;
mod world;
