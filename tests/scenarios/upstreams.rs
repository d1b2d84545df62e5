//! Upstreams and stub servers over TCP and TLS, with a real CoreDNS at the other end.

use std::{collections::HashSet, net::TcpListener, path::PathBuf, time::Duration};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{
        RData, Record,
        RecordType::{A, CAA},
        rdata::NULL,
    },
};
use nix::sys::{
    signal::Signal,
    socket::{setsockopt, sockopt::SndBufForce},
};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use reflex_lab::{
    agent::Agent,
    backend::{run_corefile, set_black_hole},
    client::{Client, ReplyExt, query, read_framed, with_edns, write_framed},
    cluster::ManifestCluster,
    eventually, load, millis,
    node::Pod,
    objects,
    process::Process,
    scripted::{ScriptedServer, address_of, answer, answer_as_internet, reply_to},
};
use socket2::SockRef;

use crate::checks::{assert_contains, assert_resolves, new_name};

/// The name in the servers' certificates.
const SERVER_NAME: &str = "dns.lab.example";
const TLS_PORT: u16 = 853;

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// Writes a certificate for `SERVER_NAME`, and then its key.
    fn issue(&self, pod: &Pod) -> [PathBuf; 2] {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new([SERVER_NAME.to_owned()]).unwrap();
        let certificate = params.signed_by(&key, &self.0).unwrap();
        [pod.write("tls.crt", certificate.pem()), pod.write("tls.key", key.serialize_pem())]
    }
}

/// A cluster, and the authority that its agent trusts.
struct Lab {
    cluster: ManifestCluster,
    authority: Authority,
}

impl Lab {
    fn new() -> Self {
        Self { cluster: ManifestCluster::default(), authority: Authority::new("lab") }
    }

    fn start_tls_server(&self) -> Server {
        self.start_server(Transport::Tls, TLS_PORT)
    }

    fn start_server(&self, transport: Transport, port: u16) -> Server {
        Server::start(self.cluster.node.add_pod(), transport, port, &self.authority)
    }

    fn ca_flag(&self, content: &str) -> String {
        format!("--upstream-ca {}", self.cluster.node.write("ca.pem", content).display())
    }

    #[track_caller]
    fn start_agent(&self, flags: &str) -> Agent {
        self.cluster.start_agent(&format!("{flags} {}", self.ca_flag(&self.authority.0.pem())))
    }

    /// Asserts that the agent does not start, and returns what it said.
    #[track_caller]
    fn expect_refusal(&self, flags: &str) -> String {
        let mut agent = Agent::launch(&self.cluster.node, &self.cluster.agent_flags(flags));
        assert!(!agent.wait().success(), "it accepted {flags}");
        agent.log()
    }

    fn client(&self) -> Client {
        Client::new(&self.cluster.pod)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Transport {
    Tcp,
    Tls,
}

/// A CoreDNS that logs each query, and forwards it to a scripted Internet of its own.
struct Server {
    pod: Pod,
    transport: Transport,
    port: u16,
    corefile: String,
    coredns: Process,
    internet: ScriptedServer,
}

impl Server {
    fn start(pod: Pod, transport: Transport, port: u16, authority: &Authority) -> Self {
        let internet = ScriptedServer::bind(&pod, ([127, 0, 0, 1], 5300).into());
        let [certificate, key] = authority.issue(&pod).map(|path| path.display().to_string());
        let head = match transport {
            Transport::Tcp => format!(".:{port} {{"),
            Transport::Tls => format!("tls://.:{port} {{\ntls {certificate} {key}"),
        };
        let corefile = format!(
            "{head}\nlog . \"asked {{name}} from {{port}}\"\nforward . 127.0.0.1:5300 \
             {{\nprefer_udp\n}}\n}}\n"
        );
        pod.nft(
            "stray",
            &format!(
                "chain count {{\ntype filter hook input priority -10\niif lo accept\n\
                 tcp dport {port} accept\nmeta l4proto {{ udp, tcp }} counter\n}}"
            ),
        );
        let coredns = Self::start_coredns(&pod, &corefile);
        Self { pod, transport, port, corefile, coredns, internet }
    }

    fn start_coredns(pod: &Pod, corefile: &str) -> Process {
        let mut coredns = run_corefile(pod, corefile);
        // It prints its version once it listens.
        eventually("CoreDNS listens", || {
            coredns.assert_running();
            coredns.log().contains("CoreDNS-")
        });
        coredns
    }

    fn kill(&mut self) {
        self.coredns.signal(Signal::SIGKILL);
        self.coredns.wait();
    }

    fn restart(&mut self) {
        self.coredns = Self::start_coredns(&self.pod, &self.corefile);
    }

    /// The server as a flag names it. The default port is left out.
    fn url(&self) -> String {
        let (scheme, default_port, name) = match self.transport {
            Transport::Tcp => ("tcp", 53, String::new()),
            Transport::Tls => ("tls", TLS_PORT, format!("#{SERVER_NAME}")),
        };
        match self.port == default_port {
            true => format!("{scheme}://{}{name}", self.pod.address),
            false => format!("{scheme}://{}{name}", self.pod.port(self.port)),
        }
    }

    fn was_asked(&self, name: &str) -> bool {
        !self.internet.received(&format!("{name}.")).is_empty()
    }

    /// Over how many connections the names with this ending have come.
    fn count_connections(&self, ending: &str) -> usize {
        let log = self.coredns.log();
        let marker = format!("{ending}. from ");
        HashSet::<&str>::from_iter(log.lines().filter_map(|line| Some(line.split_once(&marker)?.1)))
            .len()
    }

    /// Asserts that nothing has come over UDP, or to another port.
    #[track_caller]
    fn assert_no_stray_packet(&self) {
        assert_contains(&self.pod.run("nft list table inet stray"), &["counter packets 0"]);
    }
}

#[test]
fn upstreams_and_stub_servers_are_asked_only_over_their_own_transport() {
    let lab = Lab::new();
    for (transport, default_port) in [(Transport::Tcp, 53), (Transport::Tls, TLS_PORT)] {
        let [upstream, stub] = [default_port, 8853].map(|port| lab.start_server(transport, port));
        let flags =
            format!("--upstream {} --stub-zone corp.example={}", upstream.url(), stub.url());
        let agent = lab.start_agent(&flags);
        let client = lab.client();
        for (zone, server, other) in [("public", &upstream, &stub), ("corp", &stub, &upstream)] {
            let zone = format!("{zone}.example");
            // CoreDNS closes a connection after 128 queries.
            (0..300).for_each(|number| assert_resolves(&client, &format!("n{number}.{zone}")));
            let connections = server.count_connections(&zone);
            assert!((1..=20).contains(&connections), "{transport:?}: {connections} connections");

            assert_eq!(client.lookup(&format!("missing.{zone}")), "NXDOMAIN");
            let large = query(&format!("many-200.{zone}"), A);
            assert_eq!(client.exchange_over_tcp(&large).addresses().len(), 200);
            assert_eq!(client.exchange(&with_edns(large, 4096)).unwrap().addresses().len(), 200);
            assert!(server.was_asked(&zone) && !other.was_asked(&zone), "{transport:?}: {zone}");
        }
        agent.terminate();
        [upstream, stub].iter().for_each(Server::assert_no_stray_packet);
    }
    assert_eq!(lab.cluster.count_backend_queries("example."), 0);
}

/// CoreDNS answers the queries of one connection in turn, so pipelining alone would not do.
#[test]
fn slow_names_hold_up_no_other() {
    let lab = Lab::new();
    let server = lab.start_tls_server();
    let _agent = lab.start_agent(&format!("--upstream {}", server.url()));
    let [client, waiting] = [lab.client(), lab.client().with_timeout(millis(1))];
    assert_resolves(&client, "first.example");
    waiting.send(&query("slow.hang.example", A));
    (0..200).for_each(|number| waiting.send(&query(&format!("a.n{number}.hang.example"), A)));
    eventually("the slow name is asked", || server.was_asked("slow.hang.example"));
    (0..20).for_each(|_| assert_resolves(&client, &new_name()));
    // CoreDNS logs a query when it is done with it.
    assert_eq!(server.count_connections("slow.hang.example"), 0, "the others waited for it");
    assert!(waiting.receive().is_none());
}

#[test]
fn a_pod_whose_names_hang_holds_up_no_neighbour() {
    let lab = Lab::new();
    let (server, neighbour) = (lab.start_tls_server(), lab.cluster.node.add_pod());
    server.internet.set_script(|received| match received.name.starts_with("slow") {
        true => Vec::new(),
        false => answer_as_internet(received),
    });
    let _agent = lab.start_agent(&format!("--upstream {}", server.url()));
    let waiting = lab.client().with_timeout(millis(1));
    for number in 0..100 {
        waiting.send(&query(&format!("slow{number}.shared.example"), A));
        waiting.send(&query(&format!("slow.domain{number}.example"), A));
    }
    eventually("the slow names are asked", || server.internet.received("").len() >= 32);
    for name in ["quick.shared.example", "quick.domain0.example", "quick.other.example"] {
        assert_resolves(&Client::new(&neighbour), name);
    }
    assert!(waiting.receive().is_none(), "the neighbour waited for them");
}

/// Asks a TLS server that takes `delay` for new names. Returns how many, and over how many connections.
fn load_slow_server(delay: Duration, rate: u32, time: Duration) -> (usize, usize) {
    let lab = Lab::new();
    let server = lab.start_tls_server();
    server.internet.set_delay(delay);
    let _agent = lab.start_agent(&format!("--upstream {}", server.url()));
    let results =
        load::stream(&lab.client(), rate, time, |number| format!("n{number}.load.example"));
    assert!(results.iter().all(|result| result.code == Some(ResponseCode::NoError)));
    (results.len(), server.count_connections("load.example"))
}

/// About 100 queries are open at once.
#[test]
fn a_burst_shares_the_connections() {
    let (queries, connections) = load_slow_server(millis(50), 2000, millis(50));
    assert!((2..=queries / 4).contains(&connections), "{connections} connections");
}

/// They keep 60 connections busy.
#[test]
fn a_steady_load_of_slow_names_gets_its_connections_and_keeps_them() {
    let (queries, connections) = load_slow_server(millis(300), 200, millis(3000));
    assert!(connections <= queries / 3, "{connections} connections");
}

#[test]
fn huge_replies_that_come_together_take_bounded_memory_and_leave_room_for_a_neighbours() {
    let lab = Lab::new();
    let [pod, neighbour] = [(); 2].map(|()| lab.cluster.node.add_pod());
    let listener = pod.enter(|| TcpListener::bind(pod.port(53))).unwrap();
    SockRef::from(&listener).set_read_timeout(Some(millis(8000))).unwrap();
    // A whole reply has to fit, since the agent is stopped while they are written.
    setsockopt(&listener, SndBufForce, &(1 << 20)).unwrap();
    let agent = lab.start_agent(&format!("--upstream tcp://{}", pod.address));
    let (client, before) = (lab.client(), agent.memory("VmHWM"));
    let next_query = || loop {
        let (mut stream, _) = listener.accept().unwrap();
        let query = Message::from_vec(&read_framed(&mut stream).unwrap()).unwrap();
        if query.queries[0].name.to_ascii().starts_with("huge") {
            return (stream, query);
        }
        write_framed(
            &mut stream,
            &answer(&query, ResponseCode::NoError, &[], 60).to_vec().unwrap(),
        );
    };
    let neighbour = Client::new(&neighbour);
    let mut asked = Vec::from_iter((0..=120).map(|number| {
        let client = if number < 120 { &client } else { &neighbour };
        client.send(&query(&format!("huge.n{number}.example"), A));
        next_query()
    }));
    agent.signal(Signal::SIGSTOP);
    let addresses = Vec::from_iter((0..4000).map(|it: u32| it.to_be_bytes().into()));
    for (stream, query) in &mut asked {
        write_framed(
            stream,
            &answer(query, ResponseCode::NoError, &addresses, 60).to_vec().unwrap(),
        );
    }
    agent.signal(Signal::SIGCONT);
    agent.await_metric("resolver_waiting", &[], 0);
    assert!(agent.metric("resolver_replies_total", &["backend"]) > 1);
    assert!(neighbour.receive().unwrap().metadata.truncation, "cluster DNS has answered it");
    // Parsed, each takes about 1 MiB.
    let growth = agent.memory("VmHWM") - before;
    assert!(growth < 32 << 10, "it grew by {growth} KiB");
}

#[test]
fn replies_that_nobody_waits_for_cost_no_lookup() {
    let lab = Lab::new();
    let pod = lab.cluster.node.add_pod();
    let server = ScriptedServer::start(&pod, 53);
    server.set_script(|received| {
        let stray = |_| reply_to(&query("stray.example", A), ResponseCode::NoError);
        [answer_as_internet(received), Vec::from_iter((0..30).map(stray))].concat()
    });
    let _agent = lab.start_agent(&format!("--stub-zone corp.example=tcp://{}", pod.address));
    let client = lab.client();
    (0..20).for_each(|number| assert_resolves(&client, &format!("n{number}.corp.example")));
}

#[test]
fn a_reply_that_cannot_be_parsed_is_handed_back_without_waiting_for_the_deadline() {
    let lab = Lab::new();
    let server = lab.start_server(Transport::Tcp, 53);
    server.internet.set_script(|received| {
        let mut reply = reply_to(&received.query, ResponseCode::NoError);
        // CoreDNS passes on a CAA record whose tag has a hyphen, and hickory refuses it.
        let rdata = NULL::with(b"\x00\x03a-bvalue".to_vec());
        let name = received.query.queries[0].name.clone();
        reply.answers.push(Record::from_rdata(name, 60, RData::Unknown { code: CAA, rdata }));
        vec![reply]
    });
    let agent = lab.start_agent(&format!("--upstream {}", server.url()));
    let client = lab.client().with_timeout(millis(4000));
    assert!(client.exchange(&query("odd.example", CAA)).is_some());
    assert_eq!(agent.metric("resolver_replies_total", &["handed_back"]), 1);
    assert_eq!(agent.metric("backend_up", &["upstream"]), 1);
}

#[test]
fn a_server_that_cannot_prove_its_name_learns_nothing() {
    let lab = Lab::new();
    let server = lab.start_tls_server();
    let wrong_name = server.url().replace(SERVER_NAME, "other.lab.example");
    let [trusted, stranger] = [lab.authority.0.pem(), Authority::new("stranger").0.pem()];
    // Without a file, the agent trusts the public authorities.
    for (url, roots) in
        [(wrong_name, Some(trusted)), (server.url(), Some(stranger)), (server.url(), None)]
    {
        let ca_flag = roots.map(|roots| lab.ca_flag(&roots)).unwrap_or_default();
        let flags = format!("--upstream {url} --stub-zone corp.example={url} {ca_flag}");
        let agent = lab.cluster.start_agent(&flags);
        let client = lab.client();
        for name in ["a.secret.example", "a.secret.corp.example", "b.secret.example"] {
            assert_eq!(client.lookup(name), "SERVFAIL", "{name} with {flags}");
        }
        assert_eq!(client.exchange_over_tcp(&query("c.secret.example", A)).summary(), "SERVFAIL");
        let is_warning = |line: &str| line.contains("WARN") && line.contains("certificate");
        eventually("it warns of the certificate", || agent.log().lines().any(is_warning));
        agent.terminate();
    }
    assert_eq!(server.internet.received("").len(), 0);
    server.assert_no_stray_packet();
    assert_eq!(lab.cluster.count_backend_queries("example."), 0);
}

#[test]
fn a_plain_server_on_the_port_for_tls_learns_nothing() {
    let lab = Lab::new();
    let server = Server { transport: Transport::Tls, ..lab.start_server(Transport::Tcp, TLS_PORT) };
    let _agent = lab.start_agent(&format!("--upstream {}", server.url()));
    assert_eq!(lab.client().lookup("secret.example"), "SERVFAIL");
    assert_eq!(server.internet.received("").len(), 0);
    server.assert_no_stray_packet();
    assert_eq!(lab.cluster.count_backend_queries("example."), 0);
}

fn assert_fails_over_and_back(transport: Transport) {
    let lab = Lab::new();
    let [mut first, second] = [(); 2].map(|()| lab.start_server(transport, 8853));
    let agent = lab.start_agent(&format!("--upstream {},{}", first.url(), second.url()));
    let client = lab.client();
    let assert_answered_by = |server: &Server, when: &str| {
        for name in [(); 5].map(|()| new_name()) {
            assert_eq!(client.lookup(&name), address_of(&name).to_string(), "{when}");
            assert!(server.was_asked(&name), "{when}, the other server was asked");
        }
    };
    let await_servers_up = |count| agent.await_metric("backend_up", &["upstream"], count);
    assert_answered_by(&first, "at first");

    set_black_hole(&first.pod, true);
    assert_answered_by(&second, "with the first silent");
    await_servers_up(1);
    set_black_hole(&first.pod, false);
    await_servers_up(2);
    assert_answered_by(&first, "after its silence");

    first.kill();
    assert_answered_by(&second, "with the first killed");
    await_servers_up(1);
    first.restart();
    await_servers_up(2);
    assert_answered_by(&first, "after its restart");

    [first, second].iter().for_each(Server::assert_no_stray_packet);
    assert_eq!(lab.cluster.count_backend_queries("example."), 0);
}

#[test]
fn the_second_server_answers_while_the_first_is_down_over_tcp() {
    assert_fails_over_and_back(Transport::Tcp);
}

#[test]
fn the_second_server_answers_while_the_first_is_down_over_tls() {
    assert_fails_over_and_back(Transport::Tls);
}

#[test]
fn a_file_of_authorities_may_be_saved_on_windows() {
    let lab = Lab::new();
    let server = lab.start_tls_server();
    let [own, other] = [lab.authority.0.pem(), Authority::new("other").0.pem()];
    // A reader that skips the first line for its mark would lose only the first certificate.
    for bundle in [format!("{own}{other}"), format!("{other}\n# The lab's own\n{own}")] {
        let ca_flag = lab.ca_flag(&format!("\u{feff}{}", bundle.replace('\n', "\r\n")));
        let agent = lab.cluster.start_agent(&format!("--upstream {} {ca_flag}", server.url()));
        assert_resolves(&lab.client(), &new_name());
        agent.terminate();
    }
}

#[test]
fn a_file_without_authorities_stops_the_agent() {
    let lab = Lab::new();
    let upstream = format!("--upstream tls://{}#{SERVER_NAME}", lab.cluster.backends[0].address);
    let missing = format!("--upstream-ca {}", lab.cluster.node.root.join("missing.pem").display());
    let assert_refused = |ca_flag: String| {
        assert_contains(&lab.expect_refusal(&format!("{upstream} {ca_flag}")), &["--upstream-ca"]);
    };
    assert_refused(missing);
    assert_refused(lab.ca_flag(""));
    assert_refused(lab.ca_flag(&KeyPair::generate().unwrap().serialize_pem()));
}

#[test]
fn a_list_that_mixes_tls_with_plain_servers_is_refused() {
    let lab = Lab::new();
    let [first, second] = lab.cluster.backends.each_ref().map(|backend| backend.address);
    let tls = format!("tls://{first}#{SERVER_NAME}");
    for flags in [
        format!("--upstream {tls},{second}"),
        format!("--upstream tcp://{second} --upstream {tls}"),
        format!("--stub-zone corp.example={tls},{second}"),
    ] {
        assert_contains(&lab.expect_refusal(&flags), &[&second.to_string(), "plain text"]);
    }
}

#[test]
fn it_warns_if_the_corefile_forwards_over_tls_and_it_does_not() {
    const WARNING: &str = "forwards over TLS";
    let lab = Lab::new();
    let [plain, encrypted] = [lab.start_server(Transport::Tcp, 53), lab.start_tls_server()];
    let over_tls = format!("tls://{} {{\ntls_servername {SERVER_NAME}\n}}", encrypted.pod.address);
    let in_clear = plain.pod.address.to_string();
    for (forward, upstream, should_warn) in [
        (&over_tls, in_clear.clone(), true),
        (&over_tls, plain.url(), true),
        (&over_tls, encrypted.url(), false),
        (&in_clear, in_clear.clone(), false),
    ] {
        let corefile = format!(".:53 {{\nkubernetes cluster.local\nforward . {forward}\n}}\n");
        lab.cluster.write_manifest("corefile", &[objects::corefile(&corefile)]);
        let mut agent = lab.start_agent(&format!("--upstream {upstream}"));
        assert_resolves(&lab.client(), &new_name());
        agent.stop();
        let warns = agent.log().lines().any(|line| line.contains("WARN") && line.contains(WARNING));
        assert_eq!(warns, should_warn, "forward . {forward}, and --upstream {upstream}");
    }
}
