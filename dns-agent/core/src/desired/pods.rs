//! Whether a pod is served, and why.

use crate::{permits::Basis, policy::PolicyObstacle};

/// At least one of the two is set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PodStanding {
    /// Set if its queries are left to the ordinary path.
    pub reason: Option<BypassReason>,
    /// Set if it is hooked. It is that of its first address.
    pub basis: Option<Basis>,
}

impl PodStanding {
    pub fn label(self) -> &'static str {
        self.basis.map(Basis::label).or(self.reason.map(BypassReason::label)).unwrap_or_default()
    }

    pub fn meaning(self) -> String {
        let reason = self.reason.map(|reason| reason.meaning().to_owned());
        match (reason, self.basis) {
            (Some(reason), Some(basis @ Basis::Fallback(_))) => {
                format!("{reason}, and {}", basis.meaning())
            }
            (reason, basis) => basis.map(Basis::meaning).or(reason).unwrap_or_default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BypassReason {
    OptedOut,
    Policy(PolicyObstacle),
    NoAddress,
    ModeOff,
    NotHooked,
    CheckFailed,
    AwaitsCheck,
}

impl BypassReason {
    /// The reasons that `reflex_passed_pods` counts.
    pub const COUNTED: [Self; 8] = [
        Self::OptedOut,
        Self::Policy(PolicyObstacle::Unread),
        Self::Policy(PolicyObstacle::ForeignKind),
        Self::Policy(PolicyObstacle::Egress),
        Self::Policy(PolicyObstacle::Ingress),
        Self::CheckFailed,
        Self::AwaitsCheck,
        Self::Policy(PolicyObstacle::ReadsNames),
    ];

    pub fn label(self) -> &'static str {
        self.label_and_meaning().0
    }

    pub fn meaning(self) -> &'static str {
        self.label_and_meaning().1
    }

    fn label_and_meaning(self) -> (&'static str, &'static str) {
        match self {
            Self::OptedOut => ("opted_out", "it is annotated reflex.dns/intercept: \"false\""),
            Self::Policy(PolicyObstacle::Unread) => {
                ("policy_unread", "the mode, the policies or the Corefile have not been read")
            }
            Self::Policy(PolicyObstacle::ForeignKind) => (
                "foreign_policy",
                "it has no permit, and a policy that Reflex does not evaluate could select it",
            ),
            Self::Policy(PolicyObstacle::Egress) => {
                ("egress_policy", "no NetworkPolicy plainly lets it reach cluster DNS")
            }
            Self::Policy(PolicyObstacle::Ingress) => {
                ("ingress_policy", "no NetworkPolicy plainly lets cluster DNS hear from it")
            }
            Self::Policy(PolicyObstacle::ReadsNames) => {
                ("name_policy", "a policy that reads DNS names could select it")
            }
            Self::NoAddress => (
                "no_address",
                "it is not running, or is on the host's network and counts as the node",
            ),
            Self::ModeOff => ("mode_off", "the mode is off"),
            Self::NotHooked => ("not_hooked", "no interface that can be hooked leads to it"),
            Self::CheckFailed => ("check_failed", "cluster DNS does not answer its checks"),
            Self::AwaitsCheck => ("awaits_check", "it has not been checked since policy changed"),
        }
    }
}
