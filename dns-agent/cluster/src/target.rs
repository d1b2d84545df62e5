//! The path and the selectors with which each kind is listed and watched.

use reflex_core::{
    desired::{ClusterSettings, Discovered},
    dns_service::api_service,
    model::{Key, WatchKind},
    zone::WatchedEndpoints,
};

use crate::raw::SERVICE_LABEL;

const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";

#[derive(Clone, Debug, PartialEq)]
pub enum WatchTarget {
    /// It depends on a kind that has not been listed yet.
    Unknown,
    /// There can be no such objects, so nothing is asked for.
    Nothing,
    Objects(Selection),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    pub path: String,
    pub labels: Option<String>,
    pub fields: Option<String>,
}

impl Selection {
    pub fn whole_kind(path: &str) -> Self {
        Self { path: path.to_owned(), labels: None, fields: None }
    }

    pub fn is_whole_kind(&self) -> bool {
        self.labels.is_none() && self.fields.is_none()
    }

    /// What to probe, for the zone's kinds and the policies. A selector would make etcd read every
    /// object, so a selection of slices is probed by one slice's name.
    pub fn for_probe(&self, kind: WatchKind) -> Option<Self> {
        match kind {
            WatchKind::Slices if !self.is_whole_kind() => Some(Self {
                path: "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices".to_owned(),
                labels: None,
                fields: Some("metadata.name=kubernetes".to_owned()),
            }),
            _ => kind.is_large().then(|| self.clone()),
        }
    }
}

impl WatchTarget {
    pub fn of(kind: WatchKind, settings: &ClusterSettings, discovered: &Discovered) -> Self {
        let select = |path: &str, labels, fields| {
            Self::Objects(Selection { path: path.to_owned(), labels, fields })
        };
        let all = |path: &str| Self::Objects(Selection::whole_kind(path));
        let slices = |labels| select("/apis/discovery.k8s.io/v1/endpointslices", labels, None);
        let config_map = |Key { namespace, name }: &Key| {
            let path = format!("/api/v1/namespaces/{namespace}/configmaps");
            select(&path, None, Some(format!("metadata.name={name}")))
        };
        match kind {
            WatchKind::Namespaces => all("/api/v1/namespaces"),
            WatchKind::Services => all("/api/v1/services"),
            WatchKind::Slices => match settings.endpoints {
                WatchedEndpoints::None => Self::Nothing,
                WatchedEndpoints::Headless => slices(Some(HEADLESS_LABEL.to_owned())),
                WatchedEndpoints::All => slices(None),
            },
            WatchKind::ServerSlices => {
                let services = settings.dns_services().into_iter().chain([api_service()]);
                let names = Vec::from_iter(services.map(|key| key.name)).join(",");
                slices(Some(format!("{SERVICE_LABEL} in ({names})")))
            }
            WatchKind::Pods => {
                select("/api/v1/pods", None, Some(format!("spec.nodeName={}", settings.node)))
            }
            WatchKind::DnsPods => match &discovered.dns_pods {
                Some((namespace, selector)) => {
                    let path = format!("/api/v1/namespaces/{namespace}/pods");
                    select(&path, Some(selector.clone()), None)
                }
                None if discovered.has_services => Self::Nothing,
                None => Self::Unknown,
            },
            WatchKind::Policies => all("/apis/networking.k8s.io/v1/networkpolicies"),
            WatchKind::ApiGroups => all("/apis/apiregistration.k8s.io/v1/apiservices"),
            WatchKind::Corefile
            | WatchKind::CorefileImports
            | WatchKind::SecondImports
            | WatchKind::ThirdImports
            | WatchKind::KubeDns => match &discovered.config_sources {
                None => Self::Unknown,
                Some(sources) => {
                    sources.config_map(kind).as_ref().map_or(Self::Nothing, config_map)
                }
            },
            WatchKind::Node => {
                select("/api/v1/nodes", None, Some(format!("metadata.name={}", settings.node)))
            }
            WatchKind::ModeOverride => config_map(&settings.mode_config_map),
            WatchKind::Foreign(policy) => match &discovered.api_groups {
                None => Self::Unknown,
                Some(groups) if !groups.contains(&policy.api_service()) => Self::Nothing,
                Some(_) => {
                    let [version, group, resource] = policy.version_group_resource();
                    all(&format!("/apis/{group}/{version}/{resource}"))
                }
            },
        }
    }
}
