//! How soon the agent follows a stream of changes, to Services and to pods.

use std::{
    collections::VecDeque,
    net::IpAddr,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use hickory_proto::rr::RecordType;
use reflex_lab::{
    agent::Agent,
    client::{Client, ReplyExt, shop_fqdn},
    eventually, millis,
    node::Pod,
    objects,
};
use serde_json::Value;

use crate::{
    memory::Memory,
    meter::summarize_times,
    scalable_cluster::{self, SLICES, ScalableCluster},
    services::service_name,
};

const CHANGES: usize = 2000;
const CHANGE_GAP: Duration = Duration::from_millis(5);
const CHANGING: usize = 10;
const PODS: u8 = 250;
const REPLACED: usize = 250;

/// Times changes from watch event to answer. The benchmark runs its own watch, which gets each
/// event when the agent's does.
pub fn measure_changes(cluster: &ScalableCluster, agent: &Agent, run: usize) {
    let api = &cluster.api;
    let client = Client::new(&cluster.pod);
    let path = cluster.watch_path(SLICES, 5 + (CHANGE_GAP * CHANGES as u32).as_secs());
    let (seen, events) = mpsc::channel();
    let cpu_before = agent.cpu_time();
    let (times, took) = thread::scope(|scope| {
        scope.spawn(move || {
            api.stream(&path, "application/json", |line| {
                seen.send((Instant::now(), line.to_vec())).unwrap();
            })
        });
        let changing = scope.spawn(|| {
            let started = Instant::now();
            for number in 0..CHANGES {
                let due_at = started + CHANGE_GAP * number as u32;
                thread::sleep(due_at.saturating_duration_since(Instant::now()));
                api.replace(&scalable_cluster::slice(
                    10 * (number % CHANGING),
                    1 + (run * CHANGES + number) / CHANGING,
                ));
            }
            started.elapsed()
        });
        let follow = |(seen_at, line): (Instant, Vec<u8>)| {
            let slice = &serde_json::from_slice::<Value>(&line).unwrap()["object"];
            let name = slice["metadata"]["labels"]["kubernetes.io/service-name"].as_str().unwrap();
            let address =
                slice["endpoints"][0]["addresses"][0].as_str().unwrap().parse::<IpAddr>().unwrap();
            // Addresses only rise, so a later change's answer counts too.
            let is_right = || client.ask(&shop_fqdn(name), RecordType::A).addresses()[0] >= address;
            eventually("the name follows", is_right);
            seen_at.elapsed()
        };
        (Vec::from_iter(events.iter().map(follow)), changing.join().unwrap())
    });
    println!(
        "    {:.0} changes a second, from event to answer: {}; {:.0?} of CPU each",
        CHANGES as f64 / took.as_secs_f64(),
        summarize_times(times),
        (agent.cpu_time() - cpu_before) / CHANGES as u32
    );
}

pub fn measure_pods() {
    let mut cluster = ScalableCluster::new();
    cluster.grow_to(2);
    let ScalableCluster { node, api, .. } = &cluster;
    let mut pods = VecDeque::from_iter((1..PODS).map(|_| node.add_pod()));
    api.apply_all(&Vec::from_iter(pods.iter().map(|pod| objects::pod(&pod.veth, pod))));
    let started = Instant::now();
    let agent = cluster.start_agent("");
    println!("\n{PODS} pods on the node\n  ready in {:.2?}", started.elapsed());
    let print_resources = |when| {
        agent.await_metric("hooked_interfaces", &["tc"], PODS.into());
        thread::sleep(millis(3000));
        println!("  {when}: {} descriptors, {}", agent.descriptors(), Memory::of(&agent));
    };
    print_resources("before");
    let mut replace = |_| {
        let old: Pod = pods.pop_front().unwrap();
        let object = objects::pod(&old.veth, &old);
        let number = old.veth[4..].parse().unwrap();
        node.remove_pod(old);
        let new = node.add_numbered_pod(number);
        let client = Client::new(&new).with_timeout(millis(1));
        // The old pod's release is still under way when the new one becomes known.
        api.delete(&object);
        api.apply(&object);
        let took =
            eventually("the pod is served", || client.lookup(&service_name(1)) != "no reply");
        pods.push_back(new);
        took
    };
    for when in ["after each was replaced", "and once more"] {
        let times = (0..REPLACED).map(&mut replace).collect();
        println!("  from a Pod's address to its first answer: {}", summarize_times(times));
        print_resources(when);
    }
}
