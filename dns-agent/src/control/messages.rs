//! What is asked over the control socket, and what comes back. `--json` prints these as they are.
//!
//! Whatever came from the wire has been escaped into printable ASCII by the time it is here.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use dns_common::verdict::AnyHook;
use reflex_core::{
    desired::PodStanding,
    model::Key,
    wire::{Sections, text},
};
use serde::{Deserialize, Serialize};

use super::{flush::FlushTarget, query::TracedQuery, trial::Trial};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// One `Status`.
    Status,
    /// One `Explanation`. A name with a final dot skips the search list.
    Explain { name: String, qtype: u16, pod: Option<Key> },
    /// A `TraceItem` for each query, until the client leaves.
    Trace(TraceFilter),
    /// A `DumpedRecord` for each record in the kernel, and then null.
    Dump,
    /// One `Flushed`.
    Flush(FlushTarget),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TraceFilter {
    /// `NS/NAME`, a namespace, or a source address.
    pub pod: Option<String>,
    /// Part of the name, in lower case.
    pub name: Option<String>,
    pub rcode: Option<String>,
    /// In seconds. A query that has had no reply is slower than any.
    #[serde(default)]
    pub slower_than: Option<f64>,
    /// Only the node's own queries. The agent sets this for a pod on the host's network.
    #[serde(skip)]
    pub is_for_node: bool,
}

impl TraceFilter {
    pub fn admits(&self, query: &TracedQuery) -> bool {
        let is_from = |who: &str| {
            let pod = query.pod.as_deref().unwrap_or_default();
            who == pod || pod.split('/').next() == Some(who) || who.parse() == Ok(query.source)
        };
        self.pod.as_deref().is_none_or(is_from)
            && self.name.as_ref().is_none_or(|part| query.name.contains(part))
            && (self.rcode.is_none() || self.rcode == query.rcode)
            && self.slower_than.is_none_or(|limit| query.unanswered || query.seconds > limit)
            && (!self.is_for_node || query.hook == AnyHook::Node.label())
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    /// What is wrong now, each with what to do about it. Empty if all is well.
    #[serde(default)]
    pub problems: Vec<String>,
    pub version: String,
    pub node: String,
    pub uptime_seconds: u64,
    pub ready: bool,
    pub mode: String,
    /// `flag`, `label` or `config_map`.
    #[serde(default)]
    pub mode_source: String,
    pub addresses: Vec<IpAddr>,
    pub zone: ZoneStatus,
    /// The rules of cluster DNS that leave some names to it.
    #[serde(default)]
    pub rules: Vec<DeferringRule>,
    pub queries: QueryCounts,
    #[serde(default)]
    pub recent: Recent,
    /// Set while the mode is `observe`.
    #[serde(default)]
    pub trial: Option<Trial>,
    pub hooks: Vec<HookedInterface>,
    pub passed_pods: Vec<PassedPod>,
    /// Every pod of the node that has not finished, served or not.
    #[serde(default)]
    pub pods: Vec<PodStatus>,
    /// Under whose address cluster DNS is asked, and why.
    #[serde(default)]
    pub asks_as: String,
    /// Whether a socket load balancer has been found, so that the backends' addresses are served.
    #[serde(default)]
    pub socket_balancer: bool,
    /// What the serving of the node's own queries rests on, or why they are not served.
    #[serde(default)]
    pub node_clients: String,
    pub backends: Vec<ServerStatus>,
    pub maps: Vec<MapFill>,
    /// What the API server refuses to list for the agent, usually because of RBAC.
    pub forbidden: BTreeSet<String>,
    /// What stands in the way of the hooks.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ZoneStatus {
    pub domain: String,
    pub state: String,
    /// Since an API server last showed that it is current. Absent with manifests.
    pub age_seconds: Option<f64>,
    pub services: usize,
    /// Why cluster DNS is asked for its names although it may be live.
    pub deferred: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeferringRule {
    /// Its file, its line and the start of its text.
    pub rule: String,
    pub covers: String,
    /// Whether those queries reach cluster DNS under the client's own address.
    pub as_client: bool,
}

/// By verdict, since the start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QueryCounts {
    pub answer: u64,
    pub punt: u64,
    pub steer: u64,
    pub pass: u64,
    /// Of those that were sent to a served address by a client that is hooked to be served.
    pub kernel_share: Option<f64>,
}

/// The queries to served addresses and to `--listen`, over about the last minute.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Recent {
    pub seconds: f64,
    pub queries: u64,
    pub queries_per_second: f64,
    /// Absent without a query.
    pub kernel_share: Option<f64>,
    /// SERVFAIL, REFUSED and no reply, as a share of the queries that did not go on to cluster DNS
    /// by themselves. Absent without any such query.
    pub failure_share: Option<f64>,
    /// How many replies of the kernel and the agent had each response code.
    pub rcodes: BTreeMap<String, u64>,
    pub unanswered: u64,
    /// Those that the agent held for over a second.
    pub slow: u64,
    pub stale: u64,
    pub handed_back: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HookedInterface {
    pub interface: String,
    pub hook: String,
    pub pod: Option<String>,
    /// Whether the interface is the pod's own, and not the node's.
    #[serde(default)]
    pub inside_pod: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PassedPod {
    pub pod: String,
    pub reason: String,
    pub meaning: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodStatus {
    pub pod: String,
    pub served: bool,
    /// What that rests on: the result of its checks, or else the reason why it has no hook.
    pub basis: String,
    pub meaning: String,
}

impl PodStatus {
    pub fn new(pod: &Key, standing: PodStanding) -> Self {
        Self {
            pod: pod.to_string(),
            served: standing.reason.is_none(),
            basis: standing.label().to_owned(),
            meaning: standing.meaning(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServerStatus {
    pub pool: String,
    pub server: String,
    pub health: String,
    /// Smoothed. Absent until it has been asked.
    pub rtt_seconds: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MapFill {
    pub map: String,
    pub entries: usize,
    pub capacity: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Explanation {
    /// The pod that was named, if the agent knows of pods.
    #[serde(default)]
    pub pod: Option<PodStatus>,
    #[serde(default)]
    pub resolver: ResolverText,
    /// What is unknown, or may turn out otherwise, in sentences.
    #[serde(default)]
    pub notes: Vec<String>,
    /// The pod's search list. Empty for an absolute name.
    pub search: Vec<String>,
    /// The names that a resolver would try, up to the one that settles it. Empty if the pod does
    /// not ask cluster DNS.
    pub steps: Vec<SearchStep>,
}

/// What the kubelet has written into the pod's `resolv.conf`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ResolverText {
    /// The Pod's `dnsPolicy`.
    pub policy: String,
    pub asks_cluster_dns: bool,
    /// Those of the node and of `dnsConfig`. The policy may put cluster DNS before them.
    pub nameservers: Vec<IpAddr>,
    pub ndots: usize,
    /// All the names that may be tried, in order.
    pub names: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SearchStep {
    pub name: String,
    pub r#type: String,
    /// `kernel`, `agent`, `cluster DNS`, `upstream` or `stub zone`.
    pub by: String,
    pub why: String,
    /// The API objects, the Corefile rule or the flag.
    pub behind: Vec<String>,
    /// Absent if no server replied.
    pub answer: Option<ReplyText>,
    /// Whether that is an expired reply or the last known zone, because forwarding fails.
    #[serde(default)]
    pub stale: bool,
    /// The backend that was asked, if any, and what it said.
    pub backend: Option<String>,
    pub cluster_dns: Option<ReplyText>,
    pub agrees: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReplyText {
    pub rcode: String,
    /// The answer section, as zone text.
    pub records: Vec<String>,
}

impl ReplyText {
    /// If `ttl` is set, it replaces the TTL of every record.
    pub fn new(reply: &Sections, ttl: Option<u32>) -> Self {
        let records =
            reply.answers.iter().map(|record| text::record(record, ttl.unwrap_or(record.ttl)));
        Self { rcode: text::rcode(reply.rcode()).to_owned(), records: records.collect() }
    }

    /// The response code, or NODATA.
    pub fn rcode_or_nodata(&self) -> &str {
        if self.rcode == "NOERROR" && self.records.is_empty() { "NODATA" } else { &self.rcode }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged)]
#[expect(clippy::large_enum_variant, reason = "nearly every item is the large one")]
pub enum TraceItem {
    Query(TracedQuery),
    /// Queries came faster than they could be traced. They were served all the same.
    Missed {
        missed: u64,
    },
    /// Something to know about the filter. It comes before all else.
    Note {
        note: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DumpedRecord {
    pub name: String,
    pub r#type: String,
    /// `record`, `hot` or `proof`.
    pub kind: String,
    #[serde(flatten)]
    pub reply: ReplyText,
}
