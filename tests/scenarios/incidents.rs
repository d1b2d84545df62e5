//! What `status`, `top`, `trace` and `explain` say while something is broken, and afterwards.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use hickory_proto::op::ResponseCode;
use reflex_lab::{
    agent,
    backend::set_black_hole,
    client::{Client, shop_fqdn},
    cluster::{Cluster, ManifestCluster, WEB},
    eventually, millis,
    namespace::Namespace,
    node::DNS,
    objects,
    process::Process,
    scripted::{ScriptedServer, address_of, answer, answer_as_internet, reply_to},
};
use serde_json::{Value, json};

use crate::checks::{assert_contains, assert_resolves, new_name, parse_json_lines};

fn run(node: &Namespace, words: &str) -> String {
    agent::run_command(node, words).expect_success()
}

fn json_of(node: &Namespace, words: &str) -> Value {
    parse_json_lines(&run(node, &format!("{words} --json"))).remove(0)
}

fn problems(node: &Namespace) -> String {
    json_of(node, "status")["problems"].to_string()
}

/// Waits for its first line, after which it misses no query.
fn start(node: &Namespace, words: &str) -> Process {
    let process = Process::start(&mut agent::command(node, words));
    process.await_log("\n");
    process
}

#[test]
fn status_leads_with_failing_outside_names_until_they_resolve_again() {
    let cluster = Cluster::start("");
    let node = &cluster.node;
    let _agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    assert!(run(node, "status").starts_with("All is well.\n"));
    let before = json_of(node, "status");
    assert_eq!((&before["problems"], &before["mode_source"]), (&json!([]), &json!("flag")));

    cluster.internet.set_script(|received| vec![reply_to(&received.query, ResponseCode::ServFail)]);
    for _ in 0..10 {
        assert_eq!(client.lookup(&new_name()), "SERVFAIL");
        (0..3).for_each(|_| assert_eq!(client.lookup(&shop_fqdn("web")), WEB));
    }
    let (text, status) = (run(node, "status"), json_of(node, "status"));
    assert!(text.starts_with("1 PROBLEM:"), "{text}");
    assert_contains(
        &text,
        &["10 of 10 forwarded queries failed", "25.0% failed", "Replies 30 NOERROR, 10 SERVFAIL"],
    );
    let recent = &status["recent"];
    assert_eq!(recent["rcodes"], json!({"NOERROR": 30, "SERVFAIL": 10}));
    assert_eq!((&recent["kernel_share"], &recent["failure_share"]), (&json!(0.75), &json!(0.25)));
    assert_eq!(
        (&status["queries"]["answer"], &status["queries"]["punt"]),
        (&json!(30), &json!(10))
    );
    let report = run(node, &format!("doctor {}", cluster.agent_flags("")));
    assert_contains(&report, &["WARNING agent", "forwarded queries failed"]);

    cluster.internet.set_script(answer_as_internet);
    eventually("the problem has passed", || {
        (0..20).for_each(|_| assert_resolves(&client, &new_name()));
        problems(node) == "[]"
    });

    let word = json!({"mode": "sreve"});
    cluster.api.apply(&objects::config_map("kube-system/reflex", word));
    eventually("the mode is unknown", || problems(node).contains("sreve"));
    assert_eq!(json_of(node, "status")["mode_source"], "config_map");
}

#[test]
fn status_names_dead_servers_and_a_service_without_endpoints() {
    let cluster = ManifestCluster::default();
    let node = &cluster.node;
    let stub = node.add_pod();
    let _server = ScriptedServer::start(&stub, 53);
    let _agent = cluster.start_agent(&format!("--stub-zone corp.example={}", stub.address));
    let client = Client::new(&cluster.pod).with_timeout(millis(100));
    let await_problem = |text: &str, is_listed: bool, zone: &str| {
        eventually(&format!("the listing of {text:?} is {is_listed}"), || {
            client.lookup(&format!("n{}.{zone}", rand::random::<u32>()));
            problems(node).contains(text) == is_listed
        });
    };
    let dead_zone =
        format!("All servers of the stub zone corp.example. are down: {}", stub.port(53));
    set_black_hole(&stub, true);
    await_problem(&dead_zone, true, "corp.example");
    assert!(!problems(node).contains("cluster DNS"));
    set_black_hole(&stub, false);
    await_problem(&dead_zone, false, "corp.example");

    set_black_hole(&cluster.backends[0], true);
    await_problem("Some backends of cluster DNS are down", true, "example");
    set_black_hole(&cluster.backends[1], true);
    await_problem("All backends of cluster DNS are down", true, "example");
    await_problem("Queries are left to cluster DNS, which does not answer", true, "example");
    cluster.write_manifest("dns", &objects::dns_service(&cluster.backends.each_ref(), 53)[..1]);
    await_problem("(kube-system/kube-dns) has no ready endpoint", true, "example");

    cluster.backends.iter().for_each(|backend| set_black_hole(backend, false));
    cluster.write_manifest("dns", &objects::dns_service(&cluster.backends.each_ref(), 53));
    await_problem("luster DNS", false, "example");
}

#[test]
fn another_node_cache_is_a_problem_for_serving_and_none_for_a_trial() {
    let cluster = ManifestCluster::default();
    let node = &cluster.node;
    node.nft("proxy", "");
    node.ip(&format!("link add nodelocaldns type bridge\naddress add {DNS}/32 dev nodelocaldns"));
    let _cache = ScriptedServer::bind(node, (DNS, 53).into());
    for (mode, is_problem) in [("observe", false), ("serve", true)] {
        let _agent = cluster.start_agent(&format!("--mode {mode}"));
        assert_contains(&run(node, "status"), &["another node cache owns it"]);
        assert_eq!(problems(node).contains("another node cache"), is_problem, "{mode}");
    }
}

#[test]
fn explain_shows_the_stale_answer_or_the_failure_that_a_client_gets() {
    let cluster = ManifestCluster::default();
    let node = &cluster.node;
    let stub = node.add_pod();
    let server = ScriptedServer::start(&stub, 53);
    let is_broken = Arc::new(AtomicBool::new(false));
    let in_script = is_broken.clone();
    server.set_script(move |received| match (&*received.name, in_script.load(Relaxed)) {
        (name, false) => {
            vec![answer(&received.query, ResponseCode::NoError, &[address_of(name)], 1)]
        }
        ("failing.corp.example.", _) => vec![reply_to(&received.query, ResponseCode::ServFail)],
        ("refused.corp.example.", _) => vec![reply_to(&received.query, ResponseCode::Refused)],
        ("silent.corp.example.", _) => Vec::new(),
        ("new.corp.example.", _) => vec![reply_to(&received.query, ResponseCode::ServFail)],
        _ => answer_as_internet(received),
    });
    let _agent = cluster.start_agent(&format!("--stub-zone corp.example={}", stub.address));
    let client = Client::new(&cluster.pod);
    for label in ["failing", "refused", "silent"] {
        assert_resolves(&client, &format!("{label}.corp.example"));
    }
    is_broken.store(true, Relaxed);
    let step = |name: &str| json_of(node, &format!("explain {name}"))["steps"][0].take();
    eventually("the last reply has expired", || step("silent.corp.example.")["stale"] == true);

    // The second time, the agent remembers the failure.
    for (label, is_stale) in
        [("failing", true), ("silent", true), ("refused", false), ("new", false)].repeat(2)
    {
        let name = format!("{label}.corp.example.");
        let step = step(&name);
        assert_eq!(step["stale"], is_stale, "{step}");
        assert_contains(&step["answer"].to_string(), &[&client.lookup(&name)]);
    }
    assert_contains(
        &run(node, "explain failing.corp.example."),
        &["STALE answer failing.corp.example. 2 IN A", "given by agent", "says SERVFAIL"],
    );
    assert_contains(&problems(node), &["4 of 11 forwarded queries got a stale answer"]);
}

#[test]
fn top_and_trace_single_out_the_slow_and_the_failing() {
    let cluster = ManifestCluster::default();
    let node = &cluster.node;
    let (stub, other) = (node.add_pod(), node.add_pod());
    let slow_server = ScriptedServer::start(&stub, 53);
    slow_server.set_delay(millis(400));
    for server in &cluster.servers {
        server.set_script(|received| match received.name.ends_with(".broken.example.") {
            true => vec![reply_to(&received.query, ResponseCode::ServFail)],
            false => answer_as_internet(received),
        });
    }
    let _agent = cluster.start_agent(&format!("--stub-zone slow.example={}", stub.address));
    let trace = start(node, "trace --slower-than 300ms");
    let [by_failures, by_latency] = ["failures", "latency"].map(|order| {
        start(node, &format!("top --json --pod {} --sort {order}", cluster.pod.address))
    });
    let client = Client::new(&cluster.pod);
    assert_eq!(Client::new(&other).lookup(&shop_fqdn("web")), WEB);
    (0..10).for_each(|_| assert_eq!(client.lookup(&shop_fqdn("web")), WEB));
    for name in ["a.broken.example", "b.c.broken.example"] {
        assert_eq!(client.lookup(name), "SERVFAIL");
    }
    assert_resolves(&client, "a.slow.example");

    trace.await_log("a.slow.example.");
    // A busy machine may have held up one or two of the thirteen quick queries.
    assert!(trace.log().lines().count() < 6, "{}", trace.log());
    assert_contains(&trace.log(), &["SERVER", &format!("{} A a.slow.example.", stub.port(53))]);
    let [by_failures, by_latency] = [by_failures, by_latency].map(|top| {
        top.await_log("a.slow.example.");
        let is_whole = |line: &&str| line.contains("a.slow.example.") && line.ends_with('\n');
        eventually("the line is whole", || top.log().split_inclusive('\n').any(|it| is_whole(&it)));
        parse_json_lines(top.log().split_inclusive('\n').find(is_whole).unwrap()).remove(0)
    });
    let column = |list: &Value, key| {
        Value::from_iter(list.as_array().unwrap().iter().map(|it| it[key].clone()))
    };
    let domains = &by_failures["domains"];
    assert_eq!(
        column(domains, "name"),
        json!(["broken.example.", "cluster.local.", "slow.example."])
    );
    assert_eq!(column(domains, "failure_share"), json!([1.0, 0.0, 0.0]));
    assert_eq!(column(&by_failures["pods"], "name"), json!([cluster.pod.address]));
    let slowest = &by_latency["names"][0];
    assert!(slowest["name"] == "a.slow.example." && slowest["mean_seconds"].as_f64() >= Some(0.4));
    assert_contains(&run(node, "explain web --pod shop/any"), &["knows of no pods", WEB]);
}
