//! `status`, `explain`, `trace`, `top` and `dump`, against a running agent.

use std::{io::Read, os::unix::fs::PermissionsExt, process::Stdio};

use hickory_proto::{
    rr::{Name, RecordType},
    serialize::txt::Parser,
};
use nix::{
    pty::{Winsize, openpty},
    sys::signal::Signal,
};
use reflex_lab::{
    agent::{self, Agent, Outcome},
    backend::black_hole,
    client::{Client, in_shop, query},
    cluster::{Cluster, Sketch, WEB},
    eventually,
    node::Pod,
    objects,
    process::{self, Process},
    scripted::address_of,
};
use serde_json::{Value, json};

const COREFILE: &str = ".:53 {
    rewrite name exact old.example new.example
    kubernetes cluster.local in-addr.arpa ip6.arpa
    forward . /etc/resolv.conf
}";

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    parts.iter().for_each(|part| assert!(words.contains(part), "no {part:?} in\n{text}"));
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// With a Corefile rule, a pod that opts out, and every kind of Service and zone.
fn varied_cluster() -> (Cluster, Pod, Agent) {
    let cluster = Cluster::start("rewrite name exact old.example new.example");
    let (node, shy) = (&cluster.node, cluster.node.pod());
    let mut opted_out = objects::pod("shy", &shy);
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
    let agent = cluster.agent(&flags);
    (cluster, shy, agent)
}

#[test]
fn status_and_explain_say_what_really_happens() {
    let (cluster, _shy, agent) = varied_cluster();
    let (node, client) = (&cluster.node, Client::new(&cluster.pod));
    let look = |words: &str| agent::look(node, words).succeeded();

    // Each name is explained and then asked for three times, as it goes from cold to hot.
    for (name, behind) in [
        (in_shop("web"), "Service shop/web"),
        (in_shop("gone"), "no Service shop/gone"),
        (in_shop("db-0.db"), "EndpointSlice shop/db-ipv4, 1 ready"),
        (in_shop("a.b.c.web"), "Service shop/web"),
        ("nowhere.svc.cluster.local.".to_owned(), "no Namespace nowhere"),
        (in_shop("pay"), "an ExternalName"),
        ("old.example.".to_owned(), "Corefile line 2: rewrite name exact old.example"),
        ("a.own.example.".to_owned(), "--stub-zone own.example."),
        ("a.ads.example.".to_owned(), "--nxdomain ads.example."),
    ] {
        for _ in 0..3 {
            let step =
                &lines(&look(&format!("explain {name} --pod shop/client --json")))[0]["steps"][0];
            let count = || {
                [agent.queries(&["answer"]), agent.metric("resolver_replies_total", &["backend"])]
            };
            let (before, gist, after) = (count(), client.lookup(&name), count());
            let by = match [after[0] > before[0], after[1] > before[1]] {
                [true, _] => "kernel",
                [_, true] if name.contains("own") => "stub zone",
                [_, true] => "cluster DNS",
                _ => "agent",
            };
            assert_eq!(step["by"], by, "{step}");
            assert!(
                step["answer"].to_string().contains(&gist)
                    && step["behind"].to_string().contains(behind),
                "{step}"
            );
            assert_eq!(
                step["backend"].is_null(),
                name.contains("own"),
                "a stub zone's names stay private"
            );
        }
    }
    let walk = look("explain api.example --pod shop/client");
    assert_says(
        &walk,
        &[
            "api.example.shop.svc.cluster.local. A answer NXDOMAIN given by kernel",
            "api.example.corp.test. A",
            "says the same",
            &address_of("api.example").to_string(),
        ],
    );
    assert_eq!(walk.matches("given by").count(), 5);
    assert_says(
        &look("explain web aaaa --pod shop/shy"),
        &["NODATA given by cluster DNS because shop/shy takes the ordinary path"],
    );
    assert_says(
        &look(&format!("explain {WEB}")),
        &["IN PTR web.shop.svc.cluster.local. given by kernel"],
    );
    assert_says(&look("explain a.ads.example."), &["DIFFERS"]);
    assert_says(
        &agent::look(node, "explain web --pod shop/none").failed(),
        &["no pod shop/none on node-1"],
    );

    black_hole(&cluster.backends[0], true);
    let dead = cluster.backends[0].port(53).to_string();
    eventually("the backend is down", || {
        client.lookup(&format!("n{}.example", rand::random::<u32>()));
        look("status").lines().any(|line| line.starts_with(&dead) && line.contains("down"))
    });
    let served = format!("{} tc shop/client", cluster.pod.veth);
    assert_says(
        &look("status"),
        &[
            "ready, mode serve",
            "cluster.local. is live",
            "1 served, 1 passed",
            "shop/shy opted_out",
            &served,
            "eth0 xdp",
        ],
    );
    let status = &lines(&look("status --json"))[0];
    assert_eq!(status["queries"]["answer"], agent.queries(&["answer"]));
    assert_eq!(agent.metric("kernel_rcodes_total", &[]), agent.queries(&["answer"]));
    assert_eq!(agent.metric("kernel_rcodes_total", &["NXDOMAIN"]), 7);
    assert_eq!(agent.metric("miss_duration_seconds_count", &[]), agent.queries(&["punt"]));
    assert!(
        status["zone"]["age_seconds"].is_number()
            && status["maps"][0]["entries"].as_u64() > Some(10)
    );
}

#[test]
fn trace_shows_every_path_and_leaves_the_kernel_alone_when_it_ends() {
    let cluster = Cluster::start("");
    let (node, agent) = (&cluster.node, cluster.agent("--listen 127.0.0.1:53"));
    let is_tracing = || {
        let shown = |id| node.run(&format!("bpftool map show id {id}"));
        let state = agent.maps().into_keys().find(|&id| shown(id).contains("reflex_state"));
        let dump = node.run(&format!("bpftool map dump id {}", state.unwrap()));
        !dump.contains(r#""traces": 0"#)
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
    let (pod, mut signed, mut odd) = (
        Client::new(&cluster.pod),
        query(&in_shop("web"), RecordType::A),
        query("a", RecordType::TXT),
    );
    signed.metadata.checking_disabled = true;
    odd.queries[0].name = Name::from_labels([&b"\x1b[2J\n"[..], b"example"]).unwrap();
    pod.lookup(&in_shop("WEB"));
    pod.lookup(&in_shop("gone"));
    [signed, odd].iter().for_each(|query| drop(pod.exchange(query).unwrap()));
    Client::new(&node.host).lookup(&in_shop("web"));
    Client::of(node, ([127, 0, 0, 1], 53)).lookup(&in_shop("web"));
    let [all, denied, from_host] = traces.map(|mut trace| {
        assert!(trace.wait().success());
        trace.log()
    });
    let gist = |it: &Value| {
        ["pod", "hook", "verdict", "reason", "rcode", "name"]
            .map(|key| it[key].as_str().unwrap_or("-"))
            .join(" ")
    };
    let mut seen = Vec::from_iter(lines(&all)[1..].iter().map(gist));
    seen.sort();
    assert_eq!(
        seen,
        [
            "- socket listen zone NOERROR web.shop.svc.cluster.local.",
            "- xdp answer record NOERROR web.shop.svc.cluster.local.",
            "shop/client tc answer proof NXDOMAIN gone.shop.svc.cluster.local.",
            "shop/client tc answer record NOERROR web.shop.svc.cluster.local.",
            "shop/client tc pass unsupported - web.shop.svc.cluster.local.",
            r"shop/client tc punt backend NOERROR \027\0912j\010.example.",
        ]
    );
    assert_says(&denied, &["shop/client answer proof NXDOMAIN"]);
    assert_says(&from_host, &["192.168.50.2 answer record NOERROR"]);
    eventually("tracing is off", || !is_tracing());
}

#[test]
fn a_frozen_reader_costs_no_query_and_learns_what_it_missed() {
    const QUERIES: u64 = 20_000;
    let sketch = Sketch::default();
    let (_agent, client) = (sketch.agent(""), Client::new(&sketch.pod));
    let trace = Process::start(&mut agent::command(&sketch.node, "trace --json"));
    trace.await_log("\n");
    trace.signal(Signal::SIGSTOP);
    (0..QUERIES).for_each(|_| assert_eq!(client.lookup(&in_shop("web")), WEB));
    trace.signal(Signal::SIGCONT);
    eventually("every query is shown or counted", || {
        let items = lines(trace.log().rsplit_once('\n').unwrap().0);
        items.iter().map(|item| item["missed"].as_u64().unwrap_or(1)).sum::<u64>() == QUERIES
    });
}

#[test]
fn top_draws_in_a_terminal_and_prints_without_one() {
    let sketch = Sketch::default();
    let (_agent, client) = (sketch.agent(""), Client::new(&sketch.pod));
    let terminal =
        openpty(&Winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
    let mut live = sketch.node.command("setsid");
    live.args(["--ctty", "--wait", &agent::program(), "top", "--state-dir"])
        .arg(sketch.node.root.join("state"));
    let mut live = process::spawn(
        live.stdin(terminal.slave.try_clone().unwrap())
            .stdout(terminal.slave)
            .stderr(Stdio::null()),
    );
    let [mut once, json] =
        ["top", "top --json"].map(|words| Process::start(&mut agent::command(&sketch.node, words)));
    nix::fcntl::fcntl(
        &terminal.master,
        nix::fcntl::FcntlArg::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK),
    )
    .unwrap();
    let (mut master, mut screen) = (std::fs::File::from(terminal.master), Vec::new());
    let mut has_drawn = |text: &str| {
        let _ = master.read_to_end(&mut screen);
        String::from_utf8_lossy(&screen).contains(text)
    };
    eventually("all three show the name", || {
        ["web", "web", "gone"].iter().for_each(|name| drop(client.lookup(&in_shop(name))));
        has_drawn(&in_shop("gone")) && json.log().contains("gone") && once.log().contains("gone")
    });
    assert!(has_drawn("BACKEND") && once.wait().success());
    assert_says(
        &once.log(),
        &["100.0% in the kernel", &sketch.pod.address.to_string(), "BACKEND POOL"],
    );
    assert_eq!(
        lines(json.log().lines().find(|it| it.contains("gone")).unwrap())[0]["names"][0]["name"],
        in_shop("web")
    );
    std::io::Write::write_all(&mut master, b"q").unwrap();
    assert!(live.wait().unwrap().success());
}

#[test]
fn dump_is_zone_text_of_all_three_maps() {
    let sketch = Sketch::default();
    let _agent = sketch.agent("");
    for name in ["many-1.example", "many-15.example", "many-28.example"].repeat(2) {
        Client::new(&sketch.pod).lookup(name);
    }
    let text = agent::look(&sketch.node, "dump").succeeded();
    assert_says(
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
    let stored = lines(&agent::look(&sketch.node, "dump --json").succeeded());
    let hot = stored
        .iter()
        .filter(|it| it["kind"] == "hot")
        .map(|it| it["records"].as_array().unwrap().len());
    assert_eq!(Vec::from_iter(hot), [1, 15, 28]);
}

#[test]
fn only_root_reaches_the_agent_and_each_failure_has_its_fix() {
    let sketch = Sketch::default();
    let node = &sketch.node;
    assert_says(&agent::look(node, "status").failed(), &["no agent is running", "--state-dir"]);
    // Longer than a socket's address may be.
    let folder = node.root.join("long".repeat(40));
    let (agent, socket) =
        (sketch.agent(&format!("--state-dir {}", folder.display())), folder.join("control.sock"));
    let status = format!("status --state-dir {}", folder.display());
    assert_says(&agent::look(node, &status).succeeded(), &["ready"]);
    let copy = node.write("dns-agent", std::fs::read(agent::program()).unwrap());
    std::fs::set_permissions(&copy, PermissionsExt::from_mode(0o755)).unwrap();
    for mode in [socket.metadata().unwrap().permissions().mode(), 0o777] {
        std::fs::set_permissions(&socket, PermissionsExt::from_mode(mode)).unwrap();
        let mut nobody = node.command("setpriv");
        nobody
            .args(["--reuid=65534", "--regid=65534", "--clear-groups"])
            .arg(&copy)
            .args(status.split(' '));
        assert_says(&Outcome::of(&mut nobody).failed(), &["only root"]);
    }
    drop(agent);
    assert_says(&agent::look(node, &status).failed(), &["no agent is running"]);
    assert_says(&agent::look(node, "--version").succeeded(), &[env!("CARGO_PKG_VERSION")]);
    node.run_with("bash -n", &agent::look(node, "completions bash").succeeded());
}
