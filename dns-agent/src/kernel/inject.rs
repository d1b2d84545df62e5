//! Writes frames to interfaces.

use std::{
    io::{self, IoSlice},
    os::fd::AsRawFd,
};

use dns_common::maps::HAND_BACK_MARK;
use nix::sys::socket::{setsockopt, sockopt::SndBufForce};
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};
use tracing::debug;

/// A frame counts against the socket until the NIC has sent it, and replies come in bursts.
const SEND_BUFFER: usize = 4 << 20;
const BATCH: usize = 64;

pub struct Injector {
    replies: Socket,
    hand_backs: Socket,
    queued: Vec<(SockAddr, Vec<u8>)>,
}

impl Injector {
    pub fn new() -> io::Result<Self> {
        // With protocol zero they receive nothing.
        let open = || Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None);
        let (replies, hand_backs) = (open()?, open()?);
        hand_backs.set_mark(HAND_BACK_MARK)?;
        for socket in [&replies, &hand_backs] {
            setsockopt(socket, SndBufForce, &SEND_BUFFER)?;
        }
        // No egress program is to meet a reply whose query it never saw.
        let (fd, yes) = (replies.as_raw_fd(), 1 as libc::c_int);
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
        if status == 0 {
            Ok(Self { replies, hand_backs, queued: Vec::new() })
        } else {
            Err(io::Error::last_os_error())
        }
    }

    /// It leaves at the next `flush`, or once a batch is full.
    pub fn reply(&mut self, ifindex: u32, frame: Vec<u8>) {
        self.queued.push((address(ifindex), frame));
        if self.queued.len() == BATCH {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        let parts = Vec::from_iter(self.queued.iter().map(|(_, frame)| IoSlice::new(frame)));
        let header = |((to, _), part): (&(SockAddr, _), &IoSlice)| {
            // SAFETY: all zeros is a header with no address and no parts.
            let mut header: libc::mmsghdr = unsafe { std::mem::zeroed() };
            let message = &mut header.msg_hdr;
            (message.msg_name, message.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
            (message.msg_iov, message.msg_iovlen) = ((&raw const *part).cast_mut().cast(), 1);
            header
        };
        let mut headers = Vec::from_iter(self.queued.iter().zip(&parts).map(header));
        let mut done = 0;
        while let rest @ [_, ..] = &mut headers[done..] {
            // SAFETY: the headers point into `queued` and `parts`, and an `IoSlice` is an `iovec`.
            let sent = unsafe {
                libc::sendmmsg(self.replies.as_raw_fd(), rest.as_mut_ptr(), rest.len() as u32, 0)
            };
            // As a rule the pod has gone. That must not cost those behind it their replies.
            if sent < 1 {
                debug!("cannot send a reply: {}", io::Error::last_os_error());
            }
            done += sent.max(1) as usize;
        }
        self.queued.clear();
    }

    /// The interface's egress program makes the frame arrive on it once more.
    pub fn hand_back(&self, ifindex: u32, frame: &[u8]) -> io::Result<()> {
        self.hand_backs.send_to(frame, &address(ifindex)).map(drop)
    }
}

fn address(ifindex: u32) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is the address type of packet sockets, and all zeros is one.
    unsafe {
        let link = storage.view_as::<libc::sockaddr_ll>();
        (link.sll_family, link.sll_ifindex) = (libc::AF_PACKET as u16, ifindex as i32);
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32)
    }
}
