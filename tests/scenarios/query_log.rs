//! `--query-log`

use std::{fs, net::UdpSocket, path::Path};

use hickory_proto::{
    op::ResponseCode,
    rr::{
        DNSClass, Name, RecordType,
        rdata::opt::{EdnsCode, EdnsOption},
    },
};
use nix::{
    mount::{MsFlags, mount},
    sys::signal::Signal,
};
use reflex_lab::{
    agent::{self, Agent},
    client::{Client, query, shop_fqdn, with_edns},
    cluster::{Cluster, ManifestCluster, WEB},
    connection::Connection,
    eventually, millis,
    node::{self, DNS6},
    objects,
    process::Process,
    scripted::{ScriptedServer, address_of},
    text::count_whole,
};
use serde_json::{Value, json};

use crate::checks::{add_pods, assert_contains, assert_resolves, parse_json_lines};

fn entries(path: &Path) -> Vec<Value> {
    parse_json_lines(&fs::read_to_string(path).unwrap())
}

fn logged(agent: &Agent, result: &str) -> u64 {
    agent.metric("query_log_entries_total", &[result])
}

fn ask_for_web(client: &Client, times: u64) {
    (0..times).for_each(|_| assert_eq!(client.lookup(&shop_fqdn("web")), WEB));
}

#[test]
fn every_query_is_logged_once_whoever_answers_it() {
    let cluster = Cluster::start("");
    let (node, pod) = (&cluster.node, &cluster.pod);
    let [opted_out] = add_pods(&cluster, ["out"]);
    let mut object = objects::pod("out", &opted_out);
    object["metadata"]["annotations"] = json!({"reflex.dns/intercept": "false"});
    cluster.api.apply(&object);
    let _other_server = ScriptedServer::start(&node.host, 53);
    let path = node.root.join("queries.log");
    let mut agent =
        cluster.start_agent(&format!("--listen 127.0.0.1:53 --query-log {}", path.display()));

    let client = Client::new(pod);
    let mut odd = query("a", RecordType::A);
    odd.queries[0].name = Name::from_labels([&b"\x1b[2J\n\""[..], b"example"]).unwrap();
    // The agent hands a query back that asks for no recursion.
    let [unrecursive, of_node, over_tcp] = ["back", "node-back", "tcp-back"].map(|label| {
        let mut query = query(&format!("{label}.example"), RecordType::A);
        query.metadata.recursion_desired = false;
        query
    });
    let mut padded = with_edns(query("padded.example", RecordType::A), 1232);
    let padding = EdnsOption::Unknown(EdnsCode::Padding.into(), vec![0; 600]);
    padded.edns.as_mut().unwrap().options_mut().insert(padding);
    let mut chaos = query("chaos.example", RecordType::TXT);
    chaos.queries[0].query_class = DNSClass::CH;
    client.lookup(&shop_fqdn("web"));
    Client::connect(pod, (DNS6, 53)).lookup(&shop_fqdn("gone"));
    [&odd, &unrecursive].into_iter().for_each(|it| drop(client.exchange(it).unwrap()));
    let elsewhere = |pod| Client::connect(pod, ([192, 168, 50, 2], 53));
    elsewhere(pod).exchange(&padded).unwrap();
    Connection::new(pod).lookup("tcp.example");
    Connection::new(pod).exchange(&over_tcp).unwrap();
    elsewhere(pod).lookup("elsewhere.example");
    Client::new(&opted_out).lookup("out.example");
    Connection::new(&opted_out).lookup("out-tcp.example");
    elsewhere(&opted_out)
        .exchange(&with_edns(query("many-110.example", RecordType::A), 4096))
        .unwrap();
    Client::new(node).lookup("node.example");
    Client::new(node).exchange(&of_node).unwrap();
    let unconnected = node.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    unconnected.set_read_timeout(Some(millis(8000))).unwrap();
    let direct = query("direct.example", RecordType::A).to_vec().unwrap();
    unconnected.send_to(&direct, cluster.backends[0].port(53)).unwrap();
    unconnected.recv(&mut [0; 512]).unwrap();
    Client::new(&node.host).lookup(&shop_fqdn("web"));
    let listener = Client::connect(node, ([127, 0, 0, 1], 53));
    assert_eq!(listener.exchange(&chaos).unwrap().metadata.response_code, ResponseCode::Refused);
    agent.stop();

    let all = entries(&path);
    let summary = |entry: &Value| {
        let keys =
            ["name", "pod", "transport", "hook", "verdict", "reason", "rcode", "answered_by"];
        let words = keys.map(|key| entry[key].as_str().unwrap_or("-")).join(" ");
        format!("{words} {:?}", entry["answer"].as_array().map(Vec::len))
    };
    let mut summaries = Vec::from_iter(all.iter().map(summary));
    summaries.sort();
    assert_eq!(
        summaries,
        [
            r"\027\0912j\010\034.example. shop/client udp tc punt backend NOERROR backend Some(1)",
            "back.example. shop/client udp tc punt handed_back NOERROR ordinary_path Some(1)",
            "chaos.example. - udp socket listen failed REFUSED agent Some(0)",
            "direct.example. - udp node pass not_served NOERROR ordinary_path Some(1)",
            "elsewhere.example. shop/client udp tc pass not_served NOERROR ordinary_path Some(1)",
            "gone.shop.svc.cluster.local. shop/client udp tc answer proof NXDOMAIN kernel Some(0)",
            "many-110.example. shop/out udp tc pass not_served NOERROR ordinary_path None",
            "node-back.example. - udp node punt handed_back NOERROR ordinary_path Some(1)",
            "node.example. - udp node punt backend NOERROR backend Some(1)",
            "out-tcp.example. shop/out tcp tc pass connection NOERROR ordinary_path Some(1)",
            "out.example. shop/out udp tc pass source NOERROR ordinary_path Some(1)",
            "padded.example. shop/client udp tc pass unsupported NOERROR ordinary_path Some(1)",
            "tcp-back.example. shop/client tcp tc punt handed_back NOERROR ordinary_path Some(1)",
            "tcp.example. shop/client tcp tc punt backend NOERROR backend Some(1)",
            "web.shop.svc.cluster.local. - udp xdp answer record NOERROR kernel Some(1)",
            "web.shop.svc.cluster.local. shop/client udp tc answer record NOERROR kernel Some(1)",
        ]
    );
    let passed = all.iter().find(|entry| entry["name"] == "out.example.").unwrap();
    assert_eq!(
        passed["answer"],
        json!([format!("out.example. 60 IN A {}", address_of("out.example"))])
    );
    assert_eq!(
        [&passed["node"], &passed["type"], &passed["server"]],
        [node::NAME, "A", "10.96.0.10:53"]
    );
    assert!(
        all.iter().all(|entry| entry["seconds"].as_f64() > Some(0.0) && entry["time"].is_string())
    );
    assert!(
        fs::read(&path).unwrap().iter().all(|&byte| byte == b'\n' || (b' '..=b'~').contains(&byte))
    );
}

#[test]
fn a_file_is_rotated_and_may_be_deleted() {
    const QUERIES: u64 = 9000;
    let cluster = ManifestCluster::default();
    let path = cluster.node.root.join("queries.log");
    let flags = |path: &Path| {
        format!("--query-log {} --query-log-size 1 --query-log-files 2", path.display())
    };
    let nowhere = cluster.agent_flags(&flags(&path.join("below")));
    let refusal = agent::run_command(&cluster.node, &format!("run {nowhere}")).expect_failure();
    assert_contains(&refusal, &["cannot open the query log", "Give --query-log a file"]);

    let agent = cluster.start_agent(&flags(&path));
    let client = Client::new(&cluster.pod);
    ask_for_web(&client, QUERIES);
    agent.await_metric("query_log_entries_total", &["written"], QUERIES);
    for number in ["1", "2"] {
        let rotated = path.with_added_extension(number);
        assert!((900 << 10..=1 << 20).contains(&rotated.metadata().unwrap().len()));
        assert!(entries(&rotated).iter().all(|entry| entry["name"] == shop_fqdn("web")));
    }
    assert!(!path.with_added_extension("3").exists());
    fs::remove_file(&path).unwrap();
    ask_for_web(&client, 1);
    agent.await_metric("query_log_entries_total", &["written"], QUERIES + 1);
    assert_eq!((entries(&path).len(), logged(&agent, "dropped")), (1, 0));
}

#[test]
fn a_file_that_cannot_be_rotated_does_not_cost_the_older_ones() {
    let cluster = ManifestCluster::default();
    let (node, client) = (&cluster.node, Client::new(&cluster.pod));
    let path = node.write("queries.log", "\n".repeat(1 << 20));
    for number in ["1", "2"] {
        fs::write(path.with_added_extension(number), number).unwrap();
    }
    // A file that is mounted by itself cannot be renamed.
    mount(Some(&path), &path, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    let flags = format!("--query-log {} --query-log-size 1 --query-log-files 3", path.display());
    let agent = cluster.start_agent(&flags);
    for attempts in 1..=3 {
        ask_for_web(&client, 1);
        agent.await_metric("query_log_entries_total", &["dropped"], attempts);
    }
    agent.await_log("cannot write the query log to");
    let kept = ["2", "3"].map(|it| fs::read_to_string(path.with_added_extension(it)).ok());
    assert_eq!(kept, [Some("1".to_owned()), Some("2".to_owned())]);
}

#[test]
fn a_pipe_may_get_its_reader_late_and_keeps_it() {
    let cluster = ManifestCluster::default();
    let (node, client) = (&cluster.node, Client::new(&cluster.pod));
    let path = node.root.join("pipe").display().to_string();
    node.run(&format!("mkfifo {path}"));
    let agent = cluster.start_agent(&format!("--query-log {path}"));
    ask_for_web(&client, 1);
    agent.await_log("cannot write the query log to");
    let reader = Process::start(node.command("cat").arg(&path));
    for name in ["first.example", "second.example"] {
        eventually(&format!("{name} is logged"), || {
            assert_resolves(&client, name);
            reader.log().contains(name)
        });
    }
}

#[test]
fn a_real_reader_takes_dnstap_and_misses_nothing_by_starting_late() {
    let cluster = ManifestCluster::default();
    let node = &cluster.node;
    let socket = node.root.join("tap.sock").display().to_string();
    for (target, listen) in [
        (format!("dnstap+unix://{socket}"), ["-u", &socket]),
        ("dnstap+tcp://127.0.0.1:6000".to_owned(), ["-l", "127.0.0.1:6000"]),
    ] {
        let start_reader = || Process::start(node.command("dnstap").args(listen).arg("-y"));
        let agent = cluster.start_agent(&format!("--query-log {target}"));
        ask_for_web(&Client::new(&cluster.pod), 1);
        agent.await_log("cannot write the query log to");
        let status = || agent::run_command(node, "status").expect_success();
        assert_contains(&status(), &["The query log cannot be written"]);
        let reader = start_reader();
        reader.await_log(WEB);
        eventually("the problem is over", || !status().contains("query log"));
        let client = format!("query_address: {}", cluster.pod.address);
        assert_contains(
            &reader.log(),
            &[
                "identity: \"node-1\"",
                "type: CLIENT_RESPONSE",
                "query_time: !!timestamp",
                "socket_family: INET socket_protocol: UDP",
                &client,
                "response_address: 10.96.0.10",
                "response_port: 53",
                "web.shop.svc.cluster.local. 5 IN A 10.96.0.20",
            ],
        );

        drop(reader);
        let name = "tcp.example";
        let address =
            Connection::open(&cluster.pod, (DNS6, 53), millis(8000)).unwrap().lookup(name);
        let reader = start_reader();
        reader.await_log(&address);
        assert_contains(&reader.log(), &["socket_family: INET6 socket_protocol: TCP"]);
        assert_eq!([logged(&agent, "written"), logged(&agent, "dropped")], [2, 0]);
        agent.terminate();
        assert_eq!(count_whole(&reader.log(), "type: MESSAGE"), 1);
    }
}

#[test]
fn a_frozen_reader_of_the_log_costs_no_query_and_the_drops_are_counted() {
    const QUERIES: u64 = 50_000;
    let cluster = ManifestCluster::default();
    let node = &cluster.node;
    let (output, input) = std::io::pipe().unwrap();
    let reader = Process::start(node.command("wc").arg("-l").stdin(output));
    reader.signal(Signal::SIGSTOP);
    let mut command = node.command("sh");
    let run = format!("exec {} run {} >&0", agent::program(), cluster.agent_flags("--query-log -"));
    agent::configure(command.args(["-c", &run]).stdin(input), node);
    let agent = Agent::from_command(node, &mut command).wait_until_ok("/readyz");
    drop(command);

    let client = Client::new(&cluster.pod);
    ask_for_web(&client, QUERIES - 1);
    assert_resolves(&client, "miss.example");
    eventually("entries are dropped", || logged(&agent, "dropped") > 0);
    reader.signal(Signal::SIGCONT);
    eventually("each query is written or counted", || {
        logged(&agent, "written") + logged(&agent, "dropped") == QUERIES
    });
    agent.await_log("the query log has dropped");
    assert_contains(&agent::run_command(node, "status").expect_success(), &["has dropped entries"]);
    let written = logged(&agent, "written");
    agent.terminate();
    reader.await_log(&format!("{written}\n"));
}
