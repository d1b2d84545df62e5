//! A server that the agent can ask: a backend of cluster DNS, or one that a flag names.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use dns_common::wire::PORT;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Upstream {
    pub address: SocketAddr,
    pub transport: Transport,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Transport {
    /// A truncated reply is asked for again over TCP. A Service may map that to another port.
    Udp {
        tcp_port: u16,
    },
    Tcp,
}

impl Upstream {
    /// The same server over TCP.
    pub fn over_tcp(mut self) -> Self {
        if let Transport::Udp { tcp_port } = self.transport {
            self.address.set_port(tcp_port);
        }
        Self { transport: Transport::Tcp, ..self }
    }
}

impl From<SocketAddr> for Upstream {
    fn from(address: SocketAddr) -> Self {
        Self { address, transport: Transport::Udp { tcp_port: address.port() } }
    }
}

/// Without brackets, a final `:53` is part of an IPv6 address.
impl FromStr for Upstream {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let host = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        let on_usual_port = |address: IpAddr| SocketAddr::new(address.to_canonical(), PORT);
        let is_one_server = |socket: &SocketAddr| {
            socket.port() != 0 && !socket.ip().is_unspecified() && !socket.ip().is_multicast()
        };
        let socket = text.parse().or_else(|_| host.parse().map(on_usual_port));
        socket.ok().filter(is_one_server).map(Self::from).ok_or(
            "write an IP address, with a port or not: 192.0.2.53, 192.0.2.53:5353 or \
             [2001:db8::53]:5353",
        )
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.address.fmt(formatter)
    }
}
