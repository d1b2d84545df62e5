//! The move from NodeLocal DNSCache, and back, by the commands in docs/migration.md.

use std::{
    net::{IpAddr, Ipv4Addr},
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    path::Path,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use hickory_proto::{op::ResponseCode, rr::RecordType};
use http::Method;
use nix::sys::signal::Signal;
use reflex_lab::{
    agent::{Agent, CommandOutput},
    client::{Client, shop_fqdn},
    cluster::{Cluster, WEB},
    eventually, millis,
    namespace::Namespace,
    node::{self, DNS, Pod},
    objects,
    process::Process,
    scripted::{self, ScriptedServer, address_of},
};
use serde_json::{Value, json};

const PAGE: &str = include_str!("../../docs/migration.md");
const CACHE: IpAddr = IpAddr::V4(Ipv4Addr::new(169, 254, 20, 10));
/// What the stub zone's server answers. The public resolver gives its names other addresses.
const CORP: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 50, 0, 7));
const TIMEOUT: Duration = Duration::from_secs(2);

/// The page's block of code that contains this.
fn block_with(part: &str) -> &'static str {
    let block = PAGE.split("```").skip(1).step_by(2).find(|block| block.contains(part));
    block.unwrap_or_else(|| panic!("the page has no {part:?}")).split_once('\n').unwrap().1
}

/// NodeLocal DNSCache on the node. It is set up and torn down in the order of node-cache.
struct NodeCache<'a> {
    node: &'a Namespace,
    process: Process,
}

impl<'a> NodeCache<'a> {
    fn start(cluster: &'a Cluster, addresses: &[IpAddr], stub_server: &Pod) -> Self {
        let node = &cluster.node;
        // Not every kernel has dummy devices.
        node.ip("link add nodelocaldns type bridge");
        addresses.iter().for_each(|it| node.ip(&format!("address add {it} dev nodelocaldns")));
        let list = Vec::from_iter(addresses.iter().map(IpAddr::to_string));
        let block = |zone, server: &Pod, options| {
            let (bind, server) = (list.join(" "), server.address);
            format!("{zone}:53 {{\nbind {bind}\ncache 30\nforward . {server} {options}\n}}\n")
        };
        let corefile = [
            block("cluster.local", &cluster.backends[0], "{\nforce_tcp\n}"),
            block("corp.example", stub_server, "{\nforce_tcp\n}"),
            block(".", &cluster.upstream, ""),
        ];
        let corefile = node.write("cache.Corefile", corefile.concat());
        let process = Process::start(node.command("coredns").arg("-conf").arg(corefile));
        eventually("the cache listens", || process.log().contains("CoreDNS-"));
        let set = list.join(", ");
        let chain = |hook| {
            format!(
                "chain {hook} {{\ntype filter hook {hook} priority raw\n\
                 ip daddr {{ {set} }} meta l4proto {{ udp, tcp }} th dport 53 notrack\n\
                 ip saddr {{ {set} }} meta l4proto {{ udp, tcp }} th sport 53 notrack\n}}\n"
            )
        };
        node.nft("cache", &(chain("prerouting") + &chain("output")));
        Self { node, process }
    }

    fn stop(mut self) {
        self.node.ip("link delete nodelocaldns");
        self.node.nft("cache", "");
        self.process.signal(Signal::SIGTERM);
        self.process.wait();
    }
}

/// Lookups with two attempts, a timeout apart and each from a new socket.
struct Load {
    /// The `nameserver` of the pod and of the node.
    server: Mutex<IpAddr>,
    is_done: AtomicBool,
    /// When each began, its name, and how many of its attempts failed.
    lookups: Mutex<Vec<(Instant, String, usize)>>,
}

impl Load {
    fn run(&self, from: &Namespace, lookup: impl Fn(u64) -> (String, String)) {
        for _ in (0..20_000).take_while(|_| !self.is_done.load(Relaxed)) {
            let (name, expected) = lookup(rand::random());
            let server = (*self.server.lock().unwrap(), 53);
            let began = Instant::now();
            let fails = |&attempt: &u32| {
                thread::sleep((TIMEOUT * attempt).saturating_sub(began.elapsed()));
                Client::connect(from, server).with_timeout(TIMEOUT).lookup(&name) != expected
            };
            let failures = (0..2).take_while(fails).count();
            self.lookups.lock().unwrap().push((began, name, failures));
            thread::sleep(millis(10));
        }
    }

    /// Lets it run for a while in the present state.
    fn go_on(&self) {
        let count = || self.lookups.lock().unwrap().len();
        let before = count();
        eventually("the load goes on", || count() > before + 100);
    }

    /// `work` returns the times in which other programs may drop queries.
    fn during(cluster: &Cluster, server: IpAddr, work: impl FnOnce(&Self) -> Vec<Range<Instant>>) {
        let load = Self { server: server.into(), is_done: false.into(), lookups: Mutex::default() };
        let outside = |number| {
            let name = format!("n{number}.example.");
            (name.clone(), address_of(&name).to_string())
        };
        let gaps = thread::scope(|scope| {
            let load = &load;
            for from in [&*cluster.pod, &*cluster.node] {
                scope.spawn(move || load.run(from, |_| (shop_fqdn("web"), WEB.to_owned())));
                scope.spawn(move || load.run(from, outside));
                scope.spawn(move || {
                    load.run(from, |number| (format!("n{number}.corp.example."), CORP.to_string()));
                });
            }
            let gaps = catch_unwind(AssertUnwindSafe(|| work(load)));
            load.is_done.store(true, Relaxed);
            gaps.unwrap_or_else(|panic| resume_unwind(panic))
        });
        let lookups = load.lookups.into_inner().unwrap();
        let late = Vec::from_iter(lookups.iter().filter(|(_, _, failures)| *failures > 0));
        println!("{} lookups, of which {} needed a second attempt", lookups.len(), late.len());
        for (began, name, failures) in &late {
            assert_eq!(*failures, 1, "{name} was lost");
            let is_excused = gaps.iter().any(|gap| gap.contains(began));
            assert!(is_excused, "a query for {name} was dropped at {began:?}, outside {gaps:?}");
        }
    }
}

/// The time that `work` takes, and before it that of the queries which are on their way.
fn gap_of(work: impl FnOnce()) -> Range<Instant> {
    let began = Instant::now() - millis(500);
    work();
    began..Instant::now()
}

struct Operator<'a> {
    cluster: &'a Cluster,
    stub_server: &'a Pod,
}

impl Operator<'_> {
    /// Runs the page's commands that contain this. The plugin's own scenario covers the plugin.
    #[track_caller]
    fn run(&self, part: &str) {
        let lines = block_with(part).lines().filter(|line| !line.starts_with("kubectl reflex"));
        let script = block_with("POOL=").to_owned() + &Vec::from_iter(lines).join("\n");
        let mut shell = self.cluster.node.command("sh");
        shell.env("HOME", &self.cluster.node.root);
        shell.env("KUBECONFIG", self.cluster.api.kubeconfig("admin"));
        CommandOutput::capture(shell.args(["-ec", &script])).expect_success();
    }

    /// The name of the pod that the DaemonSet's controller has made for a node. It binds a new one,
    /// as the scheduler would, since the controller reacts to a label only for a node with a pod.
    fn cache_pod(&self, node: &str) -> Option<Value> {
        let pods = self.cluster.api.request(Method::GET, "/api/v1/namespaces/kube-system/pods", "");
        let pods: Value = serde_json::from_str(&pods.unwrap()).unwrap();
        let is_for_node = |pod: &&Value| pod["spec"]["affinity"].to_string().contains(node);
        let pod = pods["items"].as_array()?.iter().find(is_for_node)?;
        let name = &pod["metadata"]["name"];
        if pod["spec"]["nodeName"].is_null() {
            let binding = json!({"metadata": {"name": name}, "target": {"name": node}});
            let path = format!("/api/v1/namespaces/kube-system/pods/{}/binding", name.as_str()?);
            self.cluster.api.request(Method::POST, &path, &binding.to_string()).unwrap();
        }
        Some(name.clone())
    }

    fn move_settings(&self) {
        let stub_zone =
            block_with("force_tcp").replace("10.50.0.2", &self.stub_server.address.to_string());
        let corefile = self.cluster.corefile("cache 30") + &stub_zone;
        self.cluster.api.apply(&objects::corefile(&corefile));
        for (pod, process) in self.cluster.backends.iter().zip(&self.cluster.coredns) {
            let reloads = || process.log().matches("Reloading complete").count();
            let before = reloads();
            pod.write("Corefile", &corefile);
            process.signal(Signal::SIGUSR1);
            eventually("CoreDNS has reloaded", || reloads() > before);
        }
    }

    fn migrate_and_go_back(&self, cache_addresses: &[IpAddr]) {
        let cluster = self.cluster;
        let start_cache = || NodeCache::start(cluster, cache_addresses, self.stub_server);
        let (cache, old_server) = (start_cache(), cache_addresses[0]);
        let await_kernel = |agent: &Agent, server| {
            let client = Client::connect(&cluster.pod, (server, 53)).with_timeout(TIMEOUT);
            let before = agent.queries(&["answer"]);
            eventually("the kernel answers", || {
                client.lookup(&shop_fqdn("web")) == WEB && agent.queries(&["answer"]) > before
            });
        };
        let mut restored_cache = None;
        Load::during(cluster, old_server, |load| {
            let mut gaps = vec![gap_of(|| self.move_settings())];
            let agent = cluster.start_agent(&format!("--mode observe --cluster-dns {CACHE}"));
            let other_pools_cache = self.cache_pod("node-2").unwrap();
            self.run("patch daemonset");
            load.go_on();
            *load.server.lock().unwrap() = DNS;
            self.run("reflex.dns/mode=serve");
            agent.await_metric("mode", &["serve"], 1);
            load.go_on();
            assert!(self.cache_pod(node::NAME).is_some());

            self.run("node-local-dns=off");
            eventually("the cache's pod is deleted", || self.cache_pod(node::NAME).is_none());
            gaps.push(gap_of(|| cache.stop()));
            [DNS, CACHE].into_iter().for_each(|server| await_kernel(&agent, server));
            load.go_on();
            for server in [DNS, CACHE] {
                let client = Client::connect(&cluster.pod, (server, 53));
                let reply = client.ask("ttl.corp.example", RecordType::A);
                assert!(
                    reply.answers[0].data.ip_addr() == Some(CORP) && reply.answers[0].ttl <= 30
                );
            }

            self.run("node-local-dns-");
            eventually("the cache's pod is back", || self.cache_pod(node::NAME).is_some());
            let cache = start_cache();
            eventually("the agent steps aside", || {
                let status = reflex_lab::agent::run_command(&cluster.node, "status --json");
                status.expect_success().contains("another node cache")
            });
            load.go_on();
            self.run("reflex.dns/mode-");
            agent.await_metric("mode", &["observe"], 1);
            *load.server.lock().unwrap() = old_server;
            load.go_on();
            assert_eq!(self.cache_pod("node-2"), Some(other_pools_cache), "it was restarted");
            agent.terminate();
            load.go_on();
            restored_cache = Some(cache);
            gaps
        });
        restored_cache.unwrap().stop();
    }
}

fn start_daemon_set(cluster: &Cluster, kubeconfig: &Path) -> Process {
    let labels = json!({"k8s-app": "node-local-dns"});
    let pod = json!({
        "tolerations": [{"operator": "Exists"}], "terminationGracePeriodSeconds": 0,
        "containers": [{"name": "cache", "image": "none"}],
    });
    let node = |name, pool| json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": {"pool": pool}}});
    cluster.api.apply_all(&[
        node(node::NAME, "blue"),
        node("node-2", "green"),
        json!({
            "apiVersion": "apps/v1", "kind": "DaemonSet",
            "metadata": {"namespace": "kube-system", "name": "node-local-dns"},
            "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
        }),
    ]);
    let mut command = cluster.node.command("kube-controller-manager");
    command.args(["--controllers=daemonset", "--leader-elect=false", "--secure-port=0"]);
    Process::start(command.arg("--kubeconfig").arg(kubeconfig))
}

#[test]
fn a_pool_moves_from_node_local_dns_and_back_with_no_lookup_lost() {
    let cluster = Cluster::start("");
    let _controller = start_daemon_set(&cluster, &cluster.api.kubeconfig("admin"));
    let stub_server = cluster.node.add_pod();
    let stub = ScriptedServer::start(&stub_server, 53);
    stub.set_script(|it| vec![scripted::answer(&it.query, ResponseCode::NoError, &[CORP], 3600)]);
    stub_server
        .nft("no_udp", "chain only {\ntype filter hook input priority 0\nudp dport 53 drop\n}");
    let operator = Operator { cluster: &cluster, stub_server: &stub_server };
    eventually("each node has a cache pod", || {
        [node::NAME, "node-2"].iter().all(|node| operator.cache_pod(node).is_some())
    });

    operator.migrate_and_go_back(&[DNS, CACHE]);

    // In IPVS mode kube-proxy holds the Service's address, and the cache has only its own.
    // IPVS also gives the node's own queries another source than that address.
    cluster.node.nft(
        "ipvs",
        &format!(
            "chain source {{\ntype nat hook postrouting priority 100\nip saddr {DNS} masquerade\n}}"
        ),
    );
    cluster.node.ip(&format!("link add kube-ipvs0 type bridge\naddress add {DNS} dev kube-ipvs0"));
    operator.migrate_and_go_back(&[CACHE]);
}
