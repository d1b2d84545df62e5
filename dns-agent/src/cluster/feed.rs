//! The lists and watches of the API server, and what each is aimed at.

use std::{collections::BTreeSet, net::SocketAddr};

use serde::{Deserialize, Serialize};

use super::{
    api::Settings, dns_service::api_service, objects::Key, raw::SERVICE_LABEL, zone::Endpoints,
};

const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Feed {
    Namespaces,
    Services,
    /// The slices that the zone is built from.
    Slices,
    /// The slices of the DNS Service and of the API server's own.
    ServerSlices,
    /// The pods of this node.
    Pods,
    /// The pods that the DNS Service selects.
    DnsPods,
    Policies,
    /// APIServices, which show what kinds of policy there may be.
    ApiGroups,
    Corefile,
    /// The ConfigMap `coredns-custom`.
    CustomRules,
    KubeDns,
    /// The ConfigMap that sets every agent's mode.
    Switch,
    #[serde(untagged)]
    Foreign(Foreign),
}

macro_rules! foreign_kinds {
    ($($name:ident = $version:literal $group:literal $resource:literal,)*) => {
        /// A kind of policy that may deny DNS, and that Reflex does not evaluate.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Foreign {
            $($name,)*
        }

        impl Foreign {
            pub const ALL: [Self; [$($version),*].len()] = [$(Self::$name,)*];

            /// Its version, group and resource.
            pub fn coordinates(self) -> [&'static str; 3] {
                match self {
                    $(Self::$name => [$version, $group, $resource],)*
                }
            }
        }
    };
}

foreign_kinds! {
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
}

impl Foreign {
    pub fn api_service(self) -> String {
        let [version, group, _] = self.coordinates();
        format!("{version}.{group}")
    }
}

/// What some feeds have shown, and others need for their aim.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Learnt {
    pub api_endpoints: Vec<SocketAddr>,
    /// Once Services are listed: the ConfigMap with the Corefile, which need not exist.
    pub corefile: Option<Key>,
    /// The DNS Service's namespace and selector.
    pub dns_pods: Option<(String, String)>,
    pub api_groups: Option<BTreeSet<String>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Target {
    pub path: String,
    pub labels: Option<String>,
    pub fields: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Aim {
    /// It depends on a feed that has not been listed.
    Unknown,
    /// There can be no such objects.
    Nothing,
    At(Target),
}

impl Feed {
    pub fn all() -> impl Iterator<Item = Self> {
        use Feed::*;
        let built_in = [
            Namespaces,
            Services,
            Slices,
            ServerSlices,
            Pods,
            DnsPods,
            Policies,
            ApiGroups,
            Corefile,
            CustomRules,
            KubeDns,
            Switch,
        ];
        built_in.into_iter().chain(self::Foreign::ALL.map(Foreign))
    }

    /// What it lists, as RBAC names it.
    pub fn resource(self) -> String {
        let resource = match self {
            Self::Namespaces => "namespaces",
            Self::Services => "services",
            Self::Slices | Self::ServerSlices => "endpointslices",
            Self::Pods | Self::DnsPods => "pods",
            Self::Policies => "networkpolicies",
            Self::ApiGroups => "apiservices",
            Self::Corefile => "the ConfigMap with the Corefile",
            Self::CustomRules => "the ConfigMap coredns-custom",
            Self::KubeDns => "the ConfigMap kube-dns",
            Self::Switch => "the ConfigMap with its mode",
            Self::Foreign(kind) => {
                return format!("{}.{}", kind.coordinates()[2], kind.coordinates()[1]);
            }
        };
        resource.to_owned()
    }

    pub fn shapes_the_zone(self) -> bool {
        matches!(self, Self::Namespaces | Self::Services | Self::Slices)
    }

    /// Without one of these the agent does less, but it can be ready.
    pub fn is_optional(self) -> bool {
        !self.shapes_the_zone() && !matches!(self, Self::ServerSlices | Self::Pods)
    }

    /// Whether its list grows with the cluster.
    pub fn is_large(self) -> bool {
        self.shapes_the_zone() || self == Self::Policies
    }

    pub fn needs_only_metadata(self) -> bool {
        matches!(self, Self::Namespaces | Self::ApiGroups | Self::Foreign(_))
    }

    /// The one ConfigMap of a feed that is about cluster DNS.
    pub fn config_map(self, corefile: &Key) -> Key {
        match self {
            Self::CustomRules => Key::new(&corefile.namespace, "coredns-custom"),
            Self::KubeDns => Key::new(&corefile.namespace, "kube-dns"),
            _ => corefile.clone(),
        }
    }

    pub fn aim(self, settings: &Settings, learnt: &Learnt) -> Aim {
        let at =
            |path: &str, labels, fields| Aim::At(Target { path: path.to_owned(), labels, fields });
        let slices = |labels| at("/apis/discovery.k8s.io/v1/endpointslices", labels, None);
        let named = |key: &Key| {
            at(
                &format!("/api/v1/namespaces/{}/configmaps", key.namespace),
                None,
                Some(format!("metadata.name={}", key.name)),
            )
        };
        match self {
            Self::Namespaces => at("/api/v1/namespaces", None, None),
            Self::Services => at("/api/v1/services", None, None),
            Self::Slices if settings.endpoints == Endpoints::None => Aim::Nothing,
            Self::Slices => slices(
                (settings.endpoints == Endpoints::Headless).then(|| HEADLESS_LABEL.to_owned()),
            ),
            Self::ServerSlices => {
                let names = settings
                    .dns_services
                    .iter()
                    .cloned()
                    .chain([api_service()])
                    .map(|key| key.name);
                slices(Some(format!("{SERVICE_LABEL} in ({})", Vec::from_iter(names).join(","))))
            }
            Self::Pods => {
                at("/api/v1/pods", None, Some(format!("spec.nodeName={}", settings.node)))
            }
            Self::DnsPods => match &learnt.dns_pods {
                Some((namespace, selector)) => at(
                    &format!("/api/v1/namespaces/{namespace}/pods"),
                    Some(selector.clone()),
                    None,
                ),
                None if learnt.corefile.is_some() => Aim::Nothing,
                None => Aim::Unknown,
            },
            Self::Policies => at("/apis/networking.k8s.io/v1/networkpolicies", None, None),
            Self::ApiGroups => at("/apis/apiregistration.k8s.io/v1/apiservices", None, None),
            Self::Corefile | Self::CustomRules | Self::KubeDns => {
                learnt.corefile.as_ref().map_or(Aim::Unknown, |key| named(&self.config_map(key)))
            }
            Self::Switch => named(&settings.switch),
            Self::Foreign(kind) => match (&learnt.api_groups, kind.coordinates()) {
                (None, _) => Aim::Unknown,
                (Some(groups), _) if !groups.contains(&kind.api_service()) => Aim::Nothing,
                (_, [version, group, resource]) => {
                    at(&format!("/apis/{group}/{version}/{resource}"), None, None)
                }
            },
        }
    }
}
