//! `--listen`: the same resolver on UDP and TCP sockets.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd,
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use ipnet::IpNet;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::Interest,
    net::{TcpListener, TcpStream, UdpSocket},
    sync::mpsc,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{channel::Channel, stream};

const MAX_QUERY: usize = 4096;
const RECEIVE_BUFFER: usize = 4 << 20;
const MAX_CONNECTIONS: usize = 1024;
const MAX_CONNECTIONS_PER_SOURCE: usize = MAX_CONNECTIONS / 8;
const MAX_PIPELINED: usize = 32;
const IDLE: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub struct Arrival {
    pub message: Bytes,
    pub source: IpAddr,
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
                    all.iter().any(|it| it.is_ipv4() && it.port() == address.port()),
                )?;
            }
            socket.bind(&address.into()).map(|()| socket)
        };
        let (udp, tcp) = (open(Type::DGRAM)?, open(Type::STREAM)?);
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
        arrivals: &mpsc::Sender<Arrival>,
        tasks: &mut JoinSet<()>,
    ) -> io::Result<()> {
        let (udp, tcp) =
            (UdpSocket::from_std(self.udp.into())?, TcpListener::from_std(self.tcp.into())?);
        tasks.spawn(receive(udp.into(), self.allowed.clone(), arrivals.clone()));
        tasks.spawn(accept(tcp, self.allowed, arrivals.clone()));
        Ok(())
    }
}

/// Others get nothing at all, so that the socket reflects nothing at a forged source.
fn admit(peer: SocketAddr, allowed: &[IpNet]) -> Option<IpAddr> {
    Some(peer.ip().to_canonical())
        .filter(|source| allowed.iter().any(|network| network.contains(source)))
}

pub struct UdpPeer {
    socket: Arc<UdpSocket>,
    pub address: SocketAddr,
    /// The address that was asked, from which the reply has to come.
    asked: Option<ControlMessageOwned>,
}

impl UdpPeer {
    pub fn send(&self, reply: &[u8]) -> io::Result<()> {
        let (v4, v6);
        let control = match self.asked {
            Some(ControlMessageOwned::Ipv4PacketInfo(info)) => {
                v4 = libc::in_pktinfo { ipi_ifindex: 0, ..info };
                Some(ControlMessage::Ipv4PacketInfo(&v4))
            }
            Some(ControlMessageOwned::Ipv6PacketInfo(info)) => {
                v6 = libc::in6_pktinfo { ipi6_ifindex: 0, ..info };
                Some(ControlMessage::Ipv6PacketInfo(&v6))
            }
            _ => None,
        };
        let to = SockaddrStorage::from(self.address);
        sendmsg(
            self.socket.as_raw_fd(),
            &[IoSlice::new(reply)],
            control.as_slice(),
            MsgFlags::empty(),
            Some(&to),
        )?;
        Ok(())
    }
}

async fn receive(socket: Arc<UdpSocket>, allowed: Arc<[IpNet]>, arrivals: mpsc::Sender<Arrival>) {
    let (mut buffer, mut control) = (vec![0; MAX_QUERY], nix::cmsg_space!(libc::in6_pktinfo));
    loop {
        let read = || {
            let mut parts = [IoSliceMut::new(&mut buffer)];
            let received = recvmsg::<SockaddrStorage>(
                socket.as_raw_fd(),
                &mut parts,
                Some(&mut control),
                MsgFlags::empty(),
            )?;
            let from = received.address.and_then(|it| {
                it.as_sockaddr_in()
                    .map(|&v4| v4.into())
                    .or(it.as_sockaddr_in6().map(|&v6| v6.into()))
            });
            Ok((received.bytes, from, received.cmsgs()?.next()))
        };
        let Ok((len, Some(address), asked)) = socket.async_io(Interest::READABLE, read).await
        else {
            continue;
        };
        let Some(source) = admit(address, &allowed) else { continue };
        let channel = Channel::Udp(UdpPeer { socket: socket.clone(), address, asked });
        if arrivals
            .send(Arrival { message: Bytes::copy_from_slice(&buffer[..len]), source, channel })
            .await
            .is_err()
        {
            return;
        }
    }
}

async fn accept(listener: TcpListener, allowed: Arc<[IpNet]>, arrivals: mpsc::Sender<Arrival>) {
    // Each connection's task owns its source, so an entry dies with the task.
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
            tokio::spawn(converse(connection, source, arrivals.clone()));
        }
    }
}

/// Replies leave in the order in which they are ready, as RFC 7766 allows.
async fn converse(mut connection: TcpStream, source: Arc<IpAddr>, arrivals: mpsc::Sender<Arrival>) {
    let _ = connection.set_nodelay(true);
    let (mut reader, mut writer) = connection.split();
    let (places, mut replies) = mpsc::channel::<Vec<u8>>(MAX_PIPELINED);
    let source = &source;
    let read = async move {
        loop {
            let message = timeout(IDLE, stream::read(&mut reader)).await.ok()?.ok()?.into();
            let channel = Channel::Tcp(places.clone().reserve_owned().await.ok()?, **source);
            arrivals.send(Arrival { message, source: **source, channel }).await.ok()?;
        }
    };
    let write = async move {
        loop {
            timeout(IDLE, stream::write(&mut writer, &replies.recv().await?)).await.ok()?.ok()?;
        }
    };
    let _: (Option<()>, Option<()>) = tokio::join!(read, write);
}
