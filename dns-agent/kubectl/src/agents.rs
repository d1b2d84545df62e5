//! Finds the nodes that were chosen, and the agent's pod on each.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::kubectl::{Kubectl, flag};

const LABEL: &str = "app.kubernetes.io/name=reflex";
const NO_AGENT: &str = "it has no agent pod";

/// The name of a node's agent pod, or why there is none to ask.
pub type Agent = Result<String, String>;

#[derive(Deserialize)]
struct List {
    items: Vec<Object>,
}

/// What is read of a Node or a Pod.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    deletion_timestamp: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    conditions: Vec<Value>,
    container_statuses: Vec<Value>,
}

impl Object {
    /// `kubectl exec` would hang there. It works on a node that is not ready for another reason.
    fn has_silent_kubelet(&self) -> bool {
        self.status.conditions.iter().any(|it| it["type"] == "Ready" && it["status"] == "Unknown")
    }

    /// An agent that runs is asked even if it is not ready, since it can say why.
    fn as_agent(&self) -> Agent {
        let container = self.status.container_statuses.iter().find(|it| it["name"] == "agent");
        let state = container.map_or(&Value::Null, |it| &it["state"]);
        let stopped = ["waiting", "terminated"].iter().find_map(|it| state[it]["reason"].as_str());
        match stopped.unwrap_or(&self.status.phase) {
            "Running" => Ok(self.metadata.name.clone()),
            reason => Err(format!("its agent is not running: {reason}")),
        }
    }
}

fn by_node(kubectl: &Kubectl, only: Option<&str>) -> Result<BTreeMap<String, Agent>> {
    let arguments = [
        Some("pods".to_owned()),
        flag("namespace", Some(&kubectl.agent_namespace)),
        flag("selector", Some(LABEL)),
        flag("field-selector", only.map(|node| format!("spec.nodeName={node}"))),
    ];
    let List { mut items } = kubectl.get(&Vec::from_iter(arguments.into_iter().flatten()))?;
    // During a rollout a node may have two, and the last in this order is kept.
    items.sort_by_key(|pod| (pod.as_agent().is_ok(), pod.metadata.deletion_timestamp.is_none()));
    Ok(items.iter().map(|pod| (pod.spec.node_name.clone(), pod.as_agent())).collect())
}

fn where_else(kubectl: &Kubectl) -> String {
    let namespace = &kubectl.agent_namespace;
    format!("If Reflex is not installed in {namespace}, name its namespace with --agent-namespace")
}

/// The nodes that match the selector, and are among `names` if there are any.
pub fn on_nodes(
    kubectl: &Kubectl,
    selector: Option<&str>,
    names: &[String],
) -> Result<BTreeMap<String, Agent>> {
    let arguments = ["nodes".to_owned()].into_iter().chain(flag("selector", selector));
    let List { items: mut nodes } = kubectl.get(&Vec::from_iter(arguments))?;
    let matching = selector.map(|labels| format!(" with the labels {labels}")).unwrap_or_default();
    if let Some(name) = names.iter().find(|name| nodes.iter().all(|it| it.metadata.name != **name))
    {
        bail!("there is no node {name:?}{matching}. `kubectl get nodes` lists them");
    }
    nodes.retain(|node| names.is_empty() || names.contains(&node.metadata.name));
    ensure!(!nodes.is_empty(), "there is no node{matching}. See `kubectl get nodes --show-labels`");
    let mut agents = by_node(kubectl, None)?;
    ensure!(!agents.is_empty(), "no node has an agent pod. {}", where_else(kubectl));
    let with_agent = |node: Object| {
        let agent = match agents.remove(&node.metadata.name) {
            None => Err(NO_AGENT.to_owned()),
            Some(_) if node.has_silent_kubelet() => {
                Err("the node is not ready: its kubelet has stopped reporting".to_owned())
            }
            Some(agent) => agent,
        };
        (node.metadata.name, agent)
    };
    Ok(nodes.into_iter().map(with_agent).collect())
}

/// It needs no right to read Nodes.
pub fn on_node(kubectl: &Kubectl, node: &str) -> Result<String> {
    let agent = by_node(kubectl, Some(node))?.remove(node);
    let agent = agent.unwrap_or_else(|| Err(format!("{NO_AGENT}. {}", where_else(kubectl))));
    agent.map_err(|why| anyhow!("cannot ask the node {node}: {why}"))
}

/// Returns the pod as `NS/NAME`, and its node.
pub fn find_pod(kubectl: &Kubectl, pod: &str, namespace: Option<&str>) -> Result<(String, String)> {
    let (namespace, name) = pod.split_once('/').map_or((namespace, pod), |(ns, it)| (Some(ns), it));
    let arguments = flag("namespace", namespace).into_iter().chain([format!("pod/{name}")]);
    let Object { metadata, spec, .. } = kubectl.get(&Vec::from_iter(arguments))?;
    let pod = format!("{}/{}", metadata.namespace, metadata.name);
    ensure!(
        !spec.node_name.is_empty(),
        "the pod {pod} has no node yet. Wait until it is scheduled"
    );
    Ok((pod, spec.node_name))
}
