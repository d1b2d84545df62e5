//! One query, as `trace` and the query log describe it.

use std::net::IpAddr;

use jiff::Timestamp;
use reflex_core::{
    event::{QueryEvent, transport_label},
    model::Key,
    wire::text,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TracedQuery {
    pub time: Timestamp,
    pub pod: Option<String>,
    pub source: IpAddr,
    /// The address that was asked. An agent from before this field does not send it.
    pub destination: Option<IpAddr>,
    pub name: String,
    pub r#type: String,
    /// `udp` or `tcp`. An agent from before this field does not send it.
    #[serde(default)]
    pub transport: String,
    /// As in `reflex_queries_total`, or `socket` for `--listen`.
    pub hook: String,
    pub verdict: String,
    /// For the agent's own replies, their source as in `reflex_resolver_replies_total`.
    pub reason: String,
    /// Absent if no reply was seen.
    pub rcode: Option<String>,
    /// The client has had no reply. Without this and without `rcode`, that is not known.
    #[serde(default)]
    pub unanswered: bool,
    #[serde(default)]
    pub truncated: bool,
    /// The server that the agent asked, or the address that replied to a query that passed.
    pub server: Option<String>,
    pub seconds: f64,
}

impl From<&QueryEvent> for TracedQuery {
    fn from(event: &QueryEvent) -> Self {
        Self {
            time: event.time.try_into().unwrap_or_default(),
            pod: event.pod.as_ref().map(Key::to_string),
            source: event.source,
            destination: Some(event.destination),
            name: event.question.name.to_string(),
            r#type: text::qtype(event.question.qtype),
            transport: transport_label(event.is_over_tcp).to_owned(),
            truncated: event.is_truncated,
            hook: event.handler.hook().to_owned(),
            verdict: event.handler.verdict().to_owned(),
            reason: event.handler.reason().to_owned(),
            rcode: event.rcode.map(|rcode| text::rcode(rcode).to_owned()),
            unanswered: event.is_unanswered,
            server: event.server.map(|server| server.to_string()),
            seconds: event.duration.as_secs_f64(),
        }
    }
}

impl TracedQuery {
    pub fn sender(&self) -> String {
        self.pod.clone().unwrap_or_else(|| self.source.to_string())
    }
}
