//! Bounds the TCP connections of a listening socket, and the memory that the kernel holds for them.

use std::{
    collections::HashMap,
    io,
    net::{self, IpAddr, SocketAddr},
    time::Duration,
};

use futures::FutureExt;
use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time::sleep,
};

const BACKLOG: i32 = 256;
/// The kernel doubles both. Without them it would grow each connection's buffers to megabytes.
const RECEIVE_BUFFER: usize = 4 << 10;
const SEND_BUFFER: usize = 8 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub fn listen(address: SocketAddr, is_only_v6: bool) -> io::Result<net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    socket.set_recv_buffer_size(RECEIVE_BUFFER)?;
    socket.set_send_buffer_size(SEND_BUFFER)?;
    if address.is_ipv6() {
        socket.set_only_v6(is_only_v6)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// A new connection is always served. At the limit it replaces the oldest of the source that has
/// most, so that nobody can lock others out, the kubelet's probes least of all.
pub struct Connections {
    limit: usize,
    /// The oldest first.
    open: Vec<(IpAddr, JoinHandle<()>)>,
}

impl Connections {
    pub fn new(limit: usize) -> Self {
        Self { limit, open: Vec::new() }
    }

    /// Waits out errors, such as having no descriptor.
    pub async fn accept(listener: &TcpListener) -> (TcpStream, IpAddr) {
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => return (stream, peer.ip().to_canonical()),
                Err(_) => sleep(ACCEPT_RETRY).await,
            }
        }
    }

    pub async fn spawn(&mut self, source: IpAddr, serve: impl Future + Send + 'static) {
        self.open.retain(|(_, task)| !task.is_finished());
        if self.open.len() >= self.limit {
            let mut counts = HashMap::<IpAddr, usize>::new();
            self.open.iter().for_each(|(source, _)| *counts.entry(*source).or_default() += 1);
            let most = counts.values().max();
            let oldest = self.open.iter().position(|(source, _)| counts.get(source) == most);
            let (_, task) = self.open.remove(oldest.unwrap_or_default());
            task.abort();
            // Its memory is free only once it has ended.
            let _ = task.await;
        }
        self.open.push((source, tokio::spawn(serve.map(drop))));
    }
}
