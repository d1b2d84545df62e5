//! Nodes with a real agent, each with one thing wrong, and the queries that their pods send.

use std::{collections::HashSet, fs};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::RecordType::A,
};
use reflex_lab::{
    agent::{self, Agent},
    api,
    backend::{await_backend, set_black_hole, start_coredns},
    client::{Client, query, shop_fqdn},
    cluster::{Cluster, ManifestCluster},
    millis,
    namespace::Namespace,
    node::Pod,
    objects,
    process::Process,
    scripted::{ReceivedQuery, address_of, answer, answer_as_internet, reply_to},
    seccomp::fail_call,
};
use serde_json::json;

const HTTP: &str = "--http 0.0.0.0:9453";
const DOMAINS: [&str; 4] = ["a.example", "b.example", "c.example", "d.example"];

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    None,
    /// The upstream of a real CoreDNS says SERVFAIL to every name.
    UpstreamFails,
    /// Each name is answered once, so that the agent has a stale reply for it, and then fails.
    FailsBehindStaleReplies,
    NoReplies,
    /// The pod asks for no other outside name.
    OneBrokenName,
    DeadStubZone,
    /// The agent hands the misses back.
    DeadClusterDns,
    /// The kernel steers or passes them.
    DeadClusterDnsUnderSteering,
    OneDeadBackend,
    /// By this many milliseconds.
    SlowReplies(u64),
    /// The test keeps stopping the agent.
    Starved,
    KernelRefuses,
    NoApiServerEver,
    /// The backends deny every cluster name.
    ClusterDnsDisagrees,
    ManyServices,
    /// In observe mode, a flag denies a domain that is in use.
    TrialDisagrees,
    /// The folder of the query log is moved away.
    UnwritableLog,
    /// The only pod has opted out, and then the API server goes silent.
    NoPodAndApiServerLost,
}

/// What has to stay up for a node to work.
#[expect(dead_code, reason = "it is only kept")]
enum Surroundings {
    Manifests(Box<ManifestCluster>, Option<Box<(Pod, Process)>>),
    ApiServer(Box<Cluster>),
}

pub struct FaultyNode {
    pub fault: Fault,
    pub agent: Agent,
    pub namespace: Namespace,
    client: Client,
    _surroundings: Surroundings,
}

impl FaultyNode {
    pub fn start(fault: Fault) -> Self {
        if fault == Fault::NoPodAndApiServerLost {
            return Self::with_api_server(fault);
        }
        let cluster = ManifestCluster::default();
        for server in &cluster.servers {
            server.set_script(script(fault));
        }
        let has_coredns = matches!(fault, Fault::None | Fault::UpstreamFails);
        let coredns = has_coredns.then(|| put_coredns_in_front(&cluster).into());
        let agent = launch(&cluster, fault);
        let agent = agent.wait_until_ok(if fault == Fault::NoApiServerEver {
            "/healthz"
        } else {
            "/readyz"
        });
        match fault {
            Fault::DeadClusterDns | Fault::DeadClusterDnsUnderSteering => {
                cluster.backends.iter().for_each(|backend| set_black_hole(backend, true));
            }
            Fault::OneDeadBackend => set_black_hole(&cluster.backends[0], true),
            Fault::DeadStubZone => set_black_hole(&cluster.node.host, true),
            Fault::UnwritableLog => {
                let run = cluster.node.root.join("run");
                fs::rename(run.join("logs"), run.join("moved")).unwrap();
            }
            Fault::SlowReplies(delay) => {
                cluster.servers.iter().for_each(|server| server.set_delay(millis(delay)));
            }
            _ => {}
        }
        Self {
            fault,
            agent,
            namespace: cluster.node.clone(),
            client: Client::new(&cluster.pod),
            _surroundings: Surroundings::Manifests(cluster.into(), coredns),
        }
    }

    fn with_api_server(fault: Fault) -> Self {
        let cluster = Cluster::start("");
        let mut pod = objects::pod("client", &cluster.pod);
        pod["metadata"]["annotations"] = json!({"reflex.dns/intercept": "false"});
        cluster.api.apply(&pod);
        let agent = cluster.start_agent(HTTP);
        cluster.api.cut_off_node(true);
        Self {
            fault,
            agent,
            namespace: cluster.node.clone(),
            client: Client::new(&cluster.pod),
            _surroundings: Surroundings::ApiServer(cluster.into()),
        }
    }

    /// Sends one query for an outside name among several for cluster names, and reads no reply.
    pub fn send_round(&self, round: usize) {
        let domain = DOMAINS[round % DOMAINS.len()];
        let outside = match self.fault {
            Fault::OneBrokenName => "broken.example".to_owned(),
            Fault::DeadStubZone if round.is_multiple_of(3) => "db.corp.example".to_owned(),
            Fault::None | Fault::UpstreamFails | Fault::FailsBehindStaleReplies => {
                domain.to_owned()
            }
            _ => format!("n{round}.{domain}"),
        };
        let inside = [shop_fqdn("web"), shop_fqdn(domain), format!("{domain}.svc.cluster.local")];
        // An outage has to show even when outside names are only 4% of the queries.
        let repeats = if matches!(self.fault, Fault::None | Fault::UpstreamFails) { 8 } else { 1 };
        for name in inside.iter().cycle().take(repeats * inside.len()).chain([&outside]) {
            self.client.send(&query(name, A));
        }
    }
}

fn launch(cluster: &ManifestCluster, fault: Fault) -> Agent {
    let flags = match fault {
        Fault::DeadStubZone => "--stub-zone corp.example=192.168.50.2",
        Fault::DeadClusterDnsUnderSteering => "--misses steer",
        Fault::TrialDisagrees => "--mode observe --nxdomain a.example",
        Fault::UnwritableLog => {
            cluster.node.write("run/logs/queries", "");
            "--query-log /run/logs/queries"
        }
        Fault::ManyServices => {
            let service = |at| objects::service(&format!("s{at}"), &[&format!("10.96.1.{at}")]);
            cluster.write_manifest("many", &Vec::from_iter((0..250).map(service)));
            "--max-records 1024"
        }
        _ => "",
    };
    let flags = match fault {
        Fault::NoApiServerEver => {
            let identity = rcgen::generate_simple_self_signed(["api".to_owned()]).unwrap();
            cluster.node.write("api/tls.crt", identity.cert.pem());
            cluster.node.write("api/agent.token", "any");
            let kubeconfig = api::kubeconfig(&cluster.node, "agent", &api::url("127.0.0.1"));
            format!("--kubeconfig {}", kubeconfig.display())
        }
        _ => cluster.agent_flags(flags),
    };
    let mut command = agent::command(&cluster.node, &format!("run {HTTP} {flags}"));
    if fault == Fault::KernelRefuses {
        fail_call(&mut command, libc::SYS_bpf, &[], libc::EPERM);
    }
    Agent::from_command(&cluster.node, &mut command)
}

/// Makes CoreDNS the only backend, and a scripted server its upstream.
fn put_coredns_in_front(cluster: &ManifestCluster) -> (Pod, Process) {
    let pod = cluster.node.add_pod();
    let mut coredns = start_coredns(&pod, None, cluster.backends[0].address, "");
    await_backend(&pod, &mut coredns);
    cluster.write_manifest("dns", &objects::dns_service(&[&pod], 53));
    cluster.node.proxy_dns_to(&[&pod], 53);
    (pod, coredns)
}

fn script(fault: Fault) -> impl FnMut(&ReceivedQuery) -> Vec<Message> + Send {
    let mut answered = HashSet::new();
    move |received| {
        let ReceivedQuery { name, query, .. } = received;
        let servfail = vec![reply_to(query, ResponseCode::ServFail)];
        let is_service = name.ends_with(".svc.cluster.local.") || name.ends_with(".arpa.");
        let is_outside = name.ends_with(".example.") && name != "ready.example.";
        match fault {
            Fault::ClusterDnsDisagrees => answer_as_internet(received),
            // The agent probes a backend with this name.
            _ if name.starts_with("kubernetes.default.") => answer_as_internet(received),
            // This server has no zone. The audit ignores SERVFAIL, but would dispute a denial.
            _ if is_service => servfail,
            _ if !is_outside => answer_as_internet(received),
            Fault::UpstreamFails | Fault::OneBrokenName => servfail,
            Fault::FailsBehindStaleReplies if !answered.insert(name.clone()) => servfail,
            Fault::NoReplies => Vec::new(),
            _ => vec![answer(query, ResponseCode::NoError, &[address_of(name)], 2)],
        }
    }
}
