//! A TCP segment in an Ethernet frame.

use std::net::IpAddr;

use dns_common::maps::AGENT_HOP_LIMIT;
use etherparse::{EtherType, Ethernet2Header};
use smoltcp::wire::{IpAddress, IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket};

use crate::wire::frame::FrameAddress;

#[derive(Clone, Debug)]
pub struct Segment {
    pub from: FrameAddress,
    pub to: FrameAddress,
    /// Whether it asks for a new connection.
    pub is_syn: bool,
    pub(super) sequence_number: u32,
    frame: Vec<u8>,
}

impl Segment {
    /// Checksums are not read, because a sender on this machine leaves them to the NIC.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let (link, packet) = Ethernet2Header::from_slice(frame).ok()?;
        let (from, to, protocol, payload): (IpAddress, IpAddress, _, _) =
            match (link.ether_type, packet.first()? >> 4) {
                (EtherType::IPV4, 4) => {
                    let ip = Ipv4Packet::new_checked(packet).ok()?;
                    (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), ip.payload())
                }
                (EtherType::IPV6, 6) => {
                    let ip = Ipv6Packet::new_checked(packet).ok()?;
                    (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), ip.payload())
                }
                _ => return None,
            };
        let tcp = TcpPacket::new_checked(payload).ok()?;
        (protocol == IpProtocol::Tcp && from.is_unicast() && to.is_unicast()).then(|| Self {
            from: FrameAddress { mac: link.source, socket: (from, tcp.src_port()).into() },
            to: FrameAddress { mac: link.destination, socket: (to, tcp.dst_port()).into() },
            is_syn: tcp.syn() && !tcp.ack(),
            sequence_number: tcp.seq_number().0.cast_unsigned(),
            frame: frame.to_vec(),
        })
    }

    /// The same frame, with a hop limit that makes the hooks pass it to the ordinary path.
    pub fn hand_back(&self) -> Vec<u8> {
        let mut frame = self.frame.clone();
        let packet = &mut frame[Ethernet2Header::LEN..];
        if self.from.socket.is_ipv4() {
            let mut header = Ipv4Packet::new_unchecked(&mut *packet);
            header.set_hop_limit(AGENT_HOP_LIMIT);
            header.fill_checksum();
        } else {
            Ipv6Packet::new_unchecked(&mut *packet).set_hop_limit(AGENT_HOP_LIMIT);
        }
        edit_tcp(packet, |_| {});
        frame
    }

    pub(super) fn packet(&self) -> &[u8] {
        &self.frame[Ethernet2Header::LEN..]
    }

    /// The link header of the frames that answer it.
    pub(super) fn reply_header(&self) -> [u8; Ethernet2Header::LEN] {
        let mut header = [0; Ethernet2Header::LEN];
        header.copy_from_slice(&self.frame[..Ethernet2Header::LEN]);
        header[..2 * self.to.mac.len()].rotate_left(self.to.mac.len());
        header
    }
}

/// Edits the segment in a well-formed IP packet, and completes its checksum.
pub(super) fn edit_tcp<T>(
    packet: &mut [u8],
    edit: impl FnOnce(&mut TcpPacket<&mut [u8]>) -> T,
) -> T {
    let complete = |payload: &mut [u8], from: IpAddr, to: IpAddr| {
        let mut tcp = TcpPacket::new_unchecked(payload);
        let result = edit(&mut tcp);
        tcp.fill_checksum(&from.into(), &to.into());
        result
    };
    if packet[0] >> 4 == 4 {
        let mut ip = Ipv4Packet::new_unchecked(packet);
        let (from, to) = (ip.src_addr(), ip.dst_addr());
        complete(ip.payload_mut(), from.into(), to.into())
    } else {
        let mut ip = Ipv6Packet::new_unchecked(packet);
        let (from, to) = (ip.src_addr(), ip.dst_addr());
        complete(ip.payload_mut(), from.into(), to.into())
    }
}
