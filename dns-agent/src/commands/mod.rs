//! The commands other than `run`. Each prints text for people, or JSON.

pub mod doctor;
pub mod dump;
pub mod explain;
mod output;
mod session;
pub mod status;
pub mod top;
pub mod trace;

pub use self::session::{Error, Session, print_text};
