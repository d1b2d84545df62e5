//! Runs the image under `runc`, as a kubelet would run the pod of a DaemonSet on the node.

use std::{collections::BTreeMap, fs, net::SocketAddr, ops::Deref, path::PathBuf};

use http::Method;
use serde_json::{Value, json};

use crate::{
    agent::Agent,
    api::{ControlPlane, HOST_NAME, PORT},
    namespace::Namespace,
    node::{self, GATEWAY},
    scratch::create_scratch_folder,
};

const SECRETS: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The capabilities of a privileged container that could matter to the agent.
const PRIVILEGED: [&str; 8] = [
    "BPF",
    "DAC_OVERRIDE",
    "NET_ADMIN",
    "NET_BIND_SERVICE",
    "NET_RAW",
    "PERFMON",
    "SYS_ADMIN",
    "SYS_PTRACE",
];

pub struct Container {
    agent: Agent,
    node: Namespace,
    /// The global options for `runc`.
    runc: String,
    name: String,
    /// The paths of the files in the image.
    pub files: Vec<String>,
}

impl Deref for Container {
    type Target = Agent;

    fn deref(&self) -> &Agent {
        &self.agent
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// `umoci` checks the digests, and makes a bundle from the image's own configuration.
fn unpack_image(node: &Namespace, image: &str) -> PathBuf {
    let archive = std::env::var("LAB_IMAGE")
        .expect("LAB_IMAGE must name the image: `cargo xtask test` sets it");
    let layout = create_scratch_folder();
    let bundle = create_scratch_folder();
    let tag = image.rsplit(':').next().unwrap();
    node.run(&format!("tar -xf {archive} -C {}", layout.display()));
    node.run(&format!("umoci unpack --image {}:{tag} {}", layout.display(), bundle.display()));
    bundle
}

fn build_environment(container: &Value) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::from([
        ("KUBERNETES_SERVICE_HOST".to_owned(), HOST_NAME.to_owned()),
        ("KUBERNETES_SERVICE_PORT".to_owned(), PORT.to_string()),
    ]);
    for variable in items(&container["env"]) {
        let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
            Some("status.hostIP") => GATEWAY.to_string(),
            Some("spec.nodeName") => node::NAME.to_owned(),
            _ => variables
                .iter()
                .fold(text(&variable["value"]).to_owned(), |value, (name, known)| {
                    value.replace(&format!("$({name})"), known)
                }),
        };
        variables.insert(text(&variable["name"]).to_owned(), value);
    }
    variables
}

/// Returns the folder with the volume's files.
fn write_config_map(
    node: &Namespace,
    api: &ControlPlane,
    namespace: &str,
    volume: &Value,
) -> PathBuf {
    let name = text(&volume["name"]);
    let path = format!("/api/v1/namespaces/{namespace}/configmaps/{name}");
    let object: Value =
        serde_json::from_str(&api.request(Method::GET, &path, "").unwrap()).unwrap();
    for item in items(&volume["items"]) {
        node.write(
            &format!("{name}/{}", text(&item["path"])),
            text(&object["data"][text(&item["key"])]),
        );
    }
    node.root.join(name)
}

/// The pod's own volumes, and what a kubelet adds to them.
fn build_mounts(node: &Namespace, api: &ControlPlane, namespace: &str, pod: &Value) -> Vec<Value> {
    let account = format!(
        "/api/v1/namespaces/{namespace}/serviceaccounts/{}",
        text(&pod["serviceAccountName"])
    );
    let issued = api.request(Method::POST, &format!("{account}/token"), r#"{"spec": {}}"#).unwrap();
    node.write(
        "secrets/token",
        text(&serde_json::from_str::<Value>(&issued).unwrap()["status"]["token"]),
    );
    node.write("secrets/namespace", namespace);
    node.write("secrets/ca.crt", fs::read(node.root.join("api/tls.crt")).unwrap());
    assert_eq!(pod["dnsPolicy"], "Default");
    let mut binds = vec![
        (node.root.join("secrets"), SECRETS, "ro"),
        (node.root.join("etc/resolv.conf"), "/etc/resolv.conf", "ro"),
        (node.write("hosts", format!("{} {HOST_NAME}\n", api.address())), "/etc/hosts", "ro"),
    ];
    for mount in items(&pod["containers"][0]["volumeMounts"]) {
        let volume =
            items(&pod["volumes"]).iter().find(|volume| volume["name"] == mount["name"]).unwrap();
        let folder = match volume["hostPath"]["path"].as_str() {
            None => write_config_map(node, api, namespace, &volume["configMap"]),
            Some("/proc") => node.root.join("proc"),
            Some("/var/run/netns") => node.root.join("run/netns"),
            Some(path) => node.root.join(format!("host{path}")),
        };
        fs::create_dir_all(&folder).unwrap();
        binds.push((
            folder,
            text(&mount["mountPath"]),
            if mount["readOnly"] == true { "ro" } else { "rw" },
        ));
    }
    let bind = |(from, to, mode)| json!({"type": "bind", "source": from, "destination": to, "options": ["rbind", mode]});
    binds.into_iter().map(bind).collect()
}

impl Container {
    /// Starts the DaemonSet `reflex` as the API server has it, and waits until its probes pass.
    pub fn start(node: &Namespace, api: &ControlPlane, namespace: &str) -> Self {
        let path = format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/reflex");
        let set: Value =
            serde_json::from_str(&api.request(Method::GET, &path, "").unwrap()).unwrap();
        let pod = &set["spec"]["template"]["spec"];
        let container = &pod["containers"][0];
        let name = format!("reflex-lab-{:x}", rand::random::<u32>());
        let bundle = unpack_image(node, text(&container["image"]));
        let security = &container["securityContext"];
        let listing =
            node.run(&format!("find {}/rootfs ! -type d -printf %P\\n", bundle.display()));
        let mut config: Value =
            serde_json::from_slice(&fs::read(bundle.join("config.json")).unwrap()).unwrap();

        let process = &mut config["process"];
        process["args"] =
            [&items(&process["args"])[..1], items(&container["args"])].concat().into();
        let variables = build_environment(container)
            .into_iter()
            .map(|(name, value)| format!("{name}={value}").into());
        process["env"].as_array_mut().unwrap().extend(variables);
        let added = Vec::from_iter(items(&security["capabilities"]["add"]).iter().map(text));
        let granted = if security["privileged"] == true { &PRIVILEGED[..] } else { &added };
        let granted = Vec::from_iter(granted.iter().map(|capability| format!("CAP_{capability}")));
        process["capabilities"] =
            json!({"bounding": granted, "effective": granted, "permitted": granted});
        process["noNewPrivileges"] = (security["allowPrivilegeEscalation"] == false).into();
        process["terminal"] = false.into();
        process["rlimits"] = Value::Null;
        config["root"]["readonly"] = security["readOnlyRootFilesystem"].clone();
        config["mounts"].as_array_mut().unwrap().extend(build_mounts(node, api, namespace, pod));
        // Without a network namespace of its own, the container stays in that of `runc`, which is
        // the node's.
        assert_eq!(pod["hostNetwork"], true);
        config["linux"]["namespaces"]
            .as_array_mut()
            .unwrap()
            .retain(|namespace| namespace["type"] != "network");
        let limit = text(&container["resources"]["limits"]["memory"]).strip_suffix("Mi").unwrap();
        config["linux"]["resources"]["memory"] =
            json!({"limit": limit.parse::<u64>().unwrap() << 20});
        fs::write(bundle.join("config.json"), config.to_string()).unwrap();

        let runc = format!("--root {}", bundle.join("state").display());
        let mut command = node.command("runc");
        command.args(runc.split(' ')).args(["run", "--bundle"]).arg(&bundle).arg(&name);
        let port = |probe: &Value| {
            let named =
                items(&container["ports"]).iter().find(|port| port["name"] == probe["port"]);
            SocketAddr::new(GATEWAY, named.unwrap()["containerPort"].as_u64().unwrap() as u16)
        };
        let agent = Agent::from_command(node, &mut command);
        let files = listing.lines().map(str::to_owned).collect();
        let mut started = Self { agent, node: node.clone(), runc, name, files };
        for probe in ["startupProbe", "livenessProbe", "readinessProbe"]
            .map(|probe| &container[probe]["httpGet"])
        {
            started.agent.http = port(probe);
            started.agent.await_route(text(&probe["path"]));
        }
        started
    }

    /// Runs a command in the container, as `kubectl exec` would.
    pub fn exec(&self, line: &str) -> String {
        self.node.run(&format!("runc {} exec {} {line}", self.runc, self.name))
    }

    /// Sends SIGTERM and asserts that the agent exits successfully.
    pub fn terminate(mut self) {
        self.agent.stop();
    }
}

impl Drop for Container {
    /// Killing `runc` alone would leave the container and its cgroup.
    fn drop(&mut self) {
        let mut command = self.node.command("runc");
        let _ = command.args(self.runc.split(' ')).args(["delete", "--force", &self.name]).output();
    }
}
