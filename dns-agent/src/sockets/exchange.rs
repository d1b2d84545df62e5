//! One attempt on the wire, with a socket of its own and a random ID.

use std::{cell::RefCell, io, net::SocketAddr};

use dns_common::{maps::AGENT_HOP_LIMIT, wire::flag};
use futures::{SinkExt, TryStreamExt};
use hickory_proto::op::ResponseCode;
use reflex_core::{
    forwarder::{Attempt, AttemptResult},
    upstream::{Transport, Upstream},
    wire::{OutgoingQuery, Question, Sections},
};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::Interest,
    net::{TcpStream, UdpSocket},
    time::{Duration, sleep_until, timeout, timeout_at},
};

use super::framing;

const TCP_RETRY_TIMEOUT: Duration = Duration::from_secs(2);
const ASK_ONCE_TIMEOUT: Duration = Duration::from_secs(1);

thread_local! {
    /// It fits any datagram, because some servers send more than they were offered.
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; u16::MAX.into()]);
    /// For each family, the next attempt's socket. It has no port until then.
    static SPARES: RefCell<[Option<Socket>; 2]> = const { RefCell::new([None, None]) };
}

pub struct Exchanged {
    pub result: AttemptResult,
    /// The caller closes it, when that delays no client.
    pub socket: Option<UdpSocket>,
}

/// `None` if nothing came in time.
pub async fn exchange(attempt: &Attempt) -> Option<Exchanged> {
    if attempt.sent_at > std::time::Instant::now() {
        sleep_until(attempt.sent_at.into()).await;
    }
    let asking = ask(attempt.server, &attempt.question);
    let exchanged = timeout_at(attempt.expires_at.into(), asking).await.ok()?;
    Some(exchanged.unwrap_or_else(|error| {
        let result = match error.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM | libc::EAGAIN) => {
                AttemptResult::NotSent
            }
            _ => AttemptResult::Unreachable,
        };
        Exchanged { result, socket: None }
    }))
}

/// Asks for `explain` or `doctor`. It changes no server's health, and spends no budget.
pub async fn ask_once(server: Upstream, question: &Question) -> Option<Sections> {
    match timeout(ASK_ONCE_TIMEOUT, ask(server, question)).await {
        Ok(Ok(Exchanged { result: AttemptResult::Reply(reply), .. })) => Some(reply),
        _ => None,
    }
}

async fn ask(server: Upstream, question: &Question) -> io::Result<Exchanged> {
    let mut query = encode(question, true)?;
    if server.transport == Transport::Tcp {
        return Ok(Exchanged { result: ask_over_tcp(server, &query).await?, socket: None });
    }
    let socket = send_over_udp(server.address, &query)?;
    let mut result = receive(&socket, &query).await?;
    // This is how a server without EDNS replies.
    if matches!(&result, AttemptResult::Reply(reply) if reply.rcode() == ResponseCode::FormErr) {
        query = encode(question, false)?;
        socket.send(query.bytes()).await?;
        result = receive(&socket, &query).await?;
    }
    // If TCP fails, the client gets the truncated reply, which still has TC set.
    if matches!(&result, AttemptResult::Reply(reply) if reply.flags & flag::TRUNCATED != 0)
        && let Ok(Ok(whole)) =
            timeout(TCP_RETRY_TIMEOUT, ask_over_tcp(server.over_tcp(), &query)).await
    {
        result = whole;
    }
    Ok(Exchanged { result, socket: Some(socket) })
}

fn encode(question: &Question, with_edns: bool) -> io::Result<OutgoingQuery> {
    OutgoingQuery::new(question, rand::random(), with_edns).map_err(io::Error::other)
}

fn result_of(query: &OutgoingQuery, message: &[u8]) -> Option<AttemptResult> {
    Some(query.read_reply(message)?.map_or(AttemptResult::Garbled, AttemptResult::Reply))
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

/// Connecting makes the kernel pick a random port, and let in only this server's packets and errors.
/// The next socket is opened after sending, while the server works on this query.
fn send_over_udp(server: SocketAddr, query: &OutgoingQuery) -> io::Result<UdpSocket> {
    SPARES.with_borrow_mut(|spares| {
        let spare = &mut spares[usize::from(server.is_ipv6())];
        let socket = spare.take().map_or_else(|| open(server), Ok)?;
        socket.connect(&server.into())?;
        socket.send(query.bytes())?;
        *spare = open(server).ok();
        UdpSocket::from_std(socket.into())
    })
}

/// Skips every datagram that is not a reply to `query`.
async fn receive(socket: &UdpSocket, query: &OutgoingQuery) -> io::Result<AttemptResult> {
    let read = || {
        BUFFER.with_borrow_mut(|buffer| {
            let len = io::Read::read(&mut &*socket2::SockRef::from(socket), buffer)?;
            Ok(result_of(query, &buffer[..len]))
        })
    };
    loop {
        if let Some(result) = socket.async_io(Interest::READABLE | Interest::ERROR, read).await? {
            return Ok(result);
        }
    }
}

async fn ask_over_tcp(server: Upstream, query: &OutgoingQuery) -> io::Result<AttemptResult> {
    let mut connection = TcpStream::connect(server.address).await?;
    let (mut reader, mut writer) = framing::split(&mut connection);
    writer.send(bytes::Bytes::copy_from_slice(query.bytes())).await?;
    let reply = reader.try_next().await?.ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(result_of(query, &reply).ok_or(io::ErrorKind::InvalidData)?)
}
