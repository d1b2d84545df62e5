//! Which replies the kernel holds, and the form in which it holds them.
//!
//! A missing record costs only a trip to the agent, so whatever may be wrong is removed.

mod capacity;
mod denial_index;
mod encoding;
mod ledger;
mod maps;
mod table;

pub use self::{
    capacity::{Capacity, MapUsage, PRESENT_MAP},
    denial_index::IndexFull,
    encoding::{ASKED_WORD, FRONT_WORDS, KernelRecord, SizeClass},
    maps::RecordMaps,
    table::RecordTable,
};
