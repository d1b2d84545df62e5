//! Chooses the connection for each query to a `tcp://` or `tls://` server.
//!
//! Many servers answer a connection's queries one by one, so a slow name would hold up those behind
//! it. A query gets a connection to itself, unless its client is opening many or has used its share.
//! It is then pipelined behind that client's own, so a pod whose names hang does not hold up its
//! neighbours' names.

use std::time::{Duration, Instant};

use super::shares::{Origin, Shares};
use crate::wire::Name;

pub const MAX_PIPELINED: usize = 128;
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

/// The caller's handle to a connection. The default is a new one, and dropping it closes it.
pub trait Connection: Clone + Default {
    fn is_opening(&self) -> bool;
    fn has_closed(&self) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(u64);

pub struct ConnectionPool<C> {
    /// The last to be taken while idle comes last, and is the first to be taken again. The others are
    /// left to expire.
    entries: Vec<Entry<C>>,
    /// Of the busy connections.
    shares: Shares,
    last_id: u64,
}

struct Entry<C> {
    id: ConnectionId,
    connection: C,
    queries: usize,
    /// It has left a query unanswered, so it is closed once it is idle.
    is_retired: bool,
    answered_at: Option<Instant>,
    /// Of the last query that it got while it was idle: whose it was, the last two labels of its
    /// name, and when it came.
    origin: Origin,
    domain: Name,
    taken_at: Instant,
}

impl<C> Entry<C> {
    fn is_slow(&self, now: Instant) -> bool {
        self.queries > 0 && now >= self.taken_at + SLOW
    }
}

impl<C> Default for ConnectionPool<C> {
    fn default() -> Self {
        Self { entries: Vec::new(), shares: Shares::new(MAX_CONNECTIONS), last_id: 0 }
    }
}

impl<C: Connection> ConnectionPool<C> {
    /// `None` if every connection that the query may use is full. Otherwise `give_back` must follow.
    pub fn take(&mut self, origin: Origin, name: &Name, now: Instant) -> Option<(ConnectionId, C)> {
        self.close_idle(now);
        let domain = name.ancestor(name.labels().count().saturating_sub(2));
        let idle = self.entries.iter().rposition(|entry| entry.queries == 0);
        let busy = self.entries.iter().filter(|it| it.queries > 0 && !it.connection.has_closed());
        let own = busy.clone().filter(|entry| entry.origin == origin);
        let alike = own.clone().filter(|entry| entry.domain == domain);
        let in_burst = || {
            share_in_burst(alike.clone(), BURST_FOR_DOMAIN)
                .or_else(|| share_in_burst(own.clone(), BURST_FOR_CLIENT))
        };
        let id = if let Some(id) = idle.is_none().then(in_burst).flatten() {
            id
        // Those for this domain count twice, so that a domain that hangs leaves its client room for
        // others.
        } else if self.shares.has_room(origin, alike.clone().count() + 1) {
            self.start_using(idle, origin, domain, now)
        } else {
            least_delayed(alike, now)
                .or_else(|| least_delayed(own, now))
                .or_else(|| least_delayed(busy, now))
                .filter(|entry| entry.queries < MAX_PIPELINED)?
                .id
        };
        let entry = self.entries.iter_mut().rfind(|entry| entry.id == id)?;
        entry.queries += 1;
        Some((id, entry.connection.clone()))
    }

    /// Ends one query's use of a connection.
    pub fn give_back(&mut self, id: ConnectionId, was_answered: bool, now: Instant) {
        let Some(entry) = self.entries.iter_mut().rfind(|entry| entry.id == id) else { return };
        entry.queries -= 1;
        match was_answered {
            true => entry.answered_at = Some(now),
            false => entry.is_retired = true,
        }
        if entry.queries == 0 {
            self.shares.give_back(entry.origin, 1);
        }
    }

    /// A slow query may mean that its connection is dead. Those that have answered nothing since it
    /// was sent are then likely to be too.
    pub fn close_idle(&mut self, now: Instant) {
        let slow = self.entries.iter().filter(|entry| entry.is_slow(now));
        let doubted_until = slow.map(|entry| entry.taken_at).max();
        self.entries.retain(|entry| {
            entry.queries > 0
                || now < entry.taken_at + IDLE
                    && entry.answered_at > doubted_until
                    && !entry.is_retired
                    && !entry.connection.has_closed()
        });
    }

    /// Takes the connection at the position `idle`, or else a new one.
    fn start_using(
        &mut self,
        idle: Option<usize>,
        origin: Origin,
        domain: Name,
        taken_at: Instant,
    ) -> ConnectionId {
        self.shares.try_take(origin, 1);
        let (id, connection) = match idle.map(|at| self.entries.remove(at)) {
            Some(Entry { id, connection, .. }) => (id, connection),
            None => {
                self.last_id += 1;
                (ConnectionId(self.last_id), C::default())
            }
        };
        self.entries.push(Entry {
            id,
            connection,
            queries: 0,
            is_retired: false,
            answered_at: None,
            origin,
            domain,
            taken_at,
        });
        id
    }
}

/// The connection that a query of a burst shares, if `many` of these are still being opened.
fn share_in_burst<'a, C: Connection + 'a>(
    entries: impl Iterator<Item = &'a Entry<C>> + Clone,
    many: usize,
) -> Option<ConnectionId> {
    let opening = entries.filter(|entry| entry.connection.is_opening());
    let shortest = opening.clone().min_by_key(|entry| entry.queries)?;
    (opening.count() >= many && shortest.queries < BURST_DEPTH).then_some(shortest.id)
}

/// It is a full one only if all are, so that a client does not spill over onto its neighbours'.
fn least_delayed<'a, C>(
    entries: impl Iterator<Item = &'a Entry<C>>,
    now: Instant,
) -> Option<&'a Entry<C>> {
    entries
        .min_by_key(|it| (it.queries >= MAX_PIPELINED, it.is_retired, it.is_slow(now), it.queries))
}
