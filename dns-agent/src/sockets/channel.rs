//! The ways in which a query arrives, and its reply leaves.

use std::{io, net::IpAddr};

use dns_common::{limits::MAX_REPLY, verdict::Hook, wire::MIN_UDP_SIZE};
use reflex_core::wire::{Query, frame::Datagram};
use reflex_kernel::Injector;

use super::{tcp::ReplySlot, udp::UdpPeer};

const MAX_LOOPBACK_REPLY: usize = 4096;

pub enum Channel {
    Punt(HookedLink, Datagram),
    Udp(UdpPeer),
    Tcp { slot: ReplySlot, source: IpAddr, destination: IpAddr },
}

#[derive(Clone, Copy)]
pub struct HookedLink {
    pub ifindex: u32,
    pub hook: Hook,
    pub mtu: u32,
}

impl Channel {
    pub fn punted_at(&self) -> Option<HookedLink> {
        if let Self::Punt(link, _) = self { Some(*link) } else { None }
    }

    /// The query's source and destination.
    pub fn addresses(&self) -> (IpAddr, IpAddr) {
        match self {
            Self::Punt(_, datagram) => (datagram.from.socket.ip(), datagram.to.socket.ip()),
            Self::Udp(peer) => (peer.address.ip().to_canonical(), peer.asked_address()),
            Self::Tcp { source, destination, .. } => (*source, *destination),
        }
    }

    /// The largest reply that reaches the client without fragments, which are too often lost.
    pub fn max_reply(&self, query: &Query, max_udp_reply: Option<u16>) -> usize {
        let configured = max_udp_reply.map_or(usize::MAX, |max| max.max(MIN_UDP_SIZE).into());
        let over_udp = query.udp_limit().min(configured);
        match self {
            Self::Punt(link, datagram) => over_udp.min(datagram.max_reply(link.mtu as usize)),
            Self::Udp(peer) if peer.address.ip().is_loopback() => over_udp.min(MAX_LOOPBACK_REPLY),
            Self::Udp(_) => over_udp.min(MAX_REPLY),
            Self::Tcp { .. } => u16::MAX.into(),
        }
    }

    pub fn send(self, reply: Vec<u8>, injector: &mut Injector) -> io::Result<()> {
        match self {
            Self::Punt(link, datagram) => {
                injector.reply(
                    link.ifindex,
                    datagram.reply(&reply).ok_or(io::ErrorKind::InvalidInput)?,
                );
            }
            Self::Udp(peer) => peer.send(&reply)?,
            Self::Tcp { slot, .. } => slot.send(reply)?,
        }
        Ok(())
    }

    /// Returns whether the query is now on the ordinary path. Only a punted one can be.
    pub fn hand_back(&self, injector: &Injector) -> bool {
        let Self::Punt(link, datagram) = self else { return false };
        datagram.hand_back().is_some_and(|frame| injector.hand_back(link.ifindex, &frame).is_ok())
    }
}
