//! The node's `resolv.conf` names a stub, which forwards back to the cluster's DNS.

use super::report::{Report, StubResolvers};
use crate::{
    agent::Agent,
    client::Client,
    millis,
    node::{GATEWAY, Node},
    process::Process,
    scripted::ScriptedServer,
    text::count_whole,
};

pub fn run() -> Report {
    let node = Node::default();
    let stubs = StubResolvers::build();
    let mut report = Report::default();
    let pod = node.add_pod();
    let upstream = node.add_pod();
    let _internet = ScriptedServer::start(&upstream, 53);
    let stub = node.write("stub", format!(".:53 {{\nbind 127.0.0.53\nforward . {GATEWAY}\n}}\n"));
    let stub = Process::start(node.command("coredns").arg("-conf").arg(stub));
    stub.await_log("CoreDNS-");
    pod.write("etc/resolv.conf", format!("nameserver {GATEWAY}\n"));
    let lookups = || stubs.measure_lookups(&pod, 100, millis(5));
    let real = format!("nameserver {}\n", upstream.address);
    node.write("etc/resolv.conf", format!("nameserver 127.0.0.53\n{real}"));

    let corefile = node.write(
        "Corefile",
        format!(
            ".:53 {{\nbind {GATEWAY}\nloop\nforward . /etc/resolv.conf {{\npolicy \
             sequential\n}}\n}}\n"
        ),
    );
    let mut coredns = Process::start(node.command("coredns").arg("-conf").arg(corefile));
    assert!(!coredns.wait().success() && coredns.log().contains("Loop"));
    report.record_without_reflex("CoreDNS exits", lookups());

    let manifest = node.write("empty.yaml", "");
    let flags = format!(
        "--manifests {} --listen {GATEWAY}:53 --allow-from 10.0.0.0/8,127.0.0.0/8 --resolv-conf \
         /etc/resolv.conf",
        manifest.display()
    );
    let loops =
        |agent: &Agent| count_whole(&agent.log(), "forwarding loop: the upstream 127.0.0.53:53");
    let agent = Agent::start(&node, &flags);
    report.record_with_reflex("a second server", lookups());
    assert_eq!(loops(&agent), 1);
    agent.terminate();

    node.write("etc/resolv.conf", "nameserver 127.0.0.53\n");
    let agent = Agent::start(&node, &flags);
    let (summaries, times): (Vec<_>, Vec<_>) = (0..20)
        .map(|number| {
            Client::connect(&pod, (GATEWAY, 53)).timed_lookup(&format!("n{number}.example"))
        })
        .unzip();
    assert_eq!(
        (summaries, loops(&agent), agent.http_status("/healthz")),
        (vec!["SERVFAIL".to_owned(); 20], 1, Some(200))
    );
    report.add_line(
        "with Reflex, no other server",
        format!("SERVFAIL, worst {:.1?}", times.iter().max().unwrap()),
    );
    agent.terminate();

    node.write("run/systemd/resolve/resolv.conf", real);
    let agent = Agent::start(&node, &flags);
    report.record_with_reflex("systemd-resolved's servers", lookups());
    assert_eq!(loops(&agent), 0);
    report
}
