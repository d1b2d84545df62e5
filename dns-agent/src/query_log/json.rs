//! An entry as one line of JSON.

use hickory_proto::op::Message;
use reflex_core::{event::QueryEvent, wire::text};
use serde::Serialize;

use crate::control::TracedQuery;

#[derive(Serialize)]
struct Entry<'a> {
    node: &'a str,
    #[serde(flatten)]
    query: TracedQuery,
    answered_by: Option<&'static str>,
    /// The answer section as zone text. Absent unless the whole reply was seen.
    answer: Option<Vec<String>>,
}

pub fn append(event: &QueryEvent, node: &str, out: &mut Vec<u8>) {
    let reply = event.reply.as_ref().and_then(|reply| Message::from_vec(reply).ok());
    let entry = Entry {
        node,
        query: event.into(),
        answered_by: event.answerer(),
        answer: reply.map(|it| it.answers.iter().map(|it| text::record(it, it.ttl)).collect()),
    };
    serde_json::to_writer(&mut *out, &entry).expect("an entry is only text and numbers");
    out.push(b'\n');
}
