//! Kubeconfigs with mistakes in them, and proxies.

use std::{
    fs,
    io::{self, Write},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    thread,
};

use reflex_lab::{
    agent::{self, Agent, CommandOutput},
    api::{ControlPlane, PORT},
    api_front::read_head,
    namespace::Namespace,
    node::Node,
};

use crate::checks::assert_contains;

const SECRET: &str = "s3cr3t";
const KUBECONFIG: &str = "apiVersion: v1
kind: Config
current-context: lab
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
clusters:
- name: lab
  cluster:
    server: http://127.0.0.1:1
users:
- name: lab
  user:
    token: s3cr3t
";

#[test]
fn a_mistake_in_the_credentials_is_named_and_no_secret_is_printed() {
    let node = Node::default();
    let user = |fields: &str| KUBECONFIG.replace("token: s3cr3t", fields);
    let plugin = |script: &str| user(&format!("exec: {{command: sh, args: [-c, '{script}']}}"));
    let cluster =
        |field: &str| KUBECONFIG.replace("    server", &format!("    {field}\n    server"));
    for (text, cause) in [
        (user("token: s3cr3t\n   oops: ["), "at line 13"),
        (user("token: \"s3cr3t"), "at line 12"),
        (user("token: [s3cr3t]"), "at line 12"),
        (user("as-groups: s3cr3t"), "at line 12"),
        (user("exec: {command: sh, interactiveMode: s3cr3t}"), "at line 12"),
        (user("token: \"s3cr3t\\n\\x01\""), "line break"),
        (user("tokenFile: s3cr3t"), "the token file is unreadable"),
        (
            user("client-certificate-data: AAAA\n    client-key: s3cr3t"),
            "`client-key` is unreadable",
        ),
        (user("client-certificate-data: AAAA\n    client-key-data: s3cr3t!"), "is not base64"),
        (plugin("echo s3cr3t; echo s3cr3t >&2; exit 3"), "plugin failed with exit status: 3"),
        (plugin("echo \"{status: {token: s3cr3t\""), "a valid ExecCredential"),
        (KUBECONFIG.replace("http://", ""), "write it as https://HOST:PORT"),
        (KUBECONFIG.replace("//", "//me:12/s3cr3t@"), "write it as https://HOST:PORT"),
        (cluster("proxy-url: ftp://me:s3cr3t@127.0.0.1:2"), "cannot use the proxy"),
        (cluster("proxy-url: http://s3cr3t:12/x@127.0.0.1:2"), "cannot use the proxy"),
    ] {
        let flags = format!("--kubeconfig {}", node.write("kubeconfig", &text).display());
        for command in ["run --log trace", "doctor"] {
            let output = agent::run_command(&node, &format!("{command} {flags}")).expect_failure();
            assert_contains(&output, &[cause]);
            assert!(!output.contains(SECRET), "{output}");
        }
    }
    let token_file = format!("tokenFile: {}", node.write("token", "s3cr3t\r\n").display());
    for (text, cause) in [
        (user(&token_file), "Connection refused"),
        (KUBECONFIG.replace("//", "//me:s3cr3t@"), "http://127.0.0.1:1/ does not work"),
        (cluster("proxy-url: http://me:s3cr3t@127.0.0.1:2"), "the proxy http://127.0.0.1:2/"),
        (cluster("proxy-url: socks5://me:s3cr3t@127.0.0.1:2"), "the proxy socks5://127.0.0.1:2/"),
    ] {
        let flags =
            format!("--log trace --kubeconfig {}", node.write("kubeconfig", text).display());
        let agent = Agent::launch(&node, &flags);
        agent.await_log(cause);
        assert!(!agent.log().contains(SECRET), "{}", agent.log());
    }
    let mut doctor = agent::command(&node, "doctor");
    let output =
        CommandOutput::capture(doctor.env("REFLEX_KUBECONFIG", KUBECONFIG)).expect_failure();
    assert!(output.contains("given for its path") && !output.contains(SECRET), "{output}");
}

/// Starts a proxy on port 3128 that tunnels to `target` alone. Returns the head of each request.
fn start_proxy(place: &Namespace, target: String) -> mpsc::Receiver<Vec<String>> {
    let listener = place.enter(|| TcpListener::bind("0.0.0.0:3128")).unwrap();
    let (heads, received) = mpsc::channel();
    let place = place.clone();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            heads.send(read_head(&client)).unwrap();
            let server = place.enter(|| TcpStream::connect(&target)).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().unwrap());
                thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });
    received
}

#[test]
fn https_proxy_is_used_unless_no_proxy_names_the_server() {
    let node = Node::default();
    let api = ControlPlane::start(&node, 1);
    let proxy = node.add_pod();
    let target = format!("{}:{PORT}", api.address());
    let heads = start_proxy(&proxy, target.clone());
    let token = fs::read_to_string(node.root.join("api/agent.token")).unwrap();
    for (exceptions, is_proxied) in [("a.example", true), ("a.example,10.244.0.0/16", false)] {
        let flags = format!("run --log trace --kubeconfig {}", api.kubeconfig("agent").display());
        let mut command = agent::command(&node, &flags);
        command.env("HTTPS_PROXY", format!("http://me:{SECRET}@{}", proxy.port(3128)));
        let agent = Agent::from_command(&node, command.env("NO_PROXY", exceptions))
            .wait_until_ok("/readyz");
        let tunnels = Vec::from_iter(heads.try_iter());
        assert_eq!(tunnels.len(), usize::from(is_proxied));
        let encoded = "bWU6czNjcjN0";
        for head in tunnels {
            assert_contains(&head.join(" "), &[&format!("CONNECT {target}"), encoded]);
        }
        assert!(![SECRET, encoded, &token].iter().any(|secret| agent.log().contains(secret)));
        agent.terminate();
    }
}
