//! One client's connection: its queries, its replies, and when it ends.
//!
//! A query is not acknowledged before its reply. If the agent is killed meanwhile, the client sends
//! it again, and a backend resets the connection. After an ACK, glibc would wait for ever.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use etherparse::Ethernet2Header;
use smoltcp::{socket::tcp::State, wire::TcpPacket};

use super::{
    segment::{Segment, edit_tcp},
    stack::Stack,
};

const PREFIX_LEN: usize = size_of::<u16>();
const MAX_UNANSWERED: usize = 32;
/// A stub resolver may ask for A and AAAA together.
const STUB_QUERIES: usize = 2;
const IDLE: Duration = Duration::from_secs(8);
/// A connection that has to end still gets this long for its queries.
const GRACE: Duration = Duration::from_millis(500);
/// It ends sooner if it has been answered, and then been quiet for this long.
const QUIET: Duration = Duration::from_millis(50);
/// No honest segment is this far from the next byte to read. smoltcp panics on some that are half
/// the sequence space away, so it is shown none.
const MAX_SEQUENCE_DISTANCE: u32 = 1 << 20;

pub struct Connection {
    stack: Stack,
    /// The sequence number of the next byte to read.
    read_at: u32,
    link_header: [u8; Ethernet2Header::LEN],
    /// The part of the next query that has come, with its length in front.
    partial: Vec<u8>,
    /// Replies that do not fit the socket's buffer yet.
    unsent: VecDeque<u8>,
    unanswered: usize,
    has_answered: bool,
    /// Set once it sends queries without waiting for replies, which a withheld ACK would hold up.
    pub acknowledges_at_once: bool,
    /// When it last sent a whole query, or took a part of a reply.
    active_at: Instant,
    /// No query is read after this.
    reads_until: Option<Instant>,
    /// It has turned out to belong to a backend, which answered an earlier SYN.
    is_foreign: bool,
}

impl Connection {
    pub fn new(syn: &Segment, mtu: usize, seed: u64, now: Instant) -> Self {
        Self {
            stack: Stack::listen(syn.to.socket, mtu, seed, now),
            read_at: syn.sequence_number.wrapping_add(1),
            link_header: syn.reply_header(),
            partial: Vec::new(),
            unsent: VecDeque::new(),
            unanswered: 0,
            has_answered: false,
            acknowledges_at_once: false,
            active_at: now,
            reads_until: None,
            is_foreign: false,
        }
    }

    pub fn is_opening(&self) -> bool {
        self.stack.socket().state() == State::SynReceived
    }

    pub fn has_ended(&self) -> bool {
        self.is_foreign || !self.stack.socket().is_active()
    }

    /// The bytes that it holds beside its socket's buffers.
    pub fn extra_bytes(&self) -> usize {
        self.partial.capacity() + self.unsent.capacity()
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn receive(&mut self, segment: &Segment, now: Instant) {
        let distance = segment.sequence_number.wrapping_sub(self.read_at).cast_signed();
        if distance.unsigned_abs() > MAX_SEQUENCE_DISTANCE {
            return;
        }
        let queues = |it: &Self| (it.stack.socket().recv_queue(), it.stack.socket().send_queue());
        let (was_opening, (unread, unacknowledged)) = (self.is_opening(), queues(self));
        let sent = self.stack.sent.len();
        self.stack.receive(segment.packet(), now);
        self.acknowledges_at_once |= self.unanswered > 0 && queues(self).0 > unread;
        if queues(self).1 < unacknowledged {
            self.active_at = now;
        }
        let is_reset = |packet: &mut Vec<u8>| edit_tcp(packet, |tcp| tcp.rst());
        if was_opening && !segment.is_syn && self.stack.sent[sent..].iter_mut().any(is_reset) {
            self.stack.sent.clear();
            self.is_foreign = true;
        }
        self.fill_socket();
    }

    /// A client that does not read its replies is not read from either.
    pub fn next_query(&mut self, now: Instant) -> Option<Bytes> {
        if self.unanswered >= MAX_UNANSWERED || self.has_unsent() || !self.reads_at(now) {
            return None;
        }
        loop {
            let len = self.partial.first_chunk().map_or(0, |&len| u16::from_be_bytes(len).into());
            let missing = PREFIX_LEN + len - self.partial.len();
            if missing == 0 {
                break;
            }
            let read = self.stack.socket_mut().recv(|bytes| {
                let len = missing.min(bytes.len());
                self.partial.extend(&bytes[..len]);
                (len, len)
            });
            self.read_at = self.read_at.wrapping_add(read.ok().filter(|&len| len > 0)? as u32);
        }
        self.unanswered += 1;
        self.acknowledges_at_once |= self.unanswered > STUB_QUERIES;
        self.active_at = now;
        Some(Bytes::from(std::mem::take(&mut self.partial)).slice(PREFIX_LEN..))
    }

    pub fn send(&mut self, message: &[u8], now: Instant) {
        self.unsent.extend((message.len() as u16).to_be_bytes());
        self.unsent.extend(message);
        self.active_at = now;
        self.fill_socket();
    }

    /// Without a reply, closing is what tells the client to stop waiting.
    pub fn end_query(&mut self, was_answered: bool, now: Instant) {
        self.unanswered = self.unanswered.saturating_sub(1);
        self.has_answered = true;
        if !was_answered {
            self.reads_until = Some(now);
        }
    }

    /// It is closed once it has had its replies.
    pub fn wind_down(&mut self, now: Instant) {
        self.reads_until.get_or_insert(now + GRACE);
    }

    pub fn reset(&mut self) {
        self.stack.socket_mut().abort();
    }

    /// Passes the frames that are due to `send`, and returns when to call this again.
    pub fn poll(&mut self, now: Instant, mut send: impl FnMut(Vec<u8>)) -> Option<Instant> {
        if self.is_foreign {
            return None;
        }
        let deadline = self.close_if_due(now);
        let timer = self.stack.transmit(now);
        let withholds_ack = self.unanswered > 0 && !self.acknowledges_at_once;
        let withhold = |tcp: &mut TcpPacket<&mut [u8]>| {
            if !withholds_ack || tcp.syn() || tcp.rst() {
                return true;
            }
            tcp.set_ack_number(tcp.ack_number() - 1);
            tcp.segment_len() > 0
        };
        for mut packet in self.stack.sent.drain(..) {
            if edit_tcp(&mut packet, withhold) {
                send([&self.link_header[..], &packet].concat());
            }
        }
        deadline.into_iter().chain(timer).min()
    }

    fn reads_at(&self, now: Instant) -> bool {
        self.reads_until.is_none_or(|at| now < at) && self.stack.socket().may_send()
    }

    /// Returns when it is due next. Every query ends by itself, so none has a timer here.
    fn close_if_due(&mut self, now: Instant) -> Option<Instant> {
        if self.unanswered > 0 {
            return None;
        }
        let socket = self.stack.socket();
        let is_open = socket.may_send() && !self.has_unsent();
        let is_sending = socket.send_queue() > 0;
        let has_no_more = !socket.may_recv() || !self.reads_at(now);
        let has_read_all = self.partial.is_empty() && socket.recv_queue() == 0;
        let patience = match self.reads_until {
            _ if is_open && has_no_more => Duration::ZERO,
            Some(_) if !is_sending && self.has_answered && has_read_all => QUIET,
            Some(_) if !is_sending => GRACE,
            _ => IDLE,
        };
        if now < self.active_at + patience {
            let stops_reading_at = self.reads_until.filter(|&at| now < at);
            return stops_reading_at.into_iter().chain([self.active_at + patience]).min();
        }
        match is_open {
            true => self.stack.socket_mut().close(),
            false => self.reset(),
        }
        self.active_at = now;
        Some(now + QUIET)
    }

    fn fill_socket(&mut self) {
        while self.has_unsent() {
            match self.stack.socket_mut().send_slice(self.unsent.chunk()) {
                Ok(len @ 1..) => self.unsent.advance(len),
                _ => return,
            }
        }
        self.unsent = VecDeque::new();
    }
}
