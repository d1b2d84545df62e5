//! A query that the agent sends to a server, and the checks that a reply to it must pass.

use dns_common::wire::{HEADER_LEN, QUESTION_TAIL_LEN, flag};
use hickory_proto::{
    ProtoError,
    op::{Message, ResponseCode},
};

use super::{
    query::{Question, question_end},
    sections::Sections,
};

const RESPONSE_AND_OPCODE: u16 = 0xf800;

pub struct OutgoingQuery {
    bytes: Vec<u8>,
    question_end: usize,
}

/// A reply with the query's ID, which must not be relayed.
#[derive(Debug, PartialEq)]
pub enum UnusableReply {
    /// Its records cannot be parsed.
    Unreadable,
    /// It is about another question. Old versions of CoreDNS echo the one that `rewrite` has made.
    OtherQuestion,
}

impl OutgoingQuery {
    pub fn new(question: &Question, id: u16, with_edns: bool) -> Result<Self, ProtoError> {
        let bytes = question.to_message(id, with_edns).to_vec()?;
        let question_end = question_end(&bytes).ok_or("the question cannot be written")?;
        Ok(Self { bytes, question_end })
    }

    pub fn id(&self) -> u16 {
        u16::from_be_bytes([self.bytes[0], self.bytes[1]])
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns `None` for a message that is not a reply to this query.
    pub fn read_reply(&self, reply: &[u8]) -> Option<Result<Sections, UnusableReply>> {
        let header = reply.first_chunk::<HEADER_LEN>()?;
        let flags = u16::from_be_bytes([header[2], header[3]]);
        let questions = u16::from_be_bytes([header[4], header[5]]);
        if header[..2] != self.bytes[..2] || flags & RESPONSE_AND_OPCODE != flag::RESPONSE {
            return None;
        }
        let header_only =
            Sections { flags: flags & (flag::RCODE | flag::TRUNCATED), ..Sections::default() };
        if questions == 0 {
            // Some servers reject a query without repeating it. Such a reply is never cached.
            use ResponseCode::{FormErr, NotImp, Refused, ServFail};
            let is_error = matches!(header_only.rcode(), FormErr | ServFail | NotImp | Refused);
            return is_error.then_some(Ok(header_only));
        }
        if questions != 1 || !self.is_echoed_in(reply) {
            return Some(Err(UnusableReply::OtherQuestion));
        }
        Some(match Message::from_vec(reply) {
            Ok(message) => Ok(message.into()),
            Err(_) if flags & flag::TRUNCATED != 0 => Ok(header_only),
            Err(_) => Err(UnusableReply::Unreadable),
        })
    }

    /// A server may change the case of the name, but not the type or the class.
    fn is_echoed_in(&self, reply: &[u8]) -> bool {
        let name = HEADER_LEN..self.question_end - QUESTION_TAIL_LEN;
        let type_and_class = name.end..self.question_end;
        reply.get(type_and_class.clone()) == Some(&self.bytes[type_and_class])
            && reply[name.clone()].eq_ignore_ascii_case(&self.bytes[name])
    }
}
