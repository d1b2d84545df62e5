//! The commands other than `run`. Each prints text for people, or JSON.

pub mod doctor;
pub mod dump;
pub mod explain;
pub mod flush;
mod output;
mod session;
pub mod status;
pub mod top;
pub mod trace;
mod trial;

pub use self::session::{Error, Session, exit_at_end_of_input, print_text};
