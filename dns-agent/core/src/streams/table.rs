//! All the connections, and each client's share of them.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    time::Instant,
};

use bytes::Bytes;
use dns_common::limits::STREAMS;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{connection::Connection, segment::Segment, turns::Turns};
use crate::forwarder::{Origin, Shares};

/// For replies that clients have not read, and for long queries that have come in part.
const SHARED_BYTES: usize = 8 << 20;
/// Each connection has this much to itself, so that others cannot keep it from usual messages.
const OWN_BYTES: usize = 4 << 10;

/// It is never reused, so a late reply cannot reach a later connection from the same port.
pub type StreamId = u64;

/// What the datapath knows a connection by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamRoute {
    pub link: u32,
    pub client: SocketAddr,
    pub server: SocketAddr,
}

impl StreamRoute {
    pub fn of(link: u32, segment: &Segment) -> Self {
        Self { link, client: segment.from.socket, server: segment.to.socket }
    }
}

#[derive(Debug)]
pub enum StreamEffect {
    Send {
        link: u32,
        frame: Vec<u8>,
    },
    /// Its segments are not to be punted any more.
    Ended(StreamRoute),
}

#[derive(Debug, PartialEq)]
pub struct NoRoom;

struct Entry {
    connection: Connection,
    route: StreamRoute,
    origin: Origin,
    /// What it has of `SHARED_BYTES`.
    bytes: usize,
    wakes_at: Option<Instant>,
}

pub struct Streams {
    entries: HashMap<StreamId, Entry>,
    ids: HashMap<StreamRoute, StreamId>,
    /// Those that may have a query to read, and those that may have a frame to send.
    readable: Turns,
    changed: BTreeSet<StreamId>,
    timers: BTreeSet<(Instant, StreamId)>,
    connection_shares: Shares,
    byte_shares: Shares,
    last_id: StreamId,
    random: StdRng,
}

impl Streams {
    pub fn new(seed: u64) -> Self {
        Self {
            entries: HashMap::new(),
            ids: HashMap::new(),
            readable: Turns::default(),
            changed: BTreeSet::new(),
            timers: BTreeSet::new(),
            connection_shares: Shares::new(STREAMS),
            byte_shares: Shares::new(SHARED_BYTES),
            last_id: 0,
            random: StdRng::seed_from_u64(seed),
        }
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn wakes_at(&self) -> Option<Instant> {
        self.timers.first().map(|&(at, _)| at)
    }

    /// `None` if the connection has ended.
    pub fn has_unsent(&self, id: StreamId) -> Option<bool> {
        self.entries.get(&id).map(|entry| entry.connection.has_unsent())
    }

    /// Takes a SYN, which replaces an older connection between the same ports. Returns whether the
    /// connection is new.
    pub fn accept(
        &mut self,
        link: u32,
        syn: &Segment,
        origin: Origin,
        mtu: u32,
        now: Instant,
    ) -> Result<bool, NoRoom> {
        let route = StreamRoute::of(link, syn);
        let known = self.ids.get(&route).copied();
        let is_new = known.is_none_or(|id| !self.entries[&id].connection.is_opening());
        if is_new {
            known.into_iter().for_each(|id| self.remove(id));
            if !self.connection_shares.try_take(origin, 1) {
                return Err(NoRoom);
            }
            let connection = Connection::new(syn, mtu as usize, self.random.next_u64(), now);
            self.last_id += 1;
            self.ids.insert(route, self.last_id);
            let entry = Entry { connection, route, origin, bytes: 0, wakes_at: None };
            self.entries.insert(self.last_id, entry);
        }
        self.receive(link, syn, now);
        Ok(is_new)
    }

    /// Drops a connection without a word, since its client is going to get another server.
    pub fn forget(&mut self, route: StreamRoute) {
        self.ids.get(&route).copied().into_iter().for_each(|id| self.remove(id));
    }

    pub fn receive(&mut self, link: u32, segment: &Segment, now: Instant) {
        if let Some(&id) = self.ids.get(&StreamRoute::of(link, segment)) {
            self.edit(id, |connection| connection.receive(segment, now));
        }
    }

    pub fn may_have_queries(&self) -> bool {
        self.readable.current().is_some()
    }

    /// Each query must be ended with `reply` or `end_query`.
    pub fn next_query(&mut self, now: Instant) -> Option<(StreamId, StreamRoute, Bytes)> {
        loop {
            let id = self.readable.current()?;
            if let Some(entry) = self.entries.get_mut(&id)
                && let Some(query) = entry.connection.next_query(now)
            {
                self.readable.count_query();
                return Some((id, entry.route, query));
            }
            self.readable.end_turn();
        }
    }

    /// This ends the query.
    pub fn reply(&mut self, id: StreamId, message: &[u8], now: Instant) {
        self.edit(id, |connection| {
            connection.send(message, now);
            connection.end_query(true, now);
        });
    }

    /// One of several replies. Nothing may follow the last to carry an ACK, so none is withheld.
    pub fn send_part(&mut self, id: StreamId, message: &[u8], now: Instant) {
        self.edit(id, |connection| {
            connection.acknowledges_at_once = true;
            connection.send(message, now);
        });
    }

    pub fn end_query(&mut self, id: StreamId, was_answered: bool, now: Instant) {
        self.edit(id, |connection| connection.end_query(was_answered, now));
    }

    /// The connections that `picks` picks get the replies to what they have asked, and are closed.
    pub fn wind_down(&mut self, mut picks: impl FnMut(StreamRoute) -> bool, now: Instant) {
        for id in Vec::from_iter(self.ids.iter().filter(|it| picks(*it.0)).map(|it| *it.1)) {
            self.edit(id, |connection| connection.wind_down(now));
        }
    }

    pub fn reset_all(&mut self) {
        for id in Vec::from_iter(self.entries.keys().copied()) {
            self.edit(id, Connection::reset);
        }
    }

    /// Does what is due. Queries are to be read first, so that their ACKs go with their replies.
    pub fn poll(&mut self, now: Instant, mut apply: impl FnMut(StreamEffect)) {
        let due = self.timers.iter().take_while(|(at, _)| *at <= now);
        self.changed.extend(due.map(|&(_, id)| id));
        while let Some(id) = self.changed.pop_first() {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            let route @ StreamRoute { link, .. } = entry.route;
            entry.charge(&mut self.byte_shares);
            entry.wakes_at.into_iter().for_each(|at| _ = self.timers.remove(&(at, id)));
            entry.wakes_at =
                entry.connection.poll(now, |frame| apply(StreamEffect::Send { link, frame }));
            self.timers.extend(entry.wakes_at.map(|at| (at, id)));
            if entry.connection.has_ended() {
                self.remove(id);
                apply(StreamEffect::Ended(route));
            }
        }
    }

    fn edit(&mut self, id: StreamId, edit: impl FnOnce(&mut Connection)) {
        if let Some(entry) = self.entries.get_mut(&id) {
            edit(&mut entry.connection);
            self.readable.add(entry.origin, id);
            self.changed.insert(id);
        }
    }

    fn remove(&mut self, id: StreamId) {
        let Some(mut entry) = self.entries.remove(&id) else { return };
        self.ids.remove(&entry.route);
        entry.wakes_at.into_iter().for_each(|at| _ = self.timers.remove(&(at, id)));
        self.connection_shares.give_back(entry.origin, 1);
        entry.refund(&mut self.byte_shares);
    }
}

impl Entry {
    /// Resets the connection if it holds more than its client's share.
    fn charge(&mut self, shares: &mut Shares) {
        self.refund(shares);
        match self.connection.extra_bytes() {
            ..=OWN_BYTES => {}
            bytes if shares.try_take(self.origin, bytes) => self.bytes = bytes,
            _ => self.connection.reset(),
        }
    }

    fn refund(&mut self, shares: &mut Shares) {
        if self.bytes > 0 {
            shares.give_back(self.origin, std::mem::take(&mut self.bytes));
        }
    }
}
