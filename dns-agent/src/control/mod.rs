//! The control socket, by which commands such as `status` talk to the running agent.
//!
//! A client sends one line of JSON. The agent sends lines that are each a `Result`, and closes.

mod flush;
mod messages;
mod query;
pub mod socket;
mod trial;

pub use self::{flush::*, messages::*, query::*, trial::*};
