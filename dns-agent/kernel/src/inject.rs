//! Sends the agent's replies and handed-back queries as frames, past the node's network stack.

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
        // A packet socket with protocol zero receives nothing.
        let open = || Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None);
        let replies = open()?;
        let hand_backs = open()?;
        hand_backs.set_mark(HAND_BACK_MARK)?;
        for socket in [&replies, &hand_backs] {
            setsockopt(socket, SndBufForce, &SEND_BUFFER)?;
        }
        // Replies skip tc egress, where another program might drop a reply to a query that it
        // never saw.
        let yes: libc::c_int = 1;
        // SAFETY: the pointer and the length describe `yes`, which outlives the call.
        let status = unsafe {
            libc::setsockopt(
                replies.as_raw_fd(),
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

    /// Queues a frame. It is sent at the next `flush`, or when a batch is full.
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
            message.msg_name = to.as_ptr().cast_mut().cast();
            message.msg_namelen = to.len();
            message.msg_iov = (&raw const *part).cast_mut().cast();
            message.msg_iovlen = 1;
            header
        };
        let mut headers = Vec::from_iter(self.queued.iter().zip(&parts).map(header));
        let mut done = 0;
        while let rest @ [_, ..] = &mut headers[done..] {
            // SAFETY: the headers point into `queued` and `parts`, and an `IoSlice` is an `iovec`.
            let sent = unsafe {
                libc::sendmmsg(self.replies.as_raw_fd(), rest.as_mut_ptr(), rest.len() as u32, 0)
            };
            // This usually means that the pod has gone. The rest of the batch is still sent.
            if sent < 1 {
                debug!("cannot send a reply: {}", io::Error::last_os_error());
            }
            done += sent.max(1) as usize;
        }
        self.queued.clear();
    }

    /// Reflex's egress program redirects the frame to the interface's ingress, where the hook passes it.
    pub fn hand_back(&self, ifindex: u32, frame: &[u8]) -> io::Result<()> {
        self.hand_backs.send_to(frame, &address(ifindex)).map(drop)
    }
}

fn address(ifindex: u32) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is the address type of packet sockets, and all zeros is one.
    unsafe {
        let link = storage.view_as::<libc::sockaddr_ll>();
        link.sll_family = libc::AF_PACKET as u16;
        link.sll_ifindex = ifindex as i32;
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32)
    }
}
