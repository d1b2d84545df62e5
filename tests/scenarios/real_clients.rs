//! Real programs' lookups, over TCP and from the node, while one of two CoreDNS pods has failed.

use std::{
    net::{IpAddr, TcpStream},
    thread,
};

use nix::sys::signal::Signal;
use reflex_lab::{
    agent::{Agent, sum_metric},
    backend::set_black_hole,
    client::{Client, shop_fqdn},
    cluster::{Cluster, WEB},
    millis,
    namespace::Namespace,
    node::{DNS, DNS6},
    objects,
    real_clients::{RealClient, allow_one_attempt, start_nginx},
    scripted::address_of,
    stub::{Libc, StubResolver, generate_names},
};

/// How many names of each kind a client asks for. On the ordinary path, each lookup has at least an
/// even chance of meeting the failed backend.
const LOOKUPS: usize = 5;

/// Names that no client has cached, each with its answers.
struct Lookups {
    what: String,
    names: Vec<String>,
    answers: Vec<Vec<String>>,
}

impl Lookups {
    fn new(what: String, lookup: impl Fn(usize) -> (String, Vec<String>)) -> Self {
        let (names, mut answers): (_, Vec<_>) = (0..LOOKUPS).map(lookup).unzip();
        answers.iter_mut().for_each(|answers| answers.sort());
        Self { what, names, answers }
    }

    fn web() -> Self {
        Self::new("a Service".to_owned(), |_| (shop_fqdn("web"), vec![WEB.to_owned()]))
    }

    fn headless(pods: u8) -> Self {
        Self::new(format!("a Service of {pods} pods"), |number| {
            let addresses = (1..=pods).map(|host| pod_address(host).to_string());
            (shop_fqdn(&headless_name(pods, number)), addresses.collect())
        })
    }

    fn srv(pods: u8) -> Self {
        Self::new(format!("SRV of a Service of {pods} pods"), |number| {
            let service = shop_fqdn(&headless_name(pods, number));
            let target = |host| format!("pod-{host}.{}", service.trim_end_matches('.'));
            (format!("_http._tcp.{service}"), (1..=pods).map(target).collect())
        })
    }

    fn outside() -> Self {
        let names = generate_names(LOOKUPS);
        Self::new("an outside name".to_owned(), |number| {
            (names[number].clone(), vec![address_of(&names[number]).to_string()])
        })
    }

    fn large_outside(addresses: u8) -> Self {
        let names = generate_names(LOOKUPS);
        Self::new(format!("an outside name of {addresses} addresses"), |number| {
            let answers = (1..=addresses).map(|host| format!("198.19.0.{host}"));
            (format!("many-{addresses}.{}", names[number]), answers.collect())
        })
    }

    /// Says what went wrong, if anything did.
    fn find_problem(&self, client: &RealClient, from: &Namespace) -> Option<String> {
        let what = &self.what;
        match client.look_up(from, &self.names) {
            Ok(answers) if answers == self.answers => None,
            Ok(answers) => {
                let counts = Vec::from_iter(answers.iter().map(Vec::len));
                Some(format!("{what}: wrong answers, of {counts:?} records"))
            }
            Err(error) => Some(format!("{what}: {error}")),
        }
    }
}

fn headless_name(pods: u8, number: usize) -> String {
    format!("of-{pods}-{number}")
}

fn pod_address(host: u8) -> IpAddr {
    [10, 244, 9, host].into()
}

fn create_headless_services(cluster: &Cluster, pods: u8) {
    let hostnames = Vec::from_iter((1..=pods).map(|host| format!("pod-{host}")));
    let endpoints =
        Vec::from_iter(hostnames.iter().map(String::as_str).zip((1..=pods).map(pod_address)));
    let names = (0..LOOKUPS).map(|number| headless_name(pods, number));
    cluster.api.apply_all(&Vec::from_iter(
        names.flat_map(|name| [objects::headless(&name), objects::slice(&name, &endpoints)]),
    ));
}

/// A client, what to call it, and what it asks for.
type Row = (&'static str, RealClient, Vec<Lookups>);

/// Every lookup of these needs TCP. Outside names come first, since only they need a backend, and
/// so meet the fault before the agent knows of it.
fn pod_rows(pod: &Namespace) -> Vec<Row> {
    let addresses = |count| vec![Lookups::large_outside(count), Lookups::headless(count)];
    let with_srv = || Vec::from_iter(addresses(100).into_iter().chain([Lookups::srv(100)]));
    let any_size = vec![Lookups::outside(), Lookups::large_outside(100), Lookups::web()];
    vec![
        ("glibc", RealClient::Glibc, addresses(30)),
        ("glibc with use-vc", RealClient::GlibcOverTcp, any_size),
        ("Go", RealClient::Go, with_srv()),
        ("Node", RealClient::Node, with_srv()),
        ("Java", RealClient::Java, with_srv()),
        ("Python", RealClient::Python, with_srv()),
        ("nginx", RealClient::Nginx(start_nginx(pod)), addresses(100)),
    ]
}

/// musl has had TCP only since 1.2.4, so it asks for no large names.
fn node_rows(musl: &StubResolver) -> Vec<Row> {
    let small = || vec![Lookups::outside(), Lookups::web()];
    let large = || [Lookups::large_outside(100), Lookups::headless(100)];
    let any_size = || Vec::from_iter(small().into_iter().chain(large()));
    vec![
        ("dig on the node", RealClient::Dig(DNS), any_size()),
        ("dig on the node, over IPv6", RealClient::Dig(DNS6), any_size()),
        ("glibc on the node", RealClient::Glibc, any_size()),
        ("musl on the node", RealClient::Musl(musl.clone()), small()),
    ]
}

/// Runs all the clients at once, and returns their problems.
fn run_rows(groups: &[(&Namespace, &[Row])]) -> Vec<String> {
    let run = |from: &Namespace, (title, client, lookups): &Row| {
        let problem = lookups.iter().find_map(|lookups| lookups.find_problem(client, from));
        problem.map(|problem| format!("{title}, for {problem}"))
    };
    thread::scope(|scope| {
        let rows = groups.iter().flat_map(|&(from, rows)| rows.iter().map(move |row| (from, row)));
        let running = Vec::from_iter(rows.map(|(from, row)| scope.spawn(move || run(from, row))));
        running.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
    })
}

fn assert_all_are_served(cluster: &Cluster, agent: &Agent, musl: &StubResolver, fault: &str) {
    let (in_pod, on_node) = (pod_rows(&cluster.pod), node_rows(musl));
    let before = agent.metrics();
    let problems = run_rows(&[(&cluster.pod, &in_pod), (&cluster.node, &on_node)]);
    assert!(problems.is_empty(), "with a backend {fault}:\n{}", problems.join("\n"));

    let after = agent.metrics();
    let rise = |name, labels: &[&str]| {
        (sum_metric(&after, name, labels) - sum_metric(&before, name, labels)) as usize
    };
    let from_pod = in_pod.iter().map(|(_, _, lookups)| LOOKUPS * lookups.len()).sum::<usize>();
    // Three of the node's clients ask for two kinds of large name.
    let over_tcp = from_pod + 3 * 2 * LOOKUPS;
    // Only use-vc goes straight to TCP, for three kinds of name.
    let truncated = over_tcp - 3 * LOOKUPS;
    for (name, labels, least) in [
        ("resolver_queries_total", &["tcp"][..], over_tcp),
        ("tcp_syns_total", &["accepted"], over_tcp),
        ("truncated_replies_total", &[], truncated),
    ] {
        let count = rise(name, labels);
        assert!(count >= least, "with a backend {fault}, {name} {labels:?} rose by only {count}");
    }
    for (name, labels) in [
        ("tcp_syns_total", &["no_room"][..]),
        ("tcp_syns_total", &["no_permit"]),
        ("tcp_syns_total", &["passed"]),
        ("queries_total", &["pass", "no_permit"]),
        ("resolver_replies_total", &["handed_back"]),
    ] {
        assert_eq!(rise(name, labels), 0, "with a backend {fault}: {name} {labels:?}");
    }
    agent.await_metric("tcp_connections", &[], 0);
}

/// Only a connected socket shows the kernel that a query was meant for the Service, so the agent
/// answers musl's.
fn assert_hits_of_the_node_are_served(cluster: &Cluster, agent: &Agent, musl: &StubResolver) {
    for (title, client, verdict, queries) in [
        ("dig", RealClient::Dig(DNS), "answer", LOOKUPS),
        ("dig over IPv6", RealClient::Dig(DNS6), "answer", LOOKUPS),
        ("glibc", RealClient::Glibc, "answer", 2 * LOOKUPS),
        ("musl", RealClient::Musl(musl.clone()), "punt", 2 * LOOKUPS),
    ] {
        let before = agent.queries(&["node", verdict]);
        assert_eq!(Lookups::web().find_problem(&client, &cluster.node), None, "{title}");
        assert_eq!(agent.queries(&["node", verdict]) - before, queries as u64, "{title}");
    }
}

/// One cluster serves both faults, because starting it takes longer than all the lookups.
#[test]
fn no_lookup_fails_while_a_backend_is_silent_or_frozen() {
    let cluster = Cluster::start("");
    [30, 100].into_iter().for_each(|pods| create_headless_services(&cluster, pods));
    [&*cluster.pod, &*cluster.node].into_iter().for_each(allow_one_attempt);
    let musl = StubResolver::build(Libc::Musl);
    let agent = cluster.start_agent("");
    let address = cluster.backends[0].port(53);
    let answers_and_accepts = || {
        let client = Client::connect(&cluster.node.host, address).with_timeout(millis(200));
        let connect = || TcpStream::connect_timeout(&address, millis(200));
        (client.lookup(&shop_fqdn("web")) == WEB, cluster.node.host.enter(connect).is_ok())
    };

    set_black_hole(&cluster.backends[0], true);
    assert_all_are_served(&cluster, &agent, &musl, "silent");
    assert_hits_of_the_node_are_served(&cluster, &agent, &musl);
    assert_eq!(answers_and_accepts(), (false, false));

    set_black_hole(&cluster.backends[0], false);
    agent.await_metric("backend_up", &["cluster"], 4);
    cluster.coredns[0].signal(Signal::SIGSTOP);
    assert_all_are_served(&cluster, &agent, &musl, "frozen");
    assert_hits_of_the_node_are_served(&cluster, &agent, &musl);
    assert_eq!(answers_and_accepts(), (false, true));
}
