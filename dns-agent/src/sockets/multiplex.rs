//! One connection that carries several queries at once.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Mutex},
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
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{Semaphore, SemaphorePermit},
    task::JoinHandle,
};

pub const MAX_PIPELINED: usize = 128;
/// Longer than any attempt.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// For the replies that wait to be parsed. A short one needs none, so long ones cannot crowd it out.
static LONG_REPLY_BYTES: Semaphore = Semaphore::const_new(4 << 20);
const SHORT_REPLY: usize = 2 << 10;

pub struct Reply {
    pub message: Vec<u8>,
    _room: Option<SemaphorePermit<'static>>,
}

/// The replies that have come, by their IDs on the connection. One that had no room is missing.
type Inbox = Arc<Mutex<HashMap<u16, Reply>>>;

pub struct Multiplexed {
    inbox: Inbox,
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
        let inbox = Inbox::default();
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
    pub async fn ask(&self, query: &DnsRequest) -> Option<io::Result<Reply>> {
        let header = self.exchange.send(query.clone()).first_answer().await.ok()?;
        let reply = self.inbox.lock().expect("nothing panics").remove(&header.metadata.id);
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
    inbox: Inbox,
}

impl<S> Headers<S> {
    fn set_aside(&self, reply: SerialMessage) -> SerialMessage {
        let (message, server) = reply.into_parts();
        let Some(&id) = message.first_chunk() else { return SerialMessage::new(message, server) };
        let is_long = message.len() > SHORT_REPLY;
        let room = is_long.then(|| LONG_REPLY_BYTES.try_acquire_many(message.len() as u32));
        let mut inbox = self.inbox.lock().expect("nothing panics");
        // A reply that nobody waits for stays until the connection ends.
        if let Ok(_room) = room.transpose()
            && inbox.len() < 2 * MAX_PIPELINED
        {
            inbox.insert(u16::from_be_bytes(id), Reply { message, _room });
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
