//! Short ways to write objects, questions and route tables.

use std::{fs, path::PathBuf, sync::Arc};

use reflex_core::{
    corefile::Mounts,
    model::{
        Change, ConfigData, ConfigMap, Endpoint, Key, Object, Omission, Pod, Port, Service,
        ServiceKind, Slice, StandIn, WatchKind,
    },
    routes::{ClusterDns, Freshness, RouteSettings, RouteTable},
    rules::DnsRules,
    upstream::Upstream,
    wire::{Name, Question},
    zone::ZoneSettings,
};

pub fn fixture_path(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)
}

pub fn fixture(path: &str) -> String {
    fs::read_to_string(fixture_path(path)).unwrap()
}

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

/// Reads `NAME [TYPE]`.
pub fn question(text: &str) -> Question {
    let (asked, qtype) = text.split_once(' ').unwrap_or((text, "A"));
    Question::new(name(asked), qtype.parse().unwrap())
}

pub fn server(host: u8) -> Upstream {
    std::net::SocketAddr::from(([10, 0, 0, host], 53)).into()
}

/// Reads `NAMESPACE/NAME`.
pub fn key(text: &str) -> Key {
    let (namespace, name) = text.split_once('/').unwrap();
    Key::new(namespace, name)
}

pub fn data(files: &[(&str, &str)]) -> ConfigData {
    files.iter().map(|&(name, text)| (name.to_owned(), text.to_owned())).collect()
}

pub fn config_map(name: &str, files: &[(&str, &str)]) -> Object {
    Object::ConfigMap(ConfigMap { key: key(name), data: data(files) }.into())
}

fn service_of(name: &str, kind: ServiceKind) -> Object {
    Object::Service(Arc::new(Service {
        key: key(name),
        kind,
        ports: Vec::new(),
        external_addresses: Vec::new(),
        is_node_local: false,
        selector: None,
    }))
}

pub fn service(name: &str, address: &str) -> Object {
    service_of(name, ServiceKind::ClusterIp(vec![address.parse().unwrap()]))
}

pub fn external_name(name: &str, target: &str) -> Object {
    service_of(name, ServiceKind::ExternalName(target.to_owned()))
}

/// A slice of the Service `service`, with UDP port 53.
pub fn slice(service: &str, addresses: &[&str]) -> Object {
    let endpoint = |text: &&str| Endpoint {
        address: text.parse().unwrap(),
        hostname: None,
        node: None,
        hints: None,
    };
    Object::Slice(Arc::new(Slice {
        key: key(service),
        service: key(service).name.into(),
        is_fqdn: false,
        ports: vec![Port { name: "".into(), protocol: "udp".into(), number: 53 }],
        endpoints: addresses.iter().map(endpoint).collect(),
    }))
}

/// The TCP ports `p0`, `p1` and so on.
fn numbered_ports(count: u16) -> Vec<Port> {
    let port = |number| Port {
        name: format!("p{number}").into(),
        protocol: "tcp".into(),
        number: number + 1,
    };
    (0..count).map(port).collect()
}

pub fn headless(name: &str, ports: u16) -> Object {
    Object::Service(Arc::new(Service {
        key: key(name),
        kind: ServiceKind::Headless { has_selector: true },
        ports: numbered_ports(ports),
        external_addresses: Vec::new(),
        is_node_local: false,
        selector: None,
    }))
}

/// One of a Service's slices of equal size. Its endpoint `pod-258` has the address 10.8.1.2.
pub fn numbered_slice(service: &str, part: u16, endpoints: u16, ports: u16) -> Object {
    let endpoint = |number: u16| {
        let [high, low] = number.to_be_bytes();
        let hostname = Some(format!("pod-{number}").into());
        Endpoint { address: [10, 8, high, low].into(), hostname, node: None, hints: None }
    };
    Object::Slice(Arc::new(Slice {
        key: key(&format!("{service}-{part}")),
        service: key(service).name.into(),
        is_fqdn: false,
        ports: numbered_ports(ports),
        endpoints: (part * endpoints..(part + 1) * endpoints).map(endpoint).collect(),
    }))
}

pub fn stand_in(kind: WatchKind, name: &str, service: Option<&str>) -> Object {
    let bare = StandIn::new(kind, key(name), Omission::TooLarge);
    Object::StandIn(StandIn { service: service.map(str::to_owned), ..bare }.into())
}

pub fn pod(name: &str, addresses: &[&str]) -> Pod {
    let addresses = addresses.iter().map(|text| text.parse().unwrap()).collect();
    Pod { key: key(name), uid: name.to_owned(), addresses, ..Pod::default() }
}

pub fn added(object: Object) -> Change {
    Change { old: None, new: Some(object) }
}

pub fn deleted(object: Object) -> Change {
    Change { old: Some(object), new: None }
}

/// A usual Corefile, with more plugins.
pub fn corefile_with(plugins: &str) -> String {
    format!(".:53 {{\nkubernetes cluster.local in-addr.arpa\n{plugins}\nforward . 192.0.2.1\n}}\n")
}

pub fn rules_with(plugins: &str) -> Arc<DnsRules> {
    rules_of(&corefile_with(plugins)).into()
}

pub fn rules_of(corefile: &str) -> DnsRules {
    let main = data(&[("Corefile", corefile), ("NodeHosts", "192.168.50.1 node-1 # a comment\n")]);
    DnsRules::from_corefile(&Mounts::usual(&main, Some(&ConfigData::new())), None, Some(53))
}

/// As the agent derives them when no flag overrides the rules.
pub fn zone_under(rules: &DnsRules) -> ZoneSettings {
    let usual = ZoneSettings::default();
    ZoneSettings {
        domain: rules.domain.clone().unwrap_or(usual.domain),
        ttl: rules.ttl.unwrap_or(usual.ttl),
        pod_names: rules.pod_names,
        options: rules.zone_options.clone(),
        ..usual
    }
}

pub fn kube_dns_rules(settings: &[(&str, &str)]) -> Arc<DnsRules> {
    let (rules, mistake) = DnsRules::from_kube_dns(&data(settings), None);
    assert_eq!(mistake, None);
    rules.into()
}

/// A table with a live zone and one ready backend.
pub fn route_table(settings: RouteSettings, objects: &[Object]) -> RouteTable {
    let mut routes = RouteTable::new(ZoneSettings::default(), settings);
    for object in objects {
        routes.apply(added(object.clone()));
    }
    routes.set_freshness(Freshness::Live);
    routes.set_cluster_dns(ClusterDns::Ready(vec![server(1)].into()));
    routes
}
