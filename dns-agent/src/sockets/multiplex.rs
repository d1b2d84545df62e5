//! One connection that carries several queries at once.

use std::{
    net::SocketAddr,
    pin::Pin,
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
use hickory_proto::op::{DnsRequest, Message, SerialMessage};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::JoinHandle,
};

pub const MAX_PIPELINED: usize = 128;
/// Longer than any attempt.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Multiplexed {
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
        let replies = ReadableReplies(TcpClientStream::from_stream(stream));
        let multiplexer = DnsMultiplexer::new(replies, sender)
            .with_timeout(REPLY_TIMEOUT)
            .with_max_active_requests(2 * MAX_PIPELINED);
        let (exchange, work) = DnsExchange::from_stream(multiplexer);
        Self { exchange, task: tokio::spawn(work) }
    }

    pub fn has_closed(&self) -> bool {
        self.task.is_finished()
    }

    /// The reply has the query's own ID, whichever one was free on the connection.
    pub async fn ask(&self, query: &DnsRequest) -> Option<Vec<u8>> {
        let mut reply = self.exchange.send(query.clone()).first_answer().await.ok()?.into_buffer();
        reply[..size_of::<u16>()].copy_from_slice(&query.metadata.id.to_be_bytes());
        Some(reply)
    }
}

impl Drop for Multiplexed {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The multiplexer drops a reply that it cannot parse, and its query would wait for the deadline.
/// So such a reply is replaced by an empty one, which ends the query and answers no question.
struct ReadableReplies<S>(S);

fn make_readable(reply: SerialMessage) -> SerialMessage {
    match reply.bytes().first_chunk::<2>() {
        Some(id) if Message::from_vec(reply.bytes()).is_err() => {
            let mut empty = [*id, flag::RESPONSE.to_be_bytes()].concat();
            empty.resize(HEADER_LEN, 0);
            SerialMessage::new(empty, reply.addr())
        }
        _ => reply,
    }
}

impl<S: DnsClientStream> Stream for ReadableReplies<S> {
    type Item = Result<SerialMessage, NetError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context).map_ok(make_readable)
    }
}

impl<S: DnsClientStream> DnsClientStream for ReadableReplies<S> {
    type Time = S::Time;

    fn name_server_addr(&self) -> SocketAddr {
        self.0.name_server_addr()
    }
}
