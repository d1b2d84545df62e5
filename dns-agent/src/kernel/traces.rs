//! Parses the items of `reflex_traces`, each of which describes one query.

use std::{
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use dns_common::{
    maps::{Address, TraceHeader},
    verdict::{Hook, Outcome},
};
use hickory_proto::{
    op::{Query, ResponseCode},
    serialize::binary::{BinDecodable, BinDecoder},
};

use super::monotonic_ns;
use crate::wire::{Name, Question};

pub struct Sighting {
    pub hook: Hook,
    pub outcome: Outcome,
    pub ifindex: u32,
    pub source: IpAddr,
    /// The address that the query was sent to, before it was answered or steered.
    pub destination: IpAddr,
    pub age: Duration,
    pub took: Duration,
    pub question: Question,
    /// Set if the message is a reply.
    pub rcode: Option<ResponseCode>,
}

impl Sighting {
    /// `None` for an item of `reflex_traces` whose message has no readable question.
    pub fn read(item: &[u8]) -> Option<Self> {
        let (trace_header, message) = item.split_at_checked(size_of::<TraceHeader>())?;
        let TraceHeader { destination, traced } = bytemuck::pod_read_unaligned(trace_header);
        let mut decoder = BinDecoder::new(message);
        let header = decoder.read_slice(dns_common::wire::HEADER_LEN).ok()?.unverified();
        let asked = Query::read(&mut decoder).ok()?;
        Some(Self {
            hook: *Hook::ALL.get(traced.hook as usize)?,
            outcome: *Outcome::ALL.get(traced.outcome as usize)?,
            ifindex: traced.ifindex,
            source: to_ip_address(traced.source),
            destination: to_ip_address(destination),
            age: Duration::from_nanos(monotonic_ns().saturating_sub(traced.at_ns)),
            took: Duration::from_nanos(traced.took_ns.into()),
            question: Question::new(Name::from(&asked.name), asked.query_type),
            rcode: (header[2] & 0x80 != 0).then(|| ResponseCode::from_low(header[3] & 0xf)),
        })
    }
}

fn to_ip_address(address: Address) -> IpAddr {
    Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(address)).to_canonical()
}
