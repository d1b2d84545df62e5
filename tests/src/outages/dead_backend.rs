//! One of two CoreDNS pods fails, and stays listed as ready.

use std::thread;

use super::report::{Report, StubResolvers};
use crate::{
    backend::{Fault, FaultInjector},
    cluster::Cluster,
    millis,
};

pub fn run() -> Report {
    let cluster = Cluster::start("");
    let stubs = StubResolvers::build();
    let mut report = Report::default();
    let injector = FaultInjector::new(&cluster.backends[0]);
    let lookups = || stubs.measure_lookups(&cluster.pod, 200, millis(5));
    injector.inject(Fault::Silent);
    report.record_without_reflex("silent", lookups());

    let agent = cluster.start_agent("");
    let recover = || {
        injector.inject(Fault::None);
        agent.await_metric("backend_up", &["cluster"], 4)
    };
    let mut recovery_times = Vec::new();
    for (fault, what) in [
        (Fault::Silent, "silent"),
        (Fault::Closed, "port closed"),
        (Fault::Refusing, "REFUSED"),
        (Fault::Slow, "slow"),
    ] {
        injector.inject(fault);
        report.record_with_reflex(what, lookups());
        assert_eq!(
            agent.metric("backend_up", &[&cluster.backends[0].port(53).to_string()]),
            0,
            "{what}"
        );
        recovery_times.push(recover());
    }
    thread::scope(|scope| {
        let lookups = scope.spawn(|| stubs.measure_lookups(&cluster.pod, 200, millis(25)));
        for (fault, time) in [(Fault::Silent, 150), (Fault::None, 350)]
            .into_iter()
            .cycle()
            .take_while(|_| !lookups.is_finished())
        {
            injector.inject(fault);
            thread::sleep(millis(time));
        }
        report.record_with_reflex("flapping", lookups.join().unwrap());
    });
    recovery_times.push(recover());
    report.add_line(
        "the backend is back in use within",
        format!("{:.1?}", recovery_times.iter().max().unwrap()),
    );
    assert_eq!(agent.queries(&["steer"]) + agent.queries(&["pass", "miss"]), 0);
    report
}
