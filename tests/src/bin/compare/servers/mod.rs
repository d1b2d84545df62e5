//! The Internet, and a queue in front of a backend. Both can be slow, which CoreDNS cannot be told.
//!
//! Each serves UDP and TCP alike. Otherwise a fault would spare a TCP client without Reflex, and hit
//! the agent that forwards its query over UDP.

pub mod internet;
pub mod queue;
mod sockets;
