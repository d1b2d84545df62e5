//! One connection that carries several queries at once.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, LazyLock, Mutex, MutexGuard},
    task::{Context, Poll},
    time::Duration,
};

use dns_common::wire::{HEADER_LEN, flag};
use futures::{Stream, StreamExt};
use hickory_net::{
    NetError,
    runtime::{TokioRuntimeProvider, iocompat::AsyncIoTokioAsStd},
    tcp::{TcpClientStream, TcpStream},
    xfer::{DnsClientStream, DnsExchange, DnsHandle, DnsMultiplexer, FirstAnswer},
};
use hickory_proto::op::{DnsRequest, SerialMessage};
use reflex_core::forwarder::{MAX_PIPELINED, Origin, Shares};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::JoinHandle,
};

/// Longer than any attempt.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// For the replies that wait to be parsed. A short one needs none, so long ones cannot crowd it out.
static LONG_REPLY_BYTES: LazyLock<Mutex<Shares>> = LazyLock::new(|| Shares::new(4 << 20).into());
const SHORT_REPLY: usize = 2 << 10;

pub struct Reply {
    pub message: Vec<u8>,
    /// Whose share of `LONG_REPLY_BYTES` it takes, if it is long.
    payer: Option<Origin>,
}

impl Reply {
    /// `None` if there is no room for it.
    fn new(message: Vec<u8>, origin: Origin) -> Option<Self> {
        let payer = (message.len() > SHORT_REPLY).then_some(origin);
        let has_room = payer.is_none() || lock(&LONG_REPLY_BYTES).try_take(origin, message.len());
        has_room.then(|| Self { message, payer })
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if let Some(origin) = self.payer {
            lock(&LONG_REPLY_BYTES).give_back(origin, self.message.len());
        }
    }
}

#[derive(Default)]
struct Inbox {
    /// Whose query has each ID is known only to the multiplexer. Nearly always, those on one
    /// connection are one client's.
    last_asker: Option<Origin>,
    /// By their IDs on the connection. One that had no room is missing.
    replies: HashMap<u16, Reply>,
    /// The queries that have had no reply.
    unanswered: usize,
}

impl Inbox {
    fn expect_reply(&mut self, origin: Origin) {
        // These are duplicates, or replies to nothing.
        if self.unanswered == 0 {
            self.replies.clear();
        }
        self.unanswered += 1;
        self.last_asker = Some(origin);
    }

    fn take_reply(&mut self, id: u16) -> Option<Reply> {
        self.unanswered -= 1;
        self.replies.remove(&id)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics")
}

pub struct Multiplexed {
    inbox: Arc<Mutex<Inbox>>,
    exchange: DnsExchange<TokioRuntimeProvider>,
    task: JoinHandle<()>,
}

impl Multiplexed {
    pub fn new(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static,
        server: SocketAddr,
    ) -> Self {
        let stream = AsyncIoTokioAsStd(stream);
        let (stream, sender) =
            TcpStream::from_stream_with_buffer_size(stream, server, MAX_PIPELINED);
        let inbox = Arc::<Mutex<Inbox>>::default();
        let replies =
            Headers { stream: TcpClientStream::from_stream(stream), inbox: inbox.clone() };
        let multiplexer = DnsMultiplexer::new(replies, sender)
            .with_timeout(REPLY_TIMEOUT)
            .with_max_active_requests(2 * MAX_PIPELINED);
        let (exchange, work) = DnsExchange::from_stream(multiplexer);
        Self { inbox, exchange, task: tokio::spawn(work) }
    }

    pub fn has_closed(&self) -> bool {
        self.task.is_finished()
    }

    /// `None` if the connection has ended. The reply has the query's own ID, whichever one was free
    /// on the connection.
    pub async fn ask(&self, origin: Origin, query: &DnsRequest) -> Option<io::Result<Reply>> {
        lock(&self.inbox).expect_reply(origin);
        let header = self.exchange.send(query.clone()).first_answer().await.ok()?;
        let reply = lock(&self.inbox).take_reply(header.metadata.id);
        Some(reply.ok_or(io::Error::from_raw_os_error(libc::ENOBUFS)).map(|mut reply| {
            reply.message[..size_of::<u16>()].copy_from_slice(&query.metadata.id.to_be_bytes());
            reply
        }))
    }
}

impl Drop for Multiplexed {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Shows the multiplexer only an empty header for each reply. It would parse a whole one with no
/// bound on memory, and drop it if it could not, so that its query would wait for the deadline.
struct Headers<S> {
    stream: S,
    inbox: Arc<Mutex<Inbox>>,
}

impl<S> Headers<S> {
    fn set_aside(&self, reply: SerialMessage) -> SerialMessage {
        let (message, server) = reply.into_parts();
        let Some(&id) = message.first_chunk() else { return SerialMessage::new(message, server) };
        let mut inbox = lock(&self.inbox);
        // A reply that nobody waits for stays for as long as the connection is busy.
        if inbox.replies.len() < 2 * MAX_PIPELINED
            && let Some(reply) = inbox.last_asker.and_then(|origin| Reply::new(message, origin))
        {
            inbox.replies.insert(u16::from_be_bytes(id), reply);
        }
        let mut header = [id, flag::RESPONSE.to_be_bytes()].concat();
        header.resize(HEADER_LEN, 0);
        SerialMessage::new(header, server)
    }
}

impl<S: DnsClientStream> Stream for Headers<S> {
    type Item = Result<SerialMessage, NetError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        self.stream.poll_next_unpin(context).map_ok(|reply| self.set_aside(reply))
    }
}

impl<S: DnsClientStream> DnsClientStream for Headers<S> {
    type Time = S::Time;

    fn name_server_addr(&self) -> SocketAddr {
        self.stream.name_server_addr()
    }
}
