//! Asks the kernel about the node's interfaces, routes and neighbouring namespaces.

use std::{collections::HashSet, io, net::IpAddr};

use futures::{Stream, StreamExt, TryStreamExt};
use rtnetlink::{
    Error, Handle, MulticastGroup, RouteMessageBuilder,
    packet_core::NetlinkPayload,
    packet_route::{
        AddressFamily, RouteNetlinkMessage,
        address::{AddressAttribute, AddressScope},
        link::{InfoKind, LinkAttribute, LinkInfo, LinkLayerType, LinkMessage},
        route::{RouteAttribute, RouteMessage, RouteType},
        tc::TcAttribute,
    },
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub is_ethernet: bool,
    /// A veth, a bridge, a bond or the like.
    pub is_virtual: bool,
    /// The other end of a veth that leads into another namespace.
    pub peer: Option<Peer>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peer {
    pub namespace: i32,
    pub index: u32,
}

#[derive(PartialEq)]
pub enum Notice {
    /// To a link, a qdisc or the route to one host.
    Change,
    DefaultRouteChange,
}

pub struct Netlink(Handle);

impl Netlink {
    /// Notices have a socket of their own, so that a burst of them cannot cost a reply.
    pub fn open() -> io::Result<(Self, impl Stream<Item = Notice> + use<>)> {
        use MulticastGroup::{Ipv4Route, Ipv6Route, Link, Tc};
        let (requests, handle, _) = rtnetlink::new_connection_with_strict_check()?;
        let (listening, _, messages) =
            rtnetlink::new_multicast_connection(&[Link, Tc, Ipv4Route, Ipv6Route])?;
        tokio::spawn(requests);
        tokio::spawn(listening);
        let notices = messages.filter_map(|(message, _)| {
            std::future::ready(match message.payload {
                NetlinkPayload::InnerMessage(
                    RouteNetlinkMessage::NewRoute(route) | RouteNetlinkMessage::DelRoute(route),
                ) => match route.header.destination_prefix_length {
                    0 => Some(Notice::DefaultRouteChange),
                    32 | 128 => Some(Notice::Change),
                    _ => None,
                },
                NetlinkPayload::Overrun(_) => Some(Notice::DefaultRouteChange),
                _ => Some(Notice::Change),
            })
        });
        Ok((Self(handle), notices))
    }

    pub async fn interfaces(&self) -> Result<Vec<Interface>, Error> {
        self.0.link().get().execute().map_ok(interface).try_collect().await
    }

    pub async fn with_default_route(&self) -> Result<HashSet<u32>, Error> {
        let mut found = HashSet::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut request = RouteMessage::default();
            request.header.address_family = family;
            let mut routes = self.0.route().get(request).execute();
            while let Some(route) = routes.try_next().await? {
                // Policy routing gives some pods' veths a default route in a table of their own.
                let is_main = route.header.table == libc::RT_TABLE_MAIN;
                if is_main
                    && route.header.destination_prefix_length == 0
                    && route.header.kind == RouteType::Unicast
                {
                    found.extend(exits(&route));
                }
            }
        }
        Ok(found)
    }

    /// The interfaces on which a classic tc filter may sit.
    pub async fn with_filter_qdisc(&self) -> Result<HashSet<u32>, Error> {
        let takes_filters = |it: &TcAttribute| matches!(it, TcAttribute::Kind(kind) if kind == "clsact" || kind == "ingress");
        let qdiscs: Vec<_> = self.0.qdisc().get().execute().try_collect().await?;
        Ok(qdiscs
            .iter()
            .filter(|it| it.attributes.iter().any(takes_filters))
            .map(|it| it.header.index as u32)
            .collect())
    }

    /// The interface by which the node reaches `address`.
    pub async fn route_to(&self, address: IpAddr) -> Option<u32> {
        let length = if address.is_ipv4() { 32 } else { 128 };
        let mut request = RouteMessage::default();
        let built =
            RouteMessageBuilder::<IpAddr>::new().destination_prefix(address, length).ok()?.build();
        (request.header.address_family, request.header.destination_prefix_length) =
            (built.header.address_family, length);
        request.attributes = built.attributes;
        let route = self.0.route().get(request).execute().try_next().await.ok()??;
        exits(&route).first().copied()
    }

    /// None if the namespace has just gone.
    pub async fn addresses_of(&self, peer: Peer) -> Vec<IpAddr> {
        let mut request = self.0.address().get();
        request.message_mut().attributes.push(AddressAttribute::TargetNetNsId(peer.namespace));
        let messages: Vec<_> = request.execute().try_collect().await.unwrap_or_default();
        let of_peer = messages.iter().filter(|it| {
            it.header.index == peer.index && it.header.scope == AddressScope::Universe
        });
        let own_address = |attributes: &[AddressAttribute]| {
            let local = attributes
                .iter()
                .find_map(|it| if let AddressAttribute::Local(ip) = it { Some(*ip) } else { None });
            local.or_else(|| {
                attributes.iter().find_map(|it| {
                    if let AddressAttribute::Address(ip) = it { Some(*ip) } else { None }
                })
            })
        };
        of_peer.filter_map(|message| own_address(&message.attributes)).collect()
    }
}

fn exits(route: &RouteMessage) -> Vec<u32> {
    let of = |attribute: &RouteAttribute| match attribute {
        RouteAttribute::Oif(index) => vec![*index],
        RouteAttribute::MultiPath(hops) => hops.iter().map(|hop| hop.interface_index).collect(),
        _ => Vec::new(),
    };
    route.attributes.iter().flat_map(of).collect()
}

fn interface(message: LinkMessage) -> Interface {
    let is_ethernet = message.header.link_layer_type == LinkLayerType::Ether;
    let mut interface =
        Interface { index: message.header.index, is_ethernet, ..Interface::default() };
    let (mut is_veth, mut namespace, mut peer) = (false, None, None);
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => interface.name = name,
            LinkAttribute::Mtu(mtu) => interface.mtu = mtu,
            LinkAttribute::Link(index) => peer = Some(index),
            LinkAttribute::LinkNetNsId(id) => namespace = Some(id).filter(|&id| id >= 0),
            LinkAttribute::LinkInfo(infos) => {
                interface.is_virtual = infos.iter().any(|info| matches!(info, LinkInfo::Kind(_)));
                is_veth = infos.contains(&LinkInfo::Kind(InfoKind::Veth));
            }
            _ => {}
        }
    }
    interface.peer =
        namespace.zip(peer).filter(|_| is_veth).map(|(namespace, index)| Peer { namespace, index });
    interface
}
