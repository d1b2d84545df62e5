//! What a scenario is made of: a cluster, its clients' load, and faults.

use std::{fmt, net::IpAddr, ops::Range, time::Duration};

use reflex_lab::{millis, stub::Libc};

/// The number of pods that can send load. The next index is the other host.
pub const CLIENT_PODS: usize = 3;
/// The index of the pod that a `Policy` may deny.
pub const DENIED_POD: usize = CLIENT_PODS + 1;
/// The index of the node's own namespace, which host-network pods share.
pub const NODE: usize = CLIENT_PODS + 2;

#[derive(Clone, Default)]
pub struct Scenario {
    /// The arguments that run it again.
    pub name: String,
    /// If set, whole replies are compared too, under a Corefile that this seed draws.
    pub seed: Option<u64>,
    pub shape: Shape,
    pub loads: Vec<Load>,
    pub faults: Vec<(Fault, Range<Duration>)>,
    /// If set, no lookup that can succeed may fail with Reflex, whatever happens without it.
    pub allows_no_failure: bool,
    /// If set, no lookup with Reflex may last until a client would send a packet again.
    pub allows_no_stall: bool,
    /// If set, the loads last only this many seconds without Reflex, where nothing changes later.
    pub baseline_seconds: Option<u32>,
    /// With Reflex, the upstream may get at most this many queries for slow names.
    pub max_slow_queries: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct Shape {
    pub backends: usize,
    /// If set, each backend serves this many queries a second, in order.
    pub capacity: Option<u32>,
    pub has_cache: bool,
    pub services: usize,
    /// The size of the headless Service `big`.
    pub endpoints: usize,
    pub agent: AgentMode,
    pub wirings: [Wiring; CLIENT_PODS],
    pub policy: Policy,
    /// With it, `corp.test` is a fourth search domain.
    pub has_search_shortcut: bool,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            backends: 2,
            capacity: None,
            has_cache: false,
            services: 10,
            endpoints: 100,
            agent: AgentMode::Default,
            wirings: [Wiring::Routed, Wiring::Routed, Wiring::Bridged],
            policy: Policy::None,
            has_search_shortcut: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wiring {
    Routed,
    Bridged,
    Macvlan,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    None,
    /// A firewall rule on the node, with no object, drops one pod's queries.
    DeniesOnePod,
    /// The same, but only those over TCP.
    DeniesTcpOfOnePod,
    /// A cluster-wide policy of Calico's allows everything.
    AllowsByForeignKind,
    /// The backends answer pods, but not the node.
    DeniesNode,
    /// The node has Cilium's WireGuard device.
    EncryptsPods,
}

impl Policy {
    pub fn denies(self, load: &Load) -> bool {
        match self {
            Self::DeniesOnePod => load.from == DENIED_POD,
            Self::DeniesTcpOfOnePod => load.from == DENIED_POD && load.transport == Transport::Tcp,
            Self::DeniesNode => load.from == NODE,
            Self::None | Self::AllowsByForeignKind | Self::EncryptsPods => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AgentMode {
    Default,
    OwnUpstream,
    Steering,
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub from: usize,
    pub client: ClientKind,
    pub transport: Transport,
    /// Only plain clients set one.
    pub bit: Option<DnssecBit>,
    pub names: Names,
    /// Lookups a second.
    pub rate: u32,
    pub count: usize,
    pub starts_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    /// And then TCP, if the reply is truncated.
    Udp,
    /// A new connection for each attempt. For glibc this is `use-vc`, which musl lacks.
    Tcp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DnssecBit {
    Do,
    Cd,
}

#[derive(Clone, Copy, Debug)]
pub enum ClientKind {
    /// `getaddrinfo`, with its search list.
    Libc(Libc),
    /// One query from a new socket, which waits for 5 s.
    Once,
    /// Like `Once`, but it asks three times and waits 2 s for each.
    Retrying,
    /// Every query from one socket, once.
    OneSocket,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Names {
    /// Outside names that nobody has asked for.
    New,
    /// A few outside names, with a short TTL.
    Popular,
    /// New names of one domain, which take this many milliseconds.
    Slow(u64),
    /// New outside names with 40 addresses, which do not fit 512 bytes.
    WideOutside,
    /// New names of one domain that never answers.
    SilentZone,
    /// Domains directly under `com`.
    HealthyCom,
    DeadCom,
    Services,
    /// A headless Service with 40 addresses.
    WideService,
    AbsentServices,
    /// Names below `big`.
    Endpoints,
    AbsentEndpoints,
    /// Names that a search finds at each of its steps, some of them with an IPv6 address too.
    Searched,
    /// The Service that `Fault::NewService` creates.
    NewService,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The backend of this index.
    Backend(usize, BackendFault),
    UpstreamSilent,
    /// It drops the first query for this percentage of names.
    UpstreamLossy(u8),
    ApiUnreachable,
    ApiPaused,
    /// The agent's API server loses etcd. CoreDNS and the tenants use another.
    ApiWithoutEtcd,
    /// The slices of `big` are edited 20 times a second.
    Rollout,
    /// A Service has 3,000 named ports over 100 pods.
    ManyPorts,
    /// An unrelated namespace has 16 NetworkPolicies of 500 kB.
    LargePolicies,
    NewService,
    /// The agent runs for this many milliseconds in every 100.
    AgentThrottled(u64),
    AgentFrozen,
    AgentKilled,
    AgentTerminated,
    NoDescriptors,
    /// 800 requests to the metrics port never end.
    UnfinishedRequests,
    NoFreePort,
    /// The node's own queries are dropped.
    NodeFirewall,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BackendFault {
    Silent,
    Closed,
    Refusing,
    /// Its queue fills, and is served afterwards.
    Paused,
    /// Each reply takes this many milliseconds more.
    Slow(u64),
    NoUpstream,
}

impl Fault {
    /// Whether it does nothing where there is no agent.
    fn needs_agent(self) -> bool {
        use Fault::*;
        matches!(self, AgentThrottled(_) | AgentFrozen | NoDescriptors | UnfinishedRequests)
            || self == ApiWithoutEtcd
    }
}

impl Load {
    pub fn new(from: usize, client: ClientKind, names: Names, rate: u32, seconds: u32) -> Self {
        let count = (rate * seconds) as usize;
        let (transport, starts_after) = (Transport::Udp, Duration::ZERO);
        Self { from, client, transport, bit: None, names, rate, count, starts_after }
    }

    /// All at once.
    pub fn burst(from: usize, client: ClientKind, names: Names, count: usize) -> Self {
        Self { count, ..Self::new(from, client, names, 100_000, 0) }
    }

    pub fn after(self, milliseconds: u64) -> Self {
        Self { starts_after: millis(milliseconds), ..self }
    }

    pub fn over_tcp(self) -> Self {
        Self { transport: Transport::Tcp, ..self }
    }

    pub fn length(&self) -> Duration {
        self.gap() * self.count as u32
    }

    pub fn gap(&self) -> Duration {
        Duration::from_secs(1) / self.rate
    }
}

impl fmt::Display for Load {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { from, client, names, rate, .. } = self;
        let from = match *from {
            CLIENT_PODS => "host".to_owned(),
            DENIED_POD => "denied pod".to_owned(),
            NODE => "node".to_owned(),
            pod => format!("pod {pod}"),
        };
        let tcp = if self.transport == Transport::Tcp { ", TCP" } else { "" };
        let bit = self.bit.map_or(String::new(), |bit| format!(", {bit:?}").to_uppercase());
        formatter.pad(&format!("{from}, {client:?}{tcp}{bit}, {names:?}, {rate}/s"))
    }
}

impl Scenario {
    pub fn has(&self, is_wanted: impl Fn(Fault) -> bool) -> bool {
        self.faults.iter().any(|&(fault, _)| is_wanted(fault))
    }

    /// What is run without Reflex.
    pub fn baseline(&self) -> Self {
        let mut baseline = self.clone();
        baseline.faults.retain(|(fault, _)| !fault.needs_agent());
        if let Some(seconds) = self.baseline_seconds {
            for load in &mut baseline.loads {
                load.count = load.count.min((load.rate * seconds) as usize);
            }
        }
        baseline
    }

    /// For how long a new Service may still be denied.
    pub fn allowed_lag(&self) -> Duration {
        use Fault::{
            AgentFrozen, AgentThrottled, ApiPaused, ApiUnreachable, ApiWithoutEtcd, NoDescriptors,
        };
        let is_cut_off = self.has(|fault| {
            matches!(fault, ApiUnreachable | ApiPaused | ApiWithoutEtcd | NoDescriptors)
                || matches!(fault, AgentFrozen | AgentThrottled(_))
        });
        let of_cache = if self.shape.has_cache { 5 } else { 0 };
        Duration::from_secs(of_cache + if is_cut_off { 25 } else { 2 })
    }
}

/// In order. They are too many for a reply of 512 bytes.
pub fn wide_addresses() -> Vec<IpAddr> {
    (1..=40).map(|host| [10, 202, 0, host].into()).collect()
}
