//! How things stand with the cluster, for those who only look.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    cli::Mode,
    cluster::{feed::Feed, objects::Key, policy::Doubt},
    kernel::hooks::Hooked,
};

/// Why a pod's queries take the ordinary path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pass {
    OptedOut,
    Policy(Doubt),
    NoAddress,
    Off,
    NotHooked,
}

impl Pass {
    /// The reasons that lie with the cluster's objects, and have a metric.
    pub const DECIDED: [Self; 5] = [
        Self::OptedOut,
        Self::Policy(Doubt::Unread),
        Self::Policy(Doubt::ForeignKind),
        Self::Policy(Doubt::Egress),
        Self::Policy(Doubt::Ingress),
    ];

    pub fn label(self) -> &'static str {
        self.words().0
    }

    pub fn meaning(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::OptedOut => ("opted_out", "it is annotated reflex.dns/intercept: \"false\""),
            Self::Policy(Doubt::Unread) => {
                ("policy_unread", "the policies or the Corefile have not been read")
            }
            Self::Policy(Doubt::ForeignKind) => {
                ("foreign_policy", "a policy that Reflex does not evaluate could select it")
            }
            Self::Policy(Doubt::Egress) => {
                ("egress_policy", "no NetworkPolicy plainly lets it reach cluster DNS")
            }
            Self::Policy(Doubt::Ingress) => {
                ("ingress_policy", "no NetworkPolicy plainly lets cluster DNS hear from it")
            }
            Self::NoAddress => ("no_address", "it is on the host's network, or is not running"),
            Self::Off => ("mode_off", "the mode is off"),
            Self::NotHooked => ("not_hooked", "no veth that can be hooked leads to it"),
        }
    }
}

#[derive(Clone, Default)]
pub struct Standing {
    pub mode: Mode,
    /// With manifests it does not.
    pub knows_pods: bool,
    /// The node's pods, each with what its own object or the policies have against serving it.
    pub pods: BTreeMap<Key, Option<Pass>>,
    pub forbidden: BTreeSet<Feed>,
}

impl Standing {
    pub fn why_passed(&self, pod: &Key, hooked: &Hooked) -> Option<Pass> {
        let is_hooked = || hooked.interfaces.values().any(|it| it.pod.as_ref() == Some(pod));
        match self.pods.get(pod)? {
            Some(reason) => Some(*reason),
            None if self.mode == Mode::Off => Some(Pass::Off),
            None => (!is_hooked()).then_some(Pass::NotHooked),
        }
    }
}
