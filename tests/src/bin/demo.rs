//! `cargo xtask demo`: a small cluster in namespaces, and who answers its lookups.

use std::{
    net::ToSocketAddrs,
    path::PathBuf,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use clap::Parser;
use hickory_proto::{
    op::Message,
    rr::RecordType::{self, A, AAAA, PTR, SRV},
};
use reflex_cluster::manifests;
use reflex_core::{
    resolver::{Effect, Reply, ReplySource},
    zone::WatchedEndpoints,
};
use reflex_lab::{
    agent::Agent,
    backend::set_black_hole,
    cases,
    client::{Client, ReplyExt, query},
    millis,
    namespace::Namespace,
    node::{DNS, Node},
    process,
    scripted::{ScriptedServer, answer_as_internet},
    stub::{LookupStats, generate_names},
};

const MANIFEST: &str = include_str!("../../../deploy/examples/shop.yaml");

#[derive(Parser)]
struct Arguments {
    #[arg(long)]
    keep: bool,
    /// What the demo runs inside the pod, so that the C library reads the pod's `resolv.conf`.
    #[arg(long, hide = true)]
    look_up: bool,
}

/// The agent's counter for each part that can answer. The one that rises shows who answered a
/// query.
fn count_answerers(agent: &Agent) -> [(&'static str, u64); 6] {
    let replies = |source| agent.metric("resolver_replies_total", &[source]);
    [
        ("kernel, from the zone", agent.queries(&["record"])),
        ("kernel, by proof", agent.queries(&["proof"])),
        ("kernel, a hot reply", agent.queries(&["hot"])),
        ("agent, from the zone", replies("zone")),
        ("agent, from its cache", replies("cache")),
        ("a backend, via the agent", replies("backend")),
    ]
}

fn show_lookups(agent: &Agent, title: &str, from: &Namespace, questions: &[(&str, RecordType)]) {
    println!("\n{title}");
    let client = Client::new(from);
    for &(name, qtype) in questions {
        let before = count_answerers(agent);
        let query = query(name, qtype);
        // Warm up first: after a pause, the first packet pays for ARP and cold caches.
        client.lookup("kube-dns.kube-system.svc.cluster.local");
        let started = Instant::now();
        let summary = client.exchange(&query).expect("a reply comes").summary();
        let took = started.elapsed();
        let mut moved = count_answerers(agent).into_iter().zip(before).zip([1, 0, 0, 0, 0, 0]);
        let who = moved
            .find(|((after, before), own)| after.1 > before.1 + own)
            .map_or("the ordinary path", |((after, _), _)| after.0);
        println!(
            "  {name:<38} {:<5} {summary:<36} {who:<25} {:>4} µs",
            qtype.to_string(),
            took.as_micros()
        );
    }
}

fn look_up_with_libc() {
    let look_up = |name: String| {
        let started = Instant::now();
        ((name, 0).to_socket_addrs().is_ok(), started.elapsed())
    };
    let start = |name| {
        thread::sleep(millis(10));
        thread::spawn(move || look_up(name))
    };
    let lookups = Vec::from_iter(generate_names(20).into_iter().map(start));
    println!("{}", LookupStats::of(lookups.into_iter().map(|lookup| lookup.join().unwrap())));
}

fn show_libc(title: &str, pod: &Namespace) {
    let mut command = pod.command(std::env::current_exe().unwrap());
    let output =
        process::spawn(command.arg("--look-up").stdout(Stdio::piped())).wait_with_output().unwrap();
    assert!(output.status.success(), "the lookups in the pod failed to run");
    print!("  {title:<16}{}", String::from_utf8_lossy(&output.stdout));
}

/// Starts a scripted backend in place of CoreDNS. It answers cluster names too, or the agent's
/// audit would find that the two disagree.
fn start_backend(backend: &Namespace, manifest: PathBuf) -> ScriptedServer {
    let server = ScriptedServer::start(backend, 53);
    server.set_script(move |received| {
        // Unoptimised, reading the file takes longer than the demo leaves between lookups.
        if received.name.ends_with(".example.") {
            return answer_as_internet(received);
        }
        let objects = manifests::load(&manifest).unwrap_or_default();
        let (mut resolver, _) = cases::build_resolver_from(&objects, WatchedEndpoints::All);
        match cases::collect_effects(&mut resolver, &received.query.to_vec().unwrap()).pop() {
            Some(Effect::Reply(client, Reply { answer, source: ReplySource::Zone, .. })) => {
                vec![Message::from_vec(&answer.render(&client.query, 1232, None, 0)).unwrap()]
            }
            _ => answer_as_internet(received),
        }
    });
    server
}

fn main() {
    reflex_lab::report_panics_plainly();
    let arguments = Arguments::parse();
    if arguments.look_up {
        return look_up_with_libc();
    }
    println!("Building a node, a pod, two DNS backends and another host in network namespaces.");
    let node = Node::default();
    let pod = node.add_pod();
    let backends = [node.add_pod(), node.add_pod()];
    node.proxy_dns_to(&backends.each_ref(), 53);
    let manifest = node.write("shop.yaml", MANIFEST);
    let _servers = backends.each_ref().map(|backend| start_backend(backend, manifest.clone()));
    let start_agent = || Agent::start(&node, &format!("--manifests {}", manifest.display()));
    println!(
        "Running dns-agent on deploy/examples/shop.yaml. The backends make up addresses for \
         *.example."
    );
    let agent = start_agent();

    let web = "web.shop.svc.cluster.local";
    let db0 = "db-0.db.shop.svc.cluster.local";
    let outside = ("www.example", A);
    let in_cluster = [
        (web, A),
        (web, AAAA),
        ("_http._tcp.web.shop.svc.cluster.local", SRV),
        ("20.0.96.10.in-addr.arpa", PTR),
        ("db.shop.svc.cluster.local", A),
        (db0, A),
        (db0, A),
    ];
    let beyond = [
        ("www.example.shop.svc.cluster.local", A),
        outside,
        outside,
        outside,
        ("payments.shop.svc.cluster.local", A),
    ];
    show_lookups(
        &agent,
        "From the pod, at tc on its veth:",
        &pod,
        &[&in_cluster[..], &beyond].concat(),
    );
    show_lookups(
        &agent,
        "From the other host, at XDP on the node's NIC:",
        &node.host,
        &[(web, A), ("gone.shop.svc.cluster.local", A), outside],
    );

    println!(
        "\nOne backend goes silent but stays listed. The pod looks up 20 new names with \
         getaddrinfo:"
    );
    agent.terminate();
    set_black_hole(&backends[0], true);
    show_libc("without Reflex", &pod);
    let _agent = start_agent();
    show_libc("with Reflex", &pod);

    if arguments.keep {
        set_black_hole(&backends[0], false);
        println!("\nThe cluster stays up until you press Ctrl-C. In another terminal, try:");
        println!("  sudo nsenter --net={} dig @{DNS} {web}", pod.path());
        println!("  sudo nsenter --net={} dig @{DNS} www.example", node.host.path());
        println!("  sudo nsenter --net={} curl -s 127.0.0.1:9453/metrics", node.path());
        println!("  sudo bpftool map dump name reflex_records");
        let state = format!("/proc/{}/root{}/state", std::process::id(), node.root.display());
        for command in ["status", "explain web.shop", "trace", "top"] {
            println!("  sudo {} {command} --state-dir {state}", reflex_lab::agent::program());
        }
        println!("  sudo vi /proc/{}/root{}", std::process::id(), manifest.display());
        thread::sleep(Duration::MAX);
    }
}
