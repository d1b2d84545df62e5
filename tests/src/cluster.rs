//! The two clusters that most scenarios start from. Each has two backends and a client pod.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::{
    agent::Agent,
    api::ControlPlane,
    backend::{await_service, black_hole, coredns},
    node::{Node, Pod},
    objects,
    process::Process,
    scripted::Scripted,
};

/// The address of the Service `web`, which both have.
pub const WEB: &str = "10.96.0.20";

/// With a real API server and CoreDNS.
pub struct Cluster {
    pub node: Node,
    pub api: ControlPlane,
    pub pod: Pod,
    pub backends: [Pod; 2],
    pub coredns: Vec<Process>,
    pub upstream: Pod,
    pub internet: Scripted,
}

impl Cluster {
    /// `plugins` go into the Corefile.
    pub fn start(plugins: &str) -> Self {
        let node = Node::default();
        let api = ControlPlane::start(&node, 1);
        let pod = node.pod();
        let backends = [node.pod(), node.pod()];
        let upstream = node.pod();
        let internet = Scripted::start(&upstream, 53);
        api.apply_all(&objects::dns_service(&backends.each_ref(), 53));
        api.apply_all(&[objects::service("web", &[WEB]), objects::pod("client", &pod)]);
        let kubeconfig = api.kubeconfig("admin");
        let mut coredns = Vec::from_iter(
            backends.iter().map(|pod| coredns(pod, Some(&kubeconfig), upstream.address, plugins)),
        );
        backends.iter().zip(&mut coredns).for_each(|(pod, process)| await_service(pod, process));
        node.proxy_dns_to(&backends.each_ref(), 53);
        Self { node, api, pod, backends, coredns, upstream, internet }
    }

    pub fn flags(&self, more: &str) -> String {
        format!("--kubeconfig {} {more}", self.api.kubeconfig("agent").display())
    }

    #[track_caller]
    pub fn agent(&self, flags: &str) -> Agent {
        Agent::start(&self.node, &self.flags(flags))
    }

    pub fn silence_backends(&self, is_on: bool) {
        self.backends.iter().for_each(|backend| black_hole(backend, is_on));
    }
}

/// With manifests and scripted backends, for what does not depend on either being real.
pub struct Sketch {
    pub node: Node,
    pub pod: Pod,
    pub backends: [Pod; 2],
    pub servers: [Scripted; 2],
    pub manifests: PathBuf,
}

impl Default for Sketch {
    fn default() -> Self {
        let node = Node::default();
        let pod = node.pod();
        let backends = [node.pod(), node.pod()];
        let servers = backends.each_ref().map(|backend| Scripted::start(backend, 53));
        node.proxy_dns_to(&backends.each_ref(), 53);
        let sketch = Self { manifests: node.root.join("manifests"), node, pod, backends, servers };
        sketch.write("dns", &objects::dns_service(&sketch.backends.each_ref(), 53));
        sketch.write("web", &[objects::service("web", &[WEB])]);
        sketch
    }
}

impl Sketch {
    pub fn write(&self, file: &str, objects: &[Value]) {
        self.node.write(
            &format!("manifests/{file}.json"),
            json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
        );
    }

    pub fn flags(&self, more: &str) -> String {
        format!("--manifests {} {more}", self.manifests.display())
    }

    #[track_caller]
    pub fn agent(&self, flags: &str) -> Agent {
        Agent::start(&self.node, &self.flags(flags))
    }

    /// How many queries for names with this ending have reached the backends.
    pub fn asked(&self, ending: &str) -> usize {
        self.servers.iter().map(|server| server.seen(ending).len()).sum()
    }
}
