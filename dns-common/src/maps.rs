//! Keys and values of the maps that are not records.

use core::net::{IpAddr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

use crate::{
    limits::{MAX_REPLY, STEERED_BACKENDS},
    wire::rtype,
};

/// An IPv6 address, or an IPv4 address mapped into IPv6, in network order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Address(pub [u64; 2]);

impl From<IpAddr> for Address {
    #[inline(always)]
    fn from(address: IpAddr) -> Self {
        let mapped: Ipv6Addr = match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped(),
            IpAddr::V6(v6) => v6,
        };
        bytemuck::cast(mapped.octets())
    }
}

/// The bytes of a key of `reflex_private`: a zone's wire form, in lower case, without the root's
/// byte, and backwards.
pub const ZONE_KEY_LEN: usize = 256;
/// The values of `reflex_private`. The longest zone decides.
pub const ZONE_ORDINARY: u8 = 0;
/// Its names are never steered.
pub const ZONE_PRIVATE: u8 = 1;
/// Every bit of `zone_steers`.
pub const ZONE_STEERS_ALL: u8 = 2 | 4 | 8;

/// The bit of a zone's value by which misses of this type are steered, under `MISSES_BY_ZONE`.
#[inline(always)]
pub const fn zone_steers(qtype: u16) -> u8 {
    match qtype {
        rtype::A => 2,
        rtype::AAAA => 4,
        _ => 8,
    }
}

/// The one entry of `reflex_state`. A reader may see old and new fields together.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct State {
    /// When the agent's lease expires, on the monotonic clock. The kernel answers and punts only
    /// before this time, so a stalled agent cannot hold up queries.
    pub lease_ns: u64,
    /// When the kernel stops steering, on the monotonic clock. After that every query passes.
    pub steer_ns: u64,
    /// The seed of the hashes of names and of source prefixes.
    pub seed: u64,
    /// The port of the backends in `reflex_backends`, in host order.
    pub backend_port: u16,
    /// Which half of `reflex_backends` is current. The agent writes the other and then switches.
    pub backend_bank: u8,
    /// Whether the zone's records may be served.
    pub zone_live: u8,
    /// How many labels the cluster zone's name has.
    pub zone_labels: u8,
    /// One of `MISSES_*`.
    pub misses: u8,
    /// The port of a loopback socket that the agent keeps open, so that the datapath can detect its
    /// death. Zero disables the check.
    pub sentinel_port: u16,
    /// The NIC hook accepts one query from a source prefix in this many nanoseconds. Zero disables
    /// the limit.
    pub nic_interval_ns: u32,
    /// If set, every query passes, and is counted by whether it could have been answered.
    pub only_observes: u16,
    /// If set, `reflex_traces` describes each query that is not punted, and the replies to clients.
    pub traces: u16,
}

/// Misses are copied to the agent through `reflex_punts`.
pub const MISSES_PUNT: u8 = 0;
/// Misses are sent on to a backend that the kernel chooses.
pub const MISSES_STEER: u8 = 1;
/// As `MISSES_AS_CLIENT` for the misses that `reflex_private` names. The others are punted.
pub const MISSES_BY_ZONE: u8 = 2;
/// Misses must keep the pod's address. They are punted if the agent may ask as the pod, and
/// otherwise steered.
pub const MISSES_AS_CLIENT: u8 = 3;

/// The value in `reflex_served` for an address of the DNS Service.
pub const SERVED_SERVICE: u8 = 1;
/// The value in `reflex_served` for a backend's address. Hits are answered on the backends' port,
/// and misses pass.
pub const SERVED_BACKEND: u8 = 2;
/// A bit in `reflex_served` for a backend's address that a socket load balancer puts in place of the
/// Service's. Pods' hooks take its hits and its misses.
pub const SERVED_BALANCED: u8 = 4;
/// A bit in `reflex_served` for an address of `--cluster-dns`. It may have no ordinary path, so a pod
/// that has no permit is served there by the fallback rule.
pub const SERVED_EXTRA: u8 = 8;
/// A bit in `reflex_served` for every backend's address. A query that the node sends there may have
/// been sent to the Service.
pub const SERVED_BEHIND_NAT: u8 = 16;
/// As `SERVED_BALANCED`, for the node's own sockets.
pub const SERVED_BALANCED_ON_NODE: u8 = 32;
/// A bit in `reflex_served` for an address at which another node cache answers. It counts as served
/// only while the datapath observes.
pub const SERVED_BY_CACHE: u8 = 64;

/// A hook is known by the index of its interface. Every pod's own interface may have the same one,
/// so a hook inside a pod has this bit and a number that the agent has chosen.
pub const INSIDE_POD: u32 = 1 << 31;
/// With the index of an interface, the hook there for the node's own queries. Alone, it stands for
/// all those hooks in `reflex_pods` and `reflex_permits`.
pub const ON_NODE: u32 = 1 << 30;
/// With `ON_NODE`, the interface's packets have no link header. Its punts get a blank one.
pub const NO_LINK_HEADER: u32 = 1 << 29;
/// In the link of a punt: the node's socket does not show whether the query was sent to the Service.
pub const MAY_BE_DIRECT: u32 = 1 << 28;
/// In the link of an `ExchangeKey`.
pub const OVER_TCP: u32 = 1 << 27;
/// The bits of a link that hold the index of its interface.
pub const INDEX_BITS: u32 = OVER_TCP - 1;

/// The value in `reflex_pods` for an address that is served with no check.
pub const POD_UNCHECKED: u8 = 1;
/// The value in `reflex_pods` for an address that `reflex_permits` decides about.
pub const POD_CHECKED: u8 = 2;

/// A value of `reflex_permits`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Permit {
    /// One of `PERMIT_*`.
    pub state: u8,
    /// The datapath sets this at a query, and the agent clears it.
    pub has_asked: u8,
    /// Zero if the fallback rule would not serve the pod.
    pub is_assumable: u8,
}

/// Queries are punted, to wait for a check. An absent entry means the same.
pub const PERMIT_IDLE: u8 = 0;
/// Queries pass, but those for private zones wait for a check.
pub const PERMIT_PENDING: u8 = 1;
/// Queries pass.
pub const PERMIT_DENIED: u8 = 2;
/// Queries are served without evidence.
pub const PERMIT_ASSUMED: u8 = 3;
/// Queries are served, and the agent may ask as the pod.
pub const PERMIT_GRANTED: u8 = 4;

/// A key of `reflex_exchanges`: a query that the agent sends under a pod's address. Port and ID are
/// in network order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ExchangeKey {
    pub link: u32,
    pub port: u16,
    pub id: u16,
}

/// A value of `reflex_exchanges`: what the hooks have seen of that query and of its reply.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Exchange {
    /// Where the reply came from.
    pub source: Address,
    pub reply: [u8; MAX_REPLY],
    /// Zero until a reply has come in. Only the first is kept.
    pub reply_len: u32,
    /// The query has left the pod.
    pub has_left: u8,
    /// The pod has sent out what looks like the reply, so one that comes in may be its own.
    pub is_forged: u8,
    /// The agent sets this if the reply is to be looked for at the node's end of the veth, and not
    /// inside the pod.
    pub is_at_node: u16,
}

/// A key of `reflex_streams`: a TCP connection that the agent has accepted. The ports are in network
/// order, the client's first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct StreamKey {
    pub client: Address,
    pub server: Address,
    pub link: u32,
    pub ports: [u16; 2],
}

/// A key of `reflex_pods` and of `reflex_permits`: a source address that may be served at a hook.
/// The node has one permit for each family, under that family's unspecified address.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct PodKey {
    pub address: Address,
    pub ifindex: u64,
}

/// A value of `reflex_links`, keyed by interface index.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Link {
    /// The state of the punt rate limiter: when the next punt would be due at the limited rate.
    pub punt_due_ns: u64,
    pub mtu: u32,
    /// Zero if steering is disabled here, because it would bypass or confuse another program.
    pub may_steer: u32,
}

/// A value of `reflex_backends`, at `backends_index`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Backends {
    pub count: u64,
    pub addresses: [Address; STEERED_BACKENDS],
}

/// A key of `reflex_flows`: it identifies the reply to a steered query. Port and ID are in network
/// order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Flow {
    pub pod: Address,
    pub backend: Address,
    pub port: u32,
    pub id: u32,
}

/// A value of `reflex_flows`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SteeredQuery {
    /// The address that the pod asked.
    pub service: Address,
    /// The query's key in `reflex_attempts`.
    pub query: u64,
    /// When the flow's last query was steered.
    pub sent_ns: u64,
    /// A retry, or another question with the same ID, may share the flow.
    pub awaited_replies: u64,
}

/// A value of `reflex_silence`: how a backend deals with the queries that are steered to it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Silence {
    /// When the first query since its last reply was steered to it, or zero.
    pub since_ns: u64,
    /// Changes with each reply. It is not exact, because CPUs update it without a lock.
    pub replies: u64,
}

#[inline(always)]
pub const fn backends_index(bank: u8, ipv6: bool) -> u32 {
    (bank as u32 & 1) * 2 + ipv6 as u32
}

/// An item of `reflex_punts` is the interface's index, in host order, and then the frame.
pub const PUNT_HEADER_LEN: usize = size_of::<u32>();

/// An item of `reflex_traces` is this header, a `TracedFlow`, and the start of the packet's payload.
/// For a query that the kernel has answered, that is the reply.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct TraceHeader {
    /// The address that the query was sent to, before it was answered or steered.
    pub destination: Address,
    pub traced: Traced,
}

/// The sender, timing and outcome of one traced query.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Traced {
    pub source: Address,
    /// When the query arrived, on the monotonic clock.
    pub at_ns: u64,
    pub took_ns: u32,
    pub ifindex: u32,
    /// An index into `AnyHook::ALL`.
    pub hook: u32,
    /// An index into `Outcome::ALL`.
    pub outcome: u32,
}

/// What a trace says of its packet besides the addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct TracedFlow {
    /// In network order, the client's first.
    pub ports: [u16; 2],
    /// The length of the whole payload, as far as the packet's headers tell.
    pub len: u16,
    /// `TRACED_*` bits.
    pub kind: u16,
}

/// The packet is on its way to the client. `source` is still the client, and `destination` the server.
pub const TRACED_REPLY: u16 = 1;
/// The payload is a TCP segment's, and the trace has no outcome.
pub const TRACED_TCP: u16 = 2;
/// With `TRACED_REPLY`: it was seen inside the pod. The node's end of the veth may have traced it too.
pub const TRACED_INSIDE: u16 = 4;

/// The most bytes of a payload in a trace: a little more than an Ethernet frame holds.
pub const TRACED_BYTES: usize = 1536;

/// The packet mark on a punted query that the agent hands back to the ordinary path. The agent can
/// only transmit on the interface, so the egress program redirects a marked frame to ingress.
pub const HAND_BACK_MARK: u32 = 0x5246_4c58;
/// The packet mark on a reply that the agent sends from inside a pod, for the hook there to turn
/// round. A pod can set a mark too, so the socket must also be in `reflex_senders`. Replies to the
/// node have this mark as well, and so have the hook's own until they reach the pod's ingress.
pub const REPLY_MARK: u32 = 0x5246_4c52;
/// The hop limit of the agent's own queries and of those that it hands back. Hooks pass them.
pub const AGENT_HOP_LIMIT: u8 = 255;
/// The highest hop limit that clients start with. A packet above it comes from an agent, even if it
/// has crossed routers.
pub const MAX_CLIENT_HOP_LIMIT: u8 = 128;
/// The hop limit of replies.
pub const REPLY_HOP_LIMIT: u8 = 64;
