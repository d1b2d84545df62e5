//! `trace` and `top`, against a running agent.

use std::{io::Read, net::SocketAddr, process::Stdio};

use aya::programs::{SchedClassifier, TcAttachType};
use hickory_proto::rr::{DNSClass, Name, RecordType};
use nix::{
    pty::{Winsize, openpty},
    sys::signal::Signal,
};
use reflex_core::wire::text;
use reflex_lab::{
    agent,
    client::{Client, ReplyExt, query, shop_fqdn, with_edns},
    cluster::{Cluster, ManifestCluster, WEB},
    connection::Connection,
    eventually,
    node::DNS,
    objects,
    process::{self, Process},
};
use serde_json::{Value, json};

use crate::checks::{assert_contains, assert_resolves, parse_json_lines};

#[test]
fn trace_shows_every_path_and_leaves_the_kernel_alone_when_it_ends() {
    let cluster = Cluster::start("");
    let node = &cluster.node;
    let agent = cluster.start_agent("--listen 127.0.0.1:53");
    let is_tracing = || {
        let shown = |id| node.run(&format!("bpftool map show id {id}"));
        let state = agent.maps().into_keys().find(|&id| shown(id).contains("reflex_state"));
        let dump = node.run(&format!("bpftool map dump id {}", state.unwrap()));
        let entries: Value = serde_json::from_str(&dump).unwrap();
        entries[0]["value"]["traces"].as_u64().expect("the state has the field") != 0
    };
    assert!(!is_tracing());
    let traces = [
        "--json --count 6",
        "--pod shop/client --rcode nxdomain --count 1",
        "--name WEB --pod 192.168.50.2 --count 1",
    ]
    .map(|flags| {
        let trace = Process::start(&mut agent::command(node, &format!("trace {flags}")));
        trace.await_log("\n");
        trace
    });
    assert!(is_tracing());
    let pod = Client::new(&cluster.pod);
    let mut chaos = query(&shop_fqdn("web"), RecordType::A);
    let mut odd = query("a", RecordType::TXT);
    chaos.queries[0].query_class = DNSClass::CH;
    odd.queries[0].name = Name::from_labels([&b"\x1b[2J\n"[..], b"example"]).unwrap();
    pod.lookup(&shop_fqdn("WEB"));
    pod.lookup(&shop_fqdn("gone"));
    let [unusual, _] = [chaos, odd].map(|query| text::rcode(pod.exchange(&query).unwrap().code()));
    Client::new(&node.host).lookup(&shop_fqdn("web"));
    Client::connect(node, ([127, 0, 0, 1], 53)).lookup(&shop_fqdn("web"));
    let [all, denied, from_host] = traces.map(|mut trace| {
        assert!(trace.wait().success());
        trace.log()
    });
    let summary = |trace: &Value| {
        ["pod", "hook", "verdict", "reason", "rcode", "name"]
            .map(|key| trace[key].as_str().unwrap_or("-"))
            .join(" ")
    };
    let mut seen = Vec::from_iter(parse_json_lines(&all)[1..].iter().map(summary));
    seen.sort();
    assert_eq!(
        seen,
        [
            "- socket listen zone NOERROR web.shop.svc.cluster.local.",
            "- xdp answer record NOERROR web.shop.svc.cluster.local.",
            "shop/client tc answer proof NXDOMAIN gone.shop.svc.cluster.local.",
            "shop/client tc answer record NOERROR web.shop.svc.cluster.local.",
            &format!("shop/client tc pass unsupported {unusual} web.shop.svc.cluster.local."),
            r"shop/client tc punt backend NOERROR \027\0912j\010.example.",
        ]
    );
    // The query ID picks the backend, and each backend is listed once for each address family.
    let addresses = cluster.backends.iter().flat_map(|pod| [pod.address, pod.address6]);
    let backends = Vec::from_iter(addresses.map(|ip| SocketAddr::new(ip, 53).to_string()));
    for trace in &parse_json_lines(&all)[1..] {
        let asked =
            if trace["hook"] == "socket" { "127.0.0.1".to_owned() } else { DNS.to_string() };
        assert_eq!(trace["destination"], asked, "{trace}");
        let names_backend = backends.iter().any(|backend| trace["server"] == *backend);
        assert_eq!(names_backend, trace["reason"] == "backend", "{trace}");
        assert_eq!(trace["server"] == format!("{DNS}:53"), trace["verdict"] == "pass", "{trace}");
    }
    assert_contains(&denied, &["shop/client answer proof NXDOMAIN"]);
    assert_contains(&from_host, &["192.168.50.2 answer record NOERROR"]);
    eventually("tracing is off", || !is_tracing());
}

#[test]
fn trace_and_top_show_tcp_the_nodes_queries_and_those_with_do() {
    const NAMES: [&str; 4] = ["pod-tcp", "node-tcp", "node-udp", "pod-do"];
    let cluster = ManifestCluster::default();
    let (node, pod) = (&cluster.node, &cluster.pod);
    let agent = cluster.start_agent("");
    agent.await_lookup(&["node", "record"], &Client::new(node), &shop_fqdn("web"), WEB);
    let [mut trace, top] = ["trace --count 4", "top --json"]
        .map(|words| Process::start(&mut agent::command(node, words)));
    trace.await_log("\n");
    top.await_log("\n");

    let [pod_tcp, node_tcp, node_udp, pod_do] = NAMES.map(shop_fqdn);
    let mut with_do = with_edns(query(&pod_do, RecordType::A), 1232);
    with_do.edns.as_mut().unwrap().set_dnssec_ok(true);
    Connection::new(pod).lookup(&pod_tcp);
    Connection::new(node).lookup(&node_tcp);
    Client::new(node).lookup(&node_udp);
    Client::new(pod).exchange(&with_do).unwrap();

    assert!(trace.wait().success());
    for name in NAMES {
        let mark = if name.ends_with("tcp") { " (tcp)" } else { "" };
        assert!(trace.log().contains(&format!("{}{mark}\n", shop_fqdn(name))), "{name}");
        top.await_log(&shop_fqdn(name));
    }
}

#[test]
fn trace_hooks_a_pod_that_has_opted_out_only_while_it_runs() {
    let cluster = Cluster::start("");
    let mut object = objects::pod("client", &cluster.pod);
    object["metadata"]["annotations"] = json!({"reflex.dns/intercept": "false"});
    cluster.api.apply(&object);
    let agent = cluster.start_agent("--nxdomain example");
    let veth = &cluster.pod.veth;
    let is_hooked = || {
        cluster.node.enter(|| {
            let ingress = SchedClassifier::query_tcx(veth, TcAttachType::Ingress).unwrap();
            !ingress.1.is_empty()
        })
    };
    assert!(!is_hooked());
    let words = "trace --json --pod shop/client --count 2";
    let mut trace = Process::start(&mut agent::command(&cluster.node, words));
    trace.await_log("\n");
    assert!(is_hooked());
    assert_resolves(&Client::new(&cluster.pod), "a.example");
    assert_eq!(Connection::new(&cluster.pod).lookup(&shop_fqdn("web")), WEB);
    assert!(trace.wait().success());
    let traced = parse_json_lines(&trace.log());
    let summary = |trace: &Value| {
        ["transport", "verdict", "reason", "rcode"]
            .map(|key| trace[key].as_str().unwrap())
            .join(" ")
    };
    assert_eq!(
        [&traced[1], &traced[2]].map(summary),
        ["udp pass source NOERROR", "tcp pass connection NOERROR"]
    );
    assert_eq!(agent.metric("hooked_interfaces", &["tc"]), 0);
    eventually("the hook is gone", || !is_hooked());

    for words in ["trace --until-eof", "top --json --until-eof"] {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut command = Process::start(agent::command(&cluster.node, words).stdin(reader));
        command.await_log("\n");
        assert!(is_hooked());
        drop(writer);
        assert!(command.wait().success());
        eventually("the hook is gone", || !is_hooked());
    }
}

#[test]
fn trace_names_a_server_that_has_stayed_silent() {
    let cluster = ManifestCluster::default();
    let server = cluster.backends[0].port(53);
    let _agent = cluster.start_agent(&format!("--stub-zone hang.example={server}"));
    let mut trace = Process::start(&mut agent::command(&cluster.node, "trace --count 1"));
    trace.await_log("\n");
    assert_eq!(Client::new(&cluster.pod).lookup("a.hang.example"), "SERVFAIL");
    assert!(trace.wait().success());
    assert_contains(
        &trace.log(),
        &["punt failed SERVFAIL", &format!("{server} A a.hang.example.")],
    );
}

#[test]
fn a_frozen_reader_costs_no_query_and_learns_what_it_missed() {
    const QUERIES: u64 = 20_000;
    let cluster = ManifestCluster::default();
    let _agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    let trace = Process::start(&mut agent::command(&cluster.node, "trace --json"));
    trace.await_log("\n");
    trace.signal(Signal::SIGSTOP);
    (0..QUERIES).for_each(|_| assert_eq!(client.lookup(&shop_fqdn("web")), WEB));
    trace.signal(Signal::SIGCONT);
    eventually("every query is shown or counted", || {
        let items = parse_json_lines(trace.log().rsplit_once('\n').unwrap().0);
        items.iter().map(|item| item["missed"].as_u64().unwrap_or(1)).sum::<u64>() == QUERIES
    });
}

#[test]
fn top_draws_in_a_terminal_and_prints_without_one() {
    let cluster = ManifestCluster::default();
    let _agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    let terminal =
        openpty(&Winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
    let mut live = cluster.node.command("setsid");
    live.args(["--ctty", "--wait", &agent::program(), "top", "--state-dir"])
        .arg(cluster.node.root.join("state"));
    let mut live = process::spawn(
        live.stdin(terminal.slave.try_clone().unwrap())
            .stdout(terminal.slave)
            .stderr(Stdio::null()),
    );
    let [mut once, json] = ["top", "top --json"]
        .map(|words| Process::start(&mut agent::command(&cluster.node, words)));
    nix::fcntl::fcntl(
        &terminal.master,
        nix::fcntl::FcntlArg::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK),
    )
    .unwrap();
    let mut master = std::fs::File::from(terminal.master);
    let mut screen = Vec::new();
    let mut has_drawn = |text: &str| {
        let _ = master.read_to_end(&mut screen);
        String::from_utf8_lossy(&screen).contains(text)
    };
    eventually("all three show the name", || {
        ["web", "web", "gone"].iter().for_each(|name| drop(client.lookup(&shop_fqdn(name))));
        has_drawn(&shop_fqdn("gone")) && json.log().contains("gone") && once.log().contains("gone")
    });
    assert!(has_drawn("BACKEND") && once.wait().success());
    assert_contains(
        &once.log(),
        &["100.0% in the kernel", &cluster.pod.address.to_string(), "BACKEND POOL"],
    );
    assert_eq!(
        parse_json_lines(json.log().lines().find(|line| line.contains("gone")).unwrap())[0]["names"]
            [0]["name"],
        shop_fqdn("web")
    );
    std::io::Write::write_all(&mut master, b"q").unwrap();
    assert!(live.wait().unwrap().success());
}
