//! Picks the ConfigMaps that configure cluster DNS, and reads the rules from them.

use std::sync::Arc;

use super::discovery::dns_config_map;
use crate::{
    corefile::Mounts,
    model::{ConfigData, ConfigMap, Key, Object, Store, WatchKind},
    routes::ClusterDns,
    rules::DnsRules,
    wire::Name,
};

#[derive(Clone, Debug, PartialEq)]
enum ConfigMapState {
    Absent,
    Forbidden,
    /// It is too large, or cannot be parsed.
    NotStored,
    Present(Arc<ConfigMap>),
}

#[derive(Clone, Debug, PartialEq)]
struct ConfigMaps {
    corefile: ConfigMapState,
    imports: ConfigMapState,
    kube_dns: ConfigMapState,
    is_reflex_only: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DnsConfig {
    pub rules: Arc<DnsRules>,
    /// What is wrong with the ConfigMap of kube-dns.
    pub kube_dns_mistake: Option<String>,
    /// What the rules were read from. They are read again only when this changes.
    read_from: Option<ConfigMaps>,
}

impl DnsConfig {
    /// The `previous` rules stay while a ConfigMap is unread or broken, as they do in cluster DNS.
    pub(super) fn of(
        store: &Store,
        corefile: &Key,
        cluster_dns: &ClusterDns,
        domain: Option<&Name>,
        previous: Self,
    ) -> Self {
        let state = |kind| match store.get(kind, &dns_config_map(kind, corefile)) {
            Some(Object::ConfigMap(map)) => ConfigMapState::Present(map.clone()),
            Some(_) => ConfigMapState::NotStored,
            None if store.is_unavailable(kind) => ConfigMapState::Forbidden,
            None => ConfigMapState::Absent,
        };
        let maps = ConfigMaps {
            corefile: state(WatchKind::Corefile),
            imports: state(WatchKind::CorefileImports),
            kube_dns: state(WatchKind::KubeDns),
            is_reflex_only: *cluster_dns == ClusterDns::ReflexOnly,
        };
        if !store.knows_dns_config() || previous.read_from.as_ref() == Some(&maps) {
            return previous;
        }
        let (rules, kube_dns_mistake) = maps.read(domain, &previous.rules);
        let rules = rules.following(&previous.rules).into();
        Self { rules, kube_dns_mistake, read_from: Some(maps) }
    }
}

impl ConfigMaps {
    fn read(&self, domain: Option<&Name>, previous: &DnsRules) -> (DnsRules, Option<String>) {
        use ConfigMapState::{Absent, Forbidden, NotStored, Present};
        // If Reflex is the only DNS, no server runs the Corefile.
        match (&self.corefile, &self.kube_dns) {
            (Present(main), _) if !self.is_reflex_only => {
                let custom = match &self.imports {
                    Present(map) => Some(&map.data),
                    Absent => Some(&ConfigData::new()),
                    Forbidden | NotStored => None,
                };
                (DnsRules::from_corefile(&Mounts { main: &main.data, custom }, domain), None)
            }
            (Forbidden, _) | (_, Forbidden) if !self.is_reflex_only => {
                (DnsRules::unreadable("the agent may not read the ConfigMaps of cluster DNS"), None)
            }
            (NotStored, _) | (_, NotStored) if !self.is_reflex_only => {
                (DnsRules::unreadable("a ConfigMap of cluster DNS is too large to read"), None)
            }
            (_, Present(map)) => DnsRules::from_kube_dns(&map.data, Some(previous)),
            _ => (DnsRules::default(), None),
        }
    }
}
