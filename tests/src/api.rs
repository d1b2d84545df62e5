//! A real etcd and real API servers, with RBAC.

use std::{fs, net::IpAddr, path::PathBuf};

use http::Method;
use kube::config::{KubeConfigOptions, Kubeconfig};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use crate::{
    eventually,
    namespace::Namespace,
    node::{GATEWAY, Node, Pod},
    objects,
    process::Process,
};

pub const PORT: u16 = 6443;
/// A name that the servers' certificate carries.
pub const HOST_NAME: &str = "api.lab.example";
pub const RBAC: &str = include_str!("../../deploy/rbac.yaml");
const AGENT: &str = "system:serviceaccount:kube-system:reflex";
const ADMIN_TOKEN: &str = "admin-token";

pub struct ApiServer {
    pub host: Pod,
    pub process: Option<Process>,
}

pub struct ControlPlane {
    pub servers: Vec<ApiServer>,
    etcd: Process,
    node: Namespace,
    /// The namespace that the lab's own requests come from, so that they still work while the node
    /// is cut off.
    admin_host: Namespace,
    runtime: Runtime,
    /// A client of the last server, which tests leave running.
    client: kube::Client,
}

pub fn url(host: impl std::fmt::Display) -> String {
    format!("https://{host}:{PORT}")
}

impl ControlPlane {
    pub fn start(node: &Node, servers: usize) -> Self {
        let servers =
            Vec::from_iter((0..servers).map(|_| ApiServer { host: node.add_pod(), process: None }));
        let names = servers
            .iter()
            .map(|server| server.host.address.to_string())
            .chain([HOST_NAME.to_owned()]);
        let identity = rcgen::generate_simple_self_signed(Vec::from_iter(names)).unwrap();
        node.write("api/tls.crt", identity.cert.pem());
        node.write("api/tls.key", identity.signing_key.serialize_pem());
        node.write("api/tls.pub", identity.signing_key.public_key_pem());
        node.write("api/admin.token", ADMIN_TOKEN);
        let etcd = start_etcd(node);
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let client = admin_client(node, &runtime, servers.last().unwrap().host.address);
        let mut plane = Self {
            servers,
            etcd,
            node: (**node).clone(),
            admin_host: node.host.clone(),
            runtime,
            client,
        };
        plane.issue_agent_token("first-token");
        (0..plane.servers.len()).for_each(|index| plane.launch(index));
        plane.await_ready();
        eventually("kube-system exists", || {
            plane.request(Method::GET, "/api/v1/namespaces/kube-system", "").is_ok()
        });
        plane.apply_yaml(RBAC);
        eventually("the agent has its rights", || {
            plane.allows(AGENT, json!({"verb": "list", "resource": "services"}))
        });
        plane.apply(&objects::namespace("shop"));
        plane
    }

    /// Writes the agent's token file. The servers accept only this token from their next start on.
    pub fn issue_agent_token(&self, token: &str) {
        self.node.write("api/agent.token", token);
        let users = format!("{ADMIN_TOKEN},admin,1,system:masters\n{token},{AGENT},2\n");
        self.node.write("api/tokens.csv", users);
    }

    pub fn launch(&mut self, index: usize) {
        let server = &mut self.servers[index];
        let files = self.node.root.join("api");
        let flags = format!(
            "--etcd-servers=http://{GATEWAY}:2379 --advertise-address={} --secure-port={PORT} --tls-cert-file=tls.crt \
             --tls-private-key-file=tls.key --token-auth-file=tokens.csv --authorization-mode=RBAC \
             --service-account-issuer=https://{HOST_NAME} --service-account-key-file=tls.pub \
             --service-account-signing-key-file=tls.key --disable-admission-plugins=ServiceAccount \
             --service-cluster-ip-range=10.96.0.0/16,fd00:96::/112 --allow-privileged --enable-priority-and-fairness=false",
            server.host.address
        );
        server.process = Some(Process::start(
            server.host.command("kube-apiserver").current_dir(files).args(flags.split_whitespace()),
        ));
    }

    pub fn stop(&mut self, index: usize) {
        self.servers[index].process = None;
    }

    pub fn await_ready(&mut self) {
        eventually("the API server is ready", || {
            self.servers
                .iter_mut()
                .filter_map(|server| server.process.as_mut())
                .for_each(Process::assert_running);
            self.request(Method::GET, "/readyz", "").is_ok()
        });
    }

    /// Waits until one server in particular can read from etcd.
    pub fn await_server(&self, index: usize) {
        let client = admin_client(&self.node, &self.runtime, self.servers[index].host.address);
        let read = || {
            client.request_text(
                http::Request::get("/api/v1/namespaces?limit=1&timeout=2s")
                    .body(Vec::new())
                    .unwrap(),
            )
        };
        eventually("the API server answers", || {
            self.admin_host.enter(|| self.runtime.block_on(read())).is_ok()
        });
    }

    /// Drops the agent's packets to the first server, and nobody else's.
    pub fn cut_off_node(&self, is_enabled: bool) {
        let chain = format!(
            "chain cut {{\ntype filter hook input priority 0\nip saddr {GATEWAY} tcp dport {PORT} \
             drop\n}}"
        );
        self.servers[0].host.nft("cut", if is_enabled { &chain } else { "" });
    }

    /// Drops the packets between one server and etcd.
    pub fn cut_off_etcd(&self, index: usize, is_enabled: bool) {
        let chain = "chain sent {\ntype filter hook output priority 0\ntcp dport 2379 drop\n}\n\
                     chain received {\ntype filter hook input priority 0\ntcp sport 2379 drop\n}";
        self.servers[index].host.nft("etcd", if is_enabled { chain } else { "" });
    }

    pub fn back_up_etcd(&self) {
        self.etcd.signal(Signal::SIGSTOP);
        self.node.run(&format!("cp -r {0}/etcd {0}/etcd-backup", self.node.root.display()));
        self.etcd.signal(Signal::SIGCONT);
    }

    /// Puts the backup in place, with the first server stopped meanwhile.
    pub fn restore_etcd(&mut self) {
        self.stop(0);
        self.etcd.signal(Signal::SIGKILL);
        self.etcd.wait();
        let [data, backup] = ["etcd", "etcd-backup"].map(|name| self.node.root.join(name));
        fs::remove_dir_all(&data).and_then(|()| fs::rename(backup, data)).unwrap();
        self.etcd = start_etcd(&self.node);
        self.restart();
    }

    /// The TCP connections that the node has to the first server.
    pub fn count_node_connections(&self) -> usize {
        let filter = format!("state established dst {}:{PORT}", self.address());
        self.node.run(&format!("ss --no-header --tcp --numeric {filter}")).lines().count()
    }

    pub fn restart(&mut self) {
        self.stop(0);
        self.launch(0);
        self.await_ready();
    }

    pub fn address(&self) -> IpAddr {
        self.servers[0].host.address
    }

    /// Writes a kubeconfig for the first server. `user` is `admin` or `agent`.
    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        kubeconfig(&self.node, user, &url(self.address()))
    }

    pub fn request(&self, method: Method, path: &str, body: &str) -> kube::Result<String> {
        self.requests(vec![(method, path.to_owned(), body.to_owned())]).remove(0)
    }

    fn requests(&self, requests: Vec<(Method, String, String)>) -> Vec<kube::Result<String>> {
        use futures::StreamExt;
        let send = |(method, path, body): (Method, String, String)| {
            let kind = if method == Method::PATCH {
                "application/apply-patch+yaml"
            } else {
                "application/json"
            };
            let request =
                http::Request::builder().method(method).uri(path).header("content-type", kind);
            self.client.request_text(request.body(body.into_bytes()).unwrap())
        };
        self.admin_host.enter(|| {
            self.runtime.block_on(futures::stream::iter(requests).map(send).buffered(16).collect())
        })
    }

    /// Calls `take` with each line of a response as it arrives.
    pub fn stream(&self, path: &str, kind: &str, mut take: impl FnMut(&[u8]) + Send) {
        use futures::AsyncBufReadExt;
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let client = admin_client(&self.node, &runtime, self.address());
        let request = http::Request::get(path).header("accept", kind).body(Vec::new()).unwrap();
        let read = async {
            let mut body = std::pin::pin!(client.request_stream(request).await.unwrap());
            let mut part = Vec::new();
            while body.read_until(b'\n', &mut part).await.unwrap() > 0 {
                take(&std::mem::take(&mut part));
            }
        };
        self.admin_host.enter(|| runtime.block_on(read));
    }

    /// Replaces an object that exists. This costs the server less than `apply`.
    pub fn replace(&self, object: &Value) {
        self.request(Method::PUT, &object_path(object), &object.to_string()).unwrap();
    }

    pub fn apply(&self, object: &Value) {
        self.apply_all(std::slice::from_ref(object));
    }

    /// Creates or replaces the objects, several at a time.
    pub fn apply_all(&self, objects: &[Value]) {
        let patch = |object, part| {
            (
                Method::PATCH,
                format!("{}{part}?fieldManager=lab&force=true", object_path(object)),
                object.to_string(),
            )
        };
        let with_status = objects.iter().filter(|object| object.get("status").is_some());
        for requests in [
            Vec::from_iter(objects.iter().map(|object| patch(object, ""))),
            with_status.map(|object| patch(object, "/status")).collect(),
        ] {
            self.requests(requests).into_iter().for_each(|result| drop(result.unwrap()));
        }
    }

    /// Creates objects that have no status. This costs the server less than `apply_all`.
    pub fn create_all(&self, objects: &[Value]) {
        let post = |object: &Value| {
            let path = object_path(object);
            (Method::POST, path.rsplit_once('/').unwrap().0.to_owned(), object.to_string())
        };
        let results = self.requests(objects.iter().map(post).collect());
        results.into_iter().for_each(|result| drop(result.unwrap()));
    }

    pub fn apply_yaml(&self, text: &str) {
        serde_saphyr::from_multiple::<Value>(text)
            .unwrap()
            .iter()
            .for_each(|object| self.apply(object));
    }

    pub fn allows(&self, user: &str, attributes: Value) -> bool {
        let review = json!({"spec": {"user": user, "resourceAttributes": attributes}});
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        let verdict = self.request(Method::POST, path, &review.to_string()).unwrap();
        serde_json::from_str::<Value>(&verdict).unwrap()["status"]["allowed"] == true
    }

    /// Removes from the agent's ClusterRole one resource, or the ConfigMap of this name, and waits
    /// for that to take effect.
    pub fn revoke_permission(&self, resource: &str) {
        let mut objects = serde_saphyr::from_multiple::<Value>(RBAC).unwrap();
        let role = objects.iter_mut().find(|object| object["kind"] == "ClusterRole").unwrap();
        let take = |rule: &mut Value| {
            let mut permission = json!({"verb": "list", "group": rule["apiGroups"][0], "resource": rule["resources"][0]});
            let (list, field) = match rule.get("resourceNames") {
                Some(_) => ("resourceNames", "name"),
                None => ("resources", "resource"),
            };
            let entry = rule[list].as_array_mut()?.iter_mut().find(|entry| *entry == resource)?;
            permission[field] = std::mem::replace(entry, json!("nothing"));
            Some(permission)
        };
        let permission = role["rules"].as_array_mut().unwrap().iter_mut().find_map(take).unwrap();
        self.apply(role);
        eventually(&format!("{resource} is withheld"), || !self.allows(AGENT, permission.clone()));
    }

    pub fn delete(&self, object: &Value) {
        self.request(Method::DELETE, &object_path(object), r#"{"gracePeriodSeconds": 0}"#).unwrap();
    }
}

fn start_etcd(node: &Namespace) -> Process {
    let flags = format!(
        "--data-dir={}/etcd --listen-client-urls=http://{GATEWAY}:2379 --advertise-client-urls=http://{GATEWAY}:2379 \
         --listen-peer-urls=http://127.0.0.1:2380 --initial-advertise-peer-urls=http://127.0.0.1:2380 \
         --initial-cluster=default=http://127.0.0.1:2380",
        node.root.display()
    );
    Process::start(node.command("etcd").args(flags.split_whitespace()))
}

pub(crate) fn admin_client(node: &Namespace, runtime: &Runtime, server: IpAddr) -> kube::Client {
    let file = Kubeconfig::read_from(kubeconfig(node, "admin", &url(server))).unwrap();
    let options = KubeConfigOptions::default();
    runtime.block_on(async {
        kube::Config::from_custom_kubeconfig(file, &options).await.unwrap().try_into().unwrap()
    })
}

fn object_path(object: &Value) -> String {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let root = if text("/apiVersion") == "v1" { "api" } else { "apis" };
    let scope = Some(text("/metadata/namespace"))
        .filter(|namespace| !namespace.is_empty())
        .map(|namespace| format!("namespaces/{namespace}/"))
        .unwrap_or_default();
    let plural = format!("{}s", text("/kind").to_lowercase()).replace("policys", "policies");
    format!("/{root}/{}/{scope}{plural}/{}", text("/apiVersion"), text("/metadata/name"))
}

pub fn kubeconfig(node: &Namespace, user: &str, url: &str) -> PathBuf {
    let files = node.root.join("api");
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
        "clusters": [{"name": "lab", "cluster": {"server": url, "certificate-authority": files.join("tls.crt")}}],
        "users": [{"name": user, "user": {"tokenFile": files.join(format!("{user}.token"))}}],
    });
    node.write(&format!("api/{user}-{:x}.kubeconfig", rand::random::<u32>()), config.to_string())
}
