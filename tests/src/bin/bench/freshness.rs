//! How soon a name follows its Service.

use std::{
    thread,
    time::{Duration, Instant},
};

use reflex_lab::{
    client::{Client, in_shop},
    cluster::Cluster,
    eventually, objects,
    outages::Report,
};

fn summary(mut times: Vec<Duration>) -> String {
    times.sort();
    format!(
        "median {:.1?}, worst {:.1?} of {}",
        times[times.len() / 2],
        times[times.len() - 1],
        times.len()
    )
}

pub fn run() -> Report {
    let cluster = Cluster::start("cache 30");
    let (_agent, plain, mut report) = (cluster.agent(""), cluster.node.pod(), Report::default());
    for (who, pod, first, count) in
        [("Reflex", &cluster.pod, 0, 50), ("CoreDNS with `cache 30`", &plain, 100, 3)]
    {
        let client = Client::new(pod);
        let follow = |number| {
            let (name, address) = (format!("new-{number}"), format!("10.96.9.{}", number + 1));
            let (service, name) = (objects::service(&name, &[&address]), in_shop(&name));
            let time = |change: &(dyn Fn() + Sync), gist: &str| {
                assert_ne!(client.lookup(&name), gist);
                let started = Instant::now();
                thread::scope(|scope| {
                    scope.spawn(change);
                    eventually("the name follows", || client.lookup(&name) == gist);
                    started.elapsed()
                })
            };
            (
                time(&|| cluster.api.apply(&service), &address),
                time(&|| cluster.api.delete(&service), "NXDOMAIN"),
            )
        };
        let (created, deleted) = (first..first + count).map(follow).unzip();
        report.0.push((format!("{who}, a Service is created"), summary(created)));
        report.0.push((format!("{who}, it is deleted"), summary(deleted)));
    }
    report
}
