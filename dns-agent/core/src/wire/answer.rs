//! A reply, encoded once and then fitted to each query by the agent or the kernel.

use bytes::BufMut;
use dns_common::wire::{HEADER_LEN, MIN_UDP_SIZE, OPT_LEN, flag, reply_flags, rtype};
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{
        Record, RecordType,
        rdata::opt::{ClientSubnet, EdnsCode},
    },
    serialize::binary::BinEncodable,
};

use super::{
    query::{Query, Question},
    sections::{EXTENDED_ERROR, Sections, rcode},
    writer::{Echo, RecordWriter},
};

const DNSSEC_OK: u32 = 0x8000;
const MAX_MESSAGE: usize = u16::MAX as usize - OPT_LEN;
/// An option with an extended error's code and no text.
const EXTENDED_ERROR_LEN: usize = 6;
const STALE_ANSWER: u16 = 3;

/// Adjacent address records of one name. They are equal in size, so a reply may rotate them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AddressBlock {
    pub at: usize,
    pub count: usize,
    pub stride: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Extent {
    ttl_at: u16,
    end: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    flags: u16,
    counts: [u16; 3],
    /// The records. Their names may point into the question.
    body: Vec<u8>,
    extents: Vec<Extent>,
    /// TC is set unless this many records fit.
    required: usize,
    addresses: AddressBlock,
    /// How many records of the answer section `loadbalance` would shuffle.
    shuffled: usize,
    extended_error: Option<u16>,
    subnet_scope: Option<u8>,
    ttl: Option<u32>,
    is_positive: bool,
}

impl Answer {
    pub fn empty(code: ResponseCode) -> Self {
        Self {
            flags: flag::RESPONSE | flag::RECURSION_AVAILABLE | u16::from(code.low()),
            counts: [0; 3],
            body: Vec::new(),
            extents: Vec::new(),
            required: 0,
            addresses: AddressBlock::default(),
            shuffled: 0,
            extended_error: None,
            subnet_scope: None,
            ttl: None,
            is_positive: false,
        }
    }

    /// Encodes the agent's own records. Their names echo the spelling of each query, as in CoreDNS.
    pub fn pack(question: &Question, sections: Sections) -> Self {
        Self::encode(question, &sections, Echo::Suffixes).0
    }

    /// Encodes a server's reply. Its names keep their spelling, unless that would cost a client the
    /// reply.
    pub fn relay(question: &Question, sections: &Sections) -> Self {
        let (mut answer, len) = Self::encode(question, sections, Echo::Owner);
        if len + OPT_LEN > MIN_UDP_SIZE.into() {
            (answer, _) = Self::encode(question, sections, Echo::Suffixes);
        }
        // The agent offers a server more room than many clients do, and may get optional records
        // for that. Leaving those out is no truncation (RFC 2181 9). But with DO, the proof of a
        // wildcard is in the authority section (RFC 4035 3.1.3.3).
        let [answers, authorities, _] = answer.counts.map(usize::from);
        let needs_authority = !answer.is_positive || question.dnssec_ok;
        answer.required = if needs_authority { answers + authorities } else { answers };
        answer
    }

    /// Also returns the message's length. Records that do not fit in 64 KiB are left out, with TC.
    fn encode(question: &Question, sections: &Sections, echo: Echo) -> (Self, usize) {
        let count = |is_wanted: &dyn Fn(RecordType) -> bool| {
            sections.answers.iter().filter(|record| is_wanted(record.record_type())).count()
        };
        let is_positive = sections.rcode() == ResponseCode::NoError
            && count(&|own| [own, RecordType::ANY].contains(&question.qtype)) > 0;
        let mut answer = Self {
            flags: flag::RESPONSE | sections.flags,
            shuffled: count(&|own| own.is_ip_addr() || own == RecordType::MX),
            extended_error: sections.extended_error,
            subnet_scope: sections.subnet_scope,
            ttl: sections.cacheable_for(is_positive),
            is_positive,
            ..Self::empty(ResponseCode::NoError)
        };
        let mut writer = RecordWriter::new(question.name.to_wire(), echo);
        let start = writer.bytes.len();
        let parts = [&sections.answers, &sections.authorities, &sections.additionals];
        let mut records =
            (0..).zip(parts).flat_map(|(at, part)| part.iter().map(move |it| (at, it)));
        if !records.all(|(section, record)| answer.add(&mut writer, start, section, record)) {
            answer.flags |= flag::TRUNCATED;
            answer.ttl = None;
        }
        answer.required = answer.extents.len();
        let end = start + answer.extents.last().map_or(0, |extent| usize::from(extent.end));
        answer.body = writer.bytes[start..end].to_vec();
        (answer, end)
    }

    /// Returns whether the record fits. The body begins at `start` of the writer's message.
    fn add(
        &mut self,
        writer: &mut RecordWriter,
        start: usize,
        section: usize,
        record: &Record,
    ) -> bool {
        let at = writer.bytes.len() - start;
        let Ok(ttl_at) = writer.put_record(record) else { return false };
        if writer.bytes.len() > MAX_MESSAGE {
            return false;
        }
        let body = &writer.bytes[start..];
        // An owner that is more than a pointer must stay in place, since later names point into it.
        if section == 0 && record.record_type().is_ip_addr() && body[at] >= 0xc0 {
            let block = &mut self.addresses;
            let owner_and_type = |at: usize| &body[at..at + 4];
            if block.count == 0 {
                *block = AddressBlock { at, count: 1, stride: body.len() - at };
            } else if block.at + block.count * block.stride == at
                && body.len() - at == block.stride
                && owner_and_type(at) == owner_and_type(block.at)
            {
                block.count += 1;
            }
        }
        self.extents.push(Extent { ttl_at: (ttl_at - start) as u16, end: body.len() as u16 });
        self.counts[section] += 1;
        true
    }

    /// With `rotates` false, every reply has the records in the order in which they were given.
    pub fn with_rotation(self, rotates: bool) -> Self {
        Self { addresses: if rotates { self.addresses } else { AddressBlock::default() }, ..self }
    }

    /// Sets TC in any reply that leaves a record out, as CoreDNS does with its own.
    pub fn require_all(&mut self) {
        self.required = self.extents.len();
    }

    /// The same records, marked as stale. Their signatures may have expired, so AD is cleared.
    pub fn to_stale(&self) -> Self {
        let flags = self.flags & !flag::AUTHENTIC_DATA;
        Self { flags, extended_error: Some(STALE_ANSWER), ..self.clone() }
    }

    /// The reply to `query`, truncated to the records that fit in `limit` bytes. `ttl` replaces every
    /// record's own, and the addresses are rotated by `rotation` places.
    pub fn render(
        &self,
        query: &Query,
        limit: usize,
        ttl: Option<u32>,
        rotation: usize,
    ) -> Vec<u8> {
        let start = HEADER_LEN + query.spelling.len();
        let mut options = self.subnet_option(&query.question).unwrap_or_default();
        let room =
            limit.saturating_sub(start + query.edns_size.map_or(0, |_| OPT_LEN + options.len()));
        let fitting = self.extents.partition_point(|extent| usize::from(extent.end) <= room);
        let is_whole = fitting == self.extents.len();
        let kept = &self.extents[..if is_whole { fitting } else { fitting.min(self.required) }];
        let len = kept.last().map_or(0, |extent| extent.end.into());

        let mut reply = Vec::with_capacity(start + len + OPT_LEN);
        reply.put_u16(query.id);
        let cut = if fitting < self.required { flag::TRUNCATED } else { 0 };
        // RFC 6840 5.8: DO asks for AD too.
        let wants_ad = if query.question.dnssec_ok { flag::AUTHENTIC_DATA } else { 0 };
        reply.put_u16(reply_flags(self.flags, query.flags | wants_ad) | cut);
        reply.put_u16(1);
        let mut left = kept.len() as u16;
        for (count, opt) in self.counts.into_iter().zip([false, false, query.edns_size.is_some()]) {
            reply.put_u16(count.min(left) + u16::from(opt));
            left = left.saturating_sub(count);
        }
        reply.put_slice(&query.spelling);

        let AddressBlock { at, count, stride } = self.addresses;
        let first = at + rotation % count.max(1) * stride;
        let behind = at + count * stride;
        for part in [0..at, first..behind, at..first, behind..self.body.len()] {
            let part = &self.body[part];
            reply.put_slice(&part[..part.len().min(start + len - reply.len())]);
        }
        if let Some(ttl) = ttl {
            for extent in kept {
                reply[start + usize::from(extent.ttl_at)..][..4]
                    .copy_from_slice(&ttl.to_be_bytes());
            }
        }
        if let Some(size) = query.edns_size {
            reply.put_u8(0);
            reply.put_u16(rtype::OPT);
            reply.put_u16(size);
            reply.put_u32(if query.question.dnssec_ok { DNSSEC_OK } else { 0 });
            if let Some(code) = self.extended_error.filter(|_| len + EXTENDED_ERROR_LEN <= room) {
                [EXTENDED_ERROR, 2, code].into_iter().for_each(|field| options.put_u16(field));
            }
            reply.put_u16(options.len() as u16);
            reply.put_slice(&options);
        }
        reply
    }

    /// The client's subnet with the server's scope, if the server has given one.
    fn subnet_option(&self, question: &Question) -> Option<Vec<u8>> {
        let (subnet, scope) = question.client_subnet.as_ref().zip(self.subnet_scope)?;
        let data = ClientSubnet::new(subnet.addr(), subnet.prefix_len(), scope).to_bytes().ok()?;
        let head = [EdnsCode::Subnet.into(), data.len() as u16].map(u16::to_be_bytes);
        Some([head.as_flattened(), &data].concat())
    }

    /// The records again, given the question that they were packed for.
    pub fn unpack(&self, question: &Question) -> Option<Sections> {
        let spelling = question.to_wire().to_bytes().ok()?.into();
        let query = Query {
            question: question.clone(),
            id: 0,
            flags: u16::MAX,
            spelling,
            edns_size: None,
            is_unusual: false,
            is_over_tcp: false,
        };
        Message::from_vec(&self.render(&query, usize::MAX, None, 0)).ok().map(Sections::from)
    }

    pub fn rcode(&self) -> ResponseCode {
        rcode(self.flags)
    }

    /// Whether this is about the name (NOERROR or NXDOMAIN), and not an error of the server.
    pub fn is_conclusive(&self) -> bool {
        matches!(self.rcode(), ResponseCode::NoError | ResponseCode::NXDomain)
    }

    /// Whether it holds records of the type that was asked for.
    pub fn is_positive(&self) -> bool {
        self.is_positive
    }

    /// Whether it has several addresses or mail servers, so that their order matters.
    pub fn has_order(&self) -> bool {
        self.shuffled > 1
    }

    /// Whether rotation can put any of those records first.
    pub fn rotates_all(&self) -> bool {
        self.addresses.count == self.shuffled
    }

    /// For how many seconds it may be cached, if at all.
    pub fn ttl(&self) -> Option<u32> {
        self.ttl
    }

    /// The least TTL among its records.
    pub fn least_ttl(&self) -> u32 {
        let ttls = self.ttl_offsets().filter_map(|at| self.body[at.into()..].first_chunk());
        ttls.copied().map(u32::from_be_bytes).min().unwrap_or(0)
    }

    pub fn flags(&self) -> u16 {
        self.flags
    }

    pub fn counts(&self) -> [u16; 3] {
        self.counts
    }

    pub fn body(&self) -> &[u8] {
        &self.body
    }

    pub fn address_block(&self) -> AddressBlock {
        self.addresses
    }

    /// Where each record's TTL lies in the body.
    pub fn ttl_offsets(&self) -> impl ExactSizeIterator<Item = u16> {
        self.extents.iter().map(|extent| extent.ttl_at)
    }
}
