//! What a pod loses when the agent is stopped, killed or frozen.

use nix::sys::signal::Signal;
use reflex_lab::{
    client::{Client, in_shop},
    cluster::Sketch,
    load::stream_around,
    millis,
    outages::Report,
};

pub fn run() -> Report {
    let sketch = Sketch::default();
    let mut report = Report::default();
    let mut pods = Vec::from_iter((0..47).map(|_| sketch.node.pod()));
    for signal in [Signal::SIGTERM, Signal::SIGKILL, Signal::SIGSTOP] {
        let agent = sketch.agent("");
        pods.rotate_left(15);
        let name_of =
            |number| if number % 2 == 0 { in_shop("web") } else { format!("n{number}.example") };
        let (fates, at) =
            stream_around(&Client::new(&pods[0]), 10_000, millis(3000), name_of, || {
                agent.signal(signal)
            });
        let lost =
            |first| fates.iter().skip(first).step_by(2).filter(|fate| fate.code.is_none()).count();
        let last = fates
            .iter()
            .rfind(|fate| fate.code.is_none())
            .map(|fate| fate.sent_at.saturating_duration_since(at));
        let window =
            last.map(|last| format!(", the last sent {last:.1?} after it")).unwrap_or_default();
        report.0.push((
            signal.to_string(),
            format!("{} hits and {} misses lost{window}", lost(0), lost(1)),
        ));
    }
    report
}
