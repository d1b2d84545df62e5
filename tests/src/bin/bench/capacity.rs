//! The most misses a second that one agent holds, and what becomes of the rest.
//!
//! Knot DNS is the backend, because CoreDNS would be the first to reach its limit on this machine.

use std::{
    thread,
    time::{Duration, Instant},
};

use hickory_proto::op::ResponseCode;
use reflex_lab::{
    agent::{Agent, sum_metric},
    client::Client,
    eventually, load,
    node::{Node, Pod},
    objects,
    process::Process,
};
use serde_json::json;

use crate::meter::percentiles;

const LENGTH: Duration = Duration::from_secs(3);
const RATES: [u32; 7] = [5_000, 10_000, 20_000, 30_000, 40_000, 60_000, 80_000];
const ADDRESS: &str = "198.18.0.1";

pub fn run() {
    let node = Node::default();
    let (pod, backend) = (node.add_pod(), node.add_pod());
    let _knot = start_knot(&backend);
    node.proxy_dns_to(&[&backend], 53);
    let list =
        json!({"apiVersion": "v1", "kind": "List", "items": objects::dns_service(&[&backend], 53)});
    let manifests = node.write("dns.json", list.to_string());
    println!("\nNames that no cache has seen, for {LENGTH:?} at each rate");
    let line =
        |cells: [&str; 8]| println!("{}", String::from_iter(cells.map(|it| format!("{it:>17}"))));
    line([
        "a second",
        "by the agent",
        "handed back",
        "not punted",
        "lost",
        "median",
        "p99",
        "p99 without it",
    ]);
    for rate in RATES {
        let without = offer(&pod, rate);
        // An agent that has been overloaded steps aside for longer each time.
        let agent = Agent::start(&node, &format!("--manifests {}", manifests.display()));
        let with = offer(&pod, rate);
        let scrape = agent.metrics();
        agent.terminate();
        let replies = |source| sum_metric(&scrape, "resolver_replies_total", &[source]);
        let queries = |verdict| sum_metric(&scrape, "queries_total", &["tc", verdict]);
        let share = |count: u64| format!("{:.1}%", 100.0 * count as f64 / with.sent as f64);
        line([
            &format!("{:.0}", with.rate),
            &share(replies("backend")),
            &share(replies("handed_back")),
            &share((with.sent as u64).saturating_sub(queries("punt"))),
            &with.lost.to_string(),
            &format!("{:.1?}", with.median),
            &format!("{:.1?}", with.tail),
            &format!("{:.1?}, {} lost", without.tail, without.lost),
        ]);
    }
}

struct Offered {
    sent: usize,
    /// The rate that the client has reached.
    rate: f64,
    lost: usize,
    median: Duration,
    tail: Duration,
}

fn offer(pod: &Pod, rate: u32) -> Offered {
    thread::sleep(Duration::from_secs(1));
    let (batch, started_at): (u32, _) = (rand::random(), Instant::now());
    let results =
        load::stream(&Client::new(pod), rate, LENGTH, |at| format!("h{batch:x}-{at}.example"));
    let answered = results.iter().filter(|result| result.code == Some(ResponseCode::NoError));
    let times = Vec::from_iter(answered.map(|result| result.took));
    let (sent, lost) = (results.len(), results.len() - times.len());
    let [median, tail, _] = percentiles(times);
    let rate = sent as f64 / (results[sent - 1].sent_at - started_at).as_secs_f64();
    Offered { sent, rate, lost, median, tail }
}

/// Every name has one address. The socket's buffer is large, so that a loss is never the backend's.
fn start_knot(pod: &Pod) -> Process {
    let zone = format!("@ 30 SOA ns. host. 1 7200 1800 86400 30\n@ 30 NS ns.\n* 30 A {ADDRESS}\n");
    let file = pod.write("knot/zone", zone);
    let folder = file.parent().unwrap().display();
    let config = format!(
        "server:\n  listen: [{}@53, {}@53]\n  rundir: {folder}\n  udp-workers: 1\ndatabase:\n  \
         storage: {folder}\nzone:\n  - domain: .\n    file: {}\n",
        pod.address,
        pod.address6,
        file.display()
    );
    let mut knot =
        Process::start(pod.command("knotd").arg("-c").arg(pod.write("knot.conf", config)));
    let client = Client::connect(pod, pod.port(53)).with_timeout(Duration::from_millis(200));
    eventually("Knot answers", || {
        knot.assert_running();
        client.lookup("ready.example") == ADDRESS
    });
    knot.enlarge_receive_buffers();
    knot
}
