//! What some watches have found that decides what other watches select.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use super::settings::ClusterSettings;
use crate::{
    dns_service::{self, DnsService},
    model::{Key, Store, WatchKind},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Discovered {
    pub api_endpoints: Vec<SocketAddr>,
    /// The ConfigMap that should hold the Corefile. `None` until Services are listed.
    pub corefile: Option<Key>,
    /// The DNS Service's namespace and selector.
    pub dns_pods: Option<(String, String)>,
    /// `None` until APIServices are listed.
    pub api_groups: Option<BTreeSet<String>>,
    /// How often a new list of each kind has been asked for, to get objects that had no room.
    pub lists_wanted: BTreeMap<WatchKind, u32>,
}

impl Discovered {
    pub fn of(store: &Store, settings: &ClusterSettings) -> Self {
        let dns = DnsService::find(store, &settings.dns_services(), &settings.node);
        let groups = store.objects(WatchKind::ApiGroups).map(|group| group.key().name.clone());
        Self {
            api_endpoints: dns_service::api_endpoints(store),
            corefile: store.has_listed(WatchKind::Services).then(|| corefile_key(&dns, settings)),
            dns_pods: dns.key.map(|key| key.namespace).zip(dns.selector),
            api_groups: store.has_listed(WatchKind::ApiGroups).then(|| groups.collect()),
            lists_wanted: BTreeMap::new(),
        }
    }
}

pub fn corefile_key(dns: &DnsService, settings: &ClusterSettings) -> Key {
    let service = dns.key.clone().unwrap_or_else(|| settings.dns_services().remove(0));
    settings.corefile.clone().unwrap_or_else(|| dns_service::usual_corefile(&service))
}

/// The one ConfigMap of `Corefile`, `CorefileImports` or `KubeDns`. They share a namespace.
pub fn dns_config_map(kind: WatchKind, corefile: &Key) -> Key {
    match kind {
        WatchKind::CorefileImports => Key::new(&corefile.namespace, "coredns-custom"),
        WatchKind::KubeDns => Key::new(&corefile.namespace, "kube-dns"),
        _ => corefile.clone(),
    }
}
