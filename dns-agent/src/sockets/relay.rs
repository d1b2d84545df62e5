//! Takes a message from a client's connection down the ordinary path, on a connection of its own.
//!
//! A query cannot be put back into a connection, so this is how TCP's are handed back.

use std::{io, net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use hickory_proto::rr::RecordType;
use reflex_core::{
    hooks::NamedNamespace,
    wire::{Query, Question},
};
use reflex_kernel::namespace;
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    time::{sleep, timeout},
};

use super::{outgoing::open_brief_stream, tcp};

/// The Service picks a backend for each connection, so a new one may avoid one that is dead.
const MAX_CONNECTIONS: u32 = 12;
/// The wait before the next, if none is open. It grows with each.
const CONNECT_STEP: Duration = Duration::from_millis(15);
/// The same, once a lookup has been sent.
const REPLY_STEP: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct RelayPath {
    pub server: SocketAddr,
    /// The client's namespace and address. Without them, the node's are used.
    pub pod: Option<(NamedNamespace, SocketAddr)>,
}

impl RelayPath {
    async fn connect(&self) -> io::Result<TcpStream> {
        let socket = match &self.pod {
            None => open_brief_stream(self.server)?,
            Some((namespace, client)) => {
                let socket = namespace::enter(namespace, || open_brief_stream(self.server))??;
                socket.bind(SocketAddr::new(client.ip(), 0))?;
                socket
            }
        };
        socket.connect(self.server).await
    }
}

pub struct Relay {
    /// Set while more replies may come.
    transfer: Option<TcpStream>,
}

enum Step {
    Connected(io::Result<TcpStream>),
    Replied(TcpStream, io::Result<Vec<u8>>),
}

impl Relay {
    /// Returns the first reply. `spend` says whether the budget allows sending a lookup again.
    pub async fn start<F: Future<Output = bool>>(
        path: &RelayPath,
        message: &Bytes,
        spend: impl Fn() -> F,
    ) -> io::Result<(Self, Vec<u8>)> {
        let (mut stream, reply) = timeout(TIMEOUT, race(path, message, spend)).await??;
        let is_transfer = Question::first_in(message)
            .is_some_and(|it| matches!(it.qtype, RecordType::AXFR | RecordType::IXFR));
        // The server closes in turn, after the transfer's last message.
        let has_more = is_transfer && stream.shutdown().await.is_ok();
        Ok((Self { transfer: has_more.then_some(stream) }, reply))
    }

    pub fn is_transfer(&self) -> bool {
        self.transfer.is_some()
    }

    pub async fn next_reply(&mut self) -> Option<Vec<u8>> {
        let reading = tcp::read_message(self.transfer.as_mut()?, u16::MAX.into());
        timeout(TIMEOUT, reading).await.ok()?.ok()
    }
}

/// Only a lookup is ever sent twice.
async fn race<F: Future<Output = bool>>(
    path: &RelayPath,
    message: &Bytes,
    spend: impl Fn() -> F,
) -> io::Result<(TcpStream, Vec<u8>)> {
    let may_repeat = Query::parse(message).is_ok();
    let connect = || path.connect().map(Step::Connected).boxed();
    let mut steps = FuturesUnordered::from_iter([connect()]);
    let (mut opened, mut sent, mut is_connecting) = (1, 0, true);
    loop {
        let pause = match is_connecting {
            _ if steps.is_empty() => Duration::ZERO,
            true => CONNECT_STEP * opened,
            false => REPLY_STEP * sent,
        };
        let may_open = opened < MAX_CONNECTIONS && (may_repeat || sent == 0);
        let step = tokio::select! {
            Some(step) = steps.next() => Some(step),
            () = sleep(pause), if may_open => None,
            else => return Err(io::ErrorKind::ConnectionRefused.into()),
        };
        match step {
            None if !is_connecting && !steps.is_empty() && !spend().await => {}
            None => {
                steps.push(connect());
                (opened, is_connecting) = (opened + 1, true);
            }
            Some(Step::Connected(Ok(mut stream))) if is_connecting => {
                (sent, is_connecting) = (sent + 1, false);
                let exchange = async move {
                    let reply = tcp::exchange(&mut stream, message).await;
                    Step::Replied(stream, reply)
                };
                steps.push(exchange.boxed());
            }
            Some(Step::Connected(_)) => {}
            Some(Step::Replied(stream, Ok(reply))) => return Ok((stream, reply)),
            Some(Step::Replied(_, Err(error))) if !may_repeat => return Err(error),
            Some(Step::Replied(..)) => {}
        }
    }
}
