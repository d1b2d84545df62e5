//! What a check asks, and which reply it expects.

use hickory_proto::{op::ResponseCode, rr::RecordType};

use crate::wire::{Name, Question, Sections};

/// Cluster DNS answers for its zone's SOA without asking anyone else, and whichever namespaces it
/// hides. Reflex never answers it with CD set, so a reply that repeats the flag is not its own.
pub fn check_question(domain: &Name) -> Question {
    Question { checking_disabled: true, ..Question::new(domain.clone(), RecordType::SOA) }
}

/// Whether a reply to this question could be taken for a check's.
pub fn is_like_check(question: &Question, domain: &Name) -> bool {
    question.checking_disabled && question.qtype == RecordType::SOA && question.name == *domain
}

/// A policy's proxy says REFUSED or NXDOMAIN, and a sinkhole has only addresses.
pub fn is_expected(reply: &Sections) -> bool {
    let has_soa = reply.answers.iter().any(|record| record.record_type() == RecordType::SOA);
    reply.rcode() == ResponseCode::NoError && reply.checking_disabled && has_soa
}
