//! Asks the kernel about the node's interfaces, routes and neighbouring namespaces.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io,
    net::IpAddr,
    os::fd::AsRawFd,
    path::Path,
};

use futures::{Stream, StreamExt, TryStreamExt};
use reflex_core::hooks::{Evidence, EvidenceRequest, Filters, Interface, NodeNetwork, VethPeer};
use rtnetlink::{
    Error, Handle, MulticastGroup, RouteMessageBuilder,
    packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload},
    packet_route::{
        AddressFamily, RouteNetlinkMessage,
        address::{AddressAttribute, AddressScope},
        link::{
            InfoKind, LinkAttribute, LinkInfo, LinkLayerType, LinkMessage, LinkXdp, XdpAttached,
        },
        nsid::{NsidAttribute, NsidMessage},
        route::{RouteAttribute, RouteMessage, RouteType},
        tc::{TcAttribute, TcFilterBpfOption, TcMessage, TcOption},
    },
};
use tokio::task::JoinSet;

/// A filter of Reflex has this priority and handle. CNIs use, and replace, priority 1 and handle 1.
pub const FILTER_PRIORITY: u16 = 0x5246;
pub const FILTER_HANDLE: u32 = 0x4c58;
/// The filters for the node's own queries may share an interface with the others.
pub const NODE_FILTER_PRIORITY: u16 = FILTER_PRIORITY - 1;

#[derive(PartialEq)]
pub enum Notice {
    /// To a link, an address, a filter or the route to one host.
    Change,
    DefaultRouteChange,
}

pub struct Netlink {
    handle: Handle,
    /// The interfaces with a default route. They are cached, since finding them dumps every route.
    uplinks: Option<HashSet<u32>>,
    /// Dropping it closes the socket, which would keep a pod's namespace alive.
    _connection: JoinSet<()>,
}

impl Netlink {
    /// For the namespace that this thread is in.
    pub fn open_for_requests() -> io::Result<Self> {
        let (requests, handle, _) = rtnetlink::new_connection_with_strict_check()?;
        Ok(Self { handle, uplinks: None, _connection: JoinSet::from_iter([requests]) })
    }

    /// Notices have a socket of their own, so that a burst of them cannot make a request lose its reply.
    pub fn open() -> io::Result<(Self, impl Stream<Item = Notice> + use<>)> {
        use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link, Tc};
        let (listening, _, messages) = rtnetlink::new_multicast_connection(&[
            Link, Tc, Ipv4Route, Ipv6Route, Ipv4Ifaddr, Ipv6Ifaddr,
        ])?;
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
        Ok((Self::open_for_requests()?, notices))
    }

    pub fn take_note(&mut self, notice: &Notice) {
        self.uplinks.take_if(|_| *notice == Notice::DefaultRouteChange);
    }

    pub async fn interfaces(&self) -> Result<Vec<Interface>, Error> {
        let mut interfaces: Vec<_> =
            self.handle.link().get().execute().map_ok(interface).try_collect().await?;
        let filters = self.filters().await?;
        for interface in &mut interfaces {
            interface.filters = filters.get(&interface.index).copied();
        }
        Ok(interfaces)
    }

    pub async fn node_network(&mut self) -> Result<NodeNetwork, Error> {
        let interfaces = self.interfaces().await?;
        let uplinks = match self.uplinks.clone() {
            Some(uplinks) => uplinks,
            None => self.with_default_route().await?,
        };
        self.uplinks = Some(uplinks.clone());
        let addresses = self.local_addresses().await?;
        Ok(NodeNetwork { interfaces, uplinks, addresses, ..NodeNetwork::default() })
    }

    /// The number by which interfaces here refer to another namespace, if any does.
    pub async fn id_of(&self, namespace: &File) -> Result<Option<i32>, Error> {
        let mut question = NsidMessage::default();
        question.attributes.push(NsidAttribute::Fd(namespace.as_raw_fd() as u32));
        let mut request = NetlinkMessage::from(RouteNetlinkMessage::GetNsId(question));
        request.header.flags = NLM_F_REQUEST;
        let reply = self.handle.clone().request(request)?.next().await.map(|reply| reply.payload);
        let Some(NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewNsId(reply))) = reply else {
            return Err(Error::RequestFailed);
        };
        Ok(reply.attributes.iter().find_map(|attribute| match attribute {
            NsidAttribute::Id(id @ 0..) => Some(*id),
            _ => None,
        }))
    }

    pub async fn evidence(&self, request: EvidenceRequest) -> Evidence {
        let mut evidence = Evidence::default();
        for (veth, peer) in request.peers {
            evidence.peers.insert(veth, self.addresses_of(peer).await);
        }
        for address in request.routes {
            evidence.routes.extend(self.route_to(address).await.map(|index| (address, index)));
        }
        evidence
    }

    async fn with_default_route(&self) -> Result<HashSet<u32>, Error> {
        let mut found = HashSet::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut request = RouteMessage::default();
            request.header.address_family = family;
            let mut routes = self.handle.route().get(request).execute();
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
    async fn filters(&self) -> Result<HashMap<u32, Filters>, Error> {
        let mut all = HashMap::new();
        let qdiscs: Vec<_> = self.handle.qdisc().get().execute().try_collect().await?;
        for qdisc in qdiscs {
            let index = qdisc.header.index;
            let is = |kind: &str| qdisc.attributes.contains(&TcAttribute::Kind(kind.to_owned()));
            if is("ingress") {
                all.insert(index as u32, Filters { has_foreign: true, ..Filters::default() });
            } else if is("clsact") {
                let filters: &mut Filters = all.entry(index as u32).or_default();
                let request = || self.handle.traffic_filter(index).get();
                for (request, has_own, has_node) in [
                    (
                        request().ingress(),
                        &mut filters.has_own_ingress,
                        &mut filters.has_node_ingress,
                    ),
                    (request().egress(), &mut filters.has_own_egress, &mut filters.has_node_egress),
                ] {
                    // A filter of a kind that cannot be parsed is certainly not ours.
                    let messages: Result<Vec<_>, _> = request.execute().try_collect().await;
                    filters.has_foreign |= messages.is_err();
                    // Each priority is also listed by itself, with no handle.
                    let has_handle = |filter: &&TcMessage| u32::from(filter.header.handle) != 0;
                    for filter in messages.iter().flatten().filter(has_handle) {
                        match own_priority(filter) {
                            Some(FILTER_PRIORITY) => *has_own = true,
                            Some(NODE_FILTER_PRIORITY) => *has_node = true,
                            _ => filters.has_foreign = true,
                        }
                    }
                }
            }
        }
        Ok(all)
    }

    /// The namespace's own addresses, each with its interface.
    pub async fn local_addresses(&self) -> Result<Vec<(IpAddr, u32)>, Error> {
        let messages: Vec<_> = self.handle.address().get().execute().try_collect().await?;
        Ok(messages
            .iter()
            .filter_map(|message| Some((own_address(&message.attributes)?, message.header.index)))
            .collect())
    }

    /// The interface by which `address` is reached.
    pub async fn route_to(&self, address: IpAddr) -> Option<u32> {
        let length = if address.is_ipv4() { 32 } else { 128 };
        let mut request = RouteMessage::default();
        let built =
            RouteMessageBuilder::<IpAddr>::new().destination_prefix(address, length).ok()?.build();
        request.header.address_family = built.header.address_family;
        request.header.destination_prefix_length = length;
        request.attributes = built.attributes;
        let route = self.handle.route().get(request).execute().try_next().await.ok()??;
        exits(&route).first().copied()
    }

    /// Empty if the namespace has just been deleted.
    async fn addresses_of(&self, peer: VethPeer) -> Vec<IpAddr> {
        let mut request = self.handle.address().get();
        request.message_mut().attributes.push(AddressAttribute::TargetNetNsId(peer.namespace));
        let messages: Vec<_> = request.execute().try_collect().await.unwrap_or_default();
        let of_peer = messages.iter().filter(|message| {
            message.header.index == peer.index && message.header.scope == AddressScope::Universe
        });
        of_peer.filter_map(|message| own_address(&message.attributes)).collect()
    }
}

/// On a point-to-point link, `Address` is the far end's.
fn own_address(attributes: &[AddressAttribute]) -> Option<IpAddr> {
    let local = attributes.iter().find_map(|attribute| {
        if let AddressAttribute::Local(ip) = attribute { Some(*ip) } else { None }
    });
    local.or_else(|| {
        attributes.iter().find_map(|attribute| {
            if let AddressAttribute::Address(ip) = attribute { Some(*ip) } else { None }
        })
    })
}

/// `None` for a filter that is not an agent's.
fn own_priority(filter: &TcMessage) -> Option<u16> {
    let is_named = |option: &TcOption| matches!(option, TcOption::Bpf(TcFilterBpfOption::ProgName(name)) if name.starts_with("reflex_"));
    let has_name = |attribute: &TcAttribute| matches!(attribute, TcAttribute::Options(options) if options.iter().any(is_named));
    let is_own =
        u32::from(filter.header.handle) == FILTER_HANDLE && filter.attributes.iter().any(has_name);
    is_own.then_some((filter.header.info >> 16) as u16)
}

fn exits(route: &RouteMessage) -> Vec<u32> {
    let of = |attribute: &RouteAttribute| match attribute {
        RouteAttribute::Oif(index) => vec![*index],
        RouteAttribute::MultiPath(hops) => hops.iter().map(|hop| hop.interface_index).collect(),
        _ => Vec::new(),
    };
    route.attributes.iter().flat_map(of).collect()
}

fn driver_of(interface: &str) -> Option<String> {
    let link =
        fs::read_link(Path::new("/sys/class/net").join(interface).join("device/driver")).ok()?;
    Some(link.file_name()?.to_str()?.to_owned())
}

fn interface(message: LinkMessage) -> Interface {
    let is_ethernet = message.header.link_layer_type == LinkLayerType::Ether;
    let is_bare = matches!(
        message.header.link_layer_type,
        LinkLayerType::None | LinkLayerType::Tunnel | LinkLayerType::Tunnel6 | LinkLayerType::Sit
    );
    let mut interface =
        Interface { index: message.header.index, is_ethernet, is_bare, ..Interface::default() };
    let mut kind = None;
    let mut namespace = None;
    let mut peer = None;
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => interface.name = name,
            LinkAttribute::Mtu(mtu) => interface.mtu = mtu,
            LinkAttribute::Link(index) => peer = Some(index),
            LinkAttribute::LinkNetNsId(id) => namespace = Some(id).filter(|&id| id >= 0),
            LinkAttribute::Xdp(parts) => {
                interface.has_xdp = parts
                    .iter()
                    .any(|part| matches!(part, LinkXdp::Attached(how) if *how != XdpAttached::None))
            }
            LinkAttribute::LinkInfo(infos) => {
                kind = infos.into_iter().find_map(|info| {
                    if let LinkInfo::Kind(kind) = info { Some(kind) } else { None }
                });
            }
            _ => {}
        }
    }
    // Only a virtual device has a kind.
    if kind.is_none() {
        interface.driver = driver_of(&interface.name);
    }
    interface.vlan_parent = peer.filter(|_| kind == Some(InfoKind::Vlan));
    let hangs_on_another =
        matches!(kind, Some(InfoKind::Netkit | InfoKind::IpVlan | InfoKind::MacVlan));
    interface.outer_index = peer.filter(|_| hangs_on_another && namespace.is_some());
    interface.peer = namespace
        .zip(peer)
        .filter(|_| kind == Some(InfoKind::Veth))
        .map(|(namespace, index)| VethPeer { namespace, index });
    interface
}
