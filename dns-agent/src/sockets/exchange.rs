//! One attempt on the wire, with a random port and a random ID.

use std::{io, net::SocketAddr};

use hickory_proto::op::ResponseCode;
use reflex_core::{
    forwarder::{Attempt, AttemptResult, Delivery, Origin},
    upstream::{Transport, Upstream},
    wire::{OutgoingQuery, Question, Sections, UnusableReply},
};
use tokio::{
    net::TcpStream,
    sync::{Semaphore, SemaphorePermit},
    time::{Duration, Instant, sleep_until, timeout, timeout_at},
};

use super::{
    as_pod::{PodReply, PodSender},
    datagram::QuerySocket,
    outgoing::{encode, open_brief_stream},
    pool,
    slots::Slot,
    tcp,
};

const TCP_RETRY_TIMEOUT: Duration = Duration::from_secs(2);
/// A client that has another path waits for TCP only this long, plus three round trips. TCP may be
/// dropped on the way, where UDP would bring the client all that it needs.
const TCP_RETRY_GRACE: Duration = Duration::from_millis(50);
/// After a reply to another question, the real one gets this long to follow it.
const MISMATCH_GRACE: Duration = Duration::from_millis(20);
const ASK_ONCE_TIMEOUT: Duration = Duration::from_secs(1);

/// The bytes of the replies that are parsed and not yet dealt with. Parsed, a reply is many times
/// its size.
static PARSED_BYTES: Semaphore = Semaphore::const_new(1 << 16);

pub struct Exchanged {
    pub result: AttemptResult,
    /// The caller releases it, when that delays no client.
    pub socket: Option<QuerySocket>,
    /// Whether the reply was about another question.
    is_mismatch: bool,
    _room: Option<SemaphorePermit<'static>>,
}

impl Exchanged {
    pub fn is_success(&self) -> bool {
        self.has_reply(|reply| reply.rcode() == ResponseCode::NoError)
    }

    fn has_reply(&self, holds: impl FnOnce(&Sections) -> bool) -> bool {
        matches!(&self.result, AttemptResult::Reply(reply) if holds(reply))
    }
}

/// Asks as `pod`, or else as the node. `None` if nothing came in time.
pub async fn exchange(attempt: &Attempt, pod: Option<PodSender>) -> Option<Exchanged> {
    if attempt.sent_at > std::time::Instant::now() {
        sleep_until(attempt.sent_at.into()).await;
    }
    let asking = async {
        match &pod {
            Some(pod) => Box::pin(ask_as_pod(pod, attempt)).await,
            None => ask(attempt.server, &attempt.question, attempt.delivery).await,
        }
    };
    let exchanged = timeout_at(attempt.expires_at.into(), asking).await.ok()?;
    Some(exchanged.unwrap_or_else(|error| {
        let result = match error.raw_os_error() {
            _ if pod.is_some() => AttemptResult::NotSent,
            Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM | libc::ENOSPC) => {
                AttemptResult::NotSent
            }
            // The node has no free port.
            Some(libc::EAGAIN | libc::EADDRINUSE) => AttemptResult::NotSent,
            _ => AttemptResult::Unreachable,
        };
        Exchanged { result, socket: None, is_mismatch: false, _room: None }
    }))
}

/// Asks for `explain` or `doctor`. It changes no server's health, and spends no budget.
pub async fn ask_once(server: Upstream, question: &Question) -> Option<Sections> {
    match timeout(ASK_ONCE_TIMEOUT, ask(server, question, Delivery::OWN_WHOLE)).await {
        Ok(Ok(Exchanged { result: AttemptResult::Reply(reply), .. })) => Some(reply),
        _ => None,
    }
}

/// The same, on a connection of its own.
pub async fn ask_once_over_tcp(server: SocketAddr, question: &Question) -> Option<Sections> {
    let query = encode(question, true).ok()?;
    let asking = async { tcp::exchange(&mut connect(server).await?, query.bytes()).await };
    query.read_reply(&timeout(ASK_ONCE_TIMEOUT, asking).await.ok()?.ok()?)?.ok()
}

/// A truncated reply is passed on as it is, since the hooks cannot vouch for a longer one.
async fn ask_as_pod(pod: &PodSender, attempt: &Attempt) -> io::Result<Exchanged> {
    let query = encode(&attempt.question, true)?;
    let PodReply::FromOutside(reply) = pod.ask(attempt.server.address, &query).await? else {
        return Err(io::ErrorKind::PermissionDenied.into());
    };
    let exchanged = parse(&query, &reply).await;
    // The pod may have sent a query of its own with this port and ID, and without validation.
    let is_asked_for = |it: &Exchanged| {
        attempt.question.checking_disabled || !it.has_reply(|reply| reply.checking_disabled)
    };
    Ok(exchanged.filter(is_asked_for).ok_or(io::ErrorKind::InvalidData)?)
}

async fn ask(server: Upstream, question: &Question, delivery: Delivery) -> io::Result<Exchanged> {
    let mut query = encode(question, true)?;
    // The futures for TCP are boxed, because they are large and seldom needed.
    let Transport::Udp { tcp_port } = server.transport else {
        let reply = Box::pin(pool::ask(server, delivery.origin, &question.name, &query)).await?;
        return Ok(parse(&query, &reply.message).await.ok_or(io::ErrorKind::InvalidData)?);
    };
    let tcp_address = SocketAddr::new(server.address.ip(), tcp_port);
    if delivery.prefers_tcp
        && let Some(exchanged) = Box::pin(try_tcp(tcp_address, delivery.origin, &query)).await
    {
        return Ok(exchanged);
    }
    let sent_at = Instant::now();
    let socket = QuerySocket::connect(server.address)?;
    socket.send(query.bytes())?;
    let (mut message, mut exchanged) = receive(&socket, &query).await?;
    // This is how a server without EDNS replies.
    if exchanged.has_reply(|reply| reply.rcode() == ResponseCode::FormErr) {
        drop(exchanged);
        query = encode(question, false)?;
        socket.send(query.bytes())?;
        (message, exchanged) = receive(&socket, &query).await?;
    }
    if exchanged.has_reply(Sections::is_truncated) {
        drop(exchanged);
        let brief = TCP_RETRY_TIMEOUT.min(TCP_RETRY_GRACE + 3 * sent_at.elapsed());
        let patience = if delivery.needs_whole_reply { TCP_RETRY_TIMEOUT } else { brief };
        let asking = async {
            let _slot = Slot::take(delivery.origin).await;
            ask_over_tcp(connect(tcp_address).await?, &query).await
        };
        let retry = timeout(patience, Box::pin(asking));
        exchanged = match retry.await {
            Ok(Ok(whole)) => whole,
            // The client gets the truncated reply, which still has TC set.
            _ => parse(&query, &message).await.ok_or(io::ErrorKind::InvalidData)?,
        };
    }
    Ok(Exchanged { socket: Some(socket), ..exchanged })
}

/// `None` if the message is no reply to `query`.
async fn parse(query: &OutgoingQuery, message: &[u8]) -> Option<Exchanged> {
    let room = PARSED_BYTES.acquire_many(message.len() as u32).await.ok();
    let reply = query.read_reply(message)?;
    let is_mismatch = reply == Err(UnusableReply::OtherQuestion);
    let result = reply.map_or(AttemptResult::Garbled, AttemptResult::Reply);
    Some(Exchanged { result, socket: None, is_mismatch, _room: room })
}

/// Skips every datagram that is not a reply to `query`.
async fn receive(socket: &QuerySocket, query: &OutgoingQuery) -> io::Result<(Vec<u8>, Exchanged)> {
    let next = async |skips_mismatches: bool| loop {
        let message = socket.receive().await?;
        let exchanged = parse(query, &message).await;
        if let Some(exchanged) = exchanged.filter(|it| !(skips_mismatches && it.is_mismatch)) {
            return io::Result::Ok((message, exchanged));
        }
    };
    let (message, mut first) = next(false).await?;
    if first.is_mismatch {
        first._room = None;
        if let Ok(real) = Box::pin(timeout(MISMATCH_GRACE, next(true))).await {
            return real;
        }
    }
    Ok((message, first))
}

/// `None` if UDP has the better chance.
async fn try_tcp(server: SocketAddr, origin: Origin, query: &OutgoingQuery) -> Option<Exchanged> {
    let _slot = Slot::take_spare(origin)?;
    let connection = timeout(TCP_RETRY_GRACE, connect(server)).await.ok()?.ok()?;
    let exchanged = ask_over_tcp(connection, query).await.ok();
    exchanged.filter(|it| !it.has_reply(|reply| reply.rcode() == ResponseCode::FormErr))
}

async fn connect(server: SocketAddr) -> io::Result<TcpStream> {
    open_brief_stream(server)?.connect(server).await
}

async fn ask_over_tcp(mut connection: TcpStream, query: &OutgoingQuery) -> io::Result<Exchanged> {
    let reply = tcp::exchange(&mut connection, query.bytes()).await?;
    Ok(parse(query, &reply).await.ok_or(io::ErrorKind::InvalidData)?)
}
