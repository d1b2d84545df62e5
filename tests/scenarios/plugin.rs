//! `kubectl reflex`, with a real `kubectl`, API server and agents.
//!
//! The lab has no kubelet, so a script stands in for the last hop of `kubectl exec`. The kubelet
//! suite runs that hop too.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use reflex_lab::{
    agent::{self, CommandOutput},
    client::{Client, shop_fqdn},
    cluster::{Cluster, ManifestCluster, WEB},
    eventually, millis,
    namespace::Namespace,
    node, objects, process,
};
use serde_json::{Value, json};

use crate::checks::assert_contains;

/// It runs `hops/POD` in place of an `exec` in that pod, if there is such a file.
const KUBECTL: &str = r#"#!/bin/sh
for word; do [ "$word" = -- ] && break; pod=$word; done
if [ "$1" = exec ] && [ -e "$HOME/hops/$pod" ]; then
    while [ "$1" != dns-agent ]; do shift; done
    shift
    echo "$@" >> "$HOME/arguments"
    . "$HOME/hops/$pod"
fi
PATH=${PATH#*:} exec kubectl "$@"
"#;

/// An agent that has no `flush`, and whose status has only the oldest keys.
const OLD_AGENT: &str = r#"[ "$1" = flush ] && { echo "error: unrecognized subcommand 'flush'" >&2; exit 2; }
echo '{"version": "0.0.9", "node": "old", "ready": true, "mode": "serve"}'; exit"#;

struct Workstation<'a>(&'a Cluster);

impl Workstation<'_> {
    fn command(&self, user: &str, words: &str) -> Command {
        let Cluster { node, api, .. } = self.0;
        let plugin = std::env::var("LAB_PLUGIN").expect("`cargo xtask` sets LAB_PLUGIN");
        let path = format!("{}/bin:{}", node.root.display(), std::env::var("PATH").unwrap());
        let mut command = node.command(plugin);
        command.env("HOME", &node.root).env("PATH", path);
        command.arg("--kubeconfig").arg(api.kubeconfig(user)).args(words.split_whitespace());
        command
    }

    fn run(&self, words: &str) -> CommandOutput {
        CommandOutput::capture(&mut self.command("admin", words))
    }

    #[track_caller]
    fn json(&self, words: &str) -> Value {
        let output = process::output(&mut self.command("admin", &format!("{words} --json")));
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    }

    /// The objects of a node with an agent's pod.
    fn node(&self, name: &str, pool: &str, hop: &str) -> [Value; 2] {
        self.0.node.write(&format!("hops/reflex-{name}"), hop);
        let labels = json!({"app.kubernetes.io/name": "reflex"});
        [
            json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": {"pool": pool}}}),
            json!({
                "apiVersion": "v1", "kind": "Pod",
                "metadata": {"namespace": "kube-system", "name": format!("reflex-{name}"), "labels": labels},
                "spec": {"nodeName": name, "hostNetwork": true, "containers": [{"name": "agent", "image": "none"}]},
                "status": {"phase": "Running"},
            }),
        ]
    }
}

/// Runs a command of the agent on a node, with the variables that its container would have.
fn hop_to(node: &Namespace, variables: &str) -> String {
    let command = agent::command(node, "");
    let own = command.get_envs().filter(|(name, _)| *name != "PATH");
    let own = own.map(|(name, value)| format!("{}={} ", name.display(), value.unwrap().display()));
    let (own, path, program) = (String::from_iter(own), node.path(), agent::program());
    format!("env {own} {variables} nsenter --net={path} {program} \"$@\"; exit")
}

#[test]
fn the_plugin_asks_every_node_and_names_those_that_do_not_answer() {
    let (cluster, second) = (Cluster::start(""), ManifestCluster::default());
    let script = cluster.node.write("bin/kubectl", KUBECTL);
    fs::set_permissions(script, fs::Permissions::from_mode(0o755)).unwrap();
    let plugin = Workstation(&cluster);
    assert_contains(&plugin.run("status").expect_failure(), &["there is no node"]);

    let kubeconfig = format!("REFLEX_KUBECONFIG={}", cluster.api.kubeconfig("agent").display());
    let first_hop = hop_to(&cluster.node, &kubeconfig);
    let second_hop =
        hop_to(&second.node, &format!("REFLEX_MANIFESTS={}", second.manifests.display()));
    let [mut first_node, first_pod] = plugin.node(node::NAME, "real", &first_hop);
    first_node["metadata"]["labels"]["reflex.dns/mode"] = "serve".into();
    cluster.api.apply_all(&[first_node, first_pod]);
    cluster.api.apply_all(&plugin.node("node-2", "real", &second_hop));
    let agent = cluster.start_agent("--mode observe");
    let _second_agent = second.start_agent("--mode observe");
    agent.await_lookup(&["answer"], &Client::new(&cluster.pod), &shop_fqdn("web"), WEB);
    // Its backends know no cluster name, so each of these answers would differ.
    let observed = Client::new(&second.pod);
    (0..5).for_each(|_| assert_eq!(observed.lookup(&shop_fqdn("web")), "NXDOMAIN"));

    real_nodes_answer(&plugin);
    commands_for_a_pod_find_its_node(&plugin);
    silent_nodes_are_named(&plugin);
    many_nodes_are_asked_a_few_at_a_time(&plugin, &second_hop);
    the_table_has_the_trial(&plugin);
    the_share_that_fails_leaves_out_nodes_that_cannot_tell(&plugin);
}

fn the_share_that_fails_leaves_out_nodes_that_cannot_tell(plugin: &Workstation) {
    for (mode, rate, share) in [("serve", 10, json!(0.5)), ("observe", 990, Value::Null)] {
        let recent = json!({"queries_per_second": rate, "failure_share": share});
        let status = json!({"version": "0.1.0", "ready": true, "mode": mode, "recent": recent});
        plugin.0.api.apply_all(&plugin.node(mode, "canary", &format!("echo '{status}'; exit")));
    }
    let both = plugin.run("status -l pool=canary").expect_success();
    assert_contains(&both, &["1000 a second, 50.0% failing on the nodes that serve"]);
    assert_eq!(plugin.json("status --node observe")["totals"]["failure_share"], Value::Null);
}

fn the_table_has_the_trial(plugin: &Workstation) {
    let table = plugin.run("status -l pool=real").expect_success();
    println!("{table}");
    assert_contains(&table, &["serve (label)", "observe on 1 node, serve on 1 node"]);
    assert_contains(&table, &["5 would differ", "web.shop.svc.cluster.local. A", WEB]);
    let twice = plugin.json("status --node node-2,many-000");
    assert_eq!(twice["totals"]["trial"]["answers"]["differs"], 10);
}

fn real_nodes_answer(plugin: &Workstation) {
    let chosen = plugin.json("status --node node-2 --context lab");
    assert_eq!(Vec::from_iter(chosen["nodes"].as_object().unwrap().keys()), ["node-2"]);
    for (words, error) in [
        ("status --node node-9", "there is no node \"node-9\""),
        ("status -l pool=none", "there is no node with the labels pool=none"),
        ("status --context other", "other"),
        ("status --agent-namespace shop", "--agent-namespace"),
        ("status --parallel 0", "--parallel"),
        ("flush a..b", "a..b"),
    ] {
        assert_contains(&plugin.run(words).expect_failure(), &[error]);
    }

    let checked = plugin.run("doctor --timeout 300").expect_success();
    assert_contains(&checked, &["Checked 2 nodes: 0 with problems"]);
    let calls = fs::read_to_string(plugin.0.node.root.join("arguments")).unwrap();
    assert_contains(&calls, &["doctor --json --timeout=100s"]);

    let client = Client::new(&plugin.0.pod);
    let asked = || plugin.0.internet.received("flushed.example.").len();
    let counts = ["flush other.example", "flush flushed.example", "flush --zone example", "flush"]
        .map(|words| {
            client.lookup("flushed.example");
            assert_contains(&plugin.run(words).expect_success(), &["dropped on 2 nodes"]);
            let before = asked();
            client.lookup("flushed.example");
            asked() > before
        });
    assert_eq!(counts, [false, true, true, true]);
}

fn commands_for_a_pod_find_its_node(plugin: &Workstation) {
    for words in ["explain web --pod shop/client", "explain web A -n shop --pod client"] {
        assert_contains(&plugin.run(words).expect_success(), &["web.shop.svc.cluster.local", WEB]);
    }
    let mut unscheduled = objects::pod("waiting", &plugin.0.pod);
    unscheduled["spec"]["nodeName"] = "".into();
    unscheduled.as_object_mut().unwrap().remove("status");
    plugin.0.api.apply(&unscheduled);
    for (words, error) in [
        ("explain web --pod shop/gone", "not found"),
        ("trace --pod shop/waiting", "the pod shop/waiting has no node yet"),
        ("top --node node-9", "cannot ask the node node-9: it has no agent pod"),
        ("explain web NOTATYPE --pod shop/client", "NOTATYPE"),
    ] {
        assert_contains(&plugin.run(words).expect_failure(), &[error]);
    }

    let (client, is_done) = (Client::new(&plugin.0.pod), AtomicBool::new(false));
    let outputs = thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..3000).take_while(|_| !is_done.load(Relaxed)) {
                client.lookup(&shop_fqdn("web"));
                thread::sleep(millis(20));
            }
        });
        let commands = ["trace --pod shop/client --name web --count 2", "top --pod shop/client"];
        let outputs = commands.map(|words| plugin.run(words));
        is_done.store(true, Relaxed);
        outputs
    });
    for output in outputs {
        assert_contains(&output.expect_success(), &["shop/client", "web.shop.svc.cluster.local"]);
    }
}

fn silent_nodes_are_named(plugin: &Workstation) {
    let api = &plugin.0.api;
    let [bare, _] = plugin.node("bare", "odd", "");
    let [crashing, mut crashing_pod] = plugin.node("crashing", "odd", "");
    crashing_pod["status"]["containerStatuses"] = json!([{
        "name": "agent", "image": "none", "imageID": "", "ready": false, "restartCount": 3,
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
    }]);
    let [mut down, down_pod] = plugin.node("down", "odd", "");
    down["status"] = json!({"conditions": [{"type": "Ready", "status": "Unknown"}]});
    api.apply_all(&[bare, crashing, crashing_pod, down, down_pod]);
    api.apply_all(&plugin.node("hung", "odd", "exec sleep 60"));
    api.apply_all(&plugin.node("garbled", "odd", "echo '<html>'; exit"));
    api.apply_all(&plugin.node("old", "old", OLD_AGENT));

    let text = plugin.run("status --timeout 3").expect_failure();
    println!("{text}");
    assert_contains(
        &text,
        &[
            "5 of 8 nodes did not answer",
            "bare: it has no agent pod",
            "crashing: its agent is not running: CrashLoopBackOff",
            "down: the node is not ready",
            "hung: no answer within 3 s",
            "garbled: its answer cannot be read",
            "0.0.9 on 1 node",
        ],
    );
    let flushed = plugin.run("flush -l pool!=odd").expect_failure();
    assert_contains(&flushed, &["dropped on 2 nodes", "old: its agent is too old for `flush`"]);

    // The agents' own account may list nodes and pods, and the API server refuses it an `exec`.
    fs::remove_file(plugin.0.node.root.join("hops/reflex-old")).unwrap();
    let role = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role",
        "metadata": {"namespace": "kube-system", "name": "get"},
        "rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}],
    });
    let binding = json!({
        "apiVersion": role["apiVersion"], "kind": "RoleBinding", "metadata": role["metadata"],
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "get"},
        "subjects": [{"kind": "ServiceAccount", "namespace": "kube-system", "name": "reflex"}],
    });
    api.apply_all(&[role, binding]);
    eventually("the exec is refused", || {
        let text = CommandOutput::capture(&mut plugin.command("agent", "flush --node old"));
        text.expect_failure().contains("old: forbidden: you need the right to create pods/exec")
    });
}

fn many_nodes_are_asked_a_few_at_a_time(plugin: &Workstation, hop: &str) {
    let counting = format!("echo + >> $HOME/calls; ({hop}); echo - >> $HOME/calls; exit");
    let nodes = (0..300).flat_map(|at| plugin.node(&format!("many-{at:03}"), "many", &counting));
    plugin.0.api.apply_all(&Vec::from_iter(nodes));
    let text = plugin.run("status -l pool=many --parallel 4").expect_success();
    assert_contains(&text, &["many-299", "observe on 300 nodes"]);
    assert!(text.lines().count() < 330, "{text}");
    let calls = fs::read_to_string(plugin.0.node.root.join("calls")).unwrap();
    let open = calls.lines().scan(0, |open, line| {
        *open += if line == "+" { 1 } else { -1 };
        Some(*open)
    });
    assert!(matches!(open.max(), Some(2..=4)), "{calls}");
}
