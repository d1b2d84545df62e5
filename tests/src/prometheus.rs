//! A real Prometheus server that scrapes agents and evaluates rules.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use serde_json::{Value, json};

use crate::{eventually, millis, namespace::Namespace, process::Process};

const ADDRESS: &str = "127.0.0.1:9090";
const INTERVAL: &str = "500ms";

/// An agent that listens on every address of its node.
pub struct Target<'a> {
    pub instance: &'a str,
    pub node: &'a Namespace,
    /// It is scraped once for each.
    pub jobs: Vec<&'a str>,
}

pub struct Prometheus {
    namespace: Namespace,
    _process: Process,
}

impl Prometheus {
    /// The lab's nodes all have the same addresses, so each gets a link of its own to the server.
    pub fn start(targets: &[Target], rules: &str) -> Self {
        let namespace = Namespace::default();
        let mut groups = Vec::new();
        for (number, Target { instance, node, jobs }) in targets.iter().enumerate() {
            namespace.ip(&format!(
                "link add node{number} up type veth peer name monitor netns {}
                 address add 172.31.{number}.1/30 dev node{number}",
                node.path()
            ));
            node.ip(&format!("address add 172.31.{number}.2/30 dev monitor\nlink set monitor up"));
            groups.extend(jobs.iter().map(|job| {
                json!({"targets": [format!("172.31.{number}.2:9453")], "labels": {"job": job, "instance": instance}})
            }));
        }
        let config = json!({
            "global": {"scrape_interval": INTERVAL, "evaluation_interval": INTERVAL},
            "rule_files": [namespace.write("rules.yaml", rules)],
            "scrape_configs": [{"job_name": "agents", "static_configs": groups}],
        });
        let mut command = namespace.command("prometheus");
        command.arg("--config.file").arg(namespace.write("prometheus.yaml", config.to_string()));
        command.arg("--storage.tsdb.path").arg(namespace.root.join("data"));
        let mut process = Process::start(command.args(["--web.listen-address", ADDRESS]));
        eventually("Prometheus is ready", || {
            process.assert_running();
            process.log().contains("Server is ready to receive web requests")
        });
        Self { namespace, _process: process }
    }

    /// The `data` of a route under `/api/v1`. Panics if the server refuses the request.
    #[track_caller]
    pub fn get(&self, route: &str) -> Value {
        let mut stream = self.namespace.enter(|| TcpStream::connect(ADDRESS)).unwrap();
        stream.set_read_timeout(Some(millis(30_000))).unwrap();
        stream.write_all(format!("GET /api/v1/{route} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        let (_, body) = response.split_once("\r\n\r\n").unwrap();
        let mut body: Value = serde_json::from_str(body).unwrap();
        assert_eq!(body["status"], "success", "{body}");
        body["data"].take()
    }

    /// The series that an expression gives now, each with its `metric` and `value`.
    #[track_caller]
    pub fn query(&self, expression: &str) -> Vec<Value> {
        let encoded = String::from_iter(expression.bytes().map(|byte| format!("%{byte:02x}")));
        serde_json::from_value(self.get(&format!("query?query={encoded}"))["result"].take())
            .unwrap()
    }
}
