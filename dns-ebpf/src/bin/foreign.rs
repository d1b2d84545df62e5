//! Stands in for a CNI's programs in the tests: a stateful firewall, a policy and a shortcut into pods
//! at tc, a filter at XDP, and a socket load balancer.
#![no_std]
#![no_main]

#[path = "../runtime.rs"]
mod runtime;

use aya_ebpf::{
    bindings::{TC_ACT_OK, TC_ACT_SHOT, xdp_action},
    btf_maps::{Array, HashMap},
    helpers::{bpf_get_prandom_u32, bpf_redirect_peer},
    macros::{btf_map, cgroup_sock_addr, classifier, xdp},
    programs::{SockAddrContext, TcContext, XdpContext},
};

/// Both the tc and the XDP program drop datagrams to this port, so a test can see that they still
/// run.
const BLOCKED_PORT: u16 = 7;

/// The flows that the pod has opened: its source port and the destination address.
#[btf_map]
static FLOWS: HashMap<[u32; 2], u8, 65536> = HashMap::new();

/// The source and the destination of a datagram over IPv4, each an address and a port.
#[inline(always)]
fn read_endpoints(context: &TcContext) -> Option<[[u32; 2]; 2]> {
    if context.load::<u16>(12).ok()? != 0x0800u16.to_be() || context.load::<u8>(23).ok()? != 17 {
        return None;
    }
    let end = |address, port| {
        Some([context.load(address).ok()?, u16::from_be(context.load(port).ok()?).into()])
    };
    Some([end(26, 34)?, end(30, 36)?])
}

#[classifier]
pub fn foreign_in(context: TcContext) -> i32 {
    let Some([from, to]) = read_endpoints(&context) else { return TC_ACT_OK };
    if to[1] == BLOCKED_PORT.into() {
        return TC_ACT_SHOT;
    }
    let _ = FLOWS.insert([from[1], to[0]], 1, 0);
    TC_ACT_OK
}

/// Denies every datagram but a reply to one that `foreign_in` has seen.
#[classifier]
pub fn foreign_out(context: TcContext) -> i32 {
    match read_endpoints(&context) {
        Some([from, to]) if FLOWS.get_ptr([to[1], from[0]]).is_none() => TC_ACT_SHOT,
        _ => TC_ACT_OK,
    }
}

#[classifier]
pub fn foreign_deny_dns(context: TcContext) -> i32 {
    if read_endpoints(&context).is_some_and(|[_, to]| to[1] == 53) {
        TC_ACT_SHOT
    } else {
        TC_ACT_OK
    }
}

/// By a pod's address, the index of the node's end of its veth.
#[btf_map]
static VETHS: HashMap<u32, u32, 16> = HashMap::new();

/// Delivers a datagram straight into its pod, past the egress of that pod's veth.
#[classifier]
pub fn foreign_deliver(context: TcContext) -> i32 {
    match read_endpoints(&context).and_then(|[_, to]| VETHS.get_ptr(to[0])) {
        // SAFETY: the value stays mapped while the program runs, and the helper takes no pointers.
        Some(index) => unsafe { bpf_redirect_peer(*index, 0) as i32 },
        None => TC_ACT_OK,
    }
}

/// The DNS Service's address, and then those of its two backends, in network order.
#[btf_map]
static BALANCED: Array<u32, 3> = Array::new();

#[inline(always)]
fn translate(context: &SockAddrContext, from: u32, to: u32) -> i32 {
    // SAFETY: the context is valid while the program runs.
    let address = unsafe { &mut (*context.sock_addr).user_ip4 };
    if let Some((_, &to)) =
        BALANCED.get(from).zip(BALANCED.get(to)).filter(|(it, _)| *it == address)
    {
        *address = to;
    }
    1
}

#[inline(always)]
fn choose_backend(context: &SockAddrContext) -> i32 {
    // SAFETY: the helper has no arguments and no preconditions.
    translate(context, 0, 1 + unsafe { bpf_get_prandom_u32() } % 2)
}

#[cgroup_sock_addr(connect4)]
pub fn foreign_connect(context: SockAddrContext) -> i32 {
    choose_backend(&context)
}

#[cgroup_sock_addr(sendmsg4)]
pub fn foreign_send(context: SockAddrContext) -> i32 {
    choose_backend(&context)
}

#[cgroup_sock_addr(recvmsg4)]
pub fn foreign_receive(context: SockAddrContext) -> i32 {
    translate(&context, 1, 0);
    translate(&context, 2, 0)
}

#[xdp]
pub fn foreign_xdp(context: XdpContext) -> u32 {
    const PORT_AT: usize = 36;
    // SAFETY: the port is read only if it lies within the packet.
    let is_blocked = context.data() + PORT_AT + 2 <= context.data_end()
        && unsafe { *((context.data() + PORT_AT) as *const u16) } == BLOCKED_PORT.to_be();
    if is_blocked { xdp_action::XDP_DROP } else { xdp_action::XDP_PASS }
}
