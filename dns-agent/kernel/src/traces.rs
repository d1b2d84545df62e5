//! Turns the datapath's description of a query into a `QueryEvent`.

use std::{
    net::{IpAddr, Ipv6Addr},
    time::{Duration, SystemTime},
};

use dns_common::{
    maps::{Address, TraceHeader},
    verdict::{AnyHook, Outcome},
    wire::flag,
};
use hickory_proto::op::ResponseCode;
use reflex_core::{
    event::{Handler, QueryEvent},
    hooks::HookStatus,
    wire::Question,
};

use crate::clock::monotonic_ns;

/// Reads an item of `reflex_traces`. `None` if its message has no readable question.
pub fn read_trace(item: &[u8], hooks: &HookStatus) -> Option<QueryEvent> {
    let (header, message) = item.split_at_checked(size_of::<TraceHeader>())?;
    let TraceHeader { destination, traced } = bytemuck::pod_read_unaligned(header);
    let question = Question::first_in(message)?;
    let flags = u16::from_be_bytes([message[2], message[3]]);
    let hook = *AnyHook::ALL.get(traced.hook as usize)?;
    let outcome = *Outcome::ALL.get(traced.outcome as usize)?;
    let age = Duration::from_nanos(monotonic_ns().saturating_sub(traced.at_ns));
    let rcode = ResponseCode::from_low((flags & flag::RCODE) as u8);
    Some(QueryEvent {
        time: SystemTime::now() - age,
        duration: Duration::from_nanos(traced.took_ns.into()),
        pod: hooks.pod_on(traced.ifindex).cloned(),
        source: ip_address(traced.source),
        destination: hooks.asked_address(traced.ifindex, ip_address(destination)),
        question,
        is_over_tcp: false,
        handler: Handler::Kernel(hook, outcome),
        rcode: (flags & flag::RESPONSE != 0).then_some(rcode),
        is_truncated: false,
        server: None,
    })
}

pub(crate) fn ip_address(address: Address) -> IpAddr {
    Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(address)).to_canonical()
}
