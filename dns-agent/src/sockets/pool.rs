//! The open connections to `tcp://` and `tls://` servers.
//!
//! Many servers answer a connection's queries one by one, so a slow name would hold up those behind
//! it. A query gets a connection to itself, unless its client is opening many or has used its share.
//! It is then pipelined behind that client's own, so a pod whose names hang does not hold up its
//! neighbours' names.

use std::{
    cell::RefCell,
    collections::HashMap,
    io,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use hickory_proto::{
    op::{DnsRequest, Message},
    rr::Name,
};
use reflex_core::{
    forwarder::Origin,
    upstream::{Transport, Upstream},
    wire::OutgoingQuery,
};
use tokio::{sync::OnceCell, time::timeout};
use tracing::warn;

use super::{
    multiplex::{MAX_PIPELINED, Multiplexed, Reply},
    outgoing::open_stream,
    tls,
};

const MAX_CONNECTIONS: usize = 512;
/// A handshake can cost both ends milliseconds. While a client opens this many connections, for one
/// domain or in all, each of them takes up to `BURST_DEPTH` of its queries.
const BURST_FOR_DOMAIN: usize = 8;
const BURST_FOR_CLIENT: usize = 32;
const BURST_DEPTH: usize = 8;
/// A connection that has been busy for this long is the last to be pipelined on.
const SLOW: Duration = Duration::from_millis(200);
/// A firewall may forget a connection that is idle for long, and then drop its packets.
const IDLE: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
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
    /// Of the last query that it got while it was idle: whose it was, the last two labels of its
    /// name, and when it came.
    origin: Origin,
    domain: Name,
    taken_at: Instant,
}

impl Slot {
    fn queries(&self) -> usize {
        Arc::strong_count(&self.connection) - 1
    }
}

#[derive(Default)]
struct Connection {
    open: OnceCell<Multiplexed>,
    /// It has left a query unanswered, so it gets no more.
    is_retired: AtomicBool,
    answered_at: Mutex<Option<Instant>>,
}

impl Connection {
    fn answered_at(&self) -> MutexGuard<'_, Option<Instant>> {
        self.answered_at.lock().expect("nothing panics")
    }
}

/// A query's use of a connection.
struct Turn {
    connection: Arc<Connection>,
    was_answered: bool,
}

impl Drop for Turn {
    fn drop(&mut self) {
        match self.was_answered {
            true => *self.connection.answered_at() = Some(Instant::now()),
            false => self.connection.is_retired.store(true, Relaxed),
        }
    }
}

/// The connection that a query of a burst shares, if its client is opening many of these.
fn burst_slot<'a>(slots: &[&'a Slot], many: usize) -> Option<&'a Slot> {
    let opening = || slots.iter().copied().filter(|slot| !slot.connection.open.initialized());
    let shortest = opening().min_by_key(|slot| slot.queries())?;
    (opening().count() >= many && shortest.queries() < BURST_DEPTH).then_some(shortest)
}

impl Pool {
    /// A slow query may mean that its connection is dead. Those that have answered nothing since it
    /// was sent are then likely to be too.
    fn close_idle(&mut self, now: Instant) {
        let slow = self.slots.iter().filter(|it| it.queries() > 0 && now >= it.taken_at + SLOW);
        let doubted_until = slow.map(|slot| slot.taken_at).max();
        self.slots.retain(|slot @ Slot { connection, .. }| {
            let has_closed = connection.open.get().is_some_and(Multiplexed::has_closed);
            let is_wanted = now < slot.taken_at + IDLE
                && *connection.answered_at() > doubted_until
                && !connection.is_retired.load(Relaxed);
            !has_closed && (is_wanted || slot.queries() > 0)
        });
    }

    /// `None` if every connection that the query may use is full.
    fn choose(&mut self, origin: Origin, domain: &Name, now: Instant) -> Option<Turn> {
        self.close_idle(now);
        let busy = Vec::from_iter(self.slots.iter().filter(|slot| slot.queries() > 0));
        let own = Vec::from_iter(busy.iter().copied().filter(|slot| slot.origin == origin));
        let alike = Vec::from_iter(own.iter().copied().filter(|slot| slot.domain == *domain));
        let in_burst = burst_slot(&alike, BURST_FOR_DOMAIN).or(burst_slot(&own, BURST_FOR_CLIENT));
        // No client holds more than is still free. Those for this domain count twice, so that a
        // domain that hangs leaves its client room for others.
        let has_room = own.len() + alike.len() < MAX_CONNECTIONS - busy.len();
        let has_idle = busy.len() < self.slots.len();
        let connection = if let Some(slot) = in_burst.filter(|_| !has_idle) {
            slot.connection.clone()
        } else if has_room {
            self.take_idle(origin, domain, now)
        } else {
            let nearest = [alike, own, busy].into_iter().find(|slots| !slots.is_empty())?;
            let with_room = nearest.into_iter().filter(|slot| slot.queries() < MAX_PIPELINED);
            let delay = |it: &&Slot| {
                (it.connection.is_retired.load(Relaxed), now >= it.taken_at + SLOW, it.queries())
            };
            with_room.min_by_key(delay)?.connection.clone()
        };
        Some(Turn { connection, was_answered: false })
    }

    /// If none is idle, the connection is a new one.
    fn take_idle(&mut self, origin: Origin, domain: &Name, taken_at: Instant) -> Arc<Connection> {
        let idle = self.slots.iter().position(|slot| slot.queries() == 0);
        let connection = idle.map(|at| self.slots.remove(at).connection).unwrap_or_default();
        let slot =
            Slot { connection: connection.clone(), origin, domain: domain.clone(), taken_at };
        // The last used comes first, so that the others are left to expire.
        self.slots.insert(0, slot);
        connection
    }
}

/// Must be called now and then, on the thread that asks.
pub fn close_idle_connections(now: Instant) {
    POOLS.with_borrow_mut(|pools| pools.values_mut().for_each(|pool| pool.close_idle(now)));
}

fn with_pool<T>(server: Upstream, work: impl FnOnce(&mut Pool) -> T) -> T {
    POOLS.with_borrow_mut(|pools| work(pools.entry(server).or_default()))
}

pub async fn ask(server: Upstream, origin: Origin, query: &OutgoingQuery) -> io::Result<Reply> {
    let request = DnsRequest::from(Message::from_vec(query.bytes()).map_err(io::Error::other)?);
    let domain = request.queries.first().map(|query| query.name.trim_to(2)).unwrap_or_default();
    for _ in 0..TRIES {
        let turn = with_pool(server, |pool| pool.choose(origin, &domain, Instant::now()));
        let mut turn = turn.ok_or(io::Error::from_raw_os_error(libc::ENOBUFS))?;
        let opening = turn.connection.open.get_or_try_init(|| connect(server));
        let open = timeout(CONNECT_TIMEOUT, opening).await??;
        if let Some(reply) = open.ask(&request).await {
            turn.was_answered = true;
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
