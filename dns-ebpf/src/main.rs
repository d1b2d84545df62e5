//! Reflex's datapath: the tc and XDP entry points, which share one implementation.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![allow(internal_features, reason = "`is_val_statically_known` has no stable form")]

mod admission;
mod bare;
mod buffer;
mod checksum;
mod clock;
mod datapath;
mod events;
mod exchanges;
mod headers;
mod lookup;
mod maps;
mod miss_zones;
mod packet;
mod proof;
mod punt;
mod query;
mod reply;
mod restore;
mod rewrite;
mod runtime;
mod scratch;
mod sentinel;
mod shortcut;
mod steer;
mod streams;
mod trace;
mod unanswered;

use aya_ebpf::{
    EbpfContext,
    bindings::{BPF_F_INGRESS, TC_ACT_OK, TC_ACT_SHOT, xdp_action},
    helpers::{
        bpf_get_socket_cookie, bpf_redirect, bpf_redirect_neigh, bpf_redirect_peer,
        bpf_skb_change_head, bpf_skb_change_type,
    },
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};
use dns_common::{
    maps::{HAND_BACK_MARK, INSIDE_POD, NO_LINK_HEADER, ON_NODE, REPLY_MARK},
    verdict::AnyHook,
};

use crate::{
    bare::BarePacket, datapath::Action, headers::ETHERNET_LEN, maps::SENDERS, packet::Packet,
};

/// Continues with the next program. `TC_ACT_OK` would end the chain and skip the CNI's policy.
const TCX_NEXT: i32 = -1;
const PACKET_HOST: u32 = 0;

/// Ingress of a pod's veth: what the pod sends.
#[classifier]
pub fn reflex_pod(context: TcContext) -> i32 {
    to_tc_action(datapath::process_packet(&context, AnyHook::Pod, context.ifindex()), || {
        // Redirect straight into the pod, because a stateful egress program would drop a reply
        // whose query it never saw. This redirect does not reset the packet type, so reset it here
        // for a frame that was addressed to a bridge.
        // SAFETY: the helpers take the program's own context and plain numbers.
        unsafe {
            if (*context.skb.skb).pkt_type != PACKET_HOST {
                bpf_skb_change_type(context.skb.skb, PACKET_HOST);
            }
            bpf_redirect_peer(context.ifindex(), 0) as i32
        }
    })
}

/// Egress of a pod's veth: what the pod receives.
#[classifier]
pub fn reflex_pod_out(context: TcContext) -> i32 {
    redirect_handed_back(&context).unwrap_or_else(|| {
        exchanges::note_reply(&context, context.ifindex(), true);
        trace::trace_reply(&context, context.ifindex(), AnyHook::Pod);
        restore::restore_source(&context);
        TCX_NEXT
    })
}

/// Egress inside a pod: what the pod sends, and the agent's replies to it.
#[classifier]
pub fn reflex_inside(context: TcContext) -> i32 {
    if is_agents_reply(&context) {
        context.set_mark(0);
        return redirect_to_ingress(&context);
    }
    match datapath::process_packet(&context, AnyHook::Pod, take_link(&context)) {
        Action::Continue => TCX_NEXT,
        Action::Consume => consume_at_egress(),
        Action::SendBack => {
            context.set_mark(REPLY_MARK);
            redirect_to_ingress(&context)
        }
    }
}

/// Ingress inside a pod: what the pod receives. A CNI may deliver here past the veth's egress.
#[classifier]
pub fn reflex_inside_in(context: TcContext) -> i32 {
    let link = take_link(&context);
    trace::trace_reply_inside(&context, link);
    // The hook's own reply answers neither a check nor a steered query, so skip both lookups.
    if take_reply_mark(&context) {
        return TCX_NEXT;
    }
    exchanges::note_reply(&context, link, false);
    if link & INSIDE_POD != 0 {
        restore::restore_source(&context);
    }
    TCX_NEXT
}

/// Each pod has a small program of its own, which leaves the pod's link here and calls these two.
#[inline(always)]
fn take_link(context: &TcContext) -> u32 {
    // SAFETY: the context is valid while the program runs.
    unsafe { core::mem::take(&mut (*context.skb.skb).cb[0]) }
}

/// Egress of an interface that leads to a backend: what the node sends, and the agent's replies to it.
#[classifier]
pub fn reflex_node(context: TcContext) -> i32 {
    serve_node(&context, &context, ON_NODE)
}

/// The same, on an interface with no link header.
#[classifier]
pub fn reflex_node_bare(context: TcContext) -> i32 {
    // SAFETY: the context is valid while the program runs, and the helpers take that context,
    // plain numbers, and a null pointer with no length.
    unsafe {
        // A tunnel finds its far end in the packet's route, which a handed-back query lacks. This
        // redirect looks one up, and takes the link header off again.
        if (*context.skb.skb).mark == HAND_BACK_MARK {
            context.set_mark(0);
            bpf_skb_change_head(context.skb.skb, ETHERNET_LEN as u32, 0);
            return bpf_redirect_neigh(context.ifindex(), core::ptr::null_mut(), 0, 0) as i32;
        }
    }
    let packet = BarePacket(context);
    serve_node(&packet.0, &packet, ON_NODE | NO_LINK_HEADER)
}

/// Ingress of those interfaces. Another program there might drop a reply whose query it never saw.
/// Netfilter still sees the reply, and undoes the NAT.
#[classifier]
pub fn reflex_node_in(context: TcContext) -> i32 {
    if trace::is_on() {
        let link = ON_NODE | context.ifindex();
        let is_bare = maps::get_link(link | NO_LINK_HEADER).is_some();
        let link = if is_bare { link | NO_LINK_HEADER } else { link };
        trace::trace_reply(&context, link, AnyHook::Node);
    }
    if take_reply_mark(&context) { TC_ACT_OK } else { TCX_NEXT }
}

/// Clears the mark, so that no firewall rule or route is chosen by it.
#[inline(always)]
fn take_reply_mark(context: &TcContext) -> bool {
    // SAFETY: the context is valid while the program runs.
    let is_marked = unsafe { (*context.skb.skb).mark } == REPLY_MARK;
    if is_marked {
        context.set_mark(0);
    }
    is_marked
}

#[inline(always)]
fn serve_node(context: &TcContext, packet: &impl Packet, link_bits: u32) -> i32 {
    // SAFETY: the context is valid while the program runs.
    let came_in_at = unsafe { (*context.skb.skb).ingress_ifindex };
    // A forwarded packet may have the node's address too, if it was masqueraded.
    if came_in_at != 0 {
        return TCX_NEXT;
    }
    if is_agents_reply(context) {
        return redirect_to_ingress(context);
    }
    match datapath::process_packet(packet, AnyHook::Node, link_bits | context.ifindex()) {
        Action::Continue => TCX_NEXT,
        Action::Consume => consume_at_egress(),
        Action::SendBack => {
            context.set_mark(REPLY_MARK);
            redirect_to_ingress(context)
        }
    }
}

#[inline(always)]
fn is_agents_reply(context: &TcContext) -> bool {
    // SAFETY: the context is valid while the program runs, and the helper takes that context.
    unsafe {
        (*context.skb.skb).mark == REPLY_MARK
            && SENDERS.get_ptr(bpf_get_socket_cookie(context.as_ptr())).is_some()
    }
}

/// A redirect to nowhere frees the packet. With `TC_ACT_SHOT` its sender would get ENOBUFS.
#[inline(always)]
fn consume_at_egress() -> i32 {
    // SAFETY: the helper takes no pointers, and the kernel validates its arguments.
    unsafe { bpf_redirect(0, 0) as i32 }
}

#[xdp]
pub fn reflex_nic(context: XdpContext) -> u32 {
    match datapath::process_packet(&context, AnyHook::NicXdp, context.ifindex()) {
        Action::Continue => xdp_action::XDP_PASS,
        Action::Consume => xdp_action::XDP_DROP,
        Action::SendBack => xdp_action::XDP_TX,
    }
}

/// Ingress of a NIC that cannot or should not run XDP.
#[classifier]
pub fn reflex_nic_tc(context: TcContext) -> i32 {
    to_tc_action(datapath::process_packet(&context, AnyHook::NicTc, context.ifindex()), || {
        // SAFETY: the helper takes no pointers, and the kernel validates its arguments.
        unsafe { bpf_redirect(context.ifindex(), 0) as i32 }
    })
}

/// Egress of a NIC.
#[classifier]
pub fn reflex_nic_out(context: TcContext) -> i32 {
    redirect_handed_back(&context).unwrap_or_else(|| {
        trace::trace_reply(&context, context.ifindex(), AnyHook::NicTc);
        TCX_NEXT
    })
}

/// Redirects a query that the agent hands back to the interface's ingress, so that it takes the
/// ordinary path. Returns `None` for any other packet.
#[inline(always)]
fn redirect_handed_back(context: &TcContext) -> Option<i32> {
    // SAFETY: the context is valid while the program runs.
    (unsafe { (*context.skb.skb).mark } == HAND_BACK_MARK).then(|| {
        context.set_mark(0);
        redirect_to_ingress(context)
    })
}

#[inline(always)]
fn redirect_to_ingress(context: &TcContext) -> i32 {
    // SAFETY: the helper takes no pointers, and the kernel validates its arguments.
    unsafe { bpf_redirect(context.ifindex(), BPF_F_INGRESS.into()) as i32 }
}

#[inline(always)]
fn to_tc_action(action: Action, send_back: impl FnOnce() -> i32) -> i32 {
    match action {
        Action::Continue => TCX_NEXT,
        Action::Consume => TC_ACT_SHOT,
        Action::SendBack => send_back(),
    }
}
