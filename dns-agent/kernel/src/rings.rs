//! Reads the ring buffers by which the datapath sends punts, traces and its log.

use std::io;

use aya::maps::{MapData, RingBuf};
use aya_log::EbpfLogger;
use dns_common::{
    maps::{MAY_BE_DIRECT, PUNT_HEADER_LEN},
    shortcut::MAY_SHORTCUT,
};
use reflex_core::{streams::Segment, wire::frame::Datagram};
use tokio::io::{
    Interest,
    unix::{AsyncFd, AsyncFdReadyMutGuard},
};

pub type Ring = RingBuf<MapData>;
pub type DatapathLog = EbpfLogger<&'static dyn log::Log>;

/// A ring that wakes a task of the runtime that it was made in.
pub struct AsyncRing(AsyncFd<Ring>);

pub struct ReadyRing<'a>(AsyncFdReadyMutGuard<'a, Ring>);

impl AsyncRing {
    pub fn new(ring: Ring) -> io::Result<Self> {
        // SAFETY: the ring owns its descriptor, and nothing here replaces the ring.
        Ok(Self(unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE)? }))
    }

    pub async fn ready(&mut self) -> io::Result<ReadyRing<'_>> {
        self.0.readable_mut().await.map(ReadyRing)
    }

    /// Returns when the ring may have items. `read_now` must then be called until it is empty.
    pub async fn wait(&mut self) -> io::Result<()> {
        self.0.readable().await.map(|mut ready| ready.clear_ready())
    }

    /// Like `ReadyRing::read`, but with no wait for the kernel's notice.
    pub fn read_now(&mut self, max_items: usize, mut take: impl FnMut(&[u8])) -> bool {
        (0..max_items).any(|_| self.0.get_mut().next().map(|item| take(&item)).is_none())
    }
}

impl ReadyRing<'_> {
    /// Passes up to `max_items` items to `take`. Returns whether the ring is empty now.
    pub fn read(mut self, max_items: usize, mut take: impl FnMut(&[u8])) -> bool {
        for _ in 0..max_items {
            if self.0.get_inner_mut().next().map(|item| take(&item)).is_none() {
                self.0.clear_ready();
                return true;
            }
        }
        false
    }
}

/// A packet that the datapath has handed to the agent.
pub struct Punt {
    pub link: u32,
    /// It is from the node, and may have been meant for the very backend that it is addressed to.
    pub may_be_direct: bool,
    /// It is the first query of a search, by a pod that has the search shortcut.
    pub may_shortcut: bool,
    pub packet: Punted,
}

pub enum Punted {
    Datagram(Datagram),
    Segment(Segment),
}

impl Punt {
    /// Reads an item of `reflex_punts`.
    pub fn read(item: &[u8]) -> Option<Self> {
        let (link, frame) = item.split_first_chunk::<PUNT_HEADER_LEN>()?;
        let link = u32::from_ne_bytes(*link);
        let packet = (Datagram::parse(frame).map(Punted::Datagram))
            .or_else(|| Segment::parse(frame).map(Punted::Segment))?;
        Some(Self {
            link: link & !(MAY_BE_DIRECT | MAY_SHORTCUT),
            may_be_direct: link & MAY_BE_DIRECT != 0,
            may_shortcut: link & MAY_SHORTCUT != 0,
            packet,
        })
    }
}

/// Copies the datapath's rare messages into the agent's log.
pub async fn relay_log(log: DatapathLog) -> io::Result<()> {
    // SAFETY: the logger owns its descriptor, and nothing here replaces the logger.
    let mut log = unsafe { AsyncFd::register_with_interest(log, Interest::READABLE)? };
    loop {
        let mut ready = log.readable_mut().await?;
        ready.get_inner_mut().flush();
        ready.clear_ready();
    }
}
