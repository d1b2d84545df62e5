//! Packet sockets.

use std::io;

use nix::sys::socket::{setsockopt, sockopt::SndBufForce};
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};

/// A frame counts against the socket until the NIC has sent it, and replies come in bursts.
const SEND_BUFFER: usize = 4 << 20;

/// With protocol zero it receives nothing.
pub fn packet_socket() -> io::Result<Socket> {
    Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)
}

pub fn marked_socket(mark: u32) -> io::Result<Socket> {
    let socket = packet_socket()?;
    socket.set_mark(mark)?;
    setsockopt(&socket, SndBufForce, &SEND_BUFFER)?;
    Ok(socket)
}

/// `protocol` is in network order. With zero, the kernel reads it from the frame.
pub fn address(ifindex: u32, protocol: u16) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is the address type of packet sockets, and all zeros is one.
    unsafe {
        let link = storage.view_as::<libc::sockaddr_ll>();
        link.sll_family = libc::AF_PACKET as u16;
        link.sll_protocol = protocol;
        link.sll_ifindex = ifindex as i32;
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32)
    }
}
