//! What some watches have found that decides what other watches select.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use super::{config_sources::ConfigSources, settings::ClusterSettings};
use crate::{
    dns_service::{self, DnsService},
    model::{Store, WatchKind},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Discovered {
    pub api_endpoints: Vec<SocketAddr>,
    pub has_services: bool,
    /// `None` until Services, and the DNS Service's pods, have been listed.
    pub config_sources: Option<ConfigSources>,
    /// The DNS Service's namespace and selector.
    pub dns_pods: Option<(String, String)>,
    /// `None` until APIServices are listed.
    pub api_groups: Option<BTreeSet<String>>,
    /// How often a new list of each kind has been asked for, to get objects that had no room.
    pub lists_wanted: BTreeMap<WatchKind, u32>,
}

impl Discovered {
    pub fn of(store: &Store, settings: &ClusterSettings, previous: &Self) -> Self {
        let dns = DnsService::find(store, &settings.dns_services(), &settings.node);
        let groups = store.objects(WatchKind::ApiGroups).map(|group| group.key().name.to_string());
        let has_services = store.has_listed(WatchKind::Services);
        let known = previous.config_sources.as_ref();
        let has_pods = store.is_settled(WatchKind::DnsPods);
        let config_sources = (has_services && (has_pods || known.is_some())).then(|| {
            ConfigSources::find(store, &dns, settings, known.unwrap_or(&Default::default()))
        });
        Self {
            has_services,
            config_sources,
            api_endpoints: dns_service::api_endpoints(store),
            dns_pods: dns.key.map(|key| key.namespace.into()).zip(dns.selector),
            api_groups: store.has_listed(WatchKind::ApiGroups).then(|| groups.collect()),
            lists_wanted: previous.lists_wanted.clone(),
        }
    }
}
