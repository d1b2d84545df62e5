//! Ethernet frames of punted queries, and of what the agent sends in return.

use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use dns_common::maps::{AGENT_HOP_LIMIT, REPLY_HOP_LIMIT};
use etherparse::{
    IpHeaders, IpNumber, Ipv4Header, LinkSlice, NetSlice, PacketBuilder, SlicedPacket,
    TransportSlice,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FrameAddress {
    pub mac: [u8; 6],
    pub socket: SocketAddr,
}

/// A UDP datagram in a frame.
#[derive(Clone, Debug, PartialEq)]
pub struct Datagram {
    pub from: FrameAddress,
    pub to: FrameAddress,
    pub payload: Bytes,
}

impl Datagram {
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ethernet(frame).ok()?;
        let (LinkSlice::Ethernet2(link), TransportSlice::Udp(udp)) =
            (packet.link?, packet.transport?)
        else {
            return None;
        };
        let (from, to): (IpAddr, IpAddr) = match packet.net? {
            NetSlice::Ipv4(ip) => (ip.header().source().into(), ip.header().destination().into()),
            NetSlice::Ipv6(ip) => (ip.header().source().into(), ip.header().destination().into()),
            NetSlice::Arp(_) => return None,
        };
        Some(Self {
            from: FrameAddress { mac: link.source(), socket: (from, udp.source_port()).into() },
            to: FrameAddress {
                mac: link.destination(),
                socket: (to, udp.destination_port()).into(),
            },
            payload: Bytes::copy_from_slice(udp.payload()),
        })
    }

    /// The largest reply that a link carries without fragmenting it.
    pub fn max_reply(&self, mtu: usize) -> usize {
        mtu.saturating_sub(if self.from.socket.is_ipv4() { 20 + 8 } else { 40 + 8 })
    }

    pub fn reply(&self, message: &[u8]) -> Option<Vec<u8>> {
        build(self.to, self.from, REPLY_HOP_LIMIT, message)
    }

    /// The same query, with a hop limit that makes the hooks pass it to the ordinary path.
    pub fn hand_back(&self) -> Option<Vec<u8>> {
        build(self.from, self.to, AGENT_HOP_LIMIT, &self.payload)
    }
}

/// A frame with complete checksums. `None` if the families differ or the payload is too long.
pub fn build(
    from: FrameAddress,
    to: FrameAddress,
    hop_limit: u8,
    payload: &[u8],
) -> Option<Vec<u8>> {
    let link = PacketBuilder::ethernet2(from.mac, to.mac);
    let ip = match (from.socket.ip(), to.socket.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let mut header =
                Ipv4Header::new(0, hop_limit, IpNumber::UDP, from.octets(), to.octets()).ok()?;
            header.dont_fragment = true;
            link.ip(IpHeaders::Ipv4(header, Default::default()))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), hop_limit),
        _ => return None,
    };
    let builder = ip.udp(from.socket.port(), to.socket.port());
    let mut frame = Vec::with_capacity(builder.size(payload.len()));
    builder.write(&mut frame, payload).ok()?;
    Some(frame)
}
