//! The ways in which a query arrives, and its reply leaves.

use std::{io, net::IpAddr};

use dns_common::{limits::MAX_REPLY, wire::MIN_UDP_SIZE};
use tokio::sync::mpsc::OwnedPermit;

use super::listener::UdpPeer;
use crate::{
    kernel::Injector,
    wire::{Query, frame::Datagram},
};

pub enum Channel {
    Punt { ifindex: u32, mtu: u32, datagram: Datagram },
    Udp(UdpPeer),
    Tcp(OwnedPermit<Vec<u8>>, IpAddr),
}

impl Channel {
    /// The interface, if it came through a hook, and the sender's address.
    pub fn source(&self) -> (Option<u32>, IpAddr) {
        match self {
            Self::Punt { ifindex, datagram, .. } => (Some(*ifindex), datagram.from.socket.ip()),
            Self::Udp(peer) => (None, peer.address.ip().to_canonical()),
            Self::Tcp(_, address) => (None, *address),
        }
    }

    /// The largest reply that reaches the client whole. Fragments are too often lost.
    pub fn limit(&self, query: &Query, most_over_udp: Option<u16>) -> usize {
        let over_udp = query
            .udp_limit()
            .min(most_over_udp.map_or(usize::MAX, |most| most.max(MIN_UDP_SIZE).into()));
        match self {
            Self::Punt { mtu, datagram, .. } => over_udp.min(datagram.room(*mtu as usize)),
            Self::Udp(peer) if peer.address.ip().is_loopback() => over_udp.min(MAX_LOOPBACK_REPLY),
            Self::Udp(_) => over_udp.min(MAX_REPLY),
            Self::Tcp(..) => u16::MAX.into(),
        }
    }

    pub fn send(self, reply: Vec<u8>, injector: &mut Injector) -> io::Result<()> {
        match self {
            Self::Punt { ifindex, datagram, .. } => {
                injector.reply(ifindex, datagram.reply(&reply).ok_or(io::ErrorKind::InvalidInput)?);
                Ok(())
            }
            Self::Udp(peer) => peer.send(&reply),
            Self::Tcp(place, _) => {
                place.send(reply);
                Ok(())
            }
        }
    }

    /// Returns whether the query is now on the ordinary path. Only a punted one can be.
    pub fn hand_back(&self, injector: &Injector) -> bool {
        let Self::Punt { ifindex, datagram, .. } = self else { return false };
        datagram.hand_back().is_some_and(|frame| injector.hand_back(*ifindex, &frame).is_ok())
    }
}

const MAX_LOOPBACK_REPLY: usize = 4096;
