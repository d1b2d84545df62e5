//! Asks the kernel about the node's interfaces, routes and neighbouring namespaces.

use std::{
    collections::{HashMap, HashSet},
    io,
    net::IpAddr,
};

use futures::{Stream, StreamExt, TryStreamExt};
use rtnetlink::{
    Error, Handle, MulticastGroup, RouteMessageBuilder,
    packet_core::NetlinkPayload,
    packet_route::{
        AddressFamily, RouteNetlinkMessage,
        address::{AddressAttribute, AddressScope},
        link::{
            InfoKind, LinkAttribute, LinkInfo, LinkLayerType, LinkMessage, LinkXdp, XdpAttached,
        },
        route::{RouteAttribute, RouteMessage, RouteType},
        tc::{TcAttribute, TcFilterBpfOption, TcMessage, TcOption},
    },
};

use crate::cluster::objects::Key;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    /// The Pod that it is bound to, if any.
    pub pod: Option<Key>,
    pub is_ethernet: bool,
    pub has_xdp: bool,
    /// A veth, a bridge, a bond or the like.
    pub is_virtual: bool,
    /// The interface that this one is a VLAN of.
    pub trunk: Option<u32>,
    /// The other end of a veth that leads into another namespace.
    pub peer: Option<Peer>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peer {
    pub namespace: i32,
    pub index: u32,
}

/// Far from the priority 1 and the handle 1 that CNIs use, and replace.
pub const FILTER_PRIORITY: u16 = 0x5246;
pub const FILTER_HANDLE: u32 = 0x4c58;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Filters {
    /// Whether an agent's is on the ingress, and on the egress.
    pub own: [bool; 2],
    pub has_foreign: bool,
}

#[derive(PartialEq)]
pub enum Notice {
    /// To a link, an address, a filter or the route to one host.
    Change,
    DefaultRouteChange,
}

pub struct Netlink(Handle);

impl Netlink {
    /// Notices have a socket of their own, so that a burst of them cannot cost a reply.
    pub fn open() -> io::Result<(Self, impl Stream<Item = Notice> + use<>)> {
        use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link, Tc};
        let (requests, handle, _) = rtnetlink::new_connection_with_strict_check()?;
        let (listening, _, messages) = rtnetlink::new_multicast_connection(&[
            Link, Tc, Ipv4Route, Ipv6Route, Ipv4Ifaddr, Ipv6Ifaddr,
        ])?;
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

    /// The classic tc filters of each interface that has a qdisc for them.
    pub async fn filters(&self) -> Result<HashMap<u32, Filters>, Error> {
        let mut all = HashMap::new();
        let qdiscs: Vec<_> = self.0.qdisc().get().execute().try_collect().await?;
        for qdisc in qdiscs {
            let (index, is) = (qdisc.header.index, |kind: &str| {
                qdisc.attributes.contains(&TcAttribute::Kind(kind.to_owned()))
            });
            if is("ingress") {
                all.insert(index as u32, Filters { own: [false; 2], has_foreign: true });
            } else if is("clsact") {
                let filters: &mut Filters = all.entry(index as u32).or_default();
                let request = || self.0.traffic_filter(index).get();
                for (side, request) in
                    [request().ingress(), request().egress()].into_iter().enumerate()
                {
                    // A filter of a kind that cannot be parsed is certainly not ours.
                    let messages: Result<Vec<_>, _> = request.execute().try_collect().await;
                    filters.has_foreign |= messages.is_err();
                    // Each priority is also listed by itself, with no handle.
                    for filter in
                        messages.iter().flatten().filter(|it| u32::from(it.header.handle) != 0)
                    {
                        *(if is_own(filter) {
                            &mut filters.own[side]
                        } else {
                            &mut filters.has_foreign
                        }) = true;
                    }
                }
            }
        }
        Ok(all)
    }

    /// The node's own addresses, each with its interface.
    pub async fn local_addresses(&self) -> Result<Vec<(IpAddr, u32)>, Error> {
        let messages: Vec<_> = self.0.address().get().execute().try_collect().await?;
        Ok(messages
            .iter()
            .filter_map(|it| Some((own_address(&it.attributes)?, it.header.index)))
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
        of_peer.filter_map(|message| own_address(&message.attributes)).collect()
    }
}

/// On a point-to-point link, `Address` is the far end's.
fn own_address(attributes: &[AddressAttribute]) -> Option<IpAddr> {
    let local = attributes
        .iter()
        .find_map(|it| if let AddressAttribute::Local(ip) = it { Some(*ip) } else { None });
    local.or_else(|| {
        attributes
            .iter()
            .find_map(|it| if let AddressAttribute::Address(ip) = it { Some(*ip) } else { None })
    })
}

fn is_own(filter: &TcMessage) -> bool {
    let is_named = |option: &TcOption| matches!(option, TcOption::Bpf(TcFilterBpfOption::ProgName(name)) if name.starts_with("reflex_"));
    (filter.header.info >> 16, u32::from(filter.header.handle))
        == (FILTER_PRIORITY.into(), FILTER_HANDLE)
        && filter
            .attributes
            .iter()
            .any(|it| matches!(it, TcAttribute::Options(options) if options.iter().any(is_named)))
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
    let (mut is_veth, mut is_vlan, mut namespace, mut peer) = (false, false, None, None);
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => interface.name = name,
            LinkAttribute::Mtu(mtu) => interface.mtu = mtu,
            LinkAttribute::Link(index) => peer = Some(index),
            LinkAttribute::LinkNetNsId(id) => namespace = Some(id).filter(|&id| id >= 0),
            LinkAttribute::Xdp(parts) => {
                interface.has_xdp = parts
                    .iter()
                    .any(|it| matches!(it, LinkXdp::Attached(how) if *how != XdpAttached::None))
            }
            LinkAttribute::LinkInfo(infos) => {
                interface.is_virtual = infos.iter().any(|info| matches!(info, LinkInfo::Kind(_)));
                is_vlan = infos.contains(&LinkInfo::Kind(InfoKind::Vlan));
                is_veth = infos.contains(&LinkInfo::Kind(InfoKind::Veth));
            }
            _ => {}
        }
    }
    interface.trunk = peer.filter(|_| is_vlan);
    interface.peer =
        namespace.zip(peer).filter(|_| is_veth).map(|(namespace, index)| Peer { namespace, index });
    interface
}
