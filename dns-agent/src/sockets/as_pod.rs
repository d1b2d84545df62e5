//! One query from a new socket inside a pod, and the reply that the pod cannot have made.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use dns_common::{limits::MAX_REPLY, maps::OVER_TCP};
use reflex_core::{hooks::NamedNamespace, permits::PodAddress, wire::OutgoingQuery};
use reflex_kernel::{Exchanges, SeenExchange, namespace};
use tokio::net::UdpSocket;

use super::{
    outgoing::{open, open_brief_stream},
    tcp,
};

/// All that it takes to ask under a pod's address.
#[derive(Clone)]
pub struct PodSender {
    pub own: PodAddress,
    pub namespace: NamedNamespace,
    pub exchanges: Exchanges,
    /// A socket load balancer sends the query to one of these, and the reply comes from there.
    pub backends: Arc<[IpAddr]>,
}

pub enum PodReply {
    FromOutside(Vec<u8>),
    /// Something inside the pod has taken the query.
    Captured,
    /// It is longer than was offered, and than the hooks can vouch for. CoreDNS 1.8 sends such
    /// replies under `bufsize`.
    TooLong,
}

impl PodSender {
    /// It fails only if the agent cannot send. Whatever the pod's network refuses is left to time out,
    /// because a pod can forge errors too.
    pub async fn ask(&self, server: SocketAddr, query: &OutgoingQuery) -> io::Result<PodReply> {
        let socket = namespace::enter(&self.namespace, || open(server))??;
        let from = SocketAddr::new(self.own.address, 0);
        if socket.bind(&from.into()).and_then(|()| socket.connect(&server.into())).is_err() {
            drop(socket);
            return std::future::pending().await;
        }
        let socket = UdpSocket::from_std(socket.into())?;
        let port_and_id = (socket.local_addr()?.port(), query.id());
        let watched =
            self.exchanges.watch(self.own.link, port_and_id, false).map_err(io::Error::other)?;
        let _ = socket.send(query.bytes()).await;
        let mut message = vec![0; MAX_REPLY + 1];
        // A pod that floods the socket gets no more of the agent's time than this.
        for count in 0..8 {
            let Ok(len) = socket.recv(&mut message).await else { continue };
            let seen = watched.read().map_err(io::Error::other)?;
            // Only the first may show a capture, so that the ID cannot be guessed.
            match self.judge(seen, server, query, &message[..len]) {
                Some(PodReply::Captured) if count > 0 => {}
                Some(reply) => return Ok(reply),
                None => {}
            }
        }
        drop((socket, watched));
        std::future::pending().await
    }

    /// As `ask`, for a reply that fits one segment.
    pub async fn ask_over_tcp(
        &self,
        server: SocketAddr,
        query: &OutgoingQuery,
    ) -> io::Result<PodReply> {
        let socket = namespace::enter(&self.namespace, || open_brief_stream(server))??;
        if socket.bind(SocketAddr::new(self.own.address, 0)).is_ok() {
            let port_and_id = (socket.local_addr()?.port(), query.id());
            let watched = self.exchanges.watch(self.own.link | OVER_TCP, port_and_id, false);
            let watched = watched.map_err(io::Error::other)?;
            let asking = async {
                let mut stream = socket.connect(server).await?;
                tcp::write_message(&mut stream, query.bytes()).await?;
                tcp::read_message(&mut stream, MAX_REPLY).await
            };
            if let Ok(message) = asking.await {
                let seen = watched.read().map_err(io::Error::other)?;
                if let Some(reply) = self.judge(seen, server, query, &message) {
                    return Ok(reply);
                }
            }
        }
        std::future::pending().await
    }

    /// `None` if the pod may have made the message.
    fn judge(
        &self,
        seen: SeenExchange,
        server: SocketAddr,
        query: &OutgoingQuery,
        message: &[u8],
    ) -> Option<PodReply> {
        if !seen.has_left_pod && query.read_reply(message).is_some() {
            return Some(PodReply::Captured);
        }
        if message.len() > MAX_REPLY {
            return query.read_reply(message).map(|_| PodReply::TooLong);
        }
        let (source, reply) = seen.reply?;
        let is_from_server = source == server.ip() || self.backends.contains(&source);
        (is_from_server && reply == message).then_some(PodReply::FromOutside(reply))
    }
}
