//! One of two CoreDNS pods fails, and stays listed as ready.

use std::thread;

use super::{Report, Stubs};
use crate::{
    backend::{Fault, Saboteur},
    cluster::Cluster,
    millis,
};

pub fn dead_backend() -> Report {
    let cluster = Cluster::start("");
    let stubs = Stubs::build();
    let mut report = Report::default();
    let saboteur = Saboteur::new(&cluster.backends[0]);
    let lookups = || stubs.tally(&cluster.pod, 200, millis(5));
    saboteur.cause(Fault::Silent);
    report.without("silent", lookups());

    let agent = cluster.agent("");
    let recover = || {
        saboteur.cause(Fault::None);
        agent.await_metric("backend_up", &["cluster"], 4)
    };
    let mut returns = Vec::new();
    for (fault, what) in [
        (Fault::Silent, "silent"),
        (Fault::Closed, "port closed"),
        (Fault::Refusing, "REFUSED"),
        (Fault::Slow, "slow"),
    ] {
        saboteur.cause(fault);
        report.with(what, lookups());
        assert_eq!(
            agent.metric("backend_up", &[&cluster.backends[0].port(53).to_string()]),
            0,
            "{what}"
        );
        returns.push(recover());
    }
    thread::scope(|scope| {
        let lookups = scope.spawn(|| stubs.tally(&cluster.pod, 200, millis(25)));
        for (fault, time) in [(Fault::Silent, 150), (Fault::None, 350)]
            .into_iter()
            .cycle()
            .take_while(|_| !lookups.is_finished())
        {
            saboteur.cause(fault);
            thread::sleep(millis(time));
        }
        report.with("flapping", lookups.join().unwrap());
    });
    returns.push(recover());
    report.note(
        "the backend is back in use within",
        format!("{:.1?}", returns.iter().max().unwrap()),
    );
    assert_eq!(agent.queries(&["steer"]) + agent.queries(&["pass", "miss"]), 0);
    report
}
