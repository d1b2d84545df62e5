//! Sends frames from inside pods, for the hooks that are there.

use std::{
    collections::{HashMap as Table, hash_map::Entry},
    io,
    time::{Duration, Instant},
};

use dns_common::maps::REPLY_MARK;
use reflex_core::hooks::HookStatus;
use socket2::Socket;
use tokio::sync::watch;

use super::socket::{address, packet_socket};
use crate::{
    error::Error,
    namespace,
    plain::{HashMap, Plain},
    programs::Programs,
};

/// A socket keeps its namespace alive, so it is closed once the pod has not asked for this long.
const IDLE: Duration = Duration::from_secs(2);

/// The cookies by which a hook tells the agent's sockets from the pod's.
pub struct Senders(HashMap<u64, u8>);

impl Senders {
    pub(crate) fn new(programs: &mut Programs) -> Result<Self, Error> {
        programs.map("reflex_senders").map(Self)
    }

    /// Returns the socket's cookie.
    pub(super) fn add(&mut self, socket: &Socket) -> io::Result<u64> {
        let cookie = socket.cookie()?;
        self.0.insert(Plain(cookie), Plain(1), 0).map_err(io::Error::other)?;
        Ok(cookie)
    }
}

struct PodSocket {
    socket: Socket,
    cookie: u64,
    mark: u32,
    used_at: Instant,
}

pub struct InsideInjector {
    senders: Senders,
    hooks: watch::Receiver<HookStatus>,
    /// By link.
    sockets: Table<u32, PodSocket>,
}

impl InsideInjector {
    pub fn new(senders: Senders, hooks: watch::Receiver<HookStatus>) -> Self {
        Self { senders, hooks, sockets: Table::new() }
    }

    /// The hook turns a reply round. Any other frame it takes for the pod's own.
    pub fn send(&mut self, link: u32, frame: &[u8], is_reply: bool) -> io::Result<()> {
        let pod = self.hooks.borrow().pod_side(link).map(|it| (it.namespace.clone(), it.index));
        let (namespace, ifindex) = pod.ok_or(io::ErrorKind::NotFound)?;
        let own = match self.sockets.entry(link) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let socket = namespace::enter(&namespace, packet_socket)??;
                let cookie = self.senders.add(&socket)?;
                place.insert(PodSocket { socket, cookie, mark: 0, used_at: Instant::now() })
            }
        };
        let mark = if is_reply { REPLY_MARK } else { 0 };
        if own.mark != mark {
            own.socket.set_mark(mark)?;
            own.mark = mark;
        }
        own.used_at = Instant::now();
        own.socket.send_to(frame, &address(ifindex, 0)).map(drop)
    }

    pub fn close_idle(&mut self, now: Instant) {
        let idle = self.sockets.extract_if(|_, own| now >= own.used_at + IDLE);
        let idle = Vec::from_iter(idle.map(|(_, own)| own));
        idle.iter().for_each(|own| _ = self.senders.0.remove(&Plain(own.cookie)));
        // Closing a packet socket waits for every CPU.
        if !idle.is_empty() {
            tokio::task::spawn_blocking(|| drop(idle));
        }
    }
}
