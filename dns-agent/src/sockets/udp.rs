//! Receives datagrams, and replies to each from the address that it was sent to.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::AsRawFd,
    sync::Arc,
};

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg,
};
use tokio::{io::Interest, net::UdpSocket};

pub struct UdpPeer {
    socket: Arc<UdpSocket>,
    pub address: SocketAddr,
    /// It holds the address that was asked. A socket on all addresses must be told to reply from it.
    packet_info: Option<ControlMessageOwned>,
}

pub fn socket_address(storage: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = storage.as_sockaddr_in().map(|&v4| v4.into());
    v4.or(storage.as_sockaddr_in6().map(|&v6| v6.into()))
}

impl UdpPeer {
    /// Returns the datagram's length and its sender. `control` is room for its packet info.
    pub async fn receive(
        socket: &Arc<UdpSocket>,
        buffer: &mut [u8],
        control: &mut [u8],
    ) -> io::Result<(usize, Self)> {
        let read = || {
            let mut parts = [IoSliceMut::new(buffer)];
            let received =
                recvmsg(socket.as_raw_fd(), &mut parts, Some(control), MsgFlags::empty())?;
            let address =
                received.address.and_then(socket_address).ok_or(io::ErrorKind::InvalidData)?;
            let packet_info = received.cmsgs()?.next();
            Ok((received.bytes, Self { socket: socket.clone(), address, packet_info }))
        };
        socket.async_io(Interest::READABLE, read).await
    }

    pub fn asked_address(&self) -> IpAddr {
        match self.packet_info {
            Some(ControlMessageOwned::Ipv4PacketInfo(info)) => {
                info.ipi_addr.s_addr.to_ne_bytes().into()
            }
            Some(ControlMessageOwned::Ipv6PacketInfo(info)) => {
                IpAddr::from(info.ipi6_addr.s6_addr).to_canonical()
            }
            _ => Ipv4Addr::UNSPECIFIED.into(),
        }
    }

    pub fn send(&self, reply: &[u8]) -> io::Result<()> {
        let (v4, v6);
        let control = match self.packet_info {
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
        let parts = [IoSlice::new(reply)];
        sendmsg(self.socket.as_raw_fd(), &parts, control.as_slice(), MsgFlags::empty(), Some(&to))?;
        Ok(())
    }
}
