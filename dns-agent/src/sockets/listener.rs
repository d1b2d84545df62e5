//! `--listen`: the same resolver on UDP and TCP sockets.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use ipnet::IpNet;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    sync::mpsc,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{channel::Channel, framing, udp::UdpPeer};

const MAX_QUERY: usize = 4096;
const RECEIVE_BUFFER: usize = 4 << 20;
const MAX_CONNECTIONS: usize = 1024;
const MAX_CONNECTIONS_PER_SOURCE: usize = MAX_CONNECTIONS / 8;
const MAX_PIPELINED: usize = 32;
const IDLE: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub struct ReceivedQuery {
    pub message: Bytes,
    pub channel: Channel,
}

pub struct Listener {
    udp: Socket,
    tcp: Socket,
    allowed: Arc<[IpNet]>,
}

impl Listener {
    /// `[::]` takes IPv4 too, unless `all` has an IPv4 address with the same port.
    pub fn bind(address: SocketAddr, all: &[SocketAddr], allowed: &[IpNet]) -> io::Result<Self> {
        let open = |kind: Type| {
            let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
            socket.set_reuse_address(kind == Type::STREAM)?;
            if address.is_ipv6() {
                socket.set_only_v6(
                    all.iter().any(|other| other.is_ipv4() && other.port() == address.port()),
                )?;
            }
            socket.bind(&address.into()).map(|()| socket)
        };
        let udp = open(Type::DGRAM)?;
        let tcp = open(Type::STREAM)?;
        tcp.listen(MAX_CONNECTIONS as i32)?;
        setsockopt(&udp, sockopt::RcvBufForce, &RECEIVE_BUFFER)?;
        if address.is_ipv4() {
            setsockopt(&udp, sockopt::Ipv4PacketInfo, &true)?;
        } else {
            setsockopt(&udp, sockopt::Ipv6RecvPacketInfo, &true)?;
        }
        Ok(Self { udp, tcp, allowed: allowed.into() })
    }

    pub fn start(
        self,
        engine: &mpsc::Sender<ReceivedQuery>,
        tasks: &mut JoinSet<()>,
    ) -> io::Result<()> {
        let udp = UdpSocket::from_std(self.udp.into())?;
        let tcp = TcpListener::from_std(self.tcp.into())?;
        tasks.spawn(receive(udp.into(), self.allowed.clone(), engine.clone()));
        tasks.spawn(accept(tcp, self.allowed, engine.clone()));
        Ok(())
    }
}

/// A source that is not allowed gets no reply at all, so that the socket cannot be used to flood a
/// forged address.
fn admit(peer: SocketAddr, allowed: &[IpNet]) -> Option<IpAddr> {
    Some(peer.ip().to_canonical())
        .filter(|source| allowed.iter().any(|network| network.contains(source)))
}

async fn receive(
    socket: Arc<UdpSocket>,
    allowed: Arc<[IpNet]>,
    engine: mpsc::Sender<ReceivedQuery>,
) {
    let mut buffer = vec![0; MAX_QUERY];
    let mut control = nix::cmsg_space!(libc::in6_pktinfo);
    loop {
        let Ok((len, peer)) = UdpPeer::receive(&socket, &mut buffer, &mut control).await else {
            continue;
        };
        if admit(peer.address, &allowed).is_none() {
            continue;
        }
        let message = Bytes::copy_from_slice(&buffer[..len]);
        if engine.send(ReceivedQuery { message, channel: Channel::Udp(peer) }).await.is_err() {
            return;
        }
    }
}

async fn accept(listener: TcpListener, allowed: Arc<[IpNet]>, engine: mpsc::Sender<ReceivedQuery>) {
    // Each connection's task owns its source address, so an entry lapses when the task ends.
    let mut open = Vec::<Weak<IpAddr>>::new();
    loop {
        let Ok((connection, peer)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let Some(source) = admit(peer, &allowed).map(Arc::new) else { continue };
        open.retain(|source| source.strong_count() > 0);
        let own = open.iter().filter_map(Weak::upgrade).filter(|other| *other == source).count();
        if open.len() < MAX_CONNECTIONS && own < MAX_CONNECTIONS_PER_SOURCE {
            open.push(Arc::downgrade(&source));
            tokio::spawn(serve_connection(connection, source, engine.clone()));
        }
    }
}

/// Replies leave in the order in which they are ready, as RFC 7766 allows.
async fn serve_connection(
    mut connection: TcpStream,
    source: Arc<IpAddr>,
    engine: mpsc::Sender<ReceivedQuery>,
) {
    let _ = connection.set_nodelay(true);
    let Ok(destination) = connection.local_addr().map(|local| local.ip().to_canonical()) else {
        return;
    };
    let (mut reader, mut writer) = framing::split(&mut connection);
    let (slots, mut replies) = mpsc::channel::<Vec<u8>>(MAX_PIPELINED);
    let source = &source;
    let read = async move {
        loop {
            let message = Bytes::copy_from_slice(&timeout(IDLE, reader.next()).await.ok()??.ok()?);
            let slot = slots.clone().reserve_owned().await.ok()?;
            let channel = Channel::Tcp { slot, source: **source, destination };
            engine.send(ReceivedQuery { message, channel }).await.ok()?;
        }
    };
    let write = async move {
        loop {
            let reply = Bytes::from(replies.recv().await?);
            timeout(IDLE, writer.send(reply)).await.ok()?.ok()?;
        }
    };
    let _: (Option<()>, Option<()>) = tokio::join!(read, write);
}
