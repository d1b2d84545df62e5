//! What became of one query. `trace`, `top`, the logs and a trial are all made from this.

use std::{
    fmt,
    net::IpAddr,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use dns_common::verdict::{AnyHook, Outcome, Verdict};
use hickory_proto::op::ResponseCode;

use crate::{
    model::Key,
    resolver::ReplySource,
    upstream::Upstream,
    wire::{Question, text},
};

#[derive(Clone, Debug)]
pub struct QueryEvent {
    /// When the query arrived.
    pub time: SystemTime,
    pub duration: Duration,
    /// Set if the query came from the interface of a known pod.
    pub pod: Option<Key>,
    pub source: IpAddr,
    /// The address that the query was sent to.
    pub destination: IpAddr,
    /// The client's, and the server's. Either is zero if it is not known.
    pub ports: [u16; 2],
    pub id: u16,
    pub question: Question,
    pub is_over_tcp: bool,
    pub handler: Handler,
    /// `None` if no reply was seen.
    pub rcode: Option<ResponseCode>,
    /// The reply, if all of it was seen.
    pub reply: Option<Bytes>,
    /// The client has had no reply. Without this and without `rcode`, that is not known.
    pub is_unanswered: bool,
    pub is_truncated: bool,
    /// The server that the agent has asked, or the sender of the reply to a query that passed.
    pub server: Option<Upstream>,
}

/// Who dealt with a query, and with what outcome.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Handler {
    Kernel(AnyHook, Outcome),
    /// The query is in a TCP connection that takes the ordinary path.
    Connection(AnyHook),
    /// The hook that punted the query to the agent, or `None` if it came to `--listen`.
    Agent(Option<AnyHook>, ReplySource),
}

/// The words are those of the labels of `reflex_queries_total` and `reflex_resolver_replies_total`.
impl Handler {
    pub fn hook(self) -> &'static str {
        match self {
            Self::Kernel(hook, _) | Self::Connection(hook) | Self::Agent(Some(hook), _) => {
                hook.label()
            }
            Self::Agent(None, _) => "socket",
        }
    }

    pub fn verdict(self) -> &'static str {
        match self {
            Self::Kernel(_, outcome) => outcome.verdict().label(),
            Self::Connection(_) => Verdict::Pass.label(),
            Self::Agent(Some(_), _) => Verdict::Punt.label(),
            Self::Agent(None, _) => "listen",
        }
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::Kernel(_, outcome) => outcome.reason(),
            Self::Connection(_) => "connection",
            Self::Agent(_, source) => source.label(),
        }
    }

    fn answerer(self) -> &'static str {
        match self {
            Self::Kernel(_, outcome) if outcome.verdict() == Verdict::Answer => "kernel",
            Self::Kernel(_, outcome) if outcome.verdict() == Verdict::Steer => "backend",
            Self::Kernel(..) | Self::Connection(_) | Self::Agent(_, ReplySource::HandedBack) => {
                "ordinary_path"
            }
            Self::Agent(_, ReplySource::Backend) => "backend",
            Self::Agent(..) => "agent",
        }
    }
}

/// The value of `transport` in metrics and traces.
pub fn transport_label(is_over_tcp: bool) -> &'static str {
    if is_over_tcp { "tcp" } else { "udp" }
}

impl QueryEvent {
    /// Who has made the reply, if one was seen.
    pub fn answerer(&self) -> Option<&'static str> {
        self.rcode.map(|_| self.handler.answerer())
    }

    /// The pod, or else the source address.
    pub fn sender(&self) -> String {
        self.pod.as_ref().map_or_else(|| self.source.to_string(), Key::to_string)
    }
}

impl fmt::Display for QueryEvent {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let rcode = self.rcode.map_or("no reply", text::rcode);
        let reason = self.handler.reason();
        write!(formatter, "{} from {}: {rcode} ({reason})", self.question, self.sender())
    }
}
