//! Sends frames to the hooks that serve the node's own queries.

use std::io;

use dns_common::maps::{HAND_BACK_MARK, INDEX_BITS, NO_LINK_HEADER, REPLY_MARK};
use socket2::Socket;

use super::{
    inside::Senders,
    socket::{address, marked_socket},
};

const LINK_HEADER_LEN: usize = 14;

pub struct NodeInjector {
    replies: Socket,
    /// These pass the hook on their way out. With a mark, another of Reflex's programs on the
    /// interface would take them for a pod's.
    hand_backs: Socket,
    bare_hand_backs: Socket,
}

impl NodeInjector {
    pub fn new(senders: &mut Senders) -> io::Result<Self> {
        let [replies, hand_backs, bare] = [REPLY_MARK, 0, HAND_BACK_MARK].map(marked_socket);
        let replies = replies?;
        senders.add(&replies)?;
        Ok(Self { replies, hand_backs: hand_backs?, bare_hand_backs: bare? })
    }

    /// The hook turns a reply round. Any other frame it takes for the node's own.
    pub fn send(&self, link: u32, frame: &[u8], is_reply: bool) -> io::Result<()> {
        let is_bare = link & NO_LINK_HEADER != 0;
        let (header, packet) =
            frame.split_first_chunk::<LINK_HEADER_LEN>().ok_or(io::ErrorKind::InvalidInput)?;
        let &[.., high, low] = header;
        let socket = match (is_reply, is_bare) {
            (true, _) => &self.replies,
            (false, false) => &self.hand_backs,
            (false, true) => &self.bare_hand_backs,
        };
        let to = address(link & INDEX_BITS, u16::from_ne_bytes([high, low]));
        socket.send_to(if is_bare { packet } else { frame }, &to).map(drop)
    }
}
