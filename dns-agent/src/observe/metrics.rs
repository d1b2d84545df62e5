//! The metrics that the agent counts. No label ever holds a name from the wire or a pod's identity.

use std::time::Duration;

use dns_common::wire::flag::RCODE;
use hickory_proto::op::ResponseCode;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};
use reflex_core::{
    event::transport_label, forwarder::Purpose, permits::CheckResult, resolver::ReplySource,
    wire::text,
};
use strum::{IntoStaticStr, VariantArray};

pub type Label = [(&'static str, &'static str); 1];

pub const PREFIX: &str = "reflex";

/// A bound of one of the buckets below.
const SLOW: Duration = Duration::from_secs(1);
/// These span the times from a hit in the agent's cache to a client's timeout.
const MISS_BUCKETS: [f64; 12] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0];

/// What has become of a TCP connection to a served address.
#[derive(Clone, Copy, PartialEq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum SynResult {
    Accepted,
    NoRoom,
    NoPermit,
    /// The kernel has left it to the ordinary path.
    Passed,
}

/// What the client has got, for a query that the zone could not answer.
#[derive(Clone, Copy, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
enum LookupResult {
    Answered,
    Nxdomain,
    Stale,
    /// SERVFAIL or REFUSED. Other errors are about the query itself.
    Error,
    NoReply,
}

impl LookupResult {
    /// `None` if the zone has answered, or the query is left to the ordinary path.
    fn of(source: ReplySource, rcode: Option<ResponseCode>) -> Option<Self> {
        Some(match (source, rcode) {
            (ReplySource::Zone | ReplySource::HandedBack, _) => return None,
            (ReplySource::Stale, _) => Self::Stale,
            (_, None) => Self::NoReply,
            (_, Some(ResponseCode::ServFail | ResponseCode::Refused)) => Self::Error,
            (_, Some(ResponseCode::NXDomain)) => Self::Nxdomain,
            (_, Some(_)) => Self::Answered,
        })
    }
}

pub struct Metrics {
    replies: Family<Label, Counter>,
    rcodes: Family<Label, Counter>,
    /// The counters of those two families by index, which spares each reply two lookups.
    by_source: Vec<Counter>,
    by_rcode: Vec<Counter>,
    by_result: [Counter; LookupResult::VARIANTS.len()],
    miss_duration: Histogram,
    slow_replies: Counter,
    attempts: Family<Label, Counter>,
    checks: Family<Label, Counter>,
    check_probes: Counter,
    /// Queries over UDP, and over TCP.
    by_transport: [Counter; 2],
    truncated: Counter,
    connections: Gauge,
    syns: [Counter; SynResult::VARIANTS.len()],
}

impl Default for Metrics {
    fn default() -> Self {
        let replies = Family::<Label, Counter>::default();
        let rcodes = Family::<Label, Counter>::default();
        let of_source =
            |source: &ReplySource| replies.get_or_create_owned(&[("source", source.label())]);
        let of_rcode = |code| {
            rcodes.get_or_create_owned(&[("rcode", text::rcode(ResponseCode::from_low(code)))])
        };
        let checks = Family::<Label, Counter>::default();
        for result in CheckResult::VARIANTS {
            drop(checks.get_or_create(&[("result", result.into())]));
        }
        Self {
            checks,
            check_probes: Counter::default(),
            by_transport: Default::default(),
            truncated: Counter::default(),
            connections: Gauge::default(),
            syns: Default::default(),
            by_source: ReplySource::VARIANTS.iter().map(of_source).collect(),
            by_rcode: (0..=RCODE as u8).map(of_rcode).collect(),
            by_result: Default::default(),
            replies,
            rcodes,
            miss_duration: Histogram::new(MISS_BUCKETS),
            slow_replies: Counter::default(),
            attempts: Family::default(),
        }
    }
}

impl Metrics {
    pub fn count_reply(&self, source: ReplySource, rcode: Option<ResponseCode>, took: Duration) {
        self.by_source[source as usize].inc();
        self.miss_duration.observe(took.as_secs_f64());
        self.slow_replies.inc_by((took > SLOW).into());
        if let Some(rcode) = rcode {
            self.by_rcode[usize::from(rcode.low())].inc();
        }
        if let Some(result) = LookupResult::of(source, rcode) {
            self.by_result[result as usize].inc();
        }
    }

    pub fn count_transport(&self, is_over_tcp: bool, is_truncated: bool) {
        self.by_transport[usize::from(is_over_tcp)].inc();
        self.truncated.inc_by(is_truncated.into());
    }

    pub fn count_syn(&self, result: SynResult) {
        self.syns[result as usize].inc();
    }

    pub fn set_connections(&self, count: usize) {
        self.connections.set(count as i64);
    }

    pub fn count_attempt(&self, purpose: Purpose) {
        self.attempts.get_or_create(&[("kind", purpose.label())]).inc();
    }

    pub fn count_check(&self, result: CheckResult) {
        self.checks.get_or_create(&[("result", result.into())]).inc();
    }

    pub fn count_check_probe(&self) {
        self.check_probes.inc();
    }

    pub fn replies_from(&self, source: ReplySource) -> u64 {
        self.by_source[source as usize].get()
    }

    pub fn replies_with(&self, rcode: ResponseCode) -> u64 {
        self.by_rcode[usize::from(rcode.low())].get()
    }

    /// The queries that the agent has held for over a second.
    pub fn slow_replies(&self) -> u64 {
        self.slow_replies.get()
    }

    pub(super) fn register(&self, registry: &mut Registry) {
        let help = "Queries that the agent has dealt with, by source";
        registry.register("resolver_replies", help, self.replies.clone());
        let help = "The agent's replies, by response code";
        registry.register("resolver_rcodes", help, self.rcodes.clone());
        let results = Family::<Label, Counter>::default();
        for (result, count) in LookupResult::VARIANTS.iter().zip(&self.by_result) {
            results.get_or_create(&[("result", result.into())]).inc_by(count.get());
        }
        let help = "Queries that needed a server or the cache, by what came of them";
        registry.register("resolver_results", help, results);
        let help = "How long the agent held a query";
        registry.register("miss_duration_seconds", help, self.miss_duration.clone());
        let help = "Packets that the agent has sent to servers, by kind";
        registry.register("resolver_attempts", help, self.attempts.clone());
        let help = "Checks of whether a pod reaches cluster DNS, by result";
        registry.register("checks", help, self.checks.clone());
        let help = "Queries that those checks have sent";
        registry.register("check_queries", help, self.check_probes.clone());
    }

    /// `passed_syns` is the kernel's count.
    pub(super) fn register_transports(&self, passed_syns: u64, registry: &mut Registry) {
        let queries = Family::<Label, Counter>::default();
        for (is_over_tcp, count) in [false, true].into_iter().zip(&self.by_transport) {
            queries
                .get_or_create(&[("transport", transport_label(is_over_tcp))])
                .inc_by(count.get());
        }
        let help = "Queries that the agent has dealt with, by transport";
        registry.register("resolver_queries", help, queries);
        let help = "The agent's replies that had TC set";
        registry.register("truncated_replies", help, self.truncated.clone());
        let help = "TCP connections that the hooks have brought to the agent, and that are open";
        registry.register("tcp_connections", help, self.connections.clone());
        let syns = Family::<Label, Counter>::default();
        for (result, count) in SynResult::VARIANTS.iter().zip(&self.syns) {
            let count = if *result == SynResult::Passed { passed_syns } else { count.get() };
            syns.get_or_create(&[("result", result.into())]).inc_by(count);
        }
        registry.register("tcp_syns", "New TCP connections to a served address, by result", syns);
    }
}

/// One gauge for each value of a label.
pub fn labelled_gauges(
    label: &'static str,
    values: impl IntoIterator<Item = (&'static str, usize)>,
) -> Family<Label, Gauge> {
    let family = Family::<Label, Gauge>::default();
    for (value, number) in values {
        family.get_or_create(&[(label, value)]).set(number as i64);
    }
    family
}
