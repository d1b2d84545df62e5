//! DNS messages, and the frames that carry them.

mod answer;
pub mod frame;
mod name;
mod outgoing;
mod query;
pub mod text;

pub use self::{
    answer::{AddressBlock, Answer, Sections},
    name::{InvalidName, Name},
    outgoing::{OutgoingQuery, UnreadableReply},
    query::{Query, Question, Rejection},
};
