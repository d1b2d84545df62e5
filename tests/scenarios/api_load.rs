//! What the agent asks of an API server that is calm, slow or refusing.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use reflex_lab::{
    agent::Agent,
    api::ControlPlane,
    api_front::{Action, ApiFront, Request},
    millis,
    node::{Node, Pod},
};

/// Long enough for the watches of all of the zone's kinds to be renewed.
const WINDOW: Duration = Duration::from_secs(55);
/// One agent may send a request every 3 s.
const BUDGET: usize = 18;
const RETRY_AFTER: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    WatchesLate,
    AllLate,
    WatchesRefused,
    ServicesWatchRefused,
    ProbesRefused,
    AllRefused,
}

impl Fault {
    fn refuses(self, request: &Request, is_first_sync: bool) -> bool {
        match self {
            Self::WatchesRefused => request.is_watch(),
            Self::ServicesWatchRefused => request.is_watch() && request.path.contains("/services?"),
            Self::ProbesRefused => !request.is_for_cache() && !is_first_sync,
            Self::AllRefused => true,
            Self::None | Self::WatchesLate | Self::AllLate => false,
        }
    }

    fn delays(self, request: &Request, is_first_sync: bool) -> bool {
        match self {
            Self::WatchesLate => request.is_watch(),
            Self::AllLate => !is_first_sync,
            _ => false,
        }
    }
}

/// An agent on a host of its own, with one fault between it and the API server.
struct Subject {
    fault: Fault,
    front: ApiFront,
    agent: Agent,
    _host: Pod,
}

#[derive(Default)]
struct Phase {
    has_synced: AtomicBool,
    has_healed: AtomicBool,
}

fn launch(node: &Node, api: &ControlPlane, fault: Fault, phase: Arc<Phase>) -> Subject {
    let (host, server) = (node.add_pod(), api.address());
    let front = ApiFront::start(node, &host, move |request| {
        let fault = if phase.has_healed.load(Relaxed) { Fault::None } else { fault };
        let is_first_sync = !phase.has_synced.load(Relaxed);
        if fault.refuses(request, is_first_sync) {
            Action::Refuse(RETRY_AFTER)
        } else if fault.delays(request, is_first_sync) {
            Action::ForwardAfter(millis(4000), server)
        } else {
            Action::Forward(server)
        }
    });
    let flags = format!("--kubeconfig {} --mode off", front.kubeconfig.display());
    let route = if fault == Fault::AllRefused { "/healthz" } else { "/readyz" };
    Subject { fault, front, agent: Agent::launch(&host, &flags).wait_until_ok(route), _host: host }
}

fn assert_first_lists_came_from_the_cache(requests: &[Request]) {
    let lists = Vec::from_iter(requests.iter().filter(|request| !request.is_watch()));
    let is_probe = |request: &Request| request.path.split(['?', '&']).any(|part| part == "limit=1");
    let (probes, lists): (Vec<&Request>, Vec<_>) =
        lists.into_iter().partition(|list| is_probe(list));
    assert!(lists.len() >= 10 && lists.iter().all(|list| list.path.contains("resourceVersion=0")));
    assert!(!probes.is_empty() && !probes.iter().any(|probe| probe.is_for_cache()));
}

#[test]
fn a_busy_api_server_gets_no_more_requests_than_a_calm_one() {
    use Fault::*;
    let node = Node::default();
    let api = ControlPlane::start(&node, 1);
    let phase = Arc::new(Phase::default());
    let subjects = [
        AllRefused,
        WatchesRefused,
        ServicesWatchRefused,
        ProbesRefused,
        AllLate,
        WatchesLate,
        None,
    ]
    .map(|fault| launch(&node, &api, fault, phase.clone()));
    // The last agent's first watches follow its lists.
    thread::sleep(millis(500));
    phase.has_synced.store(true, Relaxed);
    let start = Instant::now();
    while start.elapsed() < WINDOW {
        for Subject { fault, agent, .. } in &subjects[5..] {
            assert_eq!(agent.metric("zone_state", &["live"]), 1, "{fault:?}");
        }
        thread::sleep(millis(200));
    }
    let sent = subjects.each_ref().map(|subject| subject.front.requests());
    let live = subjects.each_ref().map(|subject| subject.agent.metric("zone_state", &["live"]));
    assert_eq!(live[..4], [0; 4], "refusals prove nothing");

    for (Subject { fault, .. }, all) in subjects.iter().zip(&sent) {
        let recent = Vec::from_iter(all.iter().filter(|request| request.at > start));
        println!("{fault:?}: {} requests in {WINDOW:?}", recent.len());
        let timeline = Vec::from_iter(
            recent.iter().map(|request| format!("{:.1?} {}", request.at - start, request.path)),
        );
        assert!((4..=BUDGET).contains(&recent.len()), "{fault:?}: {timeline:#?}");
        for (index, refused) in all.iter().enumerate() {
            let repeated = all[index + 1..].iter().find(|later| later.path == refused.path);
            if let Some(repeated) = repeated.filter(|_| fault.refuses(refused, refused.at < start))
            {
                assert!((repeated.at - refused.at).as_secs() >= RETRY_AFTER.into(), "{refused:?}");
            }
        }
        if !matches!(fault, AllRefused | WatchesRefused) {
            let is_of_pods = |request: &&Request| request.path.starts_with("/api/v1/pods?");
            assert_eq!(all.iter().filter(is_of_pods).count(), 2, "one list and one watch");
            assert_first_lists_came_from_the_cache(all);
        }
    }
    phase.has_healed.store(true, Relaxed);
    for Subject { fault, agent, .. } in &subjects {
        agent.await_zone("live");
        assert_eq!(agent.log().matches("watching the API server").count(), 1, "{fault:?}");
    }
    assert!(!subjects[6].agent.log().contains("WARN the API"));
}
