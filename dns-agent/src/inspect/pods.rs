//! Finds the pod that a command names, and works out how that pod resolves names.

use std::{net::IpAddr, sync::Arc};

use reflex_core::{
    desired::DesiredState,
    model::{Key, Pod},
    resolv_conf::PodResolver,
};

use super::inspector::Inspector;
use crate::control::TraceFilter;

const OWN_NODE: &str = "Ask the agent of its own node, which `kubectl get pod -o wide` shows";

/// `None` with manifests, where no pod is known.
pub fn find(inspector: &Inspector, key: &Key) -> Result<Option<Arc<Pod>>, String> {
    let desired = inspector.telemetry.desired.borrow();
    match desired.pod(key) {
        Some(pod) if pod.has_finished => Err(format!("{key} has finished, so it sends no queries")),
        Some(pod) => Ok(Some(pod.clone())),
        None if desired.knows_pods() => Err(absent(inspector, &format!("pod {key}"), OWN_NODE)),
        None => Ok(None),
    }
}

fn absent(inspector: &Inspector, what: &str, fix: &str) -> String {
    match inspector.telemetry.vitals.is_ready() {
        true => format!("there is no {what} on {}. {fix}", inspector.node),
        false => format!("the agent is not ready, and knows of no {what} yet. Run `status`"),
    }
}

/// The server that a pod asks first, unless that is cluster DNS.
pub fn foreign_server(resolver: &PodResolver, desired: &DesiredState) -> Option<IpAddr> {
    let is_cluster_dns =
        |it: &IpAddr| desired.hooks.served.contains(it) || desired.hooks.backends.contains(it);
    let first = resolver.servers.first().filter(|_| !resolver.asks_cluster_dns_first);
    first.copied().filter(|it| !is_cluster_dns(it))
}

/// Makes `--pod` fit what the hooks can tell apart. Returns what its user should know about that.
pub fn narrow_filter(
    inspector: &Inspector,
    filter: &mut TraceFilter,
) -> Result<Option<String>, String> {
    let desired = inspector.telemetry.desired.borrow().clone();
    let is_name = |who: &String| who.parse::<IpAddr>().is_err() && desired.knows_pods();
    let Some(who) = filter.pod.clone().filter(is_name) else { return Ok(None) };
    let pods = match who.split_once('/') {
        Some((namespace, name)) => Vec::from_iter(find(inspector, &Key::new(namespace, name))?),
        None => {
            let is_meant = |pod: &&Arc<Pod>| pod.key.namespace == who && !pod.has_finished;
            desired.node_pods().filter(is_meant).cloned().collect()
        }
    };
    if pods.is_empty() {
        let fix = "To name one pod, write NAMESPACE/NAME";
        return Err(absent(inspector, &format!("pod of the namespace {who}"), fix));
    }
    let on_host = pods.iter().filter(|pod| pod.is_on_host_network).count();
    if on_host == pods.len() {
        *filter = TraceFilter { pod: None, is_for_node: true, ..filter.clone() };
        return Ok(Some(format!(
            "{who} is on the host's network, so its queries cannot be told from the node's. All \
             of the node's own are shown"
        )));
    }
    let note = format!("The host-network pods of {who} count as the node, and are not shown");
    Ok((on_host > 0).then_some(note))
}
