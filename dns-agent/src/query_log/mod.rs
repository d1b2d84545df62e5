//! `--query-log`: one entry for each query, written by a thread of its own.

mod dnstap;
mod file;
mod frame_streams;
mod json;
mod queue;
mod settings;
mod writer;

pub use self::{
    queue::QueryLog,
    settings::{LogTarget, QueryLogSettings},
    writer::{OpenError, start},
};
