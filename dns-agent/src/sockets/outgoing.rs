//! The socket and the message of a query that the agent sends.

use std::{io, net::SocketAddr, os::fd::AsFd};

use dns_common::maps::AGENT_HOP_LIMIT;
use reflex_core::wire::{OutgoingQuery, Question};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpSocket;

pub fn open(server: SocketAddr) -> io::Result<Socket> {
    open_as(Type::DGRAM, server)
}

pub fn open_stream(server: SocketAddr) -> io::Result<TcpSocket> {
    let socket = open_as(Type::STREAM, server)?;
    socket.set_tcp_nodelay(true)?;
    Ok(TcpSocket::from_std_stream(socket.into()))
}

/// For one exchange. It is closed with a reset, or its port would stay taken for a minute.
pub fn open_brief_stream(server: SocketAddr) -> io::Result<TcpSocket> {
    let socket = open_stream(server)?;
    socket.set_zero_linger()?;
    Ok(socket)
}

/// Its packets have the hop limit that hooks pass.
fn open_as(kind: Type, server: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(server), kind.nonblocking(), None)?;
    if server.is_ipv4() {
        socket.set_ttl_v4(AGENT_HOP_LIMIT.into())?;
    } else {
        socket.set_unicast_hops_v6(AGENT_HOP_LIMIT.into())?;
    }
    Ok(socket)
}

pub fn encode(question: &Question, with_edns: bool) -> io::Result<OutgoingQuery> {
    OutgoingQuery::new(question, rand::random(), with_edns).map_err(io::Error::other)
}

pub fn has_free_descriptor() -> bool {
    io::stderr().as_fd().try_clone_to_owned().is_ok()
}
