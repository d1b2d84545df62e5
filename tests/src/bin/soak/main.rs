//! `cargo xtask soak`: checked lookups while everything around them fails and changes.

mod history;

use std::{
    collections::{BTreeMap, VecDeque},
    thread,
    time::{Duration, Instant},
};

use clap::Parser;
use history::{AnswerHistory, SERVICES};
use nix::sys::signal::Signal;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reflex_lab::{
    agent::Agent,
    backend::{await_backend, set_black_hole, start_coredns},
    client::{Client, shop_fqdn},
    cluster::Cluster,
    millis,
    namespace::Namespace,
    node::Pod,
    objects,
    scripted::address_of,
};

/// How much the agent's memory may grow, in KiB. The soak asks for few enough names that the cache
/// stops growing early.
const ALLOWED_GROWTH: u64 = 4096;

#[derive(Parser)]
struct Arguments {
    #[arg(long, value_parser = clap::value_parser!(u64).range(120..=7200))]
    seconds: u64,
    #[arg(long)]
    seed: u64,
}

/// Returns how many lookups were right, and how many got no answer. A wrong one ends the run.
fn check_lookups(
    from: &Namespace,
    history: &AnswerHistory,
    seed: u64,
    until: Instant,
) -> [usize; 2] {
    let mut random = StdRng::seed_from_u64(seed);
    let mut counts = [0; 2];
    while Instant::now() < until {
        let client = Client::new(from).with_timeout(millis(1000));
        for _ in 0..20 {
            let service = random.random_range(0..SERVICES);
            let number = random.random_range(0..2000);
            let (name, expected) = match random.random_range(0..3) {
                0 => (shop_fqdn(&format!("s{service}")), None),
                1 => (shop_fqdn(&format!("never-{number}")), Some("NXDOMAIN".to_owned())),
                _ => (
                    format!("n{number}.example"),
                    Some(address_of(&format!("n{number}.example")).to_string()),
                ),
            };
            let summary = client.lookup(&name);
            let is_failure = ["no reply", "SERVFAIL"].contains(&summary.as_str());
            if !is_failure
                && !expected.map_or_else(
                    || history.allows(service, &summary),
                    |expected| expected == summary,
                )
            {
                eprintln!("error: a wrong answer for {name}: {summary}");
                std::process::exit(1);
            }
            counts[usize::from(is_failure)] += 1;
            thread::sleep(millis(1));
        }
    }
    counts
}

struct Chaos<'a> {
    cluster: Cluster,
    agent: Agent,
    history: &'a AnswerHistory,
    versions: [u8; SERVICES],
    pods: VecDeque<(u8, Pod)>,
    random: StdRng,
}

impl Chaos<'_> {
    fn toggle_service(&mut self, service: usize) {
        self.versions[service] = self.versions[service].wrapping_add(1);
        let api = &self.cluster.api;
        let version = self.versions[service];
        let address = history::address(service, version);
        let object = objects::service(&format!("s{service}"), &[&address]);
        if version % 2 == 1 {
            self.history.record(service, &address, || api.apply(&object));
        } else {
            self.history.record(service, "NXDOMAIN", || api.delete(&object));
        }
    }

    fn replace_pod(&mut self) {
        let (number, old) = self.pods.pop_front().unwrap();
        let Cluster { api, node, .. } = &self.cluster;
        let name = format!("pod-{number}");
        api.delete(&objects::pod(&name, &old));
        node.remove_pod(old);
        let new = node.add_numbered_pod(number);
        api.apply(&objects::pod(&name, &new));
        self.pods.push_back((number, new));
    }

    fn step(&mut self, may_kill_agent: bool) -> &'static str {
        let backend = self.random.random_range(0..2);
        let cluster = &mut self.cluster;
        match self.random.random_range(0..200) {
            0..8 => {
                set_black_hole(&cluster.backends[backend], true);
                thread::sleep(millis(self.random.random_range(100..3000)));
                set_black_hole(&cluster.backends[backend], false);
                "backends silenced"
            }
            8..12 => {
                cluster.coredns[backend].signal(Signal::SIGKILL);
                cluster.coredns[backend] = start_coredns(
                    &cluster.backends[backend],
                    Some(&cluster.api.kubeconfig("admin")),
                    cluster.upstream.address,
                    "",
                );
                await_backend(&cluster.backends[backend], &mut cluster.coredns[backend]);
                "backends killed"
            }
            12 => {
                self.history.extend_for_outage();
                cluster.api.restart();
                self.history.extend_for_outage();
                // CoreDNS backs off for up to a minute, and its old answers would be blamed on Reflex.
                for (pod, server) in cluster.backends.iter().zip(&mut cluster.coredns) {
                    server.signal(Signal::SIGKILL);
                    *server = start_coredns(
                        pod,
                        Some(&cluster.api.kubeconfig("admin")),
                        cluster.upstream.address,
                        "",
                    );
                    await_backend(pod, server);
                }
                "API servers killed"
            }
            13..21 if may_kill_agent => {
                self.agent.signal(if backend == 0 { Signal::SIGKILL } else { Signal::SIGTERM });
                self.agent.wait();
                self.agent = cluster.start_agent("");
                "agents killed"
            }
            21..60 => {
                self.replace_pod();
                "pods replaced"
            }
            _ => {
                let service = self.random.random_range(0..SERVICES);
                self.toggle_service(service);
                "Services created or deleted"
            }
        }
    }
}

fn main() {
    reflex_lab::report_panics_plainly();
    let Arguments { seconds, seed } = Arguments::parse();
    let history = AnswerHistory::default();
    let cluster = Cluster::start("");
    let pods = VecDeque::from_iter(
        (100..105).map(|number| (number, cluster.node.add_numbered_pod(number))),
    );
    pods.iter()
        .for_each(|(number, pod)| cluster.api.apply(&objects::pod(&format!("pod-{number}"), pod)));
    let agent = cluster.start_agent("");
    let sources = [(*cluster.pod).clone(), cluster.node.host.clone()];
    let mut chaos = Chaos {
        cluster,
        agent,
        history: &history,
        versions: [0; SERVICES],
        pods,
        random: StdRng::seed_from_u64(seed),
    };
    for service in 0..SERVICES {
        history.record(service, "NXDOMAIN", || {});
        chaos.toggle_service(service);
    }

    // The agent is not killed in the second half, because a restart would hide a leak.
    let started = Instant::now();
    let length = Duration::from_secs(seconds);
    let mut events = BTreeMap::<_, usize>::new();
    let mut samples = Vec::new();
    let counts = thread::scope(|scope| {
        let history = &history;
        let until = started + length;
        let clients = Vec::from_iter((1..).zip(&sources).map(|(own, from)| {
            scope.spawn(move || check_lookups(from, history, seed + own, until))
        }));
        while started.elapsed() < length {
            *events.entry(chaos.step(started.elapsed() < length / 2)).or_default() += 1;
            thread::sleep(millis(200));
            chaos.agent.assert_running();
            if started.elapsed() > length * 3 / 5 {
                samples.push([chaos.agent.memory("VmRSS"), chaos.agent.descriptors() as u64]);
            }
        }
        Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()))
    });

    events.iter().for_each(|(what, count)| println!("{count:>8} {what}"));
    for (from, [right, failed]) in ["a pod", "another host"].iter().zip(counts) {
        println!(
            "from {from}: {right} right, 0 wrong, {failed} with SERVFAIL or no reply in a second"
        );
    }
    let least = |samples: &[[u64; 2]], figure: usize| {
        samples.iter().map(|sample| sample[figure]).min().unwrap()
    };
    let early = &samples[..samples.len() / 4];
    let late = &samples[samples.len() * 3 / 4..];
    println!(
        "the last agent: {} to {} KiB, {} to {} descriptors",
        least(early, 0),
        least(late, 0),
        least(early, 1),
        least(late, 1)
    );
    assert!(
        least(late, 0) <= least(early, 0) + ALLOWED_GROWTH && least(late, 1) <= least(early, 1),
        "the agent has grown"
    );
}
