//! Reads the datapath's description of a packet.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::{Duration, Instant, SystemTime},
};

use dns_common::{
    maps::{Address, TRACED_INSIDE, TRACED_REPLY, TRACED_TCP, TraceHeader, TracedFlow},
    verdict::{AnyHook, Outcome},
};
use reflex_core::traces::{PacketKind, TracedPacket};

use crate::clock::monotonic_ns;

/// One moment by three clocks, for converting the datapath's times.
#[derive(Clone, Copy)]
pub struct TraceClock {
    ns: u64,
    instant: Instant,
    time: SystemTime,
}

impl TraceClock {
    pub fn now() -> Self {
        Self { ns: monotonic_ns(), instant: Instant::now(), time: SystemTime::now() }
    }

    fn convert(self, ns: u64) -> (Instant, SystemTime) {
        let gap = Duration::from_nanos(ns.abs_diff(self.ns));
        match ns < self.ns {
            true => (self.instant - gap, self.time - gap),
            false => (self.instant + gap, self.time + gap),
        }
    }
}

/// Reads an item of `reflex_traces`.
pub fn read_trace(item: &[u8], clock: TraceClock) -> Option<TracedPacket> {
    let (header, rest) = item.split_at_checked(size_of::<TraceHeader>())?;
    let (flow, payload) = rest.split_at_checked(size_of::<TracedFlow>())?;
    let TraceHeader { destination, traced } = bytemuck::pod_read_unaligned(header);
    let TracedFlow { ports, len, kind } = bytemuck::pod_read_unaligned(flow);
    let is_over_tcp = kind & TRACED_TCP != 0;
    let socket = |address, port| SocketAddr::new(ip_address(address), u16::from_be(port));
    let (at, time) = clock.convert(traced.at_ns);
    Some(TracedPacket {
        kind: match kind & TRACED_REPLY {
            0 if is_over_tcp => PacketKind::Segment,
            0 => PacketKind::Query(*Outcome::ALL.get(traced.outcome as usize)?),
            _ => PacketKind::Reply { is_over_tcp, is_inside_pod: kind & TRACED_INSIDE != 0 },
        },
        link: traced.ifindex,
        hook: *AnyHook::ALL.get(traced.hook as usize)?,
        client: socket(traced.source, ports[0]),
        server: socket(destination, ports[1]),
        at,
        time,
        took: Duration::from_nanos(traced.took_ns.into()),
        payload: payload.to_vec().into(),
        len: len.into(),
    })
}

pub(crate) fn ip_address(address: Address) -> IpAddr {
    Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(address)).to_canonical()
}
