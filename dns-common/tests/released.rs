//! The public items of the first release. This stops compiling if one is removed or changes its type.

use core::{net::IpAddr, ops::RangeInclusive};

use dns_common::{hash, limits, maps, rank, record, verdict, wire};

const _: &[usize] = &[
    limits::MAX_QUERY,
    limits::MAX_REPLY,
    limits::MAX_TTLS,
    limits::RECORDS,
    limits::LINKS,
    limits::SERVED_ADDRESSES,
    limits::ALLOWED_PREFIXES,
    limits::SOURCE_BUDGETS,
    limits::STEERED_BACKENDS,
    limits::STEERED_QUERIES,
    limits::RING_BYTES,
    limits::TRACE_RING_BYTES,
    maps::PUNT_HEADER_LEN,
    maps::TRACED_BYTES,
    record::SMALL_WORDS,
    record::MEDIUM_WORDS,
    record::LARGE_WORDS,
    record::HEAD_WORDS,
    record::SERVICE_DEPTH,
    verdict::COUNTERS,
    wire::HEADER_LEN,
    wire::QUESTION_TAIL_LEN,
    wire::OPT_LEN,
];
const _: &[u64] = &[
    limits::SOURCE_BURST_NS,
    limits::PUNT_INTERVAL_NS,
    limits::PUNT_BURST,
    limits::NANOS_PER_SECOND,
];
const _: &[u8] = &[
    maps::MISSES_PUNT,
    maps::MISSES_STEER,
    maps::SERVED_SERVICE,
    maps::SERVED_BACKEND,
    maps::AGENT_HOP_LIMIT,
    maps::MAX_CLIENT_HOP_LIMIT,
    maps::REPLY_HOP_LIMIT,
];
const _: u32 = maps::HAND_BACK_MARK;
const _: &[u16] = &[
    record::PROOF_TYPE,
    wire::PORT,
    wire::MIN_UDP_SIZE,
    wire::POINTER,
    wire::CLASS_IN,
    wire::flag::RESPONSE,
    wire::flag::AUTHORITATIVE,
    wire::flag::TRUNCATED,
    wire::flag::RECURSION_DESIRED,
    wire::flag::RECURSION_AVAILABLE,
    wire::flag::AUTHENTIC_DATA,
    wire::flag::CHECKING_DISABLED,
    wire::flag::RCODE,
    wire::rtype::A,
    wire::rtype::CNAME,
    wire::rtype::PTR,
    wire::rtype::MX,
    wire::rtype::AAAA,
    wire::rtype::SRV,
    wire::rtype::OPT,
    wire::rtype::SVCB,
    wire::rtype::HTTPS,
];
const _: [usize; 3] = record::PROOF_POINTERS;
const _: RangeInclusive<u16> = wire::rtype::TRANSACTIONS;

const _: fn(u64, u64) -> u64 = hash::mix;
const _: fn(usize) -> usize = hash::name_words;
const _: fn(u64, &[u8]) -> u64 = hash::name_hash;
const _: fn(u64, u16) -> u64 = hash::record_key;
const _: fn(u64) -> u64 = hash::lowercase;
const _: u64 = hash::Seal::new(0).with([0, 0]).value();
const _: fn(u16, u64) -> u64 = rank::query_key;
const _: fn(u8, bool) -> u32 = maps::backends_index;
const _: fn(IpAddr) -> maps::Address = From::from;
const _: fn(verdict::Hook, verdict::Outcome) -> u32 = verdict::counter_index;
const _: fn(u16, u16) -> u16 = wire::reply_flags;
const _: [fn(u16) -> bool; 2] = [wire::is_lookup, wire::is_deniable];
const _: fn() -> Option<usize> = || rank::backend_for::<1>(0, 0, || 0, |_| maps::Address([0, 0]));

// A struct is listed with all its fields, since a new one would break code that builds it.
const _: maps::State = maps::State {
    lease_ns: 0u64,
    steer_ns: 0u64,
    seed: 0u64,
    backend_port: 0u16,
    backend_bank: 0u8,
    zone_live: 0u8,
    zone_labels: 0u8,
    misses: 0u8,
    sentinel_port: 0u16,
    nic_interval_ns: 0u32,
    only_observes: 0u16,
    traces: 0u16,
};
const _: maps::PodKey = maps::PodKey { address: ADDRESS, ifindex: 0u64 };
const _: maps::Link = maps::Link { punt_due_ns: 0u64, mtu: 0u32, may_steer: 0u32 };
const _: maps::Backends =
    maps::Backends { count: 0u64, addresses: [ADDRESS; limits::STEERED_BACKENDS] };
const _: maps::Traced = maps::Traced {
    source: ADDRESS,
    at_ns: 0u64,
    took_ns: 0u32,
    ifindex: 0u32,
    hook: 0u32,
    outcome: 0u32,
};
const HEAD: record::Head = record::Head {
    expires_ns: 0u64,
    ttl_surplus: 0u32,
    qtype: 0u16,
    flags: 0u16,
    answers: 0u16,
    authorities: 0u16,
    additionals: 0u16,
    body_len: 0u16,
    run_at: 0u16,
    run_count: 0u8,
    run_stride: 0u8,
    name_len: 0u8,
    labels: 0u8,
    words: 0u16,
};
const ADDRESS: maps::Address = maps::Address([0u64; 2]);
const _: record::SmallRecord =
    record::Record { seal: 0u64, asked: 0u64, head: HEAD, name: [0i8; record::SMALL_WORDS * 8] };
const _: record::MediumRecord =
    record::Record { seal: 0u64, asked: 0u64, head: HEAD, name: [0i8; record::MEDIUM_WORDS * 8] };
const _: record::LargeRecord =
    record::Record { seal: 0u64, asked: 0u64, head: HEAD, name: [0i8; record::LARGE_WORDS * 8] };

#[test]
fn hooks_and_outcomes_keep_their_labels() {
    use verdict::{Hook, Outcome, Outcome::*, Tally, Verdict};
    for (hook, label) in [(Hook::Pod, "tc"), (Hook::NicXdp, "xdp"), (Hook::NicTc, "nic_tc")] {
        assert!(Hook::ALL.contains(&hook) && hook.label() == label, "{hook:?}");
    }
    let verdicts = [Verdict::Answer, Verdict::Punt, Verdict::Steer, Verdict::Pass];
    assert_eq!(verdicts.map(Verdict::label), ["answer", "punt", "steer", "pass"]);
    for (outcome, label, reason) in [
        (AnswerRecord, "answer", "record"),
        (AnswerHot, "answer", "hot"),
        (AnswerProof, "answer", "proof"),
        (PuntMiss, "punt", "miss"),
        (PuntTooBig, "punt", "too_big"),
        (SteerMiss, "steer", "miss"),
        (SteerPuntBudget, "steer", "punt_budget"),
        (SteerRingFull, "steer", "ring_full"),
        (SteerLeaseLapsed, "steer", "lease_lapsed"),
        (PassMiss, "pass", "miss"),
        (PassPuntBudget, "pass", "punt_budget"),
        (PassRingFull, "pass", "ring_full"),
        (PassLeaseLapsed, "pass", "lease_lapsed"),
        (PassAgentGone, "pass", "agent_gone"),
        (PassObservedHit, "pass", "observed_hit"),
        (PassObservedMiss, "pass", "observed_miss"),
        (PassSourceRate, "pass", "source_rate"),
        (PassNotServed, "pass", "not_served"),
        (PassSource, "pass", "source"),
        (PassFromAgent, "pass", "from_agent"),
        (PassMalformed, "pass", "malformed"),
        (PassUnsupported, "pass", "unsupported"),
        (PassNoRoom, "pass", "no_room"),
    ] {
        assert!(Outcome::ALL.contains(&outcome));
        assert_eq!((outcome.verdict().label(), outcome.reason()), (label, reason));
    }
    for tally in [Tally::Affirmed, Tally::Denied, Tally::Untraced] {
        assert!((tally.index() as usize) < verdict::COUNTERS);
    }
}
