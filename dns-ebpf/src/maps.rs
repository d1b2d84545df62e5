//! The maps. Their names are an interface: operators read them with `bpftool`.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, ProgramArray, RingBuf},
    macros::btf_map,
};
use dns_common::{
    limits::{
        ALLOWED_PREFIXES, LINKS, POD_EXCHANGES, PRIVATE_ZONES, RECORDS as MAX_RECORDS, RING_BYTES,
        SERVED_ADDRESSES, SOURCE_BUDGETS, STEERED_BACKENDS, STEERED_QUERIES,
        STREAMS as MAX_STREAMS, TRACE_RING_BYTES,
    },
    maps::{
        Address, Backends, Exchange, ExchangeKey, Flow, Link, Permit, PodKey, Silence, State,
        SteeredQuery, StreamKey, ZONE_KEY_LEN,
    },
    record::{LargeRecord, MediumRecord, SmallRecord},
    shortcut::Search,
    verdict::COUNTERS,
};

use crate::scratch::Scratch;

const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;
/// Pods are hashed onto this many limiters. One that shares a flood's takes the ordinary path too.
pub const LIMITERS: usize = 1024;

#[btf_map(name = "reflex_state")]
pub static STATE: Array<State, 1> = Array::new();

/// The destination addresses whose queries Reflex handles.
#[btf_map(name = "reflex_served")]
pub static SERVED: HashMap<Address, u8, SERVED_ADDRESSES> = HashMap::new();

/// The source addresses that are served on each pod's interface.
#[btf_map(name = "reflex_pods")]
pub static PODS: HashMap<PodKey, u8, { 2 * LINKS }, ON_DEMAND> = HashMap::new();

/// What the checks have shown about those addresses.
#[btf_map(name = "reflex_permits")]
pub static PERMITS: HashMap<PodKey, Permit, { 2 * LINKS }, ON_DEMAND> = HashMap::new();

/// The queries that the agent has out under pods' addresses.
#[btf_map(name = "reflex_exchanges")]
pub static EXCHANGES: HashMap<ExchangeKey, Exchange, POD_EXCHANGES, ON_DEMAND> = HashMap::new();

/// The TCP connections that end in the agent.
#[btf_map(name = "reflex_streams")]
pub static STREAMS: HashMap<StreamKey, u8, MAX_STREAMS> = HashMap::new();

/// The cookies of the sockets by which the agent replies from inside pods, and to the node.
#[btf_map(name = "reflex_senders")]
pub static SENDERS: HashMap<u64, u8, LINKS, ON_DEMAND> = HashMap::new();

/// The two programs that run inside pods. Each pod's own small program calls them through this map,
/// which the kernel empties when the agent dies.
#[btf_map(name = "reflex_calls")]
pub static CALLS: ProgramArray<2> = ProgramArray::new();

/// How often an entry of `reflex_served`, `reflex_pods` or `reflex_permits` has been changed or
/// removed. A change invalidates each CPU's cached admission.
#[btf_map(name = "reflex_revoked")]
pub static REVOKED: Array<u64, 1> = Array::new();

/// The NIC hook's rate limiters, indexed by a hash of the source prefix. Each holds the time at
/// which the next query would be due at the limited rate.
#[btf_map(name = "reflex_budgets")]
pub static BUDGETS: Array<u64, SOURCE_BUDGETS> = Array::new();

/// The source prefixes that the NIC hook serves. The value zero denies a prefix.
#[btf_map(name = "reflex_allowed")]
pub static ALLOWED: LpmTrie<[u8; 16], u8, ALLOWED_PREFIXES> = LpmTrie::new();

#[btf_map(name = "reflex_links")]
pub static LINKS_BY_INDEX: HashMap<u32, Link, LINKS, ON_DEMAND> = HashMap::new();

/// The pods that have the search shortcut.
#[btf_map(name = "reflex_search")]
pub static SEARCH: HashMap<u32, Search, LINKS, ON_DEMAND> = HashMap::new();

#[btf_map(name = "reflex_records")]
pub static RECORDS: HashMap<u64, SmallRecord, MAX_RECORDS, ON_DEMAND> = HashMap::new();

#[btf_map(name = "reflex_medium")]
pub static MEDIUM: HashMap<u64, MediumRecord, MAX_RECORDS, ON_DEMAND> = HashMap::new();

#[btf_map(name = "reflex_large")]
pub static LARGE: HashMap<u64, LargeRecord, MAX_RECORDS, ON_DEMAND> = HashMap::new();

/// The hashes of the names that exist, for which the datapath must not answer NXDOMAIN.
#[btf_map(name = "reflex_present")]
pub static PRESENT: HashMap<u64, u8, MAX_RECORDS, ON_DEMAND> = HashMap::new();

/// The zones whose names only the agent may answer, and those whose misses are steered.
#[btf_map(name = "reflex_private")]
pub static PRIVATE: LpmTrie<[u8; ZONE_KEY_LEN], u8, PRIVATE_ZONES> = LpmTrie::new();

#[btf_map(name = "reflex_punts")]
pub static PUNTS: RingBuf<u8, RING_BYTES> = RingBuf::new();

#[btf_map(name = "reflex_traces")]
pub static TRACES: RingBuf<u8, TRACE_RING_BYTES> = RingBuf::new();

#[btf_map(name = "reflex_backends")]
pub static BACKENDS: Array<Backends, 4> = Array::new();

#[btf_map(name = "reflex_silence")]
pub static SILENCE: HashMap<Address, Silence, { 4 * STEERED_BACKENDS }> = HashMap::new();

/// How many attempts of a steered query have gone unanswered.
#[btf_map(name = "reflex_attempts")]
pub static ATTEMPTS: LruHashMap<u64, u32, STEERED_QUERIES> = LruHashMap::new();

/// Indexed by a hash of the pod's address: when all its unanswered steered queries are forgiven.
#[btf_map(name = "reflex_pending")]
pub static UNANSWERED: Array<u64, LIMITERS> = Array::new();

/// It evicts nothing, because a reply without its flow is lost. The agent removes old flows.
#[btf_map(name = "reflex_flows")]
pub static FLOWS: HashMap<Flow, SteeredQuery, STEERED_QUERIES, ON_DEMAND> = HashMap::new();

#[btf_map(name = "reflex_counters")]
static COUNTS: PerCpuArray<u64, COUNTERS> = PerCpuArray::new();

#[btf_map(name = "reflex_scratch")]
pub static SCRATCH: PerCpuArray<Scratch, 1> = PerCpuArray::new();

/// A copy of an interface's settings.
#[inline(always)]
pub fn get_link(link: u32) -> Option<Link> {
    // SAFETY: the value stays mapped while the program runs, and any bytes are a `Link`.
    LINKS_BY_INDEX.get_ptr(link).map(|link| unsafe { *link })
}

#[inline(always)]
pub fn increment_counter(index: u32) {
    if let Some(count) = COUNTS.get_ptr_mut(index) {
        // SAFETY: the map is per-CPU, so no other CPU accesses this value.
        unsafe { *count += 1 };
    }
}
