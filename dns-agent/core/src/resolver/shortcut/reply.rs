//! The reply that takes a resolver from the first step of its search to the last.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use dns_common::wire::{HEADER_LEN, MIN_UDP_SIZE, OPT_LEN, QUESTION_TAIL_LEN};
use hickory_proto::rr::{RData, Record, rdata};

use super::step::{Known, Step, TYPES};
use crate::{
    resolver::effect::{REFRESH_LEAD, Reply, ReplySource},
    routes::RouteTable,
    wire::{Answer, Question, Sections},
    zone::Scope,
};

fn all_known(steps: &[Step]) -> impl Iterator<Item = &Known> + Clone {
    steps.iter().flat_map(|step| (0..TYPES.len()).filter_map(|qtype| step.known(qtype)))
}

/// A search's reply for one type. `steps` ends with the step that has addresses.
///
/// A type without addresses gets no CNAME. glibc would take that for the end of the search, even if the
/// query for the other type were denied.
pub fn build(steps: &[Step], qtype: usize, routes: &RouteTable) -> Option<Reply> {
    let (first, last) = (steps.first()?, steps.last()?);
    let question = |step: &Step| Question::new(step.name.clone(), TYPES[qtype]);
    let target = &last.known(qtype)?.answer;
    let ttl = all_known(steps).map(|known| known.ttl).min()?;
    let answer = if target.is_positive() {
        let alias = RData::CNAME(rdata::CNAME(last.name.to_wire()));
        let alias = Record::from_rdata(first.name.to_wire(), ttl, alias);
        let sections = Sections::behind_aliases(vec![alias], Some(target.unpack(&question(last))?));
        Answer::pack(&question(first), sections).with_rotation(target.address_block().count > 1)
    } else {
        Answer::pack(&question(first), routes.zone().no_data())
    };
    let source = [ReplySource::Stale, ReplySource::Backend, ReplySource::Cache]
        .into_iter()
        .find(|&source| all_known(steps).any(|known| known.source == source))
        .unwrap_or(ReplySource::Zone);
    Some(Reply { ttl: Some(ttl), ..Reply::new(Arc::new(answer), source) })
}

/// Whether every client can take it over UDP. Over TCP there is no shortcut.
pub fn fits(first: &Step, answer: &Answer) -> bool {
    let question = first.name.as_str().len() + 1 + QUESTION_TAIL_LEN;
    HEADER_LEN + question + answer.body().len() + OPT_LEN <= MIN_UDP_SIZE.into()
}

/// Until when the kernel may repeat a reply with this TTL, and what it depends on. `None` unless the
/// zone and the cache had every step, which shows that the name is in use.
pub fn validity(steps: &[Step], ttl: u32, now: Instant) -> Option<(Instant, Vec<Scope>)> {
    let known = all_known(steps);
    let is_kept = |it: &Known| it.source == ReplySource::Zone || it.expires_at.is_some();
    let expiries = known.clone().filter_map(|it| it.expires_at);
    let expires_at = expiries.fold(now + Duration::from_secs(ttl.into()), Instant::min);
    // A refresh may be about to replace one of the replies.
    if !known.clone().all(is_kept) || expires_at <= now + REFRESH_LEAD {
        return None;
    }
    let mut scopes = Vec::from_iter(known.flat_map(|it| &it.scopes).cloned());
    scopes.sort();
    scopes.dedup();
    Some((expires_at, scopes))
}
