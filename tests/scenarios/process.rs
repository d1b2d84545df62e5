//! The agent's process: starting, stopping, being killed, and bad configuration.

use hickory_proto::{op::ResponseCode, rr::RecordType::A};
use nix::sys::{
    ptrace,
    signal::Signal,
    wait::{WaitPidFlag, waitpid},
};
use reflex_lab::{
    agent::{self, Agent, CommandOutput},
    client::{Client, ReplyExt, query, shop_fqdn},
    cluster::{ManifestCluster, WEB},
    eventually,
    load::stream_with_event,
    millis, objects,
    scripted::{ScriptedServer, address_of},
    seccomp::fail_call,
    text::contains_whole,
};

use crate::checks::assert_resolves;

const FOUR_CAPABILITIES: &str =
    "setpriv --bounding-set=-all,+bpf,+perfmon,+net_admin,+net_raw --inh-caps=-all";

/// Even numbers are hits, and odd ones misses.
fn mixed(number: usize) -> String {
    if number.is_multiple_of(2) { shop_fqdn("web") } else { format!("n{number}.example") }
}

#[test]
fn an_upgrade_under_load_loses_nothing() {
    let cluster = ManifestCluster::default();
    let old = cluster.start_agent("");
    let mut new = None;
    let (results, _) =
        stream_with_event(&Client::new(&cluster.pod), 1000, millis(6000), mixed, || {
            old.terminate();
            new = Some(cluster.start_agent(""));
        });
    assert_eq!(results.iter().filter(|result| result.code.is_none()).count(), 0);
    assert_eq!(Client::new(&cluster.pod).lookup(&shop_fqdn("web")), WEB);
}

#[test]
fn sigterm_finishes_the_queries_that_it_holds() {
    let cluster = ManifestCluster::default();
    let agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    cluster.servers.iter().for_each(|server| server.set_delay(millis(500)));
    client.send(&query("slow.example", A));
    eventually("the agent has asked", || cluster.count_backend_queries("slow.example.") > 0);
    agent.terminate();
    assert_eq!(client.receive().unwrap().addresses(), [address_of("slow.example")]);
}

#[test]
fn sigkill_loses_only_the_misses_that_it_held() {
    let cluster = ManifestCluster::default();
    // With many pods the links take long to close, and the first pod's close last.
    let _pods = Vec::from_iter((0..30).map(|_| cluster.node.add_pod()));
    let mut agent = cluster.start_agent("");
    let mut dead_at = None;
    let has_sentinel = || contains_whole(&cluster.node.run("ss -Hun dst 127.0.0.1"), "127.0.0.1");
    let (results, _) =
        stream_with_event(&Client::new(&cluster.pod), 2000, millis(3000), mixed, || {
            assert!(has_sentinel());
            agent.signal(Signal::SIGKILL);
            eventually("its files begin to close", || !has_sentinel());
            dead_at = Some(std::time::Instant::now());
        });
    agent.wait();
    for (number, result) in results.iter().enumerate().filter(|(_, result)| result.code.is_none()) {
        assert!(number % 2 == 1 && Some(result.sent_at) < dead_at, "query {number} was lost");
    }
}

#[test]
fn after_sigstop_the_ordinary_path_takes_over_until_it_resumes() {
    let cluster = ManifestCluster::default();
    let agent = cluster.start_agent("");
    let (results, at) =
        stream_with_event(&Client::new(&cluster.pod), 1000, millis(4500), mixed, || {
            agent.signal(Signal::SIGSTOP)
        });
    // The lease is on the kernel's clock, so this limit does not depend on the machine's speed.
    let later = Vec::from_iter(results.iter().filter(|result| result.sent_at > at + millis(1000)));
    assert!(later.len() > 1000 && later.iter().all(|result| result.code.is_some()));
    assert_resolves(&Client::new(&cluster.node.host), "a.example");
    agent.signal(Signal::SIGCONT);
    eventually("it answers again", || Client::new(&cluster.pod).lookup(&shop_fqdn("web")) == WEB);
}

#[test]
fn a_stalled_engine_fails_its_health_check_and_leaves_queries_and_metrics_working() {
    let cluster = ManifestCluster::default();
    let agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    let engine = agent.thread("engine");
    ptrace::seize(engine, ptrace::Options::empty()).unwrap();
    ptrace::interrupt(engine).unwrap();
    eventually("it is unhealthy", || agent.http_status("/healthz") == Some(503));
    assert_resolves(&client, "a.example");
    let metrics = agent.metrics();
    ptrace::detach(engine, None).unwrap();
    let steered = agent::sum_metric(&metrics, "queries_total", &["steer", "lease_lapsed"]);
    assert_eq!(steered, 1, "{metrics}");
    assert!(!metrics.contains("reflex_zone_state") && metrics.ends_with("# EOF\n"), "{metrics}");
    agent.await_zone("live");
    agent.await_lookup(&["record"], &client, &shop_fqdn("web"), WEB);
    assert_eq!(agent.http_status("/healthz"), Some(200));
}

/// An engine with no backend would answer SERVFAIL, where the ordinary path has the answer.
#[test]
fn no_hook_takes_a_query_before_the_engine_knows_the_backends() {
    let cluster = ManifestCluster::default();
    cluster.write_manifest("dns", &[]);
    let agent = cluster.start_agent("");
    let client = Client::new(&cluster.pod);
    let engine = agent.thread("engine");
    ptrace::seize(engine, ptrace::Options::PTRACE_O_TRACESYSGOOD).unwrap();
    ptrace::interrupt(engine).unwrap();
    // It stops at its next wait for events, so that it will find queries and commands ready together.
    waitpid(engine, Some(WaitPidFlag::__WALL)).unwrap();
    ptrace::syscall(engine, None).unwrap();
    waitpid(engine, Some(WaitPidFlag::__WALL)).unwrap();
    // As after a restart, the backends are queued for the engine behind many Services.
    let service = |number| objects::service(&format!("s{number}"), &[WEB]);
    let mut arriving = Vec::from_iter((0..1000).map(service));
    arriving.extend(objects::dns_service(&cluster.backends.each_ref(), 53));
    cluster.write_manifest("dns", &arriving);
    agent.await_log("the addresses of kube-system/kube-dns");
    let outside = |number| format!("n{number}.example");
    let (results, _) = stream_with_event(&client, 200, millis(900), outside, || {
        ptrace::detach(engine, None).unwrap();
    });
    let codes = results.iter().map(|result| result.code);
    let failures = Vec::from_iter(codes.filter(|&code| code != Some(ResponseCode::NoError)));
    assert_eq!(failures, []);
    agent.await_lookup(&["record"], &client, &shop_fqdn("web"), WEB);
}

fn launch_under(cluster: &ManifestCluster, wrapper: &str, flags: &str) -> Agent {
    let mut words = wrapper.split_whitespace();
    let mut command = cluster.node.command(words.next().unwrap());
    agent::configure(
        command.args(words).args([&agent::program(), "run"]).args(flags.split_whitespace()),
        &cluster.node,
    );
    Agent::from_command(&cluster.node, &mut command)
}

#[test]
fn four_capabilities_are_enough() {
    let cluster = ManifestCluster::default();
    let bridged = cluster.node.add_bridged_pod();
    let agent = launch_under(&cluster, FOUR_CAPABILITIES, &cluster.agent_flags("--misses steer"))
        .wait_until_ok("/readyz");
    for from in [&*cluster.pod, &*bridged, &cluster.node.host] {
        assert_eq!(Client::new(from).lookup(&shop_fqdn("web")), WEB);
        assert_resolves(&Client::new(from), "a.example");
    }
    assert_eq!((agent.queries(&["steer"]), agent.queries(&["xdp", "answer"])), (2, 1));
    assert!(!agent.log().contains("WARN"));
}

#[test]
fn the_version_that_the_kernel_states_decides_nothing() {
    let cluster = ManifestCluster::default();
    let flags = cluster.agent_flags("");
    let wrapper = format!("setarch --uname-2.6 {FOUR_CAPABILITIES}");
    let agent = launch_under(&cluster, &wrapper, &flags).wait_until_ok("/readyz");
    agent.await_lookup(&["record"], &Client::new(&cluster.pod), &shop_fqdn("web"), WEB);
    let has_classic_filter =
        !cluster.node.run(&format!("tc filter show dev {} ingress", cluster.pod.veth)).is_empty();
    agent.terminate();
    // A kernel that has tcx has its functions, whatever it calls itself.
    let has_tcx = std::fs::read_to_string("/proc/kallsyms").unwrap().contains(" tcx_link_attach");
    assert_eq!(has_classic_filter, !has_tcx);
    let mut doctor = cluster.node.command("setarch");
    doctor.args(["--uname-2.6", &agent::program(), "doctor"]).args(flags.split_whitespace());
    agent::configure(&mut doctor, &cluster.node);
    let report = CommandOutput::capture(&mut doctor).expect_success();
    assert!(report.contains("Linux 2.6.") && report.contains("with tcx") == has_tcx, "{report}");
}

/// Under a seccomp filter that makes every bpf(2) fail with this error.
fn launch_without_bpf(cluster: &ManifestCluster, errno: i32, flags: &str) -> Agent {
    let mut command = agent::command(&cluster.node, &format!("run {}", cluster.agent_flags(flags)));
    fail_call(&mut command, libc::SYS_bpf, &[], errno);
    Agent::from_command(&cluster.node, &mut command)
}

#[test]
fn where_the_kernel_refuses_the_datapath_it_stays_up_serves_nothing_and_says_why() {
    const WHY: &str = "this node is not supported, so nothing is served: the kernel refuses";
    let cluster = ManifestCluster::default();
    let run = |words| agent::run_command(&cluster.node, words);
    let agent = launch_without_bpf(&cluster, libc::EPERM, "").wait_until_ok("/readyz");
    assert_eq!((agent.http_status("/healthz"), agent.metric("unsupported", &[])), (Some(200), 1));
    agent.await_log(WHY);
    assert!(run("status").expect_success().contains(WHY));
    let status: serde_json::Value =
        serde_json::from_str(&run("status --json").expect_success()).unwrap();
    assert!(status["warnings"][0].as_str().unwrap().starts_with(WHY), "{status}");
    for words in ["explain web.shop", "dump", "trace"] {
        assert!(run(words).expect_failure().contains(WHY), "{words}");
    }
    assert_resolves(&Client::new(&cluster.pod), "a.example");
    agent.terminate();

    let listening = launch_without_bpf(&cluster, libc::ENOSYS, "--listen 127.0.0.1:5353");
    let listening = listening.wait_until_ok("/healthz");
    assert_eq!(listening.http_status("/readyz"), Some(503));
    listening.terminate();
}

#[test]
fn a_lack_of_memory_for_the_datapath_ends_it_so_that_it_is_started_again() {
    let cluster = ManifestCluster::default();
    let mut agent = launch_without_bpf(&cluster, libc::ENOMEM, "");
    assert!(!agent.wait().success() && agent.log().contains("Cannot allocate memory"));
}

#[test]
fn what_keeps_it_from_starting_is_named_with_its_fix() {
    let cluster = ManifestCluster::default();
    let usual = cluster.agent_flags("");
    let broken = cluster.node.write(
        "broken.yaml",
        "apiVersion: v1\nkind: Service\nmetadata: {name: a}\nspec:\n  clusterIP: 10.96.0\n",
    );
    let first = cluster.start_agent("");
    let elsewhere = format!("--state-dir {}/other", cluster.node.root.display());
    for (wrapper, flags, expected) in [
        (
            "setpriv --bounding-set=-all --inh-caps=-all",
            usual.clone(),
            "lacks CAP_BPF, CAP_PERFMON, CAP_NET_ADMIN, CAP_NET_RAW. Run it as root",
        ),
        ("env", usual.clone(), &format!("another agent (process {}) holds", first.id())),
        (
            "env",
            format!("{usual} {elsewhere}"),
            "cannot listen on 127.0.0.1:9453: Address already in use",
        ),
        (
            "env",
            format!("{usual} --state-dir /etc/reflex"),
            "Name a writable folder with --state-dir",
        ),
        ("env", format!("{usual} {elsewhere} --resolv-conf /run/none"), "cannot read /run/none"),
        ("env", elsewhere.clone(), "Pass --kubeconfig FILE or --manifests PATH"),
        (
            "env",
            format!("{elsewhere} --kubeconfig /run/none"),
            "cannot use the kubeconfig /run/none",
        ),
        (
            "env",
            format!("{elsewhere} --manifests {}", broken.display()),
            "broken.yaml:5: spec.clusterIP",
        ),
        ("env REFLEX_UPSTREAM=dns.example", usual.clone(), "write an IP address"),
    ] {
        let mut second = launch_under(&cluster, wrapper, &flags);
        assert!(!second.wait().success() && contains_whole(&second.log(), expected), "{expected}");
    }
    assert_eq!(Client::new(&cluster.pod).lookup(&shop_fqdn("web")), WEB);
}

#[test]
fn manifests_are_followed_and_a_broken_edit_keeps_the_zone() {
    let cluster = ManifestCluster::default();
    let agent = cluster.start_agent("--cluster-domain k8s.corp --cluster-ttl 30");
    let client = Client::new(&cluster.pod);
    let becomes =
        |way, summary| agent.await_lookup(&[way], &client, "web.shop.svc.k8s.corp", summary);
    assert_eq!(client.ask("web.shop.svc.k8s.corp", A).answers[0].ttl, 30);
    cluster.node.write("manifests/web.json", "{\"kind\": \"List\",\n\"items\": [}\n");
    agent.await_log("web.json:2:");
    assert_eq!(client.lookup("web.shop.svc.k8s.corp"), WEB);
    cluster.node.write("manifests/web.json", "");
    agent.await_log("web.json is empty");
    agent.await_log("reloaded");
    assert_eq!(client.lookup("web.shop.svc.k8s.corp"), WEB);
    assert_eq!(agent.queries(&["punt"]), 0);
    cluster.write_manifest("web", &[objects::service("web", &["10.96.0.21"])]);
    becomes("record", "10.96.0.21");
    std::fs::remove_file(cluster.manifests.join("web.json")).unwrap();
    becomes("proof", "NXDOMAIN");
    assert_eq!(agent.queries(&["proof"]), 1);
}

#[test]
fn names_from_the_wire_stay_text() {
    let cluster = ManifestCluster::default();
    let agent = cluster.start_agent("--log info,dns_agent=debug");
    let mut query = query("a.example", A);
    query.queries[0].name =
        hickory_proto::rr::Name::from_labels([&b"\x1b[2J\n\"x"[..], b"example"]).unwrap();
    assert_eq!(Client::new(&cluster.pod).exchange(&query).unwrap().answers.len(), 1);
    agent.await_log(r"\027\0912j\010\034x.example. A");
    assert!(!agent.log().contains('\x1b') && !agent.metrics().contains("example"));
}

#[test]
fn a_starved_agent_steps_aside_keeps_private_names_and_comes_back() {
    let cluster = ManifestCluster::default();
    let private = cluster.node.add_pod();
    let _server = ScriptedServer::start(&private, 53);
    let agent = cluster.start_agent(&format!("--stub-zone corp.example={}", private.address));
    let name_of = |number: usize| match number % 10 {
        0 => format!("n{number}.corp.example"),
        _ => format!("n{number}.example"),
    };
    let (results, _) =
        stream_with_event(&Client::new(&cluster.pod), 500, millis(4500), name_of, || {
            for pause in [90; 15].into_iter().chain([1000]) {
                agent.signal(Signal::SIGSTOP);
                std::thread::sleep(millis(pause));
                agent.signal(Signal::SIGCONT);
                std::thread::sleep(millis(10));
            }
        });
    assert!(results.iter().all(|result| result.code == Some(ResponseCode::NoError)));
    agent.await_log("the agent gets too little CPU");
    assert!(agent.queries(&["lease_lapsed"]) > 500);
    assert_eq!(cluster.count_backend_queries(".corp.example."), 0);
    agent.await_lookup(&["record"], &Client::new(&cluster.pod), &shop_fqdn("web"), WEB);
}
