//! Asks the node's connection tracking where a datagram was going before NAT.

use std::{
    io::{self, Read},
    net::{IpAddr, SocketAddr},
};

use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Protocol, Tuple},
};
use rtnetlink::packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use socket2::{Domain, Socket, Type};

pub struct Conntrack {
    socket: Option<Socket>,
}

impl Conntrack {
    /// A request waits for `modprobe` if the kernel's module is not loaded. So the first is made
    /// before any query waits. `None` if there is no such module.
    pub fn open() -> Option<Self> {
        let mut conntrack = Self { socket: None };
        let nowhere = SocketAddr::from(([0; 4], 0));
        let is_available = matches!(
            conntrack.find_flow(nowhere, nowhere),
            Ok(NetlinkPayload::Error(error)) if error.raw_code() == -libc::ENOENT
        );
        if !is_available {
            tracing::info!(
                "conntrack cannot be read, so the node's unconnected sockets take the ordinary \
                 path; to serve them, load nf_conntrack_netlink and restart the agent"
            );
        }
        is_available.then_some(conntrack)
    }

    /// `None` if the flow is not tracked, or the kernel does not say.
    pub fn original_destination(&mut self, from: SocketAddr, to: SocketAddr) -> Option<IpAddr> {
        let NetlinkPayload::InnerMessage(NetfilterMessage {
            inner: NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)),
            ..
        }) = self.find_flow(from, to).ok()?
        else {
            return None;
        };
        attributes.iter().find_map(|attribute| match attribute {
            ConntrackAttribute::CtaTupleOrig(tuple) => tuple.iter().find_map(destination),
            _ => None,
        })
    }

    fn find_flow(
        &mut self,
        from: SocketAddr,
        to: SocketAddr,
    ) -> io::Result<NetlinkPayload<NetfilterMessage>> {
        let family =
            if to.is_ipv4() { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 };
        let addresses = [IPTuple::SourceAddress(to.ip()), IPTuple::DestinationAddress(from.ip())];
        let ports = [
            ProtoTuple::Protocol(Protocol::Udp),
            ProtoTuple::SourcePort(to.port()),
            ProtoTuple::DestinationPort(from.port()),
        ];
        let of_reply = vec![Tuple::Ip(addresses.into()), Tuple::Proto(ports.into())];
        let question = ConntrackMessage::Get(vec![ConntrackAttribute::CtaTupleReply(of_reply)]);
        let message = NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), question);
        Ok(self.request(message)?.payload)
    }

    /// The kernel replies before `send` returns, so this does not wait.
    fn request(
        &mut self,
        message: NetfilterMessage,
    ) -> io::Result<NetlinkMessage<NetfilterMessage>> {
        let (domain, protocol) = (Domain::from(libc::AF_NETLINK), libc::NETLINK_NETFILTER.into());
        let open = || Socket::new(domain, Type::RAW.nonblocking(), Some(protocol));
        // After an error the socket is dropped, with any reply that could be taken for the next.
        let mut socket = self.socket.take().map_or_else(open, Ok)?;
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST;
        request.finalize();
        let mut buffer = [0; 2048];
        request.serialize(&mut buffer);
        socket.send(&buffer[..request.buffer_len()])?;
        let len = socket.read(&mut buffer)?;
        self.socket = Some(socket);
        NetlinkMessage::deserialize(&buffer[..len]).map_err(io::Error::other)
    }
}

fn destination(part: &Tuple) -> Option<IpAddr> {
    let Tuple::Ip(addresses) = part else { return None };
    addresses
        .iter()
        .find_map(|it| if let IPTuple::DestinationAddress(to) = it { Some(*to) } else { None })
}
