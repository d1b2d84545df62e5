//! Turns the packets that the datapath traces into one event for each query.

mod packet;
mod pairing;

pub use self::{
    packet::{PacketKind, TracedPacket},
    pairing::{Pairing, Passed, REPLY_TIMEOUT},
};
