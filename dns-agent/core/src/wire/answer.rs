//! A reply, encoded once and then fitted to each query by the agent or the kernel.

use bytes::BufMut;
use dns_common::wire::{HEADER_LEN, OPT_LEN, flag, reply_flags, rtype};
use hickory_proto::{
    ProtoError,
    op::{Message, ResponseCode},
    rr::{RData, Record, RecordType},
    serialize::binary::{BinEncodable, BinEncoder},
};

use super::query::{Query, Question};

/// The type and class between a record's owner and its TTL.
const BEFORE_TTL: usize = 4;
/// A compressed owner, and the fixed fields.
const BEFORE_DATA: usize = 12;
const DNSSEC_OK: u32 = 0x8000;

/// A reply's content.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sections {
    /// The header's AA, TC, RA, AD and response code.
    pub flags: u16,
    pub answers: Vec<Record>,
    pub authorities: Vec<Record>,
    pub additionals: Vec<Record>,
}

impl Sections {
    pub fn rcode(&self) -> ResponseCode {
        rcode(self.flags)
    }

    /// The CNAMEs of `chain`, followed by the records of their target. As in CoreDNS, the result is
    /// NOERROR even if the target has none.
    pub fn behind_aliases(mut chain: Vec<Record>, target: Option<Self>) -> Self {
        let target = target.unwrap_or_default();
        chain.extend(target.answers);
        let flags = flag::AUTHORITATIVE | (target.flags & flag::TRUNCATED);
        Self { flags, answers: chain, ..Self::default() }
    }

    /// What a client would act on, as text by which two servers' replies are compared. It leaves
    /// out TTLs, order, and SRV priorities and weights, which differ between correct servers.
    pub fn summary(&self) -> String {
        let to_text = |record: &Record| match &record.data {
            RData::SRV(srv) => format!("{} {}", srv.port, srv.target).to_lowercase(),
            other => other.to_string().to_lowercase(),
        };
        let mut data = Vec::from_iter(self.answers.iter().map(to_text));
        data.sort();
        if data.is_empty() { self.rcode().to_string() } else { data.join(", ") }
    }
}

fn rcode(flags: u16) -> ResponseCode {
    ResponseCode::from_low((flags & flag::RCODE) as u8)
}

impl From<Message> for Sections {
    fn from(message: Message) -> Self {
        let header = &message.metadata;
        let bit = |is_set: bool, flag: u16| if is_set { flag } else { 0 };
        // An extended code is about the agent's own EDNS, so the client gets SERVFAIL.
        let code = Some(header.response_code).filter(|code| code.high() == 0);
        let flags = u16::from(code.unwrap_or(ResponseCode::ServFail).low())
            | bit(header.authoritative, flag::AUTHORITATIVE)
            | bit(header.truncation, flag::TRUNCATED)
            | bit(header.recursion_available, flag::RECURSION_AVAILABLE)
            | bit(header.authentic_data, flag::AUTHENTIC_DATA);
        let Message { answers, authorities, additionals, .. } = message;
        Self { flags, answers, authorities, additionals }
    }
}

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
    /// The records. Their names are compressed against the question, so they echo its spelling.
    body: Vec<u8>,
    extents: Vec<Extent>,
    addresses: AddressBlock,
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
            addresses: AddressBlock::default(),
            ttl: None,
            is_positive: false,
        }
    }

    /// Records that do not fit in a message of 64 KiB are left out, and TC is set.
    pub fn pack(question: &Question, sections: Sections) -> Self {
        let mut answer = Self::empty(ResponseCode::NoError);
        answer.flags = flag::RESPONSE | sections.flags;
        let is_wanted =
            |record: &Record| [record.record_type(), RecordType::ANY].contains(&question.qtype);
        answer.is_positive =
            sections.rcode() == ResponseCode::NoError && sections.answers.iter().any(is_wanted);
        answer.ttl = cacheable_for(&sections, answer.is_positive);
        let mut message = Vec::with_capacity(512);
        let mut encoder = BinEncoder::new(&mut message);
        encoder.set_max_size(u16::MAX - OPT_LEN as u16);
        let asked =
            encoder.emit_vec(&[0; HEADER_LEN]).and_then(|()| question.to_wire().emit(&mut encoder));
        let start = encoder.len();
        if asked.and_then(|()| answer.emit(sections, &mut encoder)).is_err() {
            answer.flags |= flag::TRUNCATED;
            answer.ttl = None;
        }
        let len = answer.extents.last().map_or(0, |extent| extent.end.into());
        answer.body = message[start..start + len].to_vec();
        answer
    }

    fn emit(&mut self, sections: Sections, encoder: &mut BinEncoder) -> Result<(), ProtoError> {
        let start = encoder.len();
        let parts = [sections.answers, sections.authorities, sections.additionals];
        for (section, records) in parts.into_iter().enumerate() {
            let mut block_owner = None;
            for mut record in records {
                let at = encoder.len();
                let address = record.data.ip_addr().filter(|_| section == 0);
                let owner = (record.name.clone(), record.record_type(), record.dns_class);
                if address.is_some() && block_owner.as_ref() == Some(&owner) {
                    // hickory gives up compressing after 120 names, so repeat the first's bytes.
                    let first = start + self.addresses.at;
                    let fixed = encoder.slice_of(first, first + BEFORE_DATA).to_vec();
                    encoder.emit_vec(&fixed)?;
                    record.data.emit(encoder)?;
                    self.addresses.count += 1;
                } else {
                    record.name = record.name.to_lowercase();
                    record.emit(encoder)?;
                    // A block needs a compressed owner. Otherwise a later name might point into the block.
                    let is_compressed = encoder.slice_of(at, at + 1)[0] >= 0xc0;
                    block_owner = (address.is_some() && is_compressed && self.addresses.count == 0)
                        .then_some(owner);
                    if block_owner.is_some() {
                        self.addresses =
                            AddressBlock { at: at - start, count: 1, stride: encoder.len() - at };
                    }
                }
                let ttl_at = at + name_len(encoder.slice_of(at, encoder.len())) + BEFORE_TTL;
                let [ttl_at, end] = [ttl_at, encoder.len()].map(|offset| (offset - start) as u16);
                self.extents.push(Extent { ttl_at, end });
                self.counts[section] += 1;
            }
        }
        Ok(())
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
        let room = limit.saturating_sub(start + query.edns_size.map_or(0, |_| OPT_LEN));
        let kept =
            &self.extents[..self.extents.partition_point(|extent| usize::from(extent.end) <= room)];
        let len = kept.last().map_or(0, |extent| extent.end.into());

        let mut reply = Vec::with_capacity(start + len + OPT_LEN);
        reply.put_u16(query.id);
        let cut = if kept.len() < self.extents.len() { flag::TRUNCATED } else { 0 };
        reply.put_u16(reply_flags(self.flags, query.flags) | cut);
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
            reply.put_u16(0);
        }
        reply
    }

    /// The records again, given the question that they were packed for.
    pub fn unpack(&self, question: &Question) -> Option<Sections> {
        let spelling = question.to_wire().to_bytes().ok()?.into();
        let query =
            Query { question: question.clone(), id: 0, flags: u16::MAX, spelling, edns_size: None };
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

    /// For how many seconds it may be cached, if at all.
    pub fn ttl(&self) -> Option<u32> {
        self.ttl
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

/// The length of the name, compressed or not, with which `record` begins.
fn name_len(record: &[u8]) -> usize {
    let mut at = 0;
    while (1..64).contains(&record[at]) {
        at += 1 + usize::from(record[at]);
    }
    at + if record[at] == 0 { 1 } else { 2 }
}

/// RFC 2308: a denial holds for the lesser of its SOA's TTL and minimum, and without one not at all.
fn cacheable_for(sections: &Sections, is_positive: bool) -> Option<u32> {
    let minimum = sections.authorities.iter().find_map(|record| match &record.data {
        RData::SOA(soa) => Some(soa.minimum),
        _ => None,
    });
    let ceiling = match sections.rcode() {
        _ if sections.flags & flag::TRUNCATED != 0 => return None,
        _ if is_positive => u32::MAX,
        ResponseCode::NoError | ResponseCode::NXDomain => minimum?,
        _ => return None,
    };
    let records = sections.answers.iter().chain(&sections.authorities).chain(&sections.additionals);
    // RFC 2181 8: a TTL with its top bit set counts as zero.
    let ttls = records.map(|record| if record.ttl > i32::MAX as u32 { 0 } else { record.ttl });
    Some(ttls.fold(ceiling, u32::min)).filter(|&ttl| ttl > 0)
}
