//! Objects as the API server and manifests write them, and their conversion into the model. Fields
//! that are not listed here are skipped.
//!
//! An object that cannot be parsed is left to the cluster, so these must accept all that the API does.

use std::{collections::BTreeMap, fmt::Display, net::IpAddr, str::FromStr, sync::Arc};

use reflex_core::{
    model::{self, ForeignPolicy, Key, Object, ServiceKind, network_policy::PolicySpec},
    wire::Name,
};
use serde::{
    Deserialize, Deserializer,
    de::{Error, IgnoredAny},
};

pub const SERVICE_LABEL: &str = "kubernetes.io/service-name";
/// The API server puts it on the APIServices that it makes for the groups that it serves itself.
const AUTOMANAGED_LABEL: &str = "kube-aggregator.kubernetes.io/automanaged";

/// An object of some kind, as it arrives.
pub trait Raw: for<'de> Deserialize<'de> {
    fn metadata(&self) -> &Metadata;
    fn into_object(self) -> Object;
}

/// `kubectl` and Go's encoders write an empty value as `null`.
pub fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// An address as the API accepts it: any part may have leading zeros, and IPv4 may be mapped.
pub(super) fn address(text: &str) -> Option<IpAddr> {
    fn unpadded(part: &str) -> &str {
        let digits = part.trim_end_matches([':', '.']);
        let zeros = digits.len() - digits.trim_start_matches('0').len();
        &part[zeros.min(digits.len().saturating_sub(1))..]
    }
    let padded = || String::from_iter(text.split_inclusive([':', '.']).map(unpadded)).parse();
    text.parse().or_else(|_| padded()).ok().map(|address: IpAddr| address.to_canonical())
}

/// An address, the empty string, or `None`.
#[derive(Default, PartialEq)]
pub(super) enum MaybeAddress {
    #[default]
    Unset,
    None,
    Set(IpAddr),
}

impl MaybeAddress {
    pub fn get(&self) -> Option<IpAddr> {
        if let Self::Set(address) = self { Some(*address) } else { None }
    }
}

impl FromStr for MaybeAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "" => Ok(Self::Unset),
            "None" => Ok(Self::None),
            _ => {
                address(text).map(Self::Set).ok_or_else(|| format!("{text:?} is not an IP address"))
            }
        }
    }
}

impl<'de> Deserialize<'de> for MaybeAddress {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        parsed(from)
    }
}

fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<T, D::Error> {
    nullable::<_, String>(from)?.parse().map_err(Error::custom)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    name: String,
    #[serde(deserialize_with = "nullable")]
    namespace: String,
    #[serde(deserialize_with = "nullable")]
    pub(super) uid: String,
    #[serde(deserialize_with = "nullable")]
    pub resource_version: String,
    #[serde(deserialize_with = "nullable")]
    pub(super) labels: Texts,
    #[serde(deserialize_with = "nullable")]
    pub(super) annotations: Annotations,
}

/// A manifest may leave a value such as `1` or `true` unquoted.
type Texts = BTreeMap<String, serde_json::Value>;

pub(super) fn texts(map: Texts) -> BTreeMap<String, String> {
    let text =
        |value| if let serde_json::Value::String(text) = value { text } else { value.to_string() };
    map.into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| (key, text(value)))
        .collect()
}

#[derive(Default, Deserialize)]
pub(super) struct Annotations {
    #[serde(rename = "reflex.dns/intercept")]
    pub intercept: Option<String>,
    #[serde(rename = "reflex.dns/search-shortcut")]
    pub search_shortcut: Option<String>,
    #[serde(rename = "kubernetes.io/config.mirror")]
    pub mirror: Option<String>,
}

impl Metadata {
    pub(super) fn key(&self) -> Key {
        let namespace = if self.namespace.is_empty() { "default" } else { &self.namespace };
        Key::new(namespace, &self.name)
    }

    /// For a kind that may be cluster-wide.
    pub(super) fn exact_key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }

    /// Whether the API server would accept the name of a Service or namespace.
    pub fn has_dns_name(&self) -> bool {
        let is_label = |text: &str| text.parse::<Name>().is_ok_and(|name| name.labels().eq([text]));
        let key = self.key();
        is_label(&key.name) && is_label(&key.namespace)
    }
}

#[derive(Deserialize)]
pub struct RawNamespace {
    metadata: Metadata,
}

impl Raw for RawNamespace {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn into_object(self) -> Object {
        let key = Key::new("", &self.metadata.name);
        let labels = texts(self.metadata.labels).into();
        Object::Namespace(Arc::new(model::Namespace { key, labels }))
    }
}

#[derive(Deserialize)]
pub(super) struct RawPort<Number = u16> {
    name: Option<String>,
    protocol: Option<String>,
    #[serde(alias = "containerPort")]
    port: Option<Number>,
}

/// A vector with no spare capacity. One that grows starts with room for four, and these are kept for
/// every object.
fn exact_vec<T>(items: impl Iterator<Item = T>) -> Vec<T> {
    Box::<[T]>::from_iter(items).into()
}

/// A slice's port without a number stands for all ports, and has no SRV record. Its number is
/// not validated: CoreDNS takes -1 for none, and keeps the low bits of any other.
pub(super) fn ports<Number: Into<i32>>(ports: Option<Vec<RawPort<Number>>>) -> Vec<model::Port> {
    let numbered = |port: RawPort<Number>| {
        let number = port.port.map(Into::into).filter(|&number| number != -1)? as u16;
        let protocol = port.protocol.map_or_else(|| "tcp".into(), |name| name.to_ascii_lowercase());
        Some(model::Port {
            name: port.name.unwrap_or_default().into(),
            protocol: protocol.into(),
            number,
        })
    };
    exact_vec(ports.into_iter().flatten().filter_map(numbered))
}

#[derive(Deserialize)]
pub struct RawService {
    metadata: Metadata,
    #[serde(default, deserialize_with = "nullable")]
    spec: ServiceSpec,
    #[serde(default, deserialize_with = "nullable")]
    status: ServiceStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ServiceSpec {
    r#type: Option<String>,
    #[serde(rename = "clusterIP")]
    cluster_ip: MaybeAddress,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Option<Vec<MaybeAddress>>,
    #[serde(rename = "externalIPs")]
    external_ips: Option<Vec<MaybeAddress>>,
    external_name: Option<String>,
    ports: Option<Vec<RawPort>>,
    selector: Option<Texts>,
    internal_traffic_policy: Option<String>,
    load_balancer_source_ranges: Option<Vec<IgnoredAny>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ServiceStatus {
    load_balancer: Option<LoadBalancer>,
}

#[derive(Deserialize)]
struct LoadBalancer {
    ingress: Option<Vec<WithAddress>>,
}

#[derive(Deserialize)]
pub(super) struct WithAddress {
    #[serde(default)]
    pub ip: MaybeAddress,
}

impl Raw for RawService {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn into_object(self) -> Object {
        let spec = self.spec;
        let listed = spec.cluster_ips.filter(|list| !list.is_empty());
        let cluster_ips = listed.unwrap_or_else(|| vec![spec.cluster_ip]);
        let pairs = texts(spec.selector.unwrap_or_default())
            .into_iter()
            .map(|(key, value)| format!("{key}={value}"));
        let selector =
            Some(Vec::from_iter(pairs).join(",")).filter(|text| !text.is_empty()).map(Box::from);
        let kind = if spec.r#type.as_deref() == Some("ExternalName") {
            ServiceKind::ExternalName(spec.external_name.unwrap_or_default())
        } else if cluster_ips.contains(&MaybeAddress::None) {
            ServiceKind::Headless { has_selector: selector.is_some() }
        } else {
            ServiceKind::ClusterIp(exact_vec(cluster_ips.iter().filter_map(MaybeAddress::get)))
        };
        let is_open = spec.load_balancer_source_ranges.is_none_or(|ranges| ranges.is_empty());
        let balancers =
            self.status.load_balancer.filter(|_| is_open).and_then(|balancer| balancer.ingress);
        let external = balancers.into_iter().flatten().map(|ingress| ingress.ip);
        let external = external.chain(spec.external_ips.into_iter().flatten());
        Object::Service(Arc::new(model::Service {
            key: self.metadata.key(),
            kind,
            ports: ports(spec.ports),
            external_addresses: external.filter_map(|address| address.get()).collect(),
            selector,
            is_node_local: spec.internal_traffic_policy.as_deref() == Some("Local"),
        }))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RawSlice {
    metadata: Metadata,
    address_type: Option<String>,
    ports: Option<Vec<RawPort<i32>>>,
    #[serde(default, deserialize_with = "nullable")]
    endpoints: Vec<RawEndpoint>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawEndpoint {
    #[serde(default, deserialize_with = "nullable")]
    addresses: Vec<String>,
    conditions: Option<Conditions>,
    hostname: Option<Box<str>>,
    node_name: Option<Box<str>>,
    hints: Option<RawHints>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawHints {
    for_nodes: Option<Vec<Named>>,
    for_zones: Option<Vec<Named>>,
}

#[derive(Deserialize)]
struct Named {
    #[serde(default, deserialize_with = "nullable")]
    name: String,
}

impl RawHints {
    fn to_model(&self) -> Box<model::Hints> {
        let names =
            |list: &Option<Vec<Named>>| exact_vec(list.iter().flatten().map(|it| it.name.clone()));
        Box::new(model::Hints { nodes: names(&self.for_nodes), zones: names(&self.for_zones) })
    }
}

#[derive(Deserialize)]
struct Conditions {
    ready: Option<bool>,
}

impl RawSlice {
    fn is_fqdn(&self) -> bool {
        self.address_type.as_deref() == Some("FQDN")
    }

    /// The first address that is invalid: the index of its endpoint, its own index, and its text.
    pub fn bad_address(&self) -> Option<(usize, usize, &str)> {
        self.endpoints.iter().enumerate().filter(|_| !self.is_fqdn()).find_map(
            |(index, endpoint)| {
                let at = endpoint.addresses.iter().position(|text| address(text).is_none())?;
                Some((index, at, endpoint.addresses[at].as_str()))
            },
        )
    }
}

impl Raw for RawSlice {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn into_object(self) -> Object {
        let mut endpoints = Vec::with_capacity(self.endpoints.len());
        for endpoint in &self.endpoints {
            if endpoint.conditions.as_ref().and_then(|conditions| conditions.ready) != Some(false) {
                let addresses = endpoint.addresses.iter().filter_map(|text| address(text));
                endpoints.extend(addresses.map(|address| model::Endpoint {
                    address,
                    hostname: endpoint.hostname.clone().filter(|name| !name.is_empty()),
                    node: endpoint.node_name.clone(),
                    hints: endpoint.hints.as_ref().map(RawHints::to_model),
                }));
            }
        }
        endpoints.shrink_to_fit();
        Object::Slice(Arc::new(model::Slice {
            key: self.metadata.key(),
            is_fqdn: self.is_fqdn(),
            service: texts(self.metadata.labels).remove(SERVICE_LABEL).unwrap_or_default(),
            ports: ports(self.ports),
            endpoints,
        }))
    }
}

#[derive(Deserialize)]
pub struct RawPolicy {
    metadata: Metadata,
    #[serde(default, deserialize_with = "nullable")]
    spec: PolicySpec,
}

impl Raw for RawPolicy {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn into_object(self) -> Object {
        Object::Policy(Arc::new(model::Policy { key: self.metadata.key(), spec: self.spec }))
    }
}

/// A policy without its rules.
#[derive(Deserialize)]
pub struct RawPolicyOutline {
    metadata: Metadata,
    spec: PolicyOutline,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PolicyOutline {
    pod_selector: Option<model::LabelSelector>,
    policy_types: Option<Vec<String>>,
}

impl Raw for RawPolicyOutline {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn into_object(self) -> Object {
        let PolicyOutline { pod_selector, policy_types } = self.spec;
        let spec = PolicySpec { pod_selector, policy_types, ..PolicySpec::default() };
        RawPolicy { metadata: self.metadata, spec }.into_object()
    }
}

#[derive(Deserialize)]
pub struct RawConfigMap {
    metadata: Metadata,
    #[serde(default, deserialize_with = "nullable")]
    data: Texts,
}

impl Raw for RawConfigMap {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn into_object(self) -> Object {
        Object::ConfigMap(Arc::new(model::ConfigMap {
            key: self.metadata.key(),
            data: texts(self.data),
        }))
    }
}

#[derive(Deserialize)]
pub struct RawNode {
    metadata: Metadata,
}

impl Raw for RawNode {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn into_object(self) -> Object {
        let key = Key::new("", &self.metadata.name);
        let mut labels = texts(self.metadata.labels);
        let zone = labels.remove("topology.kubernetes.io/zone");
        Object::Node(Arc::new(model::Node { key, zone, mode: labels.remove("reflex.dns/mode") }))
    }
}

#[derive(Deserialize)]
pub struct RawApiService {
    metadata: Metadata,
}

impl Raw for RawApiService {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Calico's `v3` is either CRDs, or a server of its own in front of `crd.projectcalico.org`. That
    /// server may be down, and wants a permission for each tier, so the objects are read behind it.
    fn into_object(self) -> Object {
        let key = Arc::new(self.metadata.exact_key());
        let is_for_crds = self.metadata.labels.contains_key(AUTOMANAGED_LABEL);
        if key.name == ForeignPolicy::CalicoV3.api_service() && !is_for_crds {
            Object::Irrelevant(key)
        } else {
            Object::Other(key)
        }
    }
}
