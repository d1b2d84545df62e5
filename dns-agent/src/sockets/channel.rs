//! The ways in which a query arrives, and its reply leaves.

use std::{io, net::IpAddr, time::Instant};

use bytes::Bytes;
use dns_common::{verdict::AnyHook, wire::MIN_UDP_SIZE};
use reflex_core::{
    streams::{StreamId, StreamRoute, Streams},
    wire::{Query, frame::Datagram},
};
use reflex_kernel::Injector;

use super::{tcp::ReplySlot, udp::UdpPeer};

/// The most that UDP carries over IPv4.
const MAX_DATAGRAM: u16 = 65_507;

pub enum Channel {
    Punt(HookedLink, Datagram),
    /// A connection whose segments are punted.
    Stream(HookedLink, StreamQuery),
    Udp(UdpPeer),
    Tcp {
        slot: ReplySlot,
        source: IpAddr,
        destination: IpAddr,
    },
}

pub struct StreamQuery {
    pub id: StreamId,
    pub route: StreamRoute,
    /// As the client has sent it, in case it has to be relayed.
    pub message: Bytes,
}

#[derive(Clone, Copy)]
pub struct HookedLink {
    /// What the datapath knows the hook by.
    pub id: u32,
    pub hook: AnyHook,
    pub mtu: u32,
}

impl Channel {
    pub fn punted_at(&self) -> Option<HookedLink> {
        if let Self::Punt(link, _) | Self::Stream(link, _) = self { Some(*link) } else { None }
    }

    pub fn is_tcp(&self) -> bool {
        matches!(self, Self::Stream(..) | Self::Tcp { .. })
    }

    /// The query's source and destination.
    pub fn addresses(&self) -> (IpAddr, IpAddr) {
        match self {
            Self::Punt(_, datagram) => (datagram.from.socket.ip(), datagram.to.socket.ip()),
            Self::Stream(_, StreamQuery { route, .. }) => (route.client.ip(), route.server.ip()),
            Self::Udp(peer) => (peer.address.ip().to_canonical(), peer.asked_address()),
            Self::Tcp { source, destination, .. } => (*source, *destination),
        }
    }

    /// The client's port and the server's, or zero for one that is not kept.
    pub fn ports(&self) -> [u16; 2] {
        match self {
            Self::Punt(_, datagram) => [datagram.from.socket.port(), datagram.to.socket.port()],
            Self::Stream(_, StreamQuery { route, .. }) => {
                [route.client.port(), route.server.port()]
            }
            Self::Udp(peer) => [peer.address.port(), 0],
            Self::Tcp { .. } => [0, 0],
        }
    }

    /// The largest reply that the client takes. One over the MTU is sent in fragments, as cluster DNS
    /// sends it.
    pub fn max_reply(&self, query: &Query, max_udp_reply: Option<u16>) -> usize {
        match self {
            Self::Punt(..) | Self::Udp(_) => {
                let configured = max_udp_reply.unwrap_or(MAX_DATAGRAM);
                query.udp_limit().min(configured.clamp(MIN_UDP_SIZE, MAX_DATAGRAM).into())
            }
            Self::Stream(..) | Self::Tcp { .. } => u16::MAX.into(),
        }
    }

    pub fn send(
        self,
        reply: Vec<u8>,
        injector: &mut Injector,
        streams: &mut Streams,
    ) -> io::Result<()> {
        match self {
            Self::Punt(link, datagram) => {
                let frames = datagram.reply_within(link.mtu as usize, rand::random(), &reply);
                for frame in frames.ok_or(io::ErrorKind::InvalidInput)? {
                    injector.reply(link.id, frame);
                }
            }
            Self::Stream(_, StreamQuery { id, .. }) => streams.reply(id, &reply, Instant::now()),
            Self::Udp(peer) => peer.send(&reply)?,
            Self::Tcp { slot, .. } => slot.send(reply)?,
        }
        Ok(())
    }
}
