//! Observe mode as a trial of serving.

use std::{net::IpAddr, thread};

use aya::{
    maps::HashMap,
    programs::{SchedClassifier, TcAttachType},
};
use hickory_proto::{op::ResponseCode, rr::RecordType};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reflex_lab::{
    agent::{self, Agent},
    backend::set_black_hole,
    client::{Client, query, shop_fqdn},
    cluster::{Cluster, ManifestCluster, WEB},
    connection::Connection,
    enforcement::deny_pods,
    eventually, millis,
    namespace::Namespace,
    node::DNS,
    objects,
    process::Process,
    scripted::{ReceivedQuery, address_of, answer, answer_as_internet, reply_to},
};
use serde_json::{Value, json};

use crate::{
    checks::{add_pods, assert_contains, assert_resolves, parse_json_lines},
    dataplanes::foreign,
};

fn trial(node: &Namespace) -> Value {
    parse_json_lines(&agent::run_command(node, "status --json").expect_success())[0]["trial"]
        .clone()
}

#[track_caller]
fn await_judged(node: &Namespace, queries: u64) -> Value {
    let judged = || {
        trial(node)["answers"].as_object().unwrap().values().filter_map(Value::as_u64).sum::<u64>()
    };
    eventually(&format!("{queries} queries have been judged"), || judged() == queries);
    trial(node)
}

/// Each finding as one line.
fn findings(list: &Value) -> Vec<String> {
    let line = |it: &Value| {
        ["name", "source", "reflex", "actual"].map(|key| it[key].as_str().unwrap_or("-")).join(" ")
    };
    let mut lines = Vec::from_iter(list.as_array().unwrap().iter().map(line));
    lines.sort();
    lines
}

fn set_mode(cluster: &Cluster, agent: &Agent, mode: &str) {
    cluster.api.apply(&objects::config_map("kube-system/reflex", json!({"mode": mode})));
    agent.await_metric("mode", &[mode], 1);
}

/// A Service's name, a few popular outside names, many rare ones, and one whose reply is too large
/// for the kernel. Returns how many queries it has sent.
fn run_workload(client: &Client, zone: &str) -> u64 {
    let mut random = StdRng::seed_from_u64(14);
    for _ in 0..800 {
        let name = match random.random_range(0..100) {
            0..25 => shop_fqdn("web"),
            25..70 => format!("popular-{}.{zone}", random.random_range(0..5)),
            70..90 => format!("rare-{}.{zone}", random.random_range(0..150)),
            _ => format!("many-60.{zone}"),
        };
        client.ask(&name, RecordType::A);
        thread::sleep(millis(1));
    }
    800
}

#[test]
fn the_forecast_beside_a_node_cache_is_what_serving_gives_without_it() {
    const LINK_LOCAL: [u8; 4] = [169, 254, 20, 10];
    let mut cluster = Cluster::start("");
    cluster.deploy_corefile(&cluster.corefile("cache 30"));
    let (node, pod) = (&cluster.node, &cluster.pod);
    node.nft("proxy", "");
    node.ip(&format!(
        "link add nodelocaldns type bridge
         address add {DNS}/32 dev nodelocaldns
         address add 169.254.20.10/32 dev nodelocaldns"
    ));
    let backend = cluster.backends[0].address;
    let corefile =
        format!(".:53 {{\nbind {DNS} 169.254.20.10\ncache 30\nforward . {backend}\n}}\n");
    let cache =
        Process::start(node.command("coredns").arg("-conf").arg(node.write("Corefile", corefile)));
    let clients = [DNS, LINK_LOCAL.into()].map(|server| Client::connect(pod, (server, 53)));
    eventually("the cache answers", || {
        clients.iter().all(|it| {
            Client::connect(pod, it.socket.peer_addr().unwrap())
                .with_timeout(millis(200))
                .lookup(&shop_fqdn("web"))
                == WEB
        })
    });
    let agent = cluster.start_agent("--mode observe");

    let sent = run_workload(&clients[0], "one.example") + run_workload(&clients[1], "two.example");
    let report = await_judged(node, sent);
    assert_eq!(
        [&report["queries"], &report["answers"]["differs"], &report["answers"]["unknown"]],
        [sent, 0, 0]
    );
    assert_eq!(agent.queries(&["observed_hit"]), report["kernel_answers"]);
    assert_eq!(agent.queries(&["tc"]), agent.queries(&["tc", "pass"]));
    let forecast = report["kernel_share"].as_f64().unwrap();

    // Serving leaves the cache's addresses alone.
    set_mode(&cluster, &agent, "serve");
    eventually("the trial is over", || trial(node).is_null());
    for client in &clients {
        assert_eq!(
            agent.lookup_and_count(&["not_served"], client, &shop_fqdn("web")),
            (WEB.to_owned(), 1)
        );
    }
    let explained = agent::run_command(node, "explain web --pod shop/client").expect_success();
    assert_contains(&explained, &["Another node cache answers at", "169.254.20.10"]);
    drop(cache);
    node.ip("link delete nodelocaldns");
    node.proxy_dns_to(&cluster.backends.each_ref(), 53);
    let client = Client::new(pod);
    agent.await_lookup(&["record"], &client, &shop_fqdn("web"), WEB);
    let before = agent.queries(&["answer"]);
    let sent = run_workload(&client, "three.example");
    let share = (agent.queries(&["answer"]) - before) as f64 / sent as f64;
    assert!(
        (0.6..0.8).contains(&share) && (forecast - share).abs() < 0.1,
        "{forecast} for {share}"
    );
}

#[test]
fn a_trial_names_each_answer_that_would_differ_and_serves_none_of_what_it_saw() {
    let cluster = Cluster::start("hosts {\n10.9.9.9 web.shop.svc.cluster.local\nfallthrough\n}");
    let (node, client) = (&cluster.node, Client::new(&cluster.pod));
    let agent = cluster.start_agent("--mode observe --nxdomain ads.example");
    assert_eq!(client.lookup(&shop_fqdn("web")), "10.9.9.9");
    assert_eq!(Connection::new(&cluster.pod).lookup(&shop_fqdn("web")), "10.9.9.9");
    assert_eq!(Client::new(node).lookup(&shop_fqdn("web")), "10.9.9.9");
    assert_eq!(Client::new(&node.host).lookup(&shop_fqdn("web")), "10.9.9.9");
    assert_eq!(client.lookup(&shop_fqdn("gone")), "NXDOMAIN");
    assert_resolves(&client, "x.ads.example");
    assert_resolves(&client, "cdn.example");
    let moved = IpAddr::from([198, 51, 100, 1]);
    cluster
        .internet
        .set_script(move |it| vec![answer(&it.query, ResponseCode::NoError, &[moved], 60)]);
    assert_eq!(client.lookup("cdn.example"), moved.to_string());

    let report = await_judged(node, 8);
    assert_eq!(
        report["answers"],
        json!({"same": 1, "differs": 5, "differs_cached": 1, "forwarded": 1, "unknown": 0})
    );
    assert_eq!(
        findings(&report["differences"]),
        [
            format!("cdn.example. cache {} {moved}", address_of("cdn.example")),
            format!("web.shop.svc.cluster.local. zone {WEB} 10.9.9.9"),
            format!("x.ads.example. flag NXDOMAIN {}", address_of("x.ads.example")),
        ]
    );
    assert_eq!(agent.metric("trial_answers_total", &["differs"]), 5);
    assert_eq!(cluster.internet.received("cdn.example.").len(), 2, "the agent has asked too");
    let status = agent::run_command(node, "status").expect_success();
    assert_contains(&status, &["5 would differ", "WOULD DIFFER", "10.9.9.9 10.96.0.20 (zone)"]);
    agent.await_log("serving would change web.shop.svc.cluster.local. A for shop/client");

    // The kernel holds the first reply that the pod got, and must never answer with it.
    assert_eq!(agent.lookup_and_count(&["observed_hit"], &client, "cdn.example").1, 1);
    set_mode(&cluster, &agent, "serve");
    eventually("the kernel answers", || {
        let (summary, count) = agent.lookup_and_count(&["hot"], &client, "cdn.example");
        assert_eq!(summary, moved.to_string());
        count == 1
    });
}

#[test]
fn a_trial_tells_the_stalls_and_failures_that_need_not_have_been_from_the_others() {
    let cluster = ManifestCluster::default();
    let (node, [dead, alive]) = (&cluster.node, &cluster.backends);
    let brief = |it: &ReceivedQuery| match it.name.as_str() {
        "brief.example." => {
            vec![answer(&it.query, ResponseCode::NoError, &[[198, 51, 100, 2].into()], 1)]
        }
        _ => answer_as_internet(it),
    };
    cluster.servers.iter().for_each(|server| server.set_script(brief));
    let _agent = cluster.start_agent("--mode observe");
    let pinned_to = |backend| {
        node.proxy_dns_to(&[backend], 53);
        let client = Client::new(&cluster.pod);
        assert_eq!(client.lookup("brief.example"), "198.51.100.2");
        client
    };
    let (unlucky, lucky) = (pinned_to(dead), pinned_to(alive));
    set_black_hole(dead, true);
    ["lost.example", "retried.example"]
        .iter()
        .for_each(|name| unlucky.send(&query(name, RecordType::A)));
    assert_resolves(&lucky, "retried.example");
    thread::sleep(millis(1100));
    cluster.servers[1].set_script(|it| match it.name.ends_with(".example.") {
        true => vec![reply_to(&it.query, ResponseCode::ServFail)],
        false => answer_as_internet(it),
    });
    for name in ["brief.example", "broken.example"] {
        assert_eq!(lucky.lookup(name), "SERVFAIL");
    }

    let report = await_judged(node, 7);
    assert_eq!(report["stalled"], json!({"total": 1, "avoidable": 1}));
    assert_eq!(report["failed"], json!({"total": 3, "avoidable": 2}));
    assert_eq!(
        findings(&report["avoidable_lookups"]),
        [
            "brief.example. stale 198.51.100.2 SERVFAIL",
            "lost.example. backend - no reply",
            "retried.example. backend - no reply",
        ]
    );
}

#[test]
fn a_reply_that_passes_the_veth_by_is_seen_inside_the_pod_or_is_unknown() {
    let cluster = Cluster::start("");
    let (node, backend) = (&cluster.node, &cluster.backends[0]);
    // The agent cannot look inside a pod that may change its own network.
    let closed = node.add_pod();
    let mut object = objects::pod("closed", &closed);
    object["spec"]["containers"][0]["securityContext"] =
        json!({"capabilities": {"add": ["NET_ADMIN"]}});
    cluster.api.apply(&object);
    let mut cni = foreign();
    let mut veths = HashMap::<_, u32, u32>::try_from(cni.take_map("VETHS").unwrap()).unwrap();
    for pod in [&cluster.pod, &closed] {
        let IpAddr::V4(address) = pod.address else { panic!("pods have IPv4 first") };
        let index = node.enter(|| nix::net::if_::if_nametoindex(pod.veth.as_str())).unwrap();
        veths.insert(u32::from_ne_bytes(address.octets()), index, 0).unwrap();
    }
    let program: &mut SchedClassifier =
        cni.program_mut("foreign_deliver").unwrap().try_into().unwrap();
    program.load().unwrap();
    node.enter(|| program.attach(&backend.veth, TcAttachType::Ingress)).unwrap();
    // Such a reply misses the node's NAT too, so the backend takes the Service's address itself.
    node.nft("proxy", "");
    node.ip(&format!("route add {DNS} via {} dev {} onlink", backend.address, backend.veth));
    backend.ip(&format!("address add {DNS}/32 dev eth0"));
    // The queries of these two are no part of a trial, although the log makes the agent see them.
    let [opted_out, denied] = add_pods(&cluster, ["out", "denied"]);
    let mut object = objects::pod("out", &opted_out);
    object["metadata"]["annotations"] = json!({"reflex.dns/intercept": "false"});
    cluster.api.apply(&object);
    let agent = cluster.start_agent("--mode observe --query-log -");
    deny_pods(node, &[&denied]);
    [&denied, &opted_out]
        .iter()
        .for_each(|pod| Client::new(pod).send(&query(&shop_fqdn("web"), RecordType::A)));
    agent.await_basis("denied", "denied");

    for pod in [&cluster.pod, &closed] {
        assert_eq!(Client::new(pod).lookup(&shop_fqdn("web")), WEB);
    }
    agent.await_metric("query_log_entries_total", &["written"], 4);
    let report = await_judged(node, 2);
    assert_eq!(report["queries"], 3);
    assert_eq!(
        [&report["answers"]["same"], &report["answers"]["unknown"], &report["failed"]["total"]],
        [1, 1, 0]
    );
}
