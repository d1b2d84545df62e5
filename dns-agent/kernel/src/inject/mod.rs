//! Sends the agent's replies and handed-back queries as frames, past the network stack.

mod injector;
mod inside;
mod node;
mod socket;

pub use self::{injector::Injector, inside::Senders};
