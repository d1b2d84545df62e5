//! How close the forecast of observe mode comes to what serving gives, while replies keep expiring.

use std::{
    thread,
    time::{Duration, Instant},
};

use hickory_proto::{op::ResponseCode, rr::RecordType};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reflex_lab::{
    client::Client,
    cluster::Cluster,
    millis,
    outages::report::Report,
    scripted::{address_of, answer},
};

const LENGTH: Duration = Duration::from_secs(40);
const TTL: u32 = 5;
const SEARCH_LIST: [&str; 3] = ["shop.svc.cluster.local", "svc.cluster.local", "cluster.local"];

#[derive(Clone, Copy)]
struct Workload {
    title: &'static str,
    lookups_per_second: u64,
    /// Draws the number of a name.
    draw: fn(&mut StdRng) -> u32,
    walks_search_list: bool,
}

/// Name number N comes up about 1/N as often as the first.
fn zipf(random: &mut StdRng) -> u32 {
    1000f64.powf(random.random()) as u32
}

const WORKLOADS: [Workload; 4] = [
    Workload {
        title: "1,000 names by Zipf's law, through the search list",
        lookups_per_second: 100,
        draw: zipf,
        walks_search_list: true,
    },
    Workload {
        title: "the same, with a final dot",
        lookups_per_second: 100,
        draw: zipf,
        walks_search_list: false,
    },
    Workload {
        title: "100 names, each asked for about once a second",
        lookups_per_second: 100,
        draw: |random| random.random_range(0..100),
        walks_search_list: false,
    },
    Workload {
        title: "200 names, each asked for about once in a TTL",
        lookups_per_second: 40,
        draw: |random| random.random_range(0..200),
        walks_search_list: false,
    },
];

/// The share of its queries that the kernel counts under `label`.
fn measure(cluster: &Cluster, workload: Workload, mode: &str, label: &str) -> f64 {
    let agent = cluster.start_agent(&format!("--mode {mode}"));
    let (mut random, started, mut sent) = (StdRng::seed_from_u64(1), Instant::now(), 0);
    while started.elapsed() < LENGTH {
        // Each lookup has a new socket, and so a backend of its own on the ordinary path.
        let client = Client::new(&cluster.pod);
        let name = format!("n{}.{mode}.example", (workload.draw)(&mut random));
        let steps = SEARCH_LIST.iter().filter(|_| workload.walks_search_list);
        for name in steps.map(|suffix| format!("{name}.{suffix}")).chain([name.clone()]) {
            client.ask(&name, RecordType::A);
            sent += 1;
        }
        thread::sleep(millis(1000 / workload.lookups_per_second));
    }
    let share = agent.queries(&[label]) as f64 / f64::from(sent);
    agent.terminate();
    100.0 * share
}

pub fn run() -> Report {
    let compare = |workload: Workload| {
        let mut cluster = Cluster::start("");
        cluster.deploy_corefile(&cluster.corefile("cache 30"));
        cluster.internet.set_script(|it| {
            vec![answer(&it.query, ResponseCode::NoError, &[address_of(&it.name)], TTL)]
        });
        let forecast = measure(&cluster, workload, "observe", "observed_hit");
        let served = measure(&cluster, workload, "serve", "answer");
        (workload.title.to_owned(), format!("forecast {forecast:.1}%, served {served:.1}%"))
    };
    let runs = WORKLOADS.map(|workload| thread::spawn(move || compare(workload)));
    Report(runs.into_iter().map(|run| run.join().unwrap()).collect())
}
