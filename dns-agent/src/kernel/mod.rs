//! The agent's side of the datapath: loading it, filling its maps and attaching it.

mod controls;
mod counters;
pub mod hooks;
mod inject;
mod load;
mod plain;
pub mod preflight;
mod record;
mod sentinel;
mod table;

pub use controls::{Controls, monotonic_ns};
pub use counters::Counters;
pub use inject::Injector;
pub use load::{Datapath, Error, Programs};
pub use sentinel::Sentinel;
pub use table::Table;
