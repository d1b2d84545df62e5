//! A client that sends queries in batches, checks every reply and counts those that never come.

use std::{
    collections::VecDeque,
    io,
    net::{IpAddr, UdpSocket},
    os::fd::AsRawFd,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use dns_common::wire::{HEADER_LEN, QUESTION_TAIL_LEN};
use hickory_proto::op::{Message, ResponseCode};
use reflex_lab::{client::Client, millis};

use crate::meter::{BATCH, Contender};

/// A label that is replaced in each query, so that no name is asked for twice.
pub const UNIQUE_LABEL: &str = "00000000";
const BUFFER_LEN: usize = 1280;
/// The fixed fields and the address of an A record.
const AFTER_OWNER: usize = 14;

/// A query, and what its reply must say.
#[derive(Clone)]
pub struct CheckedQuery {
    query: Vec<u8>,
    question_end: usize,
    unique_label_at: Option<usize>,
    code: u8,
    answers: usize,
    /// The sum of the expected addresses. Comparing sums ignores their order, which varies.
    sum: u32,
}

impl CheckedQuery {
    /// Expects these addresses in the reply, or NXDOMAIN if there are none.
    pub fn new(query: &Message, addresses: &[IpAddr]) -> Self {
        let query = query.to_vec().unwrap();
        let bits = |address: &IpAddr| match address {
            IpAddr::V4(v4) => v4.to_bits(),
            IpAddr::V6(_) => panic!("the benchmark asks only for A records"),
        };
        Self {
            question_end: skip_name(&query, HEADER_LEN).unwrap() + QUESTION_TAIL_LEN,
            unique_label_at: query
                .windows(UNIQUE_LABEL.len())
                .position(|window| window == UNIQUE_LABEL.as_bytes()),
            code: if addresses.is_empty() { ResponseCode::NXDomain.low() } else { 0 },
            answers: addresses.len(),
            sum: addresses.iter().map(bits).fold(0, u32::wrapping_add),
            query,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.query
    }

    pub fn is_answered_by(&self, query: &[u8], reply: &[u8]) -> Option<bool> {
        let mut at = self.question_end;
        let mut sum = 0u32;
        for _ in 0..self.answers {
            at = skip_name(reply, at)? + AFTER_OWNER;
            sum = sum.wrapping_add(u32::from_be_bytes(*reply.get(..at)?.last_chunk()?));
        }
        let question = HEADER_LEN..self.question_end;
        Some(
            reply.get(question.clone())? == &query[question]
                && reply[2] & 0xfa == 0x80
                && reply[3] & 0xf == self.code
                && usize::from(u16::from_be_bytes([reply[6], reply[7]])) == self.answers
                && sum == self.sum,
        )
    }
}

fn skip_name(message: &[u8], mut at: usize) -> Option<usize> {
    loop {
        match *message.get(at)? {
            0 => return Some(at + 1),
            0xc0.. => return Some(at + 2),
            len => at += 1 + usize::from(len),
        }
    }
}

/// Buffers for one `sendmmsg` or `recvmmsg`. The headers point into the other two fields' heaps.
struct MessageBuffers {
    bytes: Vec<[u8; BUFFER_LEN]>,
    parts: Vec<libc::iovec>,
    headers: Vec<libc::mmsghdr>,
}

// SAFETY: the pointers lead only to heap memory that the value owns, so it moves between threads
// with them.
unsafe impl Send for MessageBuffers {}

impl MessageBuffers {
    fn new() -> Self {
        let mut bytes = vec![[0; BUFFER_LEN]; BATCH];
        let part = |buffer: &mut [u8; BUFFER_LEN]| libc::iovec {
            iov_base: buffer.as_mut_ptr().cast(),
            iov_len: BUFFER_LEN,
        };
        let mut parts = Vec::from_iter(bytes.iter_mut().map(part));
        let header = |part: &mut libc::iovec| {
            // SAFETY: all zeros is a header with no address and no parts.
            let mut header: libc::mmsghdr = unsafe { std::mem::zeroed() };
            header.msg_hdr.msg_iov = part;
            header.msg_hdr.msg_iovlen = 1;
            header
        };
        Self { headers: parts.iter_mut().map(header).collect(), bytes, parts }
    }

    fn send(&mut self, socket: &UdpSocket, count: usize) {
        let headers = self.headers[..count].as_mut_ptr();
        // SAFETY: there are `count` headers, and each describes one of `self.bytes`.
        let sent = unsafe { libc::sendmmsg(socket.as_raw_fd(), headers, count as u32, 0) };
        assert_eq!(sent, count as i32, "cannot send: {}", io::Error::last_os_error());
    }

    /// Waits for one datagram, and takes up to `most`. None come if the socket times out.
    fn receive(&mut self, socket: &UdpSocket, most: usize) -> impl ExactSizeIterator<Item = &[u8]> {
        let fd = socket.as_raw_fd();
        let headers = self.headers[..most].as_mut_ptr();
        // SAFETY: there are `most` headers, and each describes one of `self.bytes`.
        let count = unsafe {
            libc::recvmmsg(fd, headers, most as u32, libc::MSG_WAITFORONE, std::ptr::null_mut())
        };
        let filled = self.bytes.iter().zip(&self.headers).take(count.max(0) as usize);
        filled.map(|(bytes, header)| &bytes[..header.msg_len as usize])
    }
}

pub struct Generator {
    /// The sockets, which batches use in turn.
    sockets: VecDeque<UdpSocket>,
    cases: Vec<CheckedQuery>,
    /// The far end only reflects, so the right reply is the query.
    is_reflected: bool,
    queries: MessageBuffers,
    replies: MessageBuffers,
    pub sent: usize,
    pub lost: usize,
}

impl Generator {
    pub fn new(clients: impl IntoIterator<Item = Client>, cases: &[CheckedQuery]) -> Self {
        Self {
            sockets: clients
                .into_iter()
                .map(|client| client.with_timeout(millis(500)).socket)
                .collect(),
            cases: cases.to_vec(),
            is_reflected: false,
            queries: MessageBuffers::new(),
            replies: MessageBuffers::new(),
            sent: 0,
            lost: 0,
        }
    }

    pub fn reflected(self) -> Self {
        Self { is_reflected: true, ..self }
    }
}

impl Contender for Generator {
    fn warm_up(&mut self) {
        (0..2 * self.cases.len().div_ceil(BATCH)).for_each(|_| self.exchange(BATCH));
    }

    fn sent_and_lost(&self) -> (usize, usize) {
        (self.sent, self.lost)
    }

    fn exchange(&mut self, count: usize) {
        static NEXT_LABEL: AtomicU32 = AtomicU32::new(0);
        let Self { sockets, cases, queries, replies, sent, .. } = self;
        sockets.rotate_left(1);
        let first = *sent;
        let socket = &sockets[0];
        let case = |slot: usize| &cases[(first + slot) % cases.len()];
        for slot in 0..count {
            let case = case(slot);
            let query = &mut queries.bytes[slot];
            query[..case.query.len()].copy_from_slice(&case.query);
            query[..2].copy_from_slice(&((first + slot) as u16).to_be_bytes());
            if let Some(at) = case.unique_label_at {
                let number = NEXT_LABEL.fetch_add(1, Relaxed);
                let label: [u8; UNIQUE_LABEL.len()] =
                    std::array::from_fn(|digit| b'a' + (number >> (4 * digit) & 0xf) as u8);
                query[at..at + UNIQUE_LABEL.len()].copy_from_slice(&label);
            }
            queries.parts[slot].iov_len = case.query.len();
        }
        queries.send(socket, count);
        *sent += count;

        let mut missing = u64::MAX >> (64 - count);
        while missing != 0 {
            let received = replies.receive(socket, missing.count_ones() as usize);
            if received.len() == 0 {
                break;
            }
            for reply in received {
                let id = u16::from_be_bytes([reply[0], reply[1]]);
                // Ignore a late reply to an earlier batch, which has already been counted as lost.
                let slot = usize::from(id.wrapping_sub(first as u16));
                if slot < count {
                    let query = &queries.bytes[slot][..queries.parts[slot].iov_len];
                    let is_right = if self.is_reflected {
                        reply[2] == query[2] | 0x80 && reply[3..] == query[3..]
                    } else {
                        case(slot).is_answered_by(query, reply) == Some(true)
                    };
                    assert!(is_right, "a wrong reply: {:?}", Message::from_vec(reply));
                    missing &= !(1 << slot);
                }
            }
        }
        self.lost += missing.count_ones() as usize;
    }
}
