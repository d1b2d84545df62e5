//! A server that the agent can ask: a backend of cluster DNS, or one that a flag names.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use dns_common::wire::PORT;

const TLS_PORT: u16 = 853;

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
    /// The server's certificate must be for this name.
    Tls {
        name: &'static str,
    },
}

impl Upstream {
    /// Reads a flag's value, which may have a scheme. A name is kept for the life of the process.
    pub fn from_flag(text: &str) -> Result<Self, &'static str> {
        let Some((scheme, rest)) = text.trim().split_once("://") else { return text.parse() };
        match (scheme.to_ascii_lowercase().as_str(), rest.split_once('#')) {
            ("tcp", None) => Ok(Self { address: socket(rest, PORT)?, transport: Transport::Tcp }),
            ("tls", Some((server, name))) if !name.is_empty() => {
                let address = socket(server, TLS_PORT)?;
                Ok(Self { address, transport: Transport::Tls { name: name.to_owned().leak() } })
            }
            ("tls", _) => {
                Err("add the name in its certificate, as in tls://192.0.2.53#dns.example")
            }
            _ => Err("write IP[:PORT], tcp://IP[:PORT] or tls://IP[:PORT]#NAME"),
        }
    }

    pub fn is_encrypted(&self) -> bool {
        matches!(self.transport, Transport::Tls { .. })
    }
}

impl From<SocketAddr> for Upstream {
    fn from(address: SocketAddr) -> Self {
        Self { address, transport: Transport::Udp { tcp_port: address.port() } }
    }
}

impl FromStr for Upstream {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        socket(text.trim(), PORT).map(Self::from)
    }
}

/// Without brackets, a final `:53` is part of an IPv6 address.
fn socket(text: &str, usual_port: u16) -> Result<SocketAddr, &'static str> {
    let host = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let on_usual_port = |address: IpAddr| SocketAddr::new(address.to_canonical(), usual_port);
    let is_one_server = |socket: &SocketAddr| {
        socket.port() != 0 && !socket.ip().is_unspecified() && !socket.ip().is_multicast()
    };
    let socket = text.parse().or_else(|_| host.parse().map(on_usual_port));
    socket.ok().filter(is_one_server).ok_or(
        "write an IP address, with a port or not: 192.0.2.53, 192.0.2.53:5353 or \
         [2001:db8::53]:5353",
    )
}

impl fmt::Display for Upstream {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.transport {
            Transport::Udp { .. } => self.address.fmt(formatter),
            Transport::Tcp => write!(formatter, "tcp://{}", self.address),
            Transport::Tls { name } => write!(formatter, "tls://{}#{name}", self.address),
        }
    }
}
