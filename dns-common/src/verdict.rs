//! What the datapath did with a query, at which hook and why. Counters, traces and tests all use
//! it.

/// The hooks for pods and for other hosts. A new variant would break code that matches on this, so
/// `AnyHook` has the further ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hook {
    /// tc ingress of a pod's veth, or tc egress inside the pod.
    Pod,
    /// Native or generic XDP on a NIC.
    NicXdp,
    /// tc ingress of a NIC.
    NicTc,
}

impl Hook {
    pub const ALL: [Self; 3] = [Self::Pod, Self::NicXdp, Self::NicTc];

    pub const fn label(self) -> &'static str {
        match self {
            Self::Pod => "tc",
            Self::NicXdp => "xdp",
            Self::NicTc => "nic_tc",
        }
    }
}

/// A `Hook`, under the same number, or the node's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AnyHook {
    Pod,
    NicXdp,
    NicTc,
    /// tc egress of an interface that leads to a backend, for the node's own queries.
    Node,
}

impl AnyHook {
    pub const ALL: &[Self] = &[Self::Pod, Self::NicXdp, Self::NicTc, Self::Node];

    pub const fn label(self) -> &'static str {
        match self {
            Self::Node => "node",
            other => Hook::ALL[other as usize].label(),
        }
    }

    #[inline(always)]
    pub const fn counter_index(self, outcome: Outcome) -> u32 {
        self as u32 * Outcome::ALL.len() as u32 + outcome as u32
    }
}

impl From<Hook> for AnyHook {
    fn from(hook: Hook) -> Self {
        Self::ALL[hook as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    Answer,
    Punt,
    Steer,
    Pass,
}

impl Verdict {
    pub const fn label(self) -> &'static str {
        match self {
            Self::Answer => "answer",
            Self::Punt => "punt",
            Self::Steer => "steer",
            Self::Pass => "pass",
        }
    }
}

macro_rules! outcomes {
    ($($(#[$doc:meta])* $name:ident = $verdict:ident $reason:literal,)*) => {
        /// A verdict with its reason.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Outcome {
            $($(#[$doc])* $name,)*
        }

        impl Outcome {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            #[inline(always)]
            pub const fn verdict(self) -> Verdict {
                match self {
                    $(Self::$name => Verdict::$verdict,)*
                }
            }

            pub const fn reason(self) -> &'static str {
                match self {
                    $(Self::$name => $reason,)*
                }
            }
        }
    };
}

outcomes! {
    /// A record of the cluster zone.
    AnswerRecord = Answer "record",
    /// A backend's reply that is cached in the kernel because it is often asked for.
    AnswerHot = Answer "hot",
    /// NXDOMAIN, because the Service or namespace is absent.
    AnswerProof = Answer "proof",
    PuntMiss = Punt "miss",
    /// The stored reply exceeds the client's size, the MTU or the packet's buffer.
    PuntTooBig = Punt "too_big",
    /// `--misses steer`.
    SteerMiss = Steer "miss",
    SteerPuntBudget = Steer "punt_budget",
    SteerRingFull = Steer "ring_full",
    SteerLeaseLapsed = Steer "lease_lapsed",
    /// A miss that should have been steered and could not be.
    PassMiss = Pass "miss",
    PassPuntBudget = Pass "punt_budget",
    PassRingFull = Pass "ring_full",
    PassLeaseLapsed = Pass "lease_lapsed",
    /// The agent has died, and its links have yet to close.
    PassAgentGone = Pass "agent_gone",
    /// `--mode observe`.
    PassObservedHit = Pass "observed_hit",
    PassObservedMiss = Pass "observed_miss",
    /// The source's prefix is over `--nic-rate`.
    PassSourceRate = Pass "source_rate",
    /// Addressed to some other server.
    PassNotServed = Pass "not_served",
    /// Not the pod's own address, or not an allowed source.
    PassSource = Pass "source",
    /// Sent by an agent, or handed back by one that can reach no backend.
    PassFromAgent = Pass "from_agent",
    PassMalformed = Pass "malformed",
    /// Well formed, but not a plain lookup: another opcode or class, an unknown option, TSIG.
    PassUnsupported = Pass "unsupported",
    /// The packet could not be overwritten with the reply.
    PassNoRoom = Pass "no_room",
    /// The pod has been idle, so the agent checks it and then puts the query back.
    PuntAwaitsCheck = Punt "awaits_check",
    /// The pod's last check has failed, or it has yet to be checked.
    PassNoPermit = Pass "no_permit",
}

const OUTCOME_COUNTERS: usize = AnyHook::ALL.len() * Outcome::ALL.len();
/// Entries in `reflex_counters`.
pub const COUNTERS: usize = OUTCOME_COUNTERS + 4;

/// The counters that are not outcomes.
#[derive(Clone, Copy)]
pub enum Tally {
    /// Answers that are NOERROR.
    Affirmed,
    /// Answers that are NXDOMAIN.
    Denied,
    /// Packets that were not traced because `reflex_traces` was full.
    Untraced,
    /// TCP connections to a served address that the kernel has left to the ordinary path.
    PassedSyn,
}

impl Tally {
    #[inline(always)]
    pub const fn index(self) -> u32 {
        OUTCOME_COUNTERS as u32 + self as u32
    }
}

#[inline(always)]
pub const fn counter_index(hook: Hook, outcome: Outcome) -> u32 {
    AnyHook::ALL[hook as usize].counter_index(outcome)
}
