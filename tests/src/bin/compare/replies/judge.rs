//! Finds the ways in which one question's replies with Reflex differ from those without.
//!
//! Whatever is allowed here is listed in docs/records.md.

use std::{collections::BTreeSet, time::Duration};

use hickory_proto::{
    op::Message,
    rr::{RData, Record, RecordType},
};
use reflex_lab::client::ReplyExt;

use super::draw::{Case, Flag};
use crate::scenario::AgentMode;

/// A TTL counts whole seconds, and a round takes some time.
const SLACK: Duration = Duration::from_millis(1400);

#[derive(Clone)]
pub struct Sample {
    pub at: Duration,
    pub reply: Option<Message>,
}

/// `None` if there is none.
pub fn difference(
    case: &Case,
    agent: AgentMode,
    without: &[Sample],
    with: &[Sample],
) -> Option<String> {
    if with.iter().chain(without).any(|sample| sample.reply.is_none()) {
        let lost = [without, with].map(|side| side.len() - replies(side).count());
        return Some(format!("{} queries get no reply, and {} without Reflex", lost[1], lost[0]));
    }
    let is_cut = |side: &[Sample]| replies(side).any(|reply| reply.metadata.truncation);
    match (is_cut(without), is_cut(with)) {
        (false, true) => return Some("it is truncated only with Reflex".to_owned()),
        // Such a reply only says to use TCP, which the agent may already have done.
        (true, _) => return None,
        (false, false) => {}
    }
    // Only CoreDNS shuffles mail servers, and with `--upstream` it does not see them.
    let compares_order = case.qtype != RecordType::MX || agent != AgentMode::OwnUpstream;
    let found = [content, ttls, freshness].into_iter().find_map(|check| check(case, without, with));
    found.or_else(|| order(case, without, with).filter(|_| compares_order))
}

fn replies(side: &[Sample]) -> impl Iterator<Item = &Message> {
    side.iter().filter_map(|sample| sample.reply.as_ref())
}

fn is_kind(case: &Case, kind: &str) -> bool {
    case.name.to_lowercase().starts_with(kind)
}

/// A record without its TTL or serial.
fn to_text(case: &Case, record: &Record) -> String {
    let mut data = record.data.clone();
    if let RData::SOA(soa) = &mut data {
        soa.serial = 0;
    }
    let text = format!("{} {} {data}", record.name.to_ascii(), record.record_type());
    // CoreDNS's cache has the spelling of whoever asked first. Here both pods ask for cluster names,
    // and under `rewrite` another question may share the entry.
    if case.is_outside() { text } else { text.to_lowercase() }.replace("--1", "--0")
}

/// All of a reply but its TTLs, its order and AA.
fn shape(case: &Case, reply: &Message) -> String {
    let header = &reply.metadata;
    let asks_for_ad = matches!(case.flag, Some(Flag::AuthenticData | Flag::DnssecOk));
    let flags = [
        header.recursion_desired,
        header.recursion_available,
        header.checking_disabled,
        header.authentic_data && asks_for_ad,
        reply.edns.is_some() && case.edns_size.is_some(),
    ];
    let section = |records: &Vec<Record>| {
        let mut texts = Vec::from_iter(records.iter().map(|record| to_text(case, record)));
        texts.sort();
        texts
    };
    let sections = [&reply.answers, &reply.authorities, &reply.additionals].map(section);
    let question = reply.queries.first().map(|it| (it.name.to_ascii(), it.query_type));
    format!("{} {flags:?} {question:?} {sections:?}", header.response_code).replace("--1", "--0")
}

/// Each reply is one that the other pod has got too, at some time.
fn content(case: &Case, without: &[Sample], with: &[Sample]) -> Option<String> {
    let shape = |reply| match is_kind(case, "turns") {
        true => shape(case, reply).replace("198.19.0.1", "198.19.0.0"),
        false => shape(case, reply),
    };
    let known = BTreeSet::from_iter(replies(without).map(shape));
    if let Some(new) = replies(with).map(shape).find(|own| !known.contains(own)) {
        return Some(format!(
            "\n    with Reflex {new:.600}\n    without     {:.600}",
            known.first()?
        ));
    }
    // CoreDNS sets AA on whatever comes from its cache.
    let has_aa = |reply: &Message| reply.metadata.authoritative;
    let is_new = |own| !replies(without).any(|theirs| has_aa(theirs) == has_aa(own));
    replies(with).any(is_new).then(|| "AA differs".to_owned())
}

/// No TTL is higher than without Reflex, and a fresh reply lasts as long.
fn ttls(case: &Case, without: &[Sample], with: &[Sample]) -> Option<String> {
    let bounds = |side| {
        let ttls = |reply: &Message| Vec::from_iter(reply.all_sections().map(|record| record.ttl));
        let lasts = replies(side).filter_map(|reply| ttls(reply).into_iter().min()).max();
        (replies(side).flat_map(ttls).max().unwrap_or(0), lasts.unwrap_or(0))
    };
    let (theirs, ours) = (bounds(without), bounds(with));
    // The cluster's block may raise the TTL that the target's own block has cut.
    let is_too_low = ours.1 + 1 < theirs.1 && !is_kind(case, "fleet.");
    (ours.0 > theirs.0 || is_too_low).then(|| {
        format!(
            "the highest TTL and the longest lifetime are {ours:?}, and {theirs:?} without Reflex"
        )
    })
}

/// A change shows as soon, and a server that takes turns is seen to. Another order is no change.
fn freshness(case: &Case, without: &[Sample], with: &[Sample]) -> Option<String> {
    let changes = |side: &[Sample]| {
        let contents = Vec::from_iter(replies(side).map(|reply| {
            (reply.code(), BTreeSet::from_iter(reply.answers.iter().map(|it| it.data.to_string())))
        }));
        let changed = (1..side.len()).filter(|&at| contents[at] != contents[at - 1]);
        Vec::from_iter(changed.map(|at| side[at].at))
    };
    let (theirs, ours) = (changes(without), changes(with));
    let is_behind = if is_kind(case, "turns") {
        2 * ours.len() + 2 < theirs.len()
    } else {
        let due = theirs.first().map(|&at| at + SLACK).filter(|&due| due < with[with.len() - 1].at);
        due.is_some_and(|due| ours.first().is_none_or(|&at| at > due))
    };
    is_behind.then(|| format!("it changes at {ours:.1?}, and without Reflex at {theirs:.1?}"))
}

/// A fixed order is kept. Otherwise the same records come first, if they are few enough to tell.
fn order(case: &Case, without: &[Sample], with: &[Sample]) -> Option<String> {
    let orders = |side| {
        let texts = |reply: &Message| {
            let is_ordered = |record: &&Record| record.record_type() != RecordType::CNAME;
            Vec::from_iter(reply.answers.iter().filter(is_ordered).map(|it| to_text(case, it)))
        };
        BTreeSet::from_iter(replies(side).map(texts).filter(|texts| texts.len() > 1))
    };
    let (theirs, ours) = (orders(without), orders(with));
    let firsts =
        |orders: &BTreeSet<Vec<String>>| BTreeSet::from_iter(orders.iter().map(|it| it[0].clone()));
    let is_same = match theirs.first()?.len() {
        // The target's block may shuffle, and the cluster's may then cache any one of those orders.
        _ if is_kind(case, "fleet.") => true,
        _ if theirs.len() == 1 => ours == theirs,
        ..=3 => firsts(&ours) == firsts(&theirs),
        _ => (firsts(&ours).len() > 1) == (firsts(&theirs).len() > 1),
    };
    let [theirs, ours] = [&theirs, &ours].map(|orders| format!("{:?}", firsts(orders)));
    (!is_same).then(|| format!("first come {ours:.300}, and without Reflex {theirs:.300}"))
}
