//! One attempt on the wire: a socket of its own, a random ID, and TCP if the reply is cut.

use std::{cell::RefCell, io, net::SocketAddr};

use dns_common::{
    maps::AGENT_HOP_LIMIT,
    wire::{HEADER_LEN, flag},
};
use hickory_proto::op::{Message, ResponseCode};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::Interest,
    net::{TcpStream, UdpSocket},
    time::{Duration, sleep_until, timeout, timeout_at},
};

use super::stream;
use crate::{
    resolver::{Attempt, Outcome, Server},
    wire::{Question, Sections},
};

const TCP_TIMEOUT: Duration = Duration::from_secs(2);
const LOOK_TIMEOUT: Duration = Duration::from_secs(1);

thread_local! {
    /// Some servers send more than they were offered.
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; u16::MAX.into()]);
    /// For each family, the next attempt's socket. It has no port until then.
    static SPARES: RefCell<[Option<Socket>; 2]> = const { RefCell::new([None, None]) };
}

/// Closing a socket takes time, so it is left for when the client has its reply.
pub type Spent = Option<UdpSocket>;

/// `None` if nothing came in time.
pub async fn exchange(attempt: &Attempt) -> Option<(Outcome, Spent)> {
    if attempt.sent_at > std::time::Instant::now() {
        sleep_until(attempt.sent_at.into()).await;
    }
    let asking = ask(attempt.server, &attempt.question);
    let result = timeout_at(attempt.expires_at.into(), asking).await.ok()?;
    Some(result.unwrap_or_else(|error| match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM | libc::EAGAIN) => {
            (Outcome::NotSent, None)
        }
        _ => (Outcome::Unreachable, None),
    }))
}

/// For a look at what a server says, outside of the resolver's own accounts.
pub async fn ask_once(server: Option<Server>, question: &Question) -> Option<Sections> {
    match timeout(LOOK_TIMEOUT, ask(server?, question)).await {
        Ok(Ok((Outcome::Reply(reply), _))) => Some(reply),
        _ => None,
    }
}

async fn ask(server: Server, question: &Question) -> io::Result<(Outcome, Spent)> {
    let mut query = encode(question, true)?;
    let socket = send_first(server.address, &query)?;
    let mut outcome = receive(&socket, &query).await?;
    if matches!(&outcome, Outcome::Reply(reply) if reply.rcode() == ResponseCode::FormErr) {
        query = encode(question, false)?;
        socket.send(&query.bytes).await?;
        outcome = receive(&socket, &query).await?;
    }
    if let Outcome::Reply(Sections { flags, .. }) = outcome
        && flags & flag::TRUNCATED != 0
    {
        let mut address = server.address;
        address.set_port(server.tcp_port);
        // Without TCP, the cut reply is the best that there is. It still says that it is cut.
        if let Ok(Ok(Some(whole))) = timeout(TCP_TIMEOUT, over_tcp(address, &query)).await {
            outcome = whole;
        }
    }
    Ok((outcome, Some(socket)))
}

fn open(server: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(server), Type::DGRAM.nonblocking(), None)?;
    if server.is_ipv4() {
        socket.set_ttl_v4(AGENT_HOP_LIMIT.into())?;
    } else {
        socket.set_unicast_hops_v6(AGENT_HOP_LIMIT.into())?;
    }
    Ok(socket)
}

/// The kernel picks a random port, and lets only this server's packets and errors in. All that can
/// wait is done while the server is at work.
fn send_first(server: SocketAddr, query: &Encoded) -> io::Result<UdpSocket> {
    SPARES.with_borrow_mut(|spares| {
        let spare = &mut spares[usize::from(server.is_ipv6())];
        let socket = spare.take().map_or_else(|| open(server), Ok)?;
        socket.connect(&server.into())?;
        socket.send(&query.bytes)?;
        *spare = open(server).ok();
        UdpSocket::from_std(socket.into())
    })
}

struct Encoded {
    bytes: Vec<u8>,
    question_end: usize,
}

fn encode(question: &Question, with_edns: bool) -> io::Result<Encoded> {
    let bytes =
        question.to_message(rand::random(), with_edns).to_vec().map_err(io::Error::other)?;
    let question_end = bytes.len() - if with_edns { dns_common::wire::OPT_LEN } else { 0 };
    Ok(Encoded { bytes, question_end })
}

async fn receive(socket: &UdpSocket, query: &Encoded) -> io::Result<Outcome> {
    let read = || {
        BUFFER.with_borrow_mut(|buffer| {
            let len = io::Read::read(&mut &*socket2::SockRef::from(socket), buffer)?;
            Ok(read_reply(query, &buffer[..len]))
        })
    };
    loop {
        if let Some(outcome) = socket.async_io(Interest::READABLE | Interest::ERROR, read).await? {
            return Ok(outcome);
        }
    }
}

async fn over_tcp(server: SocketAddr, query: &Encoded) -> io::Result<Option<Outcome>> {
    let mut connection = TcpStream::connect(server).await?;
    stream::write(&mut connection, &query.bytes).await?;
    Ok(read_reply(query, &stream::read(&mut connection).await?))
}

/// `None` for anything but a reply to this very query.
fn read_reply(query: &Encoded, reply: &[u8]) -> Option<Outcome> {
    let header = reply.first_chunk::<HEADER_LEN>()?;
    let [flags, questions] = [2, 4].map(|at| u16::from_be_bytes([header[at], header[at + 1]]));
    // The response bit and the opcode.
    if header[..2] != query.bytes[..2] || flags & 0xf800 != flag::RESPONSE {
        return None;
    }
    let bare = Sections { flags: flags & (flag::RCODE | flag::TRUNCATED), ..Sections::default() };
    if questions == 0 {
        // Some servers turn a query down without repeating it. That is never cached.
        let is_refusal = matches!(
            bare.rcode(),
            ResponseCode::FormErr
                | ResponseCode::ServFail
                | ResponseCode::NotImp
                | ResponseCode::Refused
        );
        return is_refusal.then_some(Outcome::Reply(bare));
    }
    let (name, tail) = query.bytes[HEADER_LEN..query.question_end].split_last_chunk::<4>()?;
    let (its_name, its_tail) =
        reply.get(HEADER_LEN..query.question_end)?.split_last_chunk::<4>()?;
    if questions != 1 || !name.eq_ignore_ascii_case(its_name) || tail != its_tail {
        return None;
    }
    Some(match Message::from_vec(reply) {
        Ok(message) => Outcome::Reply(message.into()),
        Err(_) if flags & flag::TRUNCATED != 0 => Outcome::Reply(bare),
        Err(_) => Outcome::Garbled,
    })
}
