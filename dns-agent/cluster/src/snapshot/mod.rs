//! The last known objects, on disk, for an agent that restarts while the API server is down.
//!
//! The file is pairs of lines of JSON: a header with the format's version and a checksum, and a
//! body. The first body holds every object, and each later one an amendment. No line is ever whole
//! in memory.

mod events;
mod file;
mod pairs;

pub use self::{
    events::Summary,
    file::{Amendment, Error, Snapshot, restore, unix_time},
    pairs::DecodeError,
};
