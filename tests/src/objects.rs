//! Kubernetes objects for the lab. Unless told otherwise, they are in the namespace `shop`.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::node::{self, DNS, DNS6, Pod};

pub fn namespace(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
}

/// `name` may be `namespace/name`.
fn metadata(name: &str) -> Value {
    let (namespace, name) = name.split_once('/').unwrap_or(("shop", name));
    json!({"namespace": namespace, "name": name})
}

pub fn service_with(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata(name), "spec": spec})
}

pub fn service(name: &str, addresses: &[&str]) -> Value {
    let families = Vec::from_iter(
        addresses.iter().map(|address| if address.contains(':') { "IPv6" } else { "IPv4" }),
    );
    let policy = if addresses.len() == 2 { "RequireDualStack" } else { "SingleStack" };
    service_with(
        name,
        json!({
            "clusterIP": addresses[0], "clusterIPs": addresses, "ipFamilies": families, "ipFamilyPolicy": policy,
            "ports": [{"name": "http", "port": 80}],
        }),
    )
}

pub fn headless(name: &str) -> Value {
    service_with(
        name,
        json!({"clusterIP": "None", "selector": {"app": "any"}, "ports": [{"name": "http", "port": 80}]}),
    )
}

pub fn external_name(name: &str, target: &str) -> Value {
    service_with(name, json!({"type": "ExternalName", "externalName": target}))
}

/// An EndpointSlice as the controller writes it for a headless Service. An empty hostname is left
/// out.
pub fn slice(service: &str, endpoints: &[(&str, IpAddr)]) -> Value {
    let family =
        if endpoints.iter().any(|(_, address)| address.is_ipv6()) { "IPv6" } else { "IPv4" };
    let endpoint = |&(hostname, address): &(&str, IpAddr)| json!({"addresses": [address], "hostname": Some(hostname).filter(|name| !name.is_empty()), "conditions": {"ready": true}});
    let mut metadata = metadata(&format!("{service}-{}", family.to_lowercase()));
    metadata["labels"] = json!({"kubernetes.io/service-name": service.rsplit('/').next(), "service.kubernetes.io/headless": ""});
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": family,
        "ports": [{"name": "http", "port": 8080, "protocol": "TCP"}], "endpoints": Vec::from_iter(endpoints.iter().map(endpoint)),
    })
}

pub fn without_headless_label(mut slice: Value) -> Value {
    slice["metadata"]["labels"].as_object_mut().unwrap().remove("service.kubernetes.io/headless");
    slice
}

fn dns_ports(port: u16) -> Value {
    json!([{"name": "dns", "protocol": "UDP", "port": port}, {"name": "dns-tcp", "protocol": "TCP", "port": port}])
}

/// The DNS Service, and then its slice for each family.
pub fn dns_service(backends: &[&Pod], port: u16) -> Vec<Value> {
    const NAME: &str = "kube-system/kube-dns";
    let mut service = service(NAME, &[&DNS.to_string(), &DNS6.to_string()]);
    service["spec"]["ports"] = dns_ports(53);
    service["spec"]["selector"] = json!({"k8s-app": "kube-dns"});
    let slice_of = |address_of: fn(&Pod) -> IpAddr| {
        let mut slice = without_headless_label(slice(
            NAME,
            &Vec::from_iter(backends.iter().map(|pod| ("", address_of(pod)))),
        ));
        slice["ports"] = dns_ports(port);
        slice
    };
    vec![service, slice_of(|pod| pod.address), slice_of(|pod| pod.address6)]
}

pub fn pod(name: &str, pod: &Pod) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": metadata(name),
        "spec": {"nodeName": node::NAME, "containers": [{"name": "main", "image": "none"}]},
        "status": {"phase": "Running", "podIP": pod.address, "podIPs": [{"ip": pod.address}, {"ip": pod.address6}]},
    })
}

pub fn with_search_shortcut(mut pod: Value, value: &str) -> Value {
    pod["metadata"]["annotations"] = json!({"reflex.dns/search-shortcut": value});
    pod
}

pub fn config_map(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata(name), "data": data})
}

pub fn corefile(text: &str) -> Value {
    config_map("kube-system/coredns", json!({"Corefile": text}))
}

pub fn network_policy(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata(name), "spec": spec})
}
