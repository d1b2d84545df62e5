//! One pod floods a zone that never answers, through backends that have 150 slots.

use std::{thread, time::Duration};

use hickory_proto::op::ResponseCode;

use super::{Report, Stubs};
use crate::{
    agent::Agent, backend::await_service, client::Client, load, millis, node::Node, objects,
    scripted::Scripted,
};

const RATE: u32 = 20_000;
const LENGTH: Duration = Duration::from_secs(12);

pub fn overload() -> Report {
    let node = Node::default();
    let stubs = Stubs::build();
    let mut report = Report::default();
    let [flooder, neighbour, backend, upstream] = [(); 4].map(|()| node.pod());
    let internet = Scripted::start(&upstream, 53);
    node.proxy_dns_to(&[&backend], 53);
    let dnsmasq = || {
        let mut process = crate::backend::dnsmasq(&backend, backend.address, upstream.address);
        await_service(&backend, &mut process);
        process
    };
    let flood = |length| {
        load::stream(&Client::new(&flooder), RATE, length, |number| {
            format!("n{number}.hang.example")
        })
    };
    let server = dnsmasq();
    thread::scope(|scope| {
        scope.spawn(|| flood(LENGTH));
        thread::sleep(millis(200));
        report.without("the neighbour", stubs.tally(&neighbour, 200, millis(10)));
    });
    drop(server);

    let _server = dnsmasq();
    let spilt_before = internet.seen(".hang.example.").len();
    let manifest = node.write(
        "dns.json",
        serde_json::json!({"kind": "List", "items": objects::dns_service(&[&backend], 53)})
            .to_string(),
    );
    let agent = Agent::start(&node, &format!("--manifests {}", manifest.display()));
    let client = Client::new(&neighbour);
    (0..2).for_each(|_| drop(client.lookup("hot.example")));
    let (fates, memory) = thread::scope(|scope| {
        let flood = scope.spawn(|| flood(LENGTH));
        let tally = scope.spawn(|| stubs.tally(&neighbour, 200, LENGTH / 200));
        let memory = [(); 6].map(|()| {
            thread::sleep(LENGTH / 6);
            assert_eq!([agent.status("/healthz"), agent.status("/metrics")], [Some(200); 2]);
            agent.memory("VmRSS")
        });
        report.with("the neighbour", tally.join().unwrap());
        (flood.join().unwrap(), memory)
    });
    client.lookup("hot.example");
    assert_eq!(agent.queries(&["hot"]), 1, "the neighbour keeps its hot entry");
    let shed = fates.iter().filter(|fate| fate.code == Some(ResponseCode::ServFail)).count();
    assert!(
        fates.iter().all(|fate| fate.code.is_none_or(|code| code == ResponseCode::ServFail))
            && shed > fates.len() * 9 / 10
    );
    assert_eq!(
        agent.queries(&["steer"]) + agent.queries(&["pass"]) - agent.queries(&["not_served"]),
        0
    );
    let mut spilt = Vec::from_iter(
        internet.seen(".hang.example.").into_iter().skip(spilt_before).map(|seen| seen.name),
    );
    spilt.sort();
    spilt.dedup();
    assert!(spilt.len() < 150, "{} names reached the backend", spilt.len());
    report.note(
        "the flood",
        format!("{} queries, of which {} names reach the backend", fates.len(), spilt.len()),
    );
    // A pause of the machine fills the queues once. A leak of 50 bytes a query would exceed this.
    assert!(memory[5] < memory[1] + 8192, "{memory:?} KiB");
    report.note("the agent's memory every 2 s", format!("{:?} MiB", memory.map(|kib| kib / 1024)));
    report
}
