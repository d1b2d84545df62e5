//! What is asked over the control socket, and what comes back. `--json` prints these as they are.
//!
//! Whatever came from the wire has been escaped into printable ASCII by the time it is here.

use std::{collections::BTreeSet, net::IpAddr};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    cluster::objects::Key,
    wire::{Sections, text},
};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// One `Status`.
    Status,
    /// One `Explanation`. A name with a final dot skips the search list.
    Explain { name: String, qtype: u16, pod: Option<Key> },
    /// A `Traced` for each query, until the client leaves.
    Trace(Filter),
    /// A `Stored` for each record in the kernel, and then null.
    Dump,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    /// `NS/NAME`, a namespace, or a source address.
    pub pod: Option<String>,
    /// Part of the name, in lower case.
    pub name: Option<String>,
    pub rcode: Option<String>,
}

impl Filter {
    pub fn admits(&self, query: &Query) -> bool {
        let is_from = |who: &str| {
            let pod = query.pod.as_deref().unwrap_or_default();
            who == pod || pod.split('/').next() == Some(who) || who.parse() == Ok(query.source)
        };
        self.pod.as_deref().is_none_or(is_from)
            && self.name.as_ref().is_none_or(|part| query.name.contains(part))
            && (self.rcode.is_none() || self.rcode == query.rcode)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub node: String,
    pub uptime_seconds: u64,
    pub ready: bool,
    pub mode: String,
    pub addresses: Vec<IpAddr>,
    pub zone: ZoneStatus,
    pub queries: Queries,
    pub hooks: Vec<Hook>,
    pub passed_pods: Vec<PassedPod>,
    pub backends: Vec<Backend>,
    pub maps: Vec<MapFill>,
    /// What the API server refuses to list for the agent, as a rule because of RBAC.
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

/// By verdict, since the start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Queries {
    pub answer: u64,
    pub punt: u64,
    pub steer: u64,
    pub pass: u64,
    /// Of those that were sent to a served address by anyone but an agent.
    pub kernel_share: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hook {
    pub interface: String,
    pub hook: String,
    pub pod: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PassedPod {
    pub pod: String,
    pub reason: String,
    pub meaning: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Backend {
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
    /// The search list that was assumed. Empty for an absolute name.
    pub search: Vec<String>,
    /// The names that a resolver would try, up to the one that settles it.
    pub steps: Vec<Step>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    pub r#type: String,
    /// `kernel`, `agent`, `cluster DNS`, `upstream` or `stub zone`.
    pub by: String,
    pub why: String,
    /// The API objects, the Corefile rule or the flag.
    pub behind: Vec<String>,
    /// Absent if no server replied.
    pub answer: Option<Reply>,
    /// The backend that was asked, if any, and what it said.
    pub backend: Option<String>,
    pub cluster_dns: Option<Reply>,
    pub agrees: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    pub rcode: String,
    /// The answer section, as zone text.
    pub records: Vec<String>,
}

impl Reply {
    /// With `ttl`, that stands in for every record's own.
    pub fn new(reply: &Sections, ttl: Option<u32>) -> Self {
        let records = reply.answers.iter().map(|it| text::record(it, ttl.unwrap_or(it.ttl)));
        Self { rcode: text::rcode(reply.rcode()).to_owned(), records: records.collect() }
    }

    /// The response code, or NODATA.
    pub fn gist(&self) -> &str {
        if self.rcode == "NOERROR" && self.records.is_empty() { "NODATA" } else { &self.rcode }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged)]
#[expect(clippy::large_enum_variant, reason = "nearly every item is the large one")]
pub enum Traced {
    Query(Query),
    /// Queries came faster than they could be traced. They were served all the same.
    Missed {
        missed: u64,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Query {
    pub time: Timestamp,
    pub pod: Option<String>,
    pub source: IpAddr,
    pub name: String,
    pub r#type: String,
    /// As in `reflex_queries_total`, or `socket` for `--listen`.
    pub hook: String,
    pub verdict: String,
    /// For the agent's own replies, their source as in `reflex_resolver_replies_total`.
    pub reason: String,
    /// Absent if the reply is not Reflex's to give.
    pub rcode: Option<String>,
    pub seconds: f64,
}

impl Query {
    pub fn sender(&self) -> String {
        self.pod.clone().unwrap_or_else(|| self.source.to_string())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Stored {
    pub name: String,
    pub r#type: String,
    /// `record`, `hot` or `proof`.
    pub kind: String,
    #[serde(flatten)]
    pub reply: Reply,
}
