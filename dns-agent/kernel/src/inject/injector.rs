//! Sends a frame to the hook that it is for.

use std::{
    io::{self, IoSlice},
    os::fd::AsRawFd,
    time::Instant,
};

use dns_common::maps::{HAND_BACK_MARK, INSIDE_POD, ON_NODE};
use reflex_core::hooks::HookStatus;
use socket2::{SockAddr, Socket};
use tokio::sync::watch;
use tracing::debug;

use super::{
    inside::{InsideInjector, Senders},
    node::NodeInjector,
    socket::{address, marked_socket},
};

const BATCH: usize = 64;

pub struct Injector {
    replies: Socket,
    hand_backs: Socket,
    queued: Vec<(SockAddr, Vec<u8>)>,
    inside: InsideInjector,
    node: NodeInjector,
}

impl Injector {
    pub fn new(mut senders: Senders, hooks: watch::Receiver<HookStatus>) -> io::Result<Self> {
        let (replies, hand_backs) = (marked_socket(0)?, marked_socket(HAND_BACK_MARK)?);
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
            Ok(Self {
                replies,
                hand_backs,
                queued: Vec::new(),
                node: NodeInjector::new(&mut senders)?,
                inside: InsideInjector::new(senders, hooks),
            })
        } else {
            Err(io::Error::last_os_error())
        }
    }

    /// Queues a frame. It is sent at the next `flush`, or when a batch is full.
    pub fn reply(&mut self, link: u32, frame: Vec<u8>) {
        if link & (INSIDE_POD | ON_NODE) != 0 {
            let result = self.send_at_egress(link, &frame, true);
            return result.unwrap_or_else(|error| debug!("cannot send a reply: {error}"));
        }
        self.queued.push((address(link, 0), frame));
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

    /// Brings a query to its hook again. If that is at ingress, Reflex's egress program redirects it
    /// there.
    pub fn hand_back(&mut self, link: u32, frame: &[u8]) -> io::Result<()> {
        if link & (INSIDE_POD | ON_NODE) != 0 {
            return self.send_at_egress(link, frame, false);
        }
        self.hand_backs.send_to(frame, &address(link, 0)).map(drop)
    }

    fn send_at_egress(&mut self, link: u32, frame: &[u8], is_reply: bool) -> io::Result<()> {
        match link & INSIDE_POD {
            0 => self.node.send(link, frame, is_reply),
            _ => self.inside.send(link, frame, is_reply),
        }
    }

    /// Must be called now and then.
    pub fn close_idle(&mut self, now: Instant) {
        self.inside.close_idle(now);
    }
}
