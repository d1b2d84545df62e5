//! `dns-agent doctor`: what keeps this node from being served, and what to do about it.
//!
//! It loads the programs and reads the cluster as an agent would, and attaches nothing.

mod access;
mod checks;
mod cluster;
mod loops;
mod node;
mod pods;
mod report;
mod timed;

pub use self::checks::run;
