//! What a pod loses when the agent is stopped, killed or frozen.

use nix::sys::signal::Signal;
use reflex_lab::{
    client::{Client, shop_fqdn},
    cluster::ManifestCluster,
    load::stream_with_event,
    millis,
    outages::report::Report,
};

pub fn run() -> Report {
    let cluster = ManifestCluster::default();
    let mut report = Report::default();
    let mut pods = Vec::from_iter((0..47).map(|_| cluster.node.add_pod()));
    for signal in [Signal::SIGTERM, Signal::SIGKILL, Signal::SIGSTOP] {
        let agent = cluster.start_agent("");
        pods.rotate_left(15);
        let name_of =
            |number| if number % 2 == 0 { shop_fqdn("web") } else { format!("n{number}.example") };
        let (results, at) =
            stream_with_event(&Client::new(&pods[0]), 10_000, millis(3000), name_of, || {
                agent.signal(signal)
            });
        let lost = |first| {
            results.iter().skip(first).step_by(2).filter(|result| result.code.is_none()).count()
        };
        let last = results
            .iter()
            .rfind(|result| result.code.is_none())
            .map(|result| result.sent_at.saturating_duration_since(at));
        let window =
            last.map(|last| format!(", the last sent {last:.1?} after it")).unwrap_or_default();
        report.0.push((
            signal.to_string(),
            format!("{} hits and {} misses lost{window}", lost(0), lost(1)),
        ));
    }
    report
}
