//! The content of a reply, as records.

use dns_common::wire::flag;
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{
        RData, Record,
        rdata::opt::{EdnsCode, EdnsOption},
    },
};

use super::name::Name;

/// The code of the EDNS option that holds an extended error.
pub(super) const EXTENDED_ERROR: u16 = 15;

/// A reply's content.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sections {
    /// The header's AA, TC, RA, AD and response code.
    pub flags: u16,
    pub answers: Vec<Record>,
    pub authorities: Vec<Record>,
    pub additionals: Vec<Record>,
    /// The code of an extended error (RFC 8914).
    pub extended_error: Option<u16>,
    /// The header's CD, which a server copies from the query.
    pub checking_disabled: bool,
    /// For how much of the client's subnet it holds, if the server has said so.
    pub subnet_scope: Option<u8>,
}

impl Sections {
    pub fn rcode(&self) -> ResponseCode {
        rcode(self.flags)
    }

    pub fn is_truncated(&self) -> bool {
        self.flags & flag::TRUNCATED != 0
    }

    /// The CNAMEs of `chain`, followed by the records of their target. As in CoreDNS, the result is
    /// NOERROR even if the target has none.
    pub fn behind_aliases(mut chain: Vec<Record>, target: Option<Self>) -> Self {
        let target = target.unwrap_or_default();
        chain.extend(target.answers);
        let flags = flag::AUTHORITATIVE | (target.flags & flag::TRUNCATED);
        Self { flags, answers: chain, ..Self::default() }
    }

    /// Whether its extended error blames DNSSEC validation or a filter, and so no outage.
    pub fn is_rejection(&self) -> bool {
        matches!(self.extended_error, Some(1 | 2 | 5..=12 | 15..=18 | 25 | 27))
    }

    /// The names that its CNAMEs lead to.
    pub fn alias_targets(&self) -> impl Iterator<Item = Name> {
        self.answers.iter().filter_map(|record| match &record.data {
            RData::CNAME(target) => Some(Name::from(&target.0)),
            _ => None,
        })
    }

    /// RFC 2308: a denial holds for the lesser of its SOA's TTL and minimum, and without one not at
    /// all.
    pub(super) fn cacheable_for(&self, is_positive: bool) -> Option<u32> {
        let minimum = self.authorities.iter().find_map(|record| match &record.data {
            RData::SOA(soa) => Some(soa.minimum),
            _ => None,
        });
        let ceiling = match self.rcode() {
            _ if self.is_truncated() => return None,
            _ if is_positive => u32::MAX,
            ResponseCode::NoError | ResponseCode::NXDomain => minimum?,
            _ => return None,
        };
        let records = self.answers.iter().chain(&self.authorities).chain(&self.additionals);
        // RFC 2181 8: a TTL with its top bit set counts as zero.
        let ttls = records.map(|record| if record.ttl > i32::MAX as u32 { 0 } else { record.ttl });
        Some(ttls.fold(ceiling, u32::min)).filter(|&ttl| ttl > 0)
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

pub(super) fn rcode(flags: u16) -> ResponseCode {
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
        let option = message.edns.as_ref().and_then(|edns| edns.option(EXTENDED_ERROR.into()));
        let extended_error = match option {
            Some(EdnsOption::Unknown(_, data)) => {
                data.first_chunk().copied().map(u16::from_be_bytes)
            }
            _ => None,
        };
        let subnet_scope = match message.edns.as_ref().and_then(|it| it.option(EdnsCode::Subnet)) {
            Some(EdnsOption::Subnet(subnet)) => Some(subnet.scope_prefix()),
            _ => None,
        };
        let checking_disabled = header.checking_disabled;
        let Message { answers, authorities, additionals, .. } = message;
        Self {
            flags,
            answers,
            authorities,
            additionals,
            extended_error,
            checking_disabled,
            subnet_scope,
        }
    }
}
