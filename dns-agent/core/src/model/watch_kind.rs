//! The sets of objects that the agent lists and watches.
//!
//! The snapshot stores these under their serialised names, so those must never change.

use serde::{Deserialize, Serialize};
use strum::{EnumIter, IntoEnumIterator};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, EnumIter,
)]
#[serde(rename_all = "snake_case")]
pub enum WatchKind {
    Namespaces,
    Services,
    /// The EndpointSlices that the zone is built from.
    Slices,
    /// The EndpointSlices of the DNS Service and of the API server's Service.
    ServerSlices,
    /// The pods of this node.
    Pods,
    /// The pods that the DNS Service selects.
    DnsPods,
    Policies,
    /// APIServices, which show what other kinds of policy the cluster has.
    ApiGroups,
    Corefile,
    /// The first other ConfigMap that a Corefile may import from. As a rule it is `coredns-custom`.
    #[serde(rename = "custom_rules")]
    CorefileImports,
    SecondImports,
    ThirdImports,
    KubeDns,
    /// This node, for the labels with its mode and its zone.
    Node,
    /// The ConfigMap that sets every agent's mode.
    #[serde(rename = "switch")]
    ModeOverride,
    #[serde(untagged)]
    #[strum(disabled)]
    Foreign(ForeignPolicy),
}

macro_rules! foreign_policies {
    ($($name:ident = $version:literal $group:literal $resource:literal,)*) => {
        /// A kind of policy that may deny DNS, and that Reflex does not evaluate, or a kind that
        /// such policies refer to.
        #[derive(
            Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, EnumIter,
        )]
        #[serde(rename_all = "snake_case")]
        pub enum ForeignPolicy {
            $($name,)*
        }

        impl ForeignPolicy {
            pub fn version_group_resource(self) -> [&'static str; 3] {
                match self {
                    $(Self::$name => [$version, $group, $resource],)*
                }
            }
        }
    };
}

foreign_policies! {
    Cilium = "v2" "cilium.io" "ciliumnetworkpolicies",
    CiliumClusterwide = "v2" "cilium.io" "ciliumclusterwidenetworkpolicies",
    Calico = "v1" "crd.projectcalico.org" "networkpolicies",
    CalicoGlobal = "v1" "crd.projectcalico.org" "globalnetworkpolicies",
    Antrea = "v1beta1" "crd.antrea.io" "networkpolicies",
    AntreaCluster = "v1beta1" "crd.antrea.io" "clusternetworkpolicies",
    Admin = "v1alpha1" "policy.networking.k8s.io" "adminnetworkpolicies",
    BaselineAdmin = "v1alpha1" "policy.networking.k8s.io" "baselineadminnetworkpolicies",
    Cluster = "v1alpha2" "policy.networking.k8s.io" "clusternetworkpolicies",
    AwsApplication = "v1alpha1" "networking.k8s.aws" "applicationnetworkpolicies",
    AwsCluster = "v1alpha1" "networking.k8s.aws" "clusternetworkpolicies",
    GkeFqdn = "v1alpha1" "networking.gke.io" "fqdnnetworkpolicies",
    OvnEgressFirewall = "v1" "k8s.ovn.org" "egressfirewalls",
    AwsSecurityGroup = "v1beta1" "vpcresources.k8s.aws" "securitygrouppolicies",
    CalicoV3 = "v3" "projectcalico.org" "networkpolicies",
    CalicoV3Global = "v3" "projectcalico.org" "globalnetworkpolicies",
    CalicoSet = "v1" "crd.projectcalico.org" "networksets",
    CalicoGlobalSet = "v1" "crd.projectcalico.org" "globalnetworksets",
    CalicoV3Set = "v3" "projectcalico.org" "networksets",
    CalicoV3GlobalSet = "v3" "projectcalico.org" "globalnetworksets",
}

impl ForeignPolicy {
    /// These are no policies. They matter only if they list domains.
    pub const NETWORK_SETS: [Self; 4] =
        [Self::CalicoSet, Self::CalicoGlobalSet, Self::CalicoV3Set, Self::CalicoV3GlobalSet];

    pub fn is_network_set(self) -> bool {
        Self::NETWORK_SETS.contains(&self)
    }

    /// Whether a cluster may use it in the place of NetworkPolicy, and so have thousands.
    pub fn is_numerous(self) -> bool {
        matches!(self, Self::Cilium | Self::Calico | Self::CalicoV3 | Self::Antrea)
    }

    /// Whether it is missing from the RBAC rules and the snapshots of some releases. An agent that is
    /// upgraded under those goes on without it, as it did before.
    pub fn is_later_addition(self) -> bool {
        matches!(self, Self::AwsSecurityGroup | Self::CalicoV3 | Self::CalicoV3Global)
            || self.is_network_set()
    }

    /// The name of the APIService that exists if this kind does.
    pub fn api_service(self) -> String {
        let [version, group, _] = self.version_group_resource();
        format!("{version}.{group}")
    }
}

impl WatchKind {
    /// Each is one ConfigMap that CoreDNS's pods mount beside the Corefile's.
    pub const IMPORTS: [Self; 3] = [Self::CorefileImports, Self::SecondImports, Self::ThirdImports];

    /// The kinds that can override `--mode`.
    pub const MODE_SOURCES: [Self; 2] = [Self::Node, Self::ModeOverride];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::iter().chain(ForeignPolicy::iter().map(Self::Foreign))
    }

    pub fn foreign_policies() -> impl Iterator<Item = Self> {
        ForeignPolicy::iter().filter(|kind| !kind.is_network_set()).map(Self::Foreign)
    }

    /// As `ForeignPolicy::is_later_addition`.
    pub fn is_later_addition(self) -> bool {
        self == Self::Node || matches!(self, Self::Foreign(policy) if policy.is_later_addition())
    }

    /// What it lists, in words for a message about RBAC.
    pub fn resource(self) -> String {
        let resource = match self {
            Self::Namespaces => "namespaces",
            Self::Services => "services",
            Self::Slices | Self::ServerSlices => "endpointslices",
            Self::Pods | Self::DnsPods => "pods",
            Self::Policies => "networkpolicies",
            Self::ApiGroups => "apiservices",
            Self::Corefile => "the ConfigMap with the Corefile",
            Self::CorefileImports | Self::SecondImports | Self::ThirdImports => {
                "a ConfigMap that the Corefile may import from"
            }
            Self::Node => "nodes",
            Self::KubeDns => "the ConfigMap kube-dns",
            Self::ModeOverride => "the ConfigMap with its mode",
            Self::Foreign(policy) => {
                let [_, group, resource] = policy.version_group_resource();
                return format!("{resource}.{group}");
            }
        };
        resource.to_owned()
    }

    /// Whether the zone's records are built from it.
    pub fn is_zone_input(self) -> bool {
        matches!(self, Self::Namespaces | Self::Services | Self::Slices)
    }

    /// Without an optional kind the agent serves less, but it can still become ready.
    pub fn is_optional(self) -> bool {
        !self.is_zone_input() && !matches!(self, Self::ServerSlices | Self::Pods)
    }

    /// Whether its list grows with the cluster.
    pub fn is_large(self) -> bool {
        self.is_zone_input() || self == Self::Policies
    }
}
