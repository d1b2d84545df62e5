//! The open connections to `tcp://` and `tls://` servers.
//!
//! Many servers answer a connection's queries one by one, so a slow name would hold up those behind
//! it. A query gets a connection to itself until similar names have many, and is then pipelined
//! behind those. So a domain that hangs holds up no other.

use std::{
    cell::RefCell,
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use hickory_net::{
    runtime::{TokioRuntimeProvider, iocompat::AsyncIoTokioAsStd},
    tcp::{TcpClientStream, TcpStream},
    xfer::{DnsExchange, DnsHandle, DnsMultiplexer, FirstAnswer},
};
use hickory_proto::{
    op::{DnsRequest, Message},
    rr::Name,
};
use reflex_core::{
    upstream::{Transport, Upstream},
    wire::OutgoingQuery,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::OnceCell,
    task::JoinHandle,
    time::timeout,
};
use tracing::warn;

use super::{outgoing::open_stream, tls};

const MAX_CONNECTIONS: usize = 128;
/// Of those, the most for the names with one parent, and for those with the same last two labels.
const MAX_FOR_PARENT: usize = 8;
const MAX_FOR_DOMAIN: usize = 32;
/// A connection that has been busy for this long is the last to be pipelined on.
const SLOW: Duration = Duration::from_millis(200);
const MAX_PIPELINED: usize = 128;
/// A firewall may forget a connection that is idle for long, and then drop its packets.
const IDLE: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Longer than any attempt.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// A server may close a connection at any time, with queries on it.
const TRIES: usize = 3;
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

thread_local!(static POOLS: RefCell<HashMap<Upstream, Pool>> = RefCell::default());

#[derive(Default)]
struct Pool {
    slots: Vec<Slot>,
    warned_at: Option<Instant>,
}

struct Slot {
    /// Every other reference to it is a query on it.
    connection: Arc<Connection>,
    /// The last query that it got while it was idle, and when.
    name: Name,
    taken_at: Instant,
}

impl Slot {
    fn queries(&self) -> usize {
        Arc::strong_count(&self.connection) - 1
    }
}

#[derive(Default)]
struct Connection {
    open: OnceCell<Open>,
    /// It has left a query unanswered, so it gets no more.
    is_retired: AtomicBool,
}

struct Open {
    exchange: DnsExchange<TokioRuntimeProvider>,
    task: JoinHandle<()>,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// A query's use of a connection.
struct Turn {
    connection: Arc<Connection>,
    was_answered: bool,
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.connection.is_retired.fetch_or(!self.was_answered, Relaxed);
    }
}

impl Pool {
    /// A slow query may mean that its connection is dead, and then older ones are likely to be too.
    fn close_idle(&mut self, now: Instant) {
        let slow = self.slots.iter().filter(|it| it.queries() > 0 && now >= it.taken_at + SLOW);
        let doubted_until = slow.map(|slot| slot.taken_at).max();
        self.slots.retain(|slot @ Slot { connection, .. }| {
            let has_closed = connection.open.get().is_some_and(|open| open.task.is_finished());
            let is_wanted = now < slot.taken_at + IDLE
                && Some(slot.taken_at) > doubted_until
                && !connection.is_retired.load(Relaxed);
            !has_closed && (is_wanted || slot.queries() > 0)
        });
    }

    /// `None` if every connection that the name may use is full.
    fn choose(&mut self, name: Name, now: Instant) -> Option<Turn> {
        self.close_idle(now);
        let [parent, domain] = [name.base_name(), name.trim_to(2)];
        let busy = || self.slots.iter().filter(|slot| slot.queries() > 0);
        let groups = [
            (Vec::from_iter(busy().filter(|it| it.name.base_name() == parent)), MAX_FOR_PARENT),
            (Vec::from_iter(busy().filter(|it| domain.zone_of(&it.name))), MAX_FOR_DOMAIN),
            (Vec::from_iter(busy()), MAX_CONNECTIONS),
        ];
        // The root and the top-level domains group nothing.
        let mut full = groups.iter().skip(3_usize.saturating_sub(name.num_labels().into()));
        let connection = match full.find(|(slots, most)| slots.len() >= *most) {
            Some((slots, _)) => {
                let with_room = slots.iter().filter(|slot| slot.queries() < MAX_PIPELINED);
                with_room
                    .min_by_key(|it| {
                        (
                            it.connection.is_retired.load(Relaxed),
                            now >= it.taken_at + SLOW,
                            it.queries(),
                        )
                    })?
                    .connection
                    .clone()
            }
            None => {
                let idle = self.slots.iter().position(|slot| slot.queries() == 0);
                let connection =
                    idle.map(|at| self.slots.remove(at).connection).unwrap_or_default();
                // The last used comes first, so that the others are left to expire.
                self.slots.insert(0, Slot { connection: connection.clone(), name, taken_at: now });
                connection
            }
        };
        Some(Turn { connection, was_answered: false })
    }
}

/// Must be called now and then, on the thread that asks.
pub fn close_idle_connections(now: Instant) {
    POOLS.with_borrow_mut(|pools| pools.values_mut().for_each(|pool| pool.close_idle(now)));
}

fn with_pool<T>(server: Upstream, work: impl FnOnce(&mut Pool) -> T) -> T {
    POOLS.with_borrow_mut(|pools| work(pools.entry(server).or_default()))
}

pub async fn ask(server: Upstream, query: &OutgoingQuery) -> io::Result<Vec<u8>> {
    let request = DnsRequest::from(Message::from_vec(query.bytes()).map_err(io::Error::other)?);
    let name = request.queries.first().map(|query| query.name.clone()).unwrap_or_default();
    for _ in 0..TRIES {
        let turn = with_pool(server, |pool| pool.choose(name.clone(), Instant::now()));
        let mut turn = turn.ok_or(io::Error::from_raw_os_error(libc::ENOBUFS))?;
        let opening = turn.connection.open.get_or_try_init(|| connect(server));
        let open = timeout(CONNECT_TIMEOUT, opening).await??;
        if let Ok(reply) = open.exchange.send(request.clone()).first_answer().await {
            turn.was_answered = true;
            // The connection has given the query an ID that is free on it.
            let mut reply = reply.into_buffer();
            reply[..size_of::<u16>()].copy_from_slice(&query.id().to_be_bytes());
            return Ok(reply);
        }
    }
    Err(io::ErrorKind::ConnectionReset.into())
}

async fn connect(server: Upstream) -> io::Result<Open> {
    let stream = open_stream(server.address)?.connect(server.address).await?;
    let Transport::Tls { name } = server.transport else {
        return Ok(multiplex(stream, server.address));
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
    Ok(multiplex(stream, server.address))
}

fn multiplex(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + Sync + 'static,
    server: SocketAddr,
) -> Open {
    let (stream, sender) =
        TcpStream::from_stream_with_buffer_size(AsyncIoTokioAsStd(stream), server, MAX_PIPELINED);
    let multiplexer = DnsMultiplexer::new(TcpClientStream::from_stream(stream), sender)
        .with_timeout(REPLY_TIMEOUT)
        .with_max_active_requests(2 * MAX_PIPELINED);
    let (exchange, work) = DnsExchange::from_stream(multiplexer);
    Open { exchange, task: tokio::spawn(work) }
}
