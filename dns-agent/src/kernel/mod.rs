//! The agent's side of the datapath: loading it, filling its maps and attaching it.

mod capacity;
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
mod traces;

pub use capacity::{Capacity, Fill};
pub use controls::{Controls, monotonic_ns};
pub use counters::Counters;
pub use inject::Injector;
pub use load::{Datapath, Error, Programs};
pub use sentinel::Sentinel;
pub use table::{Shelves, Table};
pub use traces::Sighting;
