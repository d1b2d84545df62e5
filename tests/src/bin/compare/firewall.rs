//! The nftables rules that policies and faults are made of.

use reflex_lab::{namespace::Namespace, node::Pod};

/// These match packets to port 53.
pub const QUERIES: &str = "meta l4proto { udp, tcp } th dport 53";
pub const TCP_QUERIES: &str = "tcp dport 53";

/// Sets or removes a table's rules. `hook` includes the priority.
pub fn filter(namespace: &Namespace, table: &str, hook: &str, rules: &str, is_on: bool) {
    let chain = format!("chain {table} {{\ntype filter hook {hook}\n{rules}\n}}");
    namespace.nft(table, if is_on { &chain } else { "" });
}

/// Has the node drop those of a pod's packets that match.
pub fn deny_pod(node: &Namespace, pod: &Pod, packets: &str) {
    let Pod { address, address6, .. } = pod;
    let rules = format!("ip saddr {address} {packets} drop\nip6 saddr {address6} {packets} drop");
    filter(node, "deny_pod", "forward priority 0", &rules, true);
}

/// Has a backend drop the node's own queries, before they are redirected to its queue.
pub fn deny_node(backend: &Pod) {
    // On every subnet, the node has the first address.
    let sources = ["ip saddr & 0.0.0.255 == 0.0.0.1", "ip6 saddr & ::ffff == ::1"];
    let rules = sources.map(|source| format!("iif eth0 {source} {QUERIES} drop")).join("\n");
    filter(backend, "deny_node", "prerouting priority -150", &rules, true);
}
