//! `status`, `explain` and `dump`, against a running agent.

use std::os::unix::fs::PermissionsExt;

use hickory_proto::{
    op::ResponseCode,
    rr::{Name, RecordType},
    serialize::txt::Parser,
};
use reflex_lab::{
    agent::{self, Agent, CommandOutput},
    backend::set_black_hole,
    client::{Client, shop_fqdn},
    cluster::{Cluster, ManifestCluster, WEB},
    eventually,
    node::{DNS, Pod},
    objects,
    process::{self, Process},
    scripted::{address_of, answer_as_internet, reply_to},
    text::contains_whole,
};
use serde_json::{Value, json};

use crate::checks::{assert_contains, parse_json_lines};

const COREFILE: &str = ".:53 {
    rewrite name exact old.example new.example
    kubernetes cluster.local in-addr.arpa ip6.arpa
    forward . /etc/resolv.conf
}";

/// A cluster with a Corefile rule, a pod that opts out, and every kind of Service and zone.
fn varied_cluster() -> (Cluster, Pod, Agent) {
    let cluster = Cluster::start("rewrite name exact old.example new.example");
    let node = &cluster.node;
    let opted_out_pod = cluster.node.add_pod();
    let mut opted_out = objects::pod("shy", &opted_out_pod);
    opted_out["metadata"]["annotations"] = json!({"reflex.dns/intercept": "false"});
    cluster.api.apply_all(&[
        opted_out,
        objects::config_map("kube-system/coredns", json!({"Corefile": COREFILE})),
        objects::headless("db"),
        objects::slice("db", &[("db-0", [10, 244, 7, 1].into())]),
        objects::external_name("pay", "pay.example"),
    ]);
    node.write("etc/resolv.conf", "nameserver 192.0.2.1\nsearch corp.test\n");
    let flags =
        format!("--stub-zone own.example={} --nxdomain ads.example", cluster.upstream.address);
    let agent = cluster.start_agent(&flags);
    (cluster, opted_out_pod, agent)
}

#[test]
fn status_and_explain_say_what_really_happens() {
    let (cluster, _opted_out_pod, agent) = varied_cluster();
    let node = &cluster.node;
    let client = Client::new(&cluster.pod);
    let run = |words: &str| agent::run_command(node, words).expect_success();

    // Each name is explained and then asked for three times, as it goes from cold to hot.
    for (name, behind) in [
        (shop_fqdn("web"), "Service shop/web"),
        (shop_fqdn("gone"), "no Service shop/gone"),
        (shop_fqdn("db-0.db"), "EndpointSlice shop/db-ipv4, 1 ready"),
        (shop_fqdn("a.b.c.web"), "Service shop/web"),
        ("nowhere.svc.cluster.local.".to_owned(), "no Namespace nowhere"),
        (shop_fqdn("pay"), "an ExternalName"),
        ("old.example.".to_owned(), "Corefile line 2: rewrite name exact old.example"),
        ("a.own.example.".to_owned(), "--stub-zone own.example."),
        ("a.ads.example.".to_owned(), "--nxdomain ads.example."),
    ] {
        for _ in 0..3 {
            let step = &parse_json_lines(&run(&format!("explain {name} --pod shop/client --json")))
                [0]["steps"][0];
            let count = || {
                [agent.queries(&["answer"]), agent.metric("resolver_replies_total", &["backend"])]
            };
            let before = count();
            let summary = client.lookup(&name);
            let after = count();
            let by = match [after[0] > before[0], after[1] > before[1]] {
                [true, _] => "kernel",
                [_, true] if name.contains("own") => "stub zone",
                [_, true] => "cluster DNS",
                _ => "agent",
            };
            assert_eq!(step["by"], by, "{step}");
            assert!(
                contains_whole(&step["answer"].to_string(), &summary)
                    && contains_whole(&step["behind"].to_string(), behind),
                "{step}"
            );
            assert_eq!(
                step["backend"].is_null(),
                name.contains("own"),
                "a stub zone's names stay private"
            );
        }
    }
    let walk = run("explain api.example --pod shop/client");
    assert_contains(
        &walk,
        &[
            "api.example.shop.svc.cluster.local. A answer NXDOMAIN given by kernel",
            "api.example.corp.test. A",
            "says the same",
            &address_of("api.example").to_string(),
        ],
    );
    assert_eq!(walk.matches("given by").count(), 5);
    assert_contains(
        &run("explain web aaaa --pod shop/shy"),
        &["NODATA given by cluster DNS because shop/shy takes the ordinary path"],
    );
    assert_contains(
        &run(&format!("explain {WEB}")),
        &["IN PTR web.shop.svc.cluster.local. given by kernel"],
    );
    assert_contains(&run("explain a.ads.example."), &["DIFFERS"]);
    assert_contains(
        &agent::run_command(node, "explain web --pod shop/none").expect_failure(),
        &["no pod shop/none on node-1"],
    );

    set_black_hole(&cluster.backends[0], true);
    let dead = cluster.backends[0].port(53).to_string();
    eventually("the backend is down", || {
        client.lookup(&format!("n{}.example", rand::random::<u32>()));
        run("status")
            .lines()
            .any(|line| line.split(' ').next() == Some(&dead) && line.contains("down"))
    });
    let served = format!("{} tc shop/client", cluster.pod.veth);
    assert_contains(
        &run("status"),
        &[
            "ready, mode serve",
            "cluster.local. is live",
            "1 served, 1 passed",
            "shop/shy opted_out",
            &served,
            "eth0 xdp",
        ],
    );
    let status = &parse_json_lines(&run("status --json"))[0];
    assert_eq!(status["queries"]["answer"], agent.queries(&["answer"]));
    assert_eq!(agent.metric("kernel_rcodes_total", &[]), agent.queries(&["answer"]));
    assert_eq!(agent.metric("kernel_rcodes_total", &["NXDOMAIN"]), 7);
    assert_eq!(agent.metric("miss_duration_seconds_count", &[]), agent.queries(&["punt"]));
    assert!(
        status["zone"]["age_seconds"].is_number()
            && status["maps"][0]["entries"].as_u64() > Some(10)
    );
}

/// A Pod of the node that has these fields in its spec, and no address.
fn pod_with(name: &str, spec: &Value, phase: &str, template: &Pod) -> Value {
    let mut pod = objects::pod(name, template);
    pod["spec"].as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    pod["status"] = json!({"phase": phase});
    pod
}

#[test]
fn explain_tries_the_names_that_glibc_does_under_each_dns_policy() {
    const SEARCH: &str = "shop.svc.cluster.local svc.cluster.local cluster.local corp.test";
    let cluster = Cluster::start("");
    let node = &cluster.node;
    node.write("etc/resolv.conf", "nameserver 192.0.2.1\nsearch corp.test\noptions ndots:2\n");
    cluster.internet.set_script(|received| match received.name.ends_with(".broken.test.") {
        true => vec![reply_to(&received.query, ResponseCode::ServFail)],
        false => answer_as_internet(received),
    });
    let ndots = |value: &str| json!([{"name": "ndots", "value": value}]);
    let own = |searches: &[&str], options: Value| {
        let config = json!({"nameservers": [DNS], "searches": searches, "options": options});
        json!({"dnsPolicy": "None", "dnsConfig": config})
    };
    // Each spec, and the rest of the resolv.conf that a kubelet writes for it.
    let cases = [
        (json!({}), format!("search {SEARCH}\noptions ndots:5")),
        (
            json!({"dnsConfig": {"searches": ["corp.test", "more.test"], "options": ndots("1")}}),
            format!("search {SEARCH} more.test\noptions ndots:1"),
        ),
        (
            json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"}),
            format!("search {SEARCH}\noptions ndots:5"),
        ),
        (
            own(&["broken.test", "b.test"], ndots("2")),
            "search broken.test b.test\noptions ndots:2".into(),
        ),
        (
            own(&["b.test"], json!([{"name": "no-tld-query"}])),
            "search b.test\noptions no-tld-query".into(),
        ),
        (own(&["b.test"], ndots("0")), "search b.test\noptions ndots:0".into()),
    ];
    let pods = cases.iter().enumerate();
    let pods =
        pods.map(|(at, (spec, _))| pod_with(&format!("p{at}"), spec, "Running", &cluster.pod));
    cluster.api.apply_all(&Vec::from_iter(pods));
    cluster.api.apply_all(&[
        pod_with("default", &json!({"dnsPolicy": "Default"}), "Running", &cluster.pod),
        pod_with("host", &json!({"hostNetwork": true}), "Running", &cluster.pod),
    ]);
    let _agent = cluster.start_agent("");
    let run = |words: &str| agent::run_command(node, words).expect_success();
    let trace = Process::start(&mut agent::command(node, "trace --json --pod shop/client"));
    trace.await_log("\n");

    for (at, (spec, rest)) in cases.iter().enumerate() {
        cluster.pod.write("etc/resolv.conf", format!("nameserver {DNS}\n{rest}\n"));
        for name in
            [format!("missing{at}a"), format!("missing{at}b.x"), format!("missing{at}c.x.y")]
        {
            process::output(cluster.pod.command("getent").args(["ahostsv4", &name]));
            Client::new(&cluster.pod).lookup(&format!("after-{name}"));
            trace.await_log(&format!("after-{name}"));
            let asked = || {
                let mut items = parse_json_lines(trace.log().rsplit_once('\n').unwrap().0);
                items.sort_by_key(|it| {
                    it["time"].as_str().map(|it| it.trim_end_matches('Z').to_owned())
                });
                items.retain(|it| it["name"].as_str().is_some_and(|it| it.starts_with(&name)));
                let mut names = Vec::from_iter(items.iter().map(|it| it["name"].clone()));
                names.dedup();
                names
            };
            let told = parse_json_lines(&run(&format!("explain {name} --pod shop/p{at} --json")));
            let steps = told[0]["steps"].as_array().unwrap().iter();
            assert_eq!(Vec::from_iter(steps.map(|it| it["name"].clone())), asked(), "{spec}");
        }
    }
    eventually("the node is served", || run("status").contains("Node      served"));
    assert_contains(&run("explain web --pod shop/p2"), &["is served (node)", "given by kernel"]);
    for pod in ["default", "host"] {
        let text = run(&format!("explain web.shop --pod shop/{pod}"));
        let order = "in order: web.shop.corp.test. web.shop.";
        assert_contains(&text, &["ndots:2", "asks 192.0.2.1, which is not cluster DNS", order]);
        assert!(!text.contains("given by"), "{text}");
    }
}

#[test]
fn only_pods_that_run_on_the_node_are_listed_or_traced() {
    let cluster = Cluster::start("");
    let node = &cluster.node;
    let on_host = json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"});
    cluster.api.apply_all(&[
        pod_with("done", &json!({}), "Succeeded", &cluster.pod),
        pod_with("crashed", &json!({}), "Failed", &cluster.pod),
        pod_with("host", &on_host, "Running", &cluster.pod),
    ]);
    let agent = cluster.start_agent("");
    for words in ["status", "status --json"] {
        let text = agent::run_command(node, words).expect_success();
        assert!(
            text.contains("shop/host")
                && !text.contains("shop/done")
                && !text.contains("shop/crashed")
        );
    }
    for (words, why) in [
        ("trace --pod shop/none", "there is no pod shop/none on node-1"),
        ("top --pod shop/none", "there is no pod shop/none on node-1"),
        ("trace --pod client", "no pod of the namespace client on node-1"),
        ("trace --pod shop/done", "shop/done has finished"),
        ("explain web --pod shop/done", "shop/done has finished"),
    ] {
        assert_contains(&agent::run_command(node, words).expect_failure(), &[why]);
    }
    agent.await_lookup(&["node", "record"], &Client::new(node), &shop_fqdn("web"), WEB);
    let mut trace =
        Process::start(&mut agent::command(node, "trace --pod shop/host --name from- --count 1"));
    trace.await_log("VERDICT");
    Client::new(&cluster.pod).lookup(&shop_fqdn("from-pod"));
    Client::new(node).lookup(&shop_fqdn("from-node"));
    assert!(trace.wait().success());
    assert_contains(&trace.log(), &["note: shop/host is on the host's network", "from-node"]);
}

#[test]
fn dump_is_zone_text_of_all_three_maps() {
    let cluster = ManifestCluster::default();
    let _agent = cluster.start_agent("");
    for name in ["many-1.example", "many-15.example", "many-28.example"].repeat(2) {
        Client::new(&cluster.pod).lookup(name);
    }
    let text = agent::run_command(&cluster.node, "dump").expect_success();
    assert_contains(
        &text,
        &[
            "; web.shop.svc.cluster.local. AAAA NODATA",
            "denied by proof",
            "5 IN SRV 0 100 80 web.shop.svc.cluster.local.",
            "198.19.0.28 ; hot",
        ],
    );
    let (_, sets) = Parser::new(text.as_str(), None, Some(Name::root())).parse().unwrap();
    assert_eq!(sets.keys().filter(|key| key.record_type == RecordType::PTR).count(), 3);
    let stored =
        parse_json_lines(&agent::run_command(&cluster.node, "dump --json").expect_success());
    let hot = stored
        .iter()
        .filter(|entry| entry["kind"] == "hot")
        .map(|entry| entry["records"].as_array().unwrap().len());
    assert_eq!(Vec::from_iter(hot), [1, 15, 28]);
}

#[test]
fn only_root_reaches_the_agent_and_each_failure_has_its_fix() {
    let cluster = ManifestCluster::default();
    let node = &cluster.node;
    assert_contains(
        &agent::run_command(node, "status").expect_failure(),
        &["no agent is running", "--state-dir"],
    );
    // The path is longer than a Unix socket's address may be.
    let folder = node.root.join("long".repeat(40));
    let agent = cluster.start_agent(&format!("--state-dir {}", folder.display()));
    let socket = folder.join("control.sock");
    let status = format!("status --state-dir {}", folder.display());
    assert_contains(&agent::run_command(node, &status).expect_success(), &["ready"]);
    // A file that this process writes may be held open by another test's child, and cannot run then.
    let copy = node.root.join("dns-agent");
    node.run(&format!("cp {} {}", agent::program(), copy.display()));
    std::fs::set_permissions(&copy, PermissionsExt::from_mode(0o755)).unwrap();
    for mode in [socket.metadata().unwrap().permissions().mode(), 0o777] {
        std::fs::set_permissions(&socket, PermissionsExt::from_mode(mode)).unwrap();
        let mut nobody = node.command("setpriv");
        nobody
            .args(["--reuid=65534", "--regid=65534", "--clear-groups"])
            .arg(&copy)
            .args(status.split(' '));
        assert_contains(&CommandOutput::capture(&mut nobody).expect_failure(), &["only root"]);
    }
    drop(agent);
    assert_contains(&agent::run_command(node, &status).expect_failure(), &["no agent is running"]);
    assert_contains(
        &agent::run_command(node, "--version").expect_success(),
        &[env!("CARGO_PKG_VERSION")],
    );
    node.run_with("bash -n", &agent::run_command(node, "completions bash").expect_success());
}
