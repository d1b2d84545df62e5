//! The open connections to `tcp://` and `tls://` servers.

use std::{
    cell::RefCell,
    collections::HashMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use hickory_proto::op::{DnsRequest, Message};
use reflex_core::{
    forwarder::{Connection, ConnectionId, ConnectionPool, Origin},
    upstream::{Transport, Upstream},
    wire::{Name, OutgoingQuery},
};
use tokio::{sync::OnceCell, time::timeout};
use tracing::warn;

use super::{
    multiplex::{Multiplexed, Reply},
    outgoing::open_stream,
    tls,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A server may close a connection at any time, with queries on it.
const TRIES: usize = 3;
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

thread_local!(static POOLS: RefCell<HashMap<Upstream, Pool>> = RefCell::default());

#[derive(Default)]
struct Pool {
    connections: ConnectionPool<LazyConnection>,
    warned_at: Option<Instant>,
}

/// The first query on it opens it.
#[derive(Clone, Default)]
struct LazyConnection(Arc<OnceCell<Multiplexed>>);

impl Connection for LazyConnection {
    fn is_opening(&self) -> bool {
        !self.0.initialized()
    }

    fn has_closed(&self) -> bool {
        self.0.get().is_some_and(Multiplexed::has_closed)
    }
}

/// Gives a connection back, also if its query is cancelled.
struct Turn {
    server: Upstream,
    id: ConnectionId,
    was_answered: bool,
}

impl Drop for Turn {
    fn drop(&mut self) {
        let now = Instant::now();
        with_pool(self.server, |pool| pool.connections.give_back(self.id, self.was_answered, now));
    }
}

/// Must be called now and then, on the thread that asks.
pub fn close_idle_connections(now: Instant) {
    POOLS.with_borrow_mut(|pools| pools.values_mut().for_each(|it| it.connections.close_idle(now)));
}

fn with_pool<T>(server: Upstream, work: impl FnOnce(&mut Pool) -> T) -> T {
    POOLS.with_borrow_mut(|pools| work(pools.entry(server).or_default()))
}

pub async fn ask(
    server: Upstream,
    origin: Origin,
    name: &Name,
    query: &OutgoingQuery,
) -> io::Result<Reply> {
    let request = DnsRequest::from(Message::from_vec(query.bytes()).map_err(io::Error::other)?);
    for _ in 0..TRIES {
        let taken = with_pool(server, |pool| pool.connections.take(origin, name, Instant::now()));
        let (id, connection) = taken.ok_or(io::Error::from_raw_os_error(libc::ENOBUFS))?;
        let mut turn = Turn { server, id, was_answered: false };
        let opening = connection.0.get_or_try_init(|| connect(server));
        let open = timeout(CONNECT_TIMEOUT, opening).await??;
        if let Some(reply) = open.ask(origin, &request).await {
            turn.was_answered = reply.is_ok();
            return reply;
        }
    }
    Err(io::ErrorKind::ConnectionReset.into())
}

async fn connect(server: Upstream) -> io::Result<Multiplexed> {
    let stream = open_stream(server.address)?.connect(server.address).await?;
    let Transport::Tls { name } = server.transport else {
        return Ok(Multiplexed::new(stream, server.address));
    };
    let stream = tls::handshake(stream, name).await.inspect_err(|error| {
        with_pool(server, |pool| {
            if pool.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
                pool.warned_at = Some(Instant::now());
                warn!(
                    "no TLS with {server}: {}. Check its port, the name in its certificate, and \
                     --upstream-ca",
                    error.to_string().escape_debug()
                );
            }
        });
    })?;
    Ok(Multiplexed::new(stream, server.address))
}
