//! Ends clients' TCP connections in the agent, and frames DNS messages on them (RFC 7766).
//!
//! The hooks punt segments as they punt queries, so TCP needs no socket, route or firewall rule.

mod connection;
mod segment;
mod stack;
mod table;
mod turns;

pub use self::{
    segment::Segment,
    table::{NoRoom, StreamEffect, StreamId, StreamRoute, Streams},
};
