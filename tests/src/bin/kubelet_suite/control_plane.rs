//! etcd, the API server, the scheduler and the controller manager. They run outside the guest, at
//! full speed, and `kubectl` and `helm` beside them.

use std::{env, path::Path, process::Command};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use reflex_lab::{
    namespace::Namespace,
    process::{self, Process},
};
use serde_json::{Value, json};

use crate::wait::wait_until;

/// The guest's only neighbour.
pub const ADDRESS: &str = "192.0.2.1";
const SERVICE_ADDRESS: &str = "10.96.0.1";

pub struct ControlPlane {
    host: Namespace,
    _servers: [Process; 4],
}

/// Pods verify the server by its Service's address, against the authority that they are given.
fn write_credentials(host: &Namespace) {
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "lab authority");
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let names = CertificateParams::new([ADDRESS, SERVICE_ADDRESS].map(String::from)).unwrap();
    host.write("lab/ca.crt", authority.pem());
    host.write("tls.crt", names.signed_by(&key, &authority).unwrap().pem());
    host.write("tls.key", key.serialize_pem());
    host.write("tls.pub", key.public_key_pem());
    host.write("tokens.csv", "admin-token,admin,1,system:masters\n");
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin", "namespace": "shop"}}],
        "clusters": [{"name": "lab", "cluster": {"server": format!("https://{ADDRESS}:6443"), "certificate-authority": "ca.crt"}}],
        "users": [{"name": "admin", "user": {"token": "admin-token"}}],
    });
    host.write("lab/kubeconfig", config.to_string());
}

fn command(host: &Namespace, line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = host.command(words.next().unwrap());
    command.args(words).current_dir(&host.root);
    command.env("HOME", &host.root).env("KUBECONFIG", host.root.join("lab/kubeconfig"));
    // kubectl looks for its plugins on PATH.
    let plugin = env::var("LAB_PLUGIN").expect("`cargo xtask` sets LAB_PLUGIN");
    let folder = Path::new(&plugin).parent().unwrap().display();
    command.env("PATH", format!("{}:{folder}", env::var("PATH").unwrap()));
    command
}

/// A command's output, or all that it printed if it failed.
fn capture(command: &mut Command) -> Result<String, String> {
    let output = process::output(command);
    let [out, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if output.status.success() { Ok(out) } else { Err(out + &errors) }
}

impl ControlPlane {
    pub fn start(host: &Namespace) -> Self {
        write_credentials(host);
        let start = |line: &str| Process::start(&mut command(host, line));
        let mut etcd = start(
            "etcd --data-dir=etcd --listen-client-urls=http://127.0.0.1:2379 \
             --advertise-client-urls=http://127.0.0.1:2379 --listen-peer-urls=http://127.0.0.1:2380 \
             --initial-advertise-peer-urls=http://127.0.0.1:2380 --initial-cluster=default=http://127.0.0.1:2380",
        );
        let mut api_server = start(&format!(
            "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={ADDRESS} \
             --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv \
             --authorization-mode=RBAC --service-account-issuer=https://api.lab.example \
             --service-account-key-file=tls.pub --service-account-signing-key-file=tls.key \
             --service-cluster-ip-range=10.96.0.0/16 --allow-privileged \
             --kubelet-preferred-address-types=InternalIP"
        ));
        wait_until("the API server is ready", || {
            [&mut etcd, &mut api_server].into_iter().for_each(Process::assert_running);
            capture(&mut command(host, "kubectl get --raw /readyz")).is_ok()
        });
        let common = "--kubeconfig=lab/kubeconfig --leader-elect=false --secure-port=0";
        let scheduler = start(&format!("kube-scheduler {common}"));
        // An emulated node may be late with its lease, and is not to be evicted for it.
        let controllers = start(&format!(
            "kube-controller-manager {common} --root-ca-file=lab/ca.crt \
             --service-account-private-key-file=tls.key --flex-volume-plugin-dir=plugins \
             --node-monitor-grace-period=10m --node-startup-grace-period=10m"
        ));
        Self { host: host.clone(), _servers: [etcd, api_server, scheduler, controllers] }
    }

    /// Runs `kubectl` or `helm` as the administrator. The line is split at whitespace.
    pub fn try_run(&self, line: &str) -> Result<String, String> {
        capture(&mut command(&self.host, line))
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.try_run(line).unwrap_or_else(|text| panic!("`{line}` failed: {text}"))
    }

    /// Runs a script in bash, which stops at the first command that fails.
    #[track_caller]
    pub fn run_script(&self, script: &str) -> String {
        capture(command(&self.host, "bash -exc").arg(script))
            .unwrap_or_else(|text| panic!("the script failed: {text}"))
    }

    /// Runs a script in busybox's shell, in a pod of the namespace `shop`.
    #[track_caller]
    pub fn exec(&self, pod: &str, script: &str) -> String {
        let mut exec = command(&self.host, &format!("kubectl exec {pod} -c main -- busybox sh -c"));
        capture(exec.arg(script))
            .unwrap_or_else(|text| panic!("`{script}` failed in {pod}: {text}"))
    }

    /// An object, such as `pod/client`, or null if there is none.
    pub fn get(&self, object: &str) -> Value {
        let text = self.run(&format!("kubectl get {object} --ignore-not-found -o json"));
        if text.is_empty() { Value::Null } else { serde_json::from_str(&text).unwrap() }
    }

    pub fn apply(&self, objects: &[Value]) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        let file = self.host.write("objects.json", list.to_string());
        self.run(&format!("kubectl apply --validate=false -f {}", file.display()));
    }
}
