//! Reflex's agent: fills the datapath's maps from the cluster, and resolves what they lack.
//!
//! The library is the inside of the `dns-agent` program, opened for its tests. It is not an interface.
#![doc(hidden)]

pub mod cli;
pub mod cluster;
pub mod control;
mod doctor;
mod files;
pub mod kernel;
mod observe;
pub mod resolver;
pub mod server;
pub mod sources;
pub mod wire;

/// An error and those behind it, on one line.
fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in
        std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string)
    {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
