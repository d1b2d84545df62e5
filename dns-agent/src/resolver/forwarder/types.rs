//! What goes into the forwarder and what comes out.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    time::Instant,
};

use super::{Health, Reason};
use crate::wire::{Question, Sections};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Server {
    /// For UDP.
    pub address: SocketAddr,
    pub tcp_port: u16,
}

impl From<SocketAddr> for Server {
    fn from(address: SocketAddr) -> Self {
        Self { address, tcp_port: address.port() }
    }
}

/// Without brackets, a final `:53` is part of an IPv6 address.
impl std::str::FromStr for Server {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (text, port) = (text.trim(), dns_common::wire::PORT);
        let bare = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text);
        let socket = text
            .parse()
            .or_else(|_| bare.parse().map(|it: IpAddr| SocketAddr::new(it.to_canonical(), port)))
            .ok();
        let socket = socket
            .filter(|it| it.port() != 0 && !it.ip().is_unspecified() && !it.ip().is_multicast());
        socket.map(Self::from).ok_or(
            "write an IP address, with a port or not: 192.0.2.53, 192.0.2.53:5353 or \
             [2001:db8::53]:5353",
        )
    }
}

impl fmt::Display for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.address.fmt(formatter)
    }
}

/// Whose limits a query counts against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// By the index of its interface, which it cannot forge.
    Pod(u32),
    Host(IpAddr),
    /// A refresh of a hot name.
    Agent,
}

pub type PoolId = usize;
pub type FlightId = u64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Query(FlightId, Reason),
    Probe,
    /// Looks for a forwarding loop.
    Tracer,
    /// Compares a backend's answer with the zone's.
    Audit,
}

/// One packet to send. Its outcome, if it has one by `expires_at`, is reported with it.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub pool: PoolId,
    pub server: Server,
    pub question: Question,
    pub purpose: Purpose,
    /// In the future if the server has a packet budget.
    pub sent_at: Instant,
    pub expires_at: Instant,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Reply(Sections),
    /// A reply to this very question that cannot be read.
    Garbled,
    Unreachable,
    /// The agent lacked a socket, which says nothing about the server.
    NotSent,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// SERVFAIL or REFUSED.
    Error(Sections),
    Garbled,
    Unreachable,
    Timeout,
    Overload,
}

pub enum Event<W> {
    Send(Attempt),
    Health {
        pool: PoolId,
        server: Server,
        health: Health,
    },
    /// Those who wait would now prefer an old answer to none.
    Late(Question),
    Finished {
        question: Question,
        result: Result<Sections, Failure>,
        waiters: Vec<W>,
        origin: Origin,
    },
}
