//! A client's query, and the question in it.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use dns_common::{
    limits::MAX_REPLY,
    wire::{HEADER_LEN, MIN_UDP_SIZE, QUESTION_TAIL_LEN, flag, is_lookup},
};
use hickory_proto::{
    op::{self, Edns, Message, MessageType, OpCode, ResponseCode},
    rr::{
        DNSClass, RecordType,
        rdata::opt::{ClientSubnet, EdnsCode, EdnsOption},
    },
    serialize::binary::{BinDecodable, BinDecoder},
};
use ipnet::IpNet;

use super::name::Name;

const USUAL_FLAGS: u16 = flag::RECURSION_DESIRED | flag::AUTHENTIC_DATA | flag::CHECKING_DISABLED;

/// All that an answer depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Question {
    pub name: Name,
    pub qtype: RecordType,
    pub dnssec_ok: bool,
    pub checking_disabled: bool,
    /// RFC 7871. It is rare, so it is kept out of line.
    pub client_subnet: Option<Arc<IpNet>>,
}

impl Question {
    pub fn new(name: Name, qtype: RecordType) -> Self {
        Self { name, qtype, dnssec_ok: false, checking_disabled: false, client_subnet: None }
    }

    /// The first question of any message, even of one that is no lookup.
    pub fn first_in(message: &[u8]) -> Option<Self> {
        let mut decoder = BinDecoder::new(message);
        decoder.read_slice(HEADER_LEN).ok()?;
        let asked = op::Query::read(&mut decoder).ok()?;
        Some(Self::new(Name::from(&asked.name), asked.query_type))
    }

    /// Whether the kernel can answer it: the name needs no escapes, and it has no DO, CD or subnet.
    pub fn is_plain(&self) -> bool {
        self.name.is_plain()
            && !self.dnssec_ok
            && !self.checking_disabled
            && self.client_subnet.is_none()
    }

    pub fn to_wire(&self) -> op::Query {
        op::Query::query(self.name.to_wire(), self.qtype)
    }

    /// A fresh query that carries no more of the client's: no cookie, no spelling, no ID.
    pub fn to_message(&self, id: u16, with_edns: bool) -> Message {
        let mut message = Message::new(id, MessageType::Query, OpCode::Query);
        message.metadata.recursion_desired = true;
        message.metadata.authentic_data = true;
        message.metadata.checking_disabled = self.checking_disabled;
        message.add_query(self.to_wire());
        if with_edns {
            let mut edns = Edns::new();
            edns.set_max_payload(MAX_REPLY as u16).set_dnssec_ok(self.dnssec_ok);
            if let Some(subnet) = &self.client_subnet {
                edns.options_mut().insert(EdnsOption::Subnet(ClientSubnet::from(**subnet)));
            }
            message.set_edns(edns);
        }
        message
    }
}

impl fmt::Display for Question {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}", self.name, self.qtype)
    }
}

/// A question, with what its reply has to echo.
#[derive(Clone, Debug)]
pub struct Query {
    pub question: Question,
    pub id: u16,
    pub flags: u16,
    /// The question section, in the client's spelling.
    pub spelling: Bytes,
    pub edns_size: Option<u16>,
    /// It has a flag, an option or a record that only cluster DNS may know what to do with.
    pub is_unusual: bool,
    pub is_over_tcp: bool,
}

#[derive(Debug, PartialEq)]
pub enum Rejection {
    /// Too short to reply to, or itself a reply.
    Ignore,
    Reply(Vec<u8>),
}

impl Query {
    pub fn parse(bytes: &Bytes) -> Result<Self, Rejection> {
        let header = bytes.first_chunk::<HEADER_LEN>().ok_or(Rejection::Ignore)?;
        let [id, flags] = [0, 2].map(|at| u16::from_be_bytes([header[at], header[at + 1]]));
        if flags & flag::RESPONSE != 0 {
            return Err(Rejection::Ignore);
        }
        let op_code = OpCode::from_u8(header[2] >> 3);
        let reject = |code, query: Option<&Message>| {
            let mut reply = Message::error_msg(id, op_code, code);
            reply.metadata.recursion_desired = flags & flag::RECURSION_DESIRED != 0;
            if let Some(query) = query {
                reply.queries = query.queries.clone();
                reply.edns = query.edns.as_ref().map(|_| Edns::new());
            }
            reply.to_vec().map_or(Rejection::Ignore, Rejection::Reply)
        };
        if op_code != OpCode::Query {
            return Err(reject(ResponseCode::NotImp, None));
        }
        let message = Message::from_vec(bytes).map_err(|_| reject(ResponseCode::FormErr, None))?;
        let ([asked], Some(end)) = (&message.queries[..], question_end(bytes)) else {
            return Err(reject(ResponseCode::FormErr, None));
        };
        if message.version() != 0 {
            return Err(reject(ResponseCode::BADVERS, Some(&message)));
        }
        let qtype = u16::from(asked.query_type);
        if asked.query_class != DNSClass::IN || !is_lookup(qtype) {
            return Err(reject(ResponseCode::Refused, Some(&message)));
        }
        let options = message.edns.iter().flat_map(|edns| edns.options().as_ref());
        let subnet = options.clone().find_map(|(_, option)| client_subnet(option));
        let is_known = |(code, option): &(EdnsCode, EdnsOption)| {
            matches!(code, EdnsCode::Cookie | EdnsCode::Padding | EdnsCode::Keepalive)
                || client_subnet(option).is_some()
        };
        let usual_counts = [0, 0, 0, 0, 0, message.edns.is_some().into()];
        let is_unusual = flags & !USUAL_FLAGS != 0
            || header[6..] != usual_counts
            || message.edns.as_ref().is_some_and(|edns| edns.flags().z != 0)
            || !options.clone().all(is_known);
        let question = Question {
            name: Name::from(&asked.name),
            qtype: asked.query_type,
            dnssec_ok: message.edns.as_ref().is_some_and(|edns| edns.flags().dnssec_ok),
            checking_disabled: message.metadata.checking_disabled,
            client_subnet: subnet.map(Arc::new),
        };
        let edns_size = message.edns.as_ref().map(Edns::max_payload);
        // A copy, so that a query which waits does not keep a padded message in memory.
        let spelling = Bytes::copy_from_slice(&bytes[HEADER_LEN..end]);
        Ok(Self { question, id, flags, spelling, edns_size, is_unusual, is_over_tcp: false })
    }

    /// The largest UDP reply that the client takes.
    pub fn udp_limit(&self) -> usize {
        self.edns_size.unwrap_or(MIN_UDP_SIZE).into()
    }
}

/// `None` for any other option, and for one that a query must not have.
fn client_subnet(option: &EdnsOption) -> Option<IpNet> {
    let EdnsOption::Subnet(subnet) = option else { return None };
    let network = IpNet::new(subnet.addr(), subnet.source_prefix()).ok()?;
    (network == network.trunc() && subnet.scope_prefix() == 0).then_some(network)
}

/// `None` if the name is compressed. Replies point into the question, so it must be written in full.
pub(super) fn question_end(message: &[u8]) -> Option<usize> {
    let mut at = HEADER_LEN;
    loop {
        match *message.get(at)? {
            0 => return Some(at + 1 + QUESTION_TAIL_LEN).filter(|&end| end <= message.len()),
            len @ 1..64 => at += 1 + usize::from(len),
            _ => return None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rejection(edit: impl FnOnce(&mut Message)) -> u16 {
        let mut query =
            Question::new("a.example".parse().unwrap(), RecordType::A).to_message(7, true);
        edit(&mut query);
        let Err(Rejection::Reply(reply)) = Query::parse(&query.to_vec().unwrap().into()) else {
            panic!("no error reply");
        };
        let reply = Message::from_vec(&reply).unwrap();
        assert_eq!(reply.metadata.id, 7);
        reply.metadata.response_code.into()
    }

    #[test]
    fn what_is_not_a_lookup_gets_the_matching_error() {
        assert_eq!(rejection(|query| query.metadata.op_code = OpCode::Update), 4);
        assert_eq!(rejection(|query| query.queries.clear()), 1);
        assert_eq!(rejection(|query| query.queries[0].query_class = DNSClass::CH), 5);
        assert_eq!(rejection(|query| query.queries[0].query_type = RecordType::AXFR), 5);
        assert_eq!(rejection(|query| _ = query.edns.as_mut().unwrap().set_version(1)), 16);
    }

    #[test]
    fn a_reply_is_never_replied_to() {
        let reply = Message::response(1, OpCode::Query).to_vec().unwrap();
        assert_eq!(Query::parse(&reply.into()).unwrap_err(), Rejection::Ignore);
    }
}
