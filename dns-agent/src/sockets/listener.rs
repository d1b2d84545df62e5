//! `--listen`: the same resolver on UDP and TCP sockets.

use std::{
    io,
    net::{self, IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use ipnet::IpNet;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    sync::mpsc,
    task::JoinSet,
    time::timeout,
};

use super::{
    channel::Channel,
    connections::{self, Connections},
    tcp::{self, ReplyQueue},
    udp::UdpPeer,
};

const MAX_QUERY: usize = 4096;
const RECEIVE_BUFFER: usize = 2 << 20;
const MAX_CONNECTIONS: usize = 512;
const IDLE: Duration = Duration::from_secs(10);

pub struct ReceivedQuery {
    pub message: Bytes,
    pub channel: Channel,
}

pub struct Listener {
    udp: Socket,
    tcp: net::TcpListener,
    allowed: Arc<[IpNet]>,
}

impl Listener {
    /// `[::]` takes IPv4 too, unless `all` has an IPv4 address with the same port.
    pub fn bind(address: SocketAddr, all: &[SocketAddr], allowed: &[IpNet]) -> io::Result<Self> {
        let is_only_v6 = all.iter().any(|other| other.is_ipv4() && other.port() == address.port());
        let udp = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        if address.is_ipv6() {
            udp.set_only_v6(is_only_v6)?;
        }
        udp.bind(&address.into())?;
        let tcp = connections::listen(address, is_only_v6)?;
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
        let tcp = TcpListener::from_std(self.tcp)?;
        tasks.spawn(receive(udp.into(), self.allowed.clone(), engine.clone()));
        tasks.spawn(accept(tcp, self.allowed, engine.clone()));
        Ok(())
    }
}

/// A source that is not allowed gets no reply at all, so that the socket cannot be used to flood a
/// forged address.
fn is_allowed(source: IpAddr, allowed: &[IpNet]) -> bool {
    allowed.iter().any(|network| network.contains(&source.to_canonical()))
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
        if !is_allowed(peer.address.ip(), &allowed) {
            continue;
        }
        let message = Bytes::copy_from_slice(&buffer[..len]);
        if engine.send(ReceivedQuery { message, channel: Channel::Udp(peer) }).await.is_err() {
            return;
        }
    }
}

async fn accept(listener: TcpListener, allowed: Arc<[IpNet]>, engine: mpsc::Sender<ReceivedQuery>) {
    let mut connections = Connections::new(MAX_CONNECTIONS);
    loop {
        let (connection, source) = Connections::accept(&listener).await;
        if is_allowed(source, &allowed) {
            connections.spawn(source, serve_connection(connection, source, engine.clone())).await;
        }
    }
}

/// Replies leave in the order in which they are ready, as RFC 7766 allows.
async fn serve_connection(
    mut connection: TcpStream,
    source: IpAddr,
    engine: mpsc::Sender<ReceivedQuery>,
) -> io::Result<()> {
    connection.set_nodelay(true)?;
    let destination = connection.local_addr()?.ip().to_canonical();
    let (mut reader, mut writer) = connection.split();
    let (queue, mut replies) = ReplyQueue::new();
    let read = async move {
        while let Ok(Ok(message)) = timeout(IDLE, tcp::read_message(&mut reader, MAX_QUERY)).await {
            let Some(slot) = queue.reserve().await else { break };
            let channel = Channel::Tcp { slot, source, destination };
            if engine.send(ReceivedQuery { message: message.into(), channel }).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    let write = async move {
        while let Some(reply) = replies.recv().await {
            timeout(IDLE, tcp::write_message(&mut writer, &reply?.message)).await??;
        }
        Ok(())
    };
    tokio::try_join!(read, write).map(drop)
}
