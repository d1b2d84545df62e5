//! Writes frames to interfaces.

use std::io;

use dns_common::maps::HAND_BACK_MARK;
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};

/// A frame counts against the socket until the NIC has sent it, and replies come in bursts.
const SEND_BUFFER: usize = 4 << 20;

pub struct Injector {
    replies: Socket,
    hand_backs: Socket,
}

impl Injector {
    pub fn new() -> io::Result<Self> {
        // With protocol zero they receive nothing.
        let open = || Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None);
        let (replies, hand_backs) = (open()?, open()?);
        hand_backs.set_mark(HAND_BACK_MARK)?;
        for socket in [&replies, &hand_backs] {
            nix::sys::socket::setsockopt(
                socket,
                nix::sys::socket::sockopt::SndBufForce,
                &SEND_BUFFER,
            )?;
        }
        // No egress program is to meet a reply whose query it never saw.
        let (fd, yes) = (std::os::fd::AsRawFd::as_raw_fd(&replies), 1 as libc::c_int);
        // SAFETY: the pointer and the length describe `yes`, which outlives the call.
        let status = unsafe {
            libc::setsockopt(
                fd,
                libc::SOL_PACKET,
                libc::PACKET_QDISC_BYPASS,
                (&raw const yes).cast(),
                size_of_val(&yes) as u32,
            )
        };
        if status == 0 { Ok(Self { replies, hand_backs }) } else { Err(io::Error::last_os_error()) }
    }

    pub fn reply(&self, ifindex: u32, frame: &[u8]) -> io::Result<()> {
        send(&self.replies, ifindex, frame)
    }

    /// The interface's egress program makes the frame arrive on it once more.
    pub fn hand_back(&self, ifindex: u32, frame: &[u8]) -> io::Result<()> {
        send(&self.hand_backs, ifindex, frame)
    }
}

fn send(socket: &Socket, ifindex: u32, frame: &[u8]) -> io::Result<()> {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is the address type of packet sockets, and all zeros is one.
    let address = unsafe {
        let link = storage.view_as::<libc::sockaddr_ll>();
        (link.sll_family, link.sll_ifindex) = (libc::AF_PACKET as u16, ifindex as i32);
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32)
    };
    socket.send_to(frame, &address).map(drop)
}
