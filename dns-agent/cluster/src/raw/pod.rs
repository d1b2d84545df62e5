//! Pods as the API server writes them.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use reflex_core::{
    model::{DnsPolicy, Object, Pod, PodDnsConfig},
    resolv_conf,
};
use serde::Deserialize;

use super::objects::{Metadata, Raw, RawPort, WithAddress, address, nullable, ports, texts};

#[derive(Deserialize)]
pub struct RawPod {
    metadata: Metadata,
    #[serde(default, deserialize_with = "nullable")]
    spec: PodSpec,
    #[serde(default, deserialize_with = "nullable")]
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodSpec {
    host_network: Option<bool>,
    dns_policy: Option<String>,
    dns_config: Option<RawDnsConfig>,
    service_account_name: Option<Box<str>>,
    runtime_class_name: Option<String>,
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
    ephemeral_containers: Option<Vec<Container>>,
}

#[derive(Deserialize)]
struct RawDnsConfig {
    nameservers: Option<Vec<String>>,
    searches: Option<Vec<String>>,
    options: Option<Vec<DnsOption>>,
}

#[derive(Deserialize)]
struct DnsOption {
    name: Option<String>,
    value: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Container {
    ports: Option<Vec<RawPort>>,
    #[serde(default, deserialize_with = "nullable")]
    security_context: SecurityContext,
    env: Option<Vec<Variable>>,
    volume_mounts: Option<Vec<VolumeMount>>,
}

#[derive(Deserialize)]
struct Variable {
    name: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct VolumeMount {
    mount_path: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
struct SecurityContext {
    privileged: Option<bool>,
    #[serde(default, deserialize_with = "nullable")]
    capabilities: Capabilities,
}

#[derive(Default, Deserialize)]
struct Capabilities {
    add: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
struct PodStatus {
    phase: Option<String>,
    #[serde(rename = "podIPs")]
    addresses: Option<Vec<WithAddress>>,
}

impl Container {
    /// The API server does not check these names. Runtimes take any case, and some take the prefix.
    fn controls_network(&self) -> bool {
        let is_enough = |name: &String| {
            let name = name.trim().to_uppercase();
            matches!(name.trim_start_matches("CAP_"), "NET_ADMIN" | "SYS_ADMIN" | "ALL")
        };
        let SecurityContext { privileged, capabilities } = &self.security_context;
        *privileged == Some(true) || capabilities.add.iter().flatten().any(is_enough)
    }

    /// glibc and c-ares let these two variables override `resolv.conf`.
    fn has_own_resolver(&self) -> bool {
        let mut names = self.env.iter().flatten().filter_map(|it| it.name.as_deref());
        let mut paths = self.volume_mounts.iter().flatten().filter_map(|it| it.mount_path.as_ref());
        names.any(|name| matches!(name, "LOCALDOMAIN" | "RES_OPTIONS"))
            || paths.any(|path| Path::new("/").join(path) == Path::new(resolv_conf::PATH))
    }
}

impl RawDnsConfig {
    fn into_model(self) -> Box<PodDnsConfig> {
        let option = |DnsOption { name, value }| match value.filter(|value| !value.is_empty()) {
            Some(value) => Some(format!("{}:{value}", name?)),
            None => name,
        };
        Box::new(PodDnsConfig::new(
            self.nameservers.iter().flatten().filter_map(|text| address(text)),
            self.searches.into_iter().flatten(),
            self.options.into_iter().flatten().filter_map(option),
        ))
    }
}

/// The kubelet too takes a policy that it does not know for `ClusterFirst`.
fn dns_policy(name: Option<&str>) -> DnsPolicy {
    match name {
        Some("ClusterFirstWithHostNet") => DnsPolicy::ClusterFirstWithHostNet,
        Some("Default") => DnsPolicy::Default,
        Some("None") => DnsPolicy::None,
        _ => DnsPolicy::ClusterFirst,
    }
}

impl Raw for RawPod {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn into_object(self) -> Object {
        let Self { metadata, spec, status } = self;
        let has_finished = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let is_on_host_network = spec.host_network == Some(true);
        let has_own_network = !has_finished && !is_on_host_network;
        let addresses = status.addresses.filter(|_| has_own_network).into_iter().flatten();
        let addresses = Vec::from_iter(addresses.filter_map(|entry| entry.ip.get()));
        let intercept = metadata.annotations.intercept.as_deref();
        let containers = [&spec.containers, &spec.init_containers, &spec.ephemeral_containers];
        let controls_network =
            containers.into_iter().flatten().flatten().any(Container::controls_network);
        let has_plain_resolver =
            !containers.into_iter().flatten().flatten().any(Container::has_own_resolver);
        let search_shortcut = metadata.annotations.search_shortcut.as_deref();
        let search_shortcut = search_shortcut.map(|value| value.eq_ignore_ascii_case("true"));
        let all_ports =
            spec.containers.into_iter().flatten().flat_map(|container| ports(container.ports));
        Object::Pod(Arc::new(Pod {
            key: metadata.key(),
            has_opted_out: intercept.is_some_and(|value| value.eq_ignore_ascii_case("false")),
            uid: metadata.uid,
            labels: texts(metadata.labels).into(),
            udp_ports: all_ports.filter(|port| port.protocol == "udp").collect(),
            awaits_address: has_own_network && addresses.is_empty(),
            addresses,
            dns_server: None,
            controls_network,
            // Calico leaves a longer name out of the pod's labels, so it says nothing about them.
            service_account: spec.service_account_name.filter(|name| name.len() < 63),
            has_runtime_class: spec.runtime_class_name.is_some_and(|name| !name.is_empty()),
            static_uid: metadata.annotations.mirror.filter(|uid| !uid.is_empty()),
            dns_policy: Some(dns_policy(spec.dns_policy.as_deref())),
            dns_config: spec.dns_config.map(RawDnsConfig::into_model),
            is_on_host_network,
            has_finished,
            search_shortcut,
            has_plain_resolver,
        }))
    }
}
