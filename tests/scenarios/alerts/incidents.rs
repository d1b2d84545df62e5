//! Causes every alert for real.
//!
//! Starting an agent and waiting for an alert both take time, so all the incidents happen at once,
//! under one Prometheus. Each is a cluster of its own there, because the rules keep jobs apart.

use std::{
    collections::BTreeSet,
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use reflex_lab::{
    millis,
    prometheus::{Prometheus, Target},
};
use serde_json::Value;

use super::faults::{Fault, FaultyNode};

const RULES: &str = include_str!("../../../deploy/chart/alerts.yaml");
const WAIT_LIMIT: Duration = Duration::from_secs(90);

/// The faults that the agent takes longest to notice come first.
const NODES: &[(&str, Fault)] = &[
    ("disputed", Fault::ClusterDnsDisagrees),
    ("cut-off", Fault::NoPodAndApiServerLost),
    ("good-1", Fault::None),
    ("good-2", Fault::None),
    ("good-3", Fault::None),
    ("servfail-1", Fault::UpstreamFails),
    ("servfail-2", Fault::UpstreamFails),
    ("stale", Fault::FailsBehindStaleReplies),
    ("silent", Fault::NoReplies),
    ("broken-name-1", Fault::OneBrokenName),
    ("broken-name-2", Fault::OneBrokenName),
    ("stub-1", Fault::DeadStubZone),
    ("stub-2", Fault::DeadStubZone),
    ("hands-back", Fault::DeadClusterDns),
    ("steers", Fault::DeadClusterDnsUnderSteering),
    ("backend-1", Fault::OneDeadBackend),
    ("backend-2", Fault::OneDeadBackend),
    ("slow", Fault::SlowReplies(400)),
    ("slower", Fault::SlowReplies(1200)),
    ("starved", Fault::Starved),
    ("old-kernel", Fault::KernelRefuses),
    ("unready", Fault::NoApiServerEver),
    ("full", Fault::ManyServices),
    ("trial", Fault::TrialDisagrees),
    ("unlogged", Fault::UnwritableLog),
];

struct Incident {
    job: &'static str,
    /// Every alert has to count and name just these.
    bad_nodes: &'static [&'static str],
    /// Whether the three good nodes are in the cluster too.
    has_good_nodes: bool,
    /// Each with its severity.
    alerts: &'static [&'static str],
}

const fn everywhere(
    job: &'static str,
    bad_nodes: &'static [&'static str],
    alerts: &'static [&'static str],
) -> Incident {
    Incident { job, bad_nodes, has_good_nodes: false, alerts }
}

const fn among_good_nodes(
    job: &'static str,
    bad_nodes: &'static [&'static str],
    alerts: &'static [&'static str],
) -> Incident {
    Incident { job, bad_nodes, has_good_nodes: true, alerts }
}

const INCIDENTS: &[Incident] = &[
    among_good_nodes("healthy", &[], &[]),
    everywhere("outage", &["servfail-1", "servfail-2"], &["ReflexOutsideNamesFailing critical"]),
    everywhere(
        "outage without errors",
        &["silent", "stale"],
        &["ReflexOutsideNamesFailing critical"],
    ),
    among_good_nodes("outage on one node", &["servfail-1"], &["ReflexFailingQueries warning"]),
    everywhere(
        "broken name",
        &["broken-name-1", "broken-name-2"],
        &["ReflexFailingQueries warning"],
    ),
    everywhere("dead stub zone", &["stub-1", "stub-2"], &["ReflexNoBackend warning"]),
    everywhere(
        "dead cluster DNS",
        &["hands-back", "steers"],
        &["ReflexClusterDnsUnreachable critical"],
    ),
    among_good_nodes("one node cut off", &["hands-back"], &["ReflexClusterDnsUnreachable warning"]),
    everywhere("dead backend", &["backend-1", "backend-2"], &["ReflexBackendDown warning"]),
    everywhere("slow", &["slow", "slower"], &["ReflexSlowQueries warning"]),
    everywhere("starved", &["starved"], &["ReflexAgentBypassed warning"]),
    everywhere("unsupported", &["old-kernel"], &["ReflexUnsupported warning"]),
    everywhere("not ready", &["unready"], &["ReflexNotReady warning"]),
    everywhere("disputed", &["disputed"], &["ReflexZoneDisputed warning"]),
    everywhere("lost", &["cut-off"], &["ReflexServesNoPod warning", "ReflexZoneStale warning"]),
    everywhere("full", &["full"], &["ReflexMapNearlyFull info"]),
    everywhere("trial", &["trial"], &["ReflexTrialDiffers warning"]),
    everywhere("unwritable log", &["unlogged"], &["ReflexQueryLogDropping warning"]),
];

/// The shipped rules, with a second for each minute.
fn scaled_rules() -> String {
    let is_minutes =
        |word: &str| word.strip_suffix('m').is_some_and(|number| number.parse::<u32>().is_ok());
    let is_separator = |character: char| !character.is_ascii_alphanumeric();
    let scale = |piece: &str| match is_minutes(piece.trim_end_matches(is_separator)) {
        true => piece.replace('m', "s"),
        false => piece.to_owned(),
    };
    RULES.split_inclusive(is_separator).map(scale).collect()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn describe(labels: &Value) -> String {
    let [job, name, severity] = ["job", "alertname", "severity"].map(|key| text(&labels[key]));
    format!("{job}: {name} {severity}")
}

/// The alerts that fire now with the right count of nodes, and with their names if they give any.
fn firing_rightly(prometheus: &Prometheus) -> BTreeSet<String> {
    let is_right = |alert: &&Value| {
        let incident = INCIDENTS.iter().find(|it| it.job == alert["labels"]["job"]).unwrap();
        let annotations = &alert["annotations"];
        let bad_nodes = BTreeSet::from_iter(incident.bad_nodes.iter().copied());
        alert["state"] == "firing"
            && text(&annotations["summary"]).contains(&format!(" {} ", bad_nodes.len()))
            && annotations["nodes"]
                .as_str()
                .is_none_or(|nodes| BTreeSet::from_iter(nodes.split(", ")) == bad_nodes)
    };
    let alerts = prometheus.get("alerts");
    let alerts = alerts["alerts"].as_array().unwrap().iter();
    alerts.filter(is_right).map(|alert| describe(&alert["labels"])).collect()
}

/// Takes a tenth of a second, for most of which the starved agent is stopped.
fn send_round(nodes: &[FaultyNode], round: usize) {
    let starved = nodes.iter().filter(|node| node.fault == Fault::Starved);
    starved.clone().for_each(|node| node.agent.signal(Signal::SIGSTOP));
    nodes.iter().for_each(|node| node.send_round(round));
    thread::sleep(millis(80));
    starved.for_each(|node| node.agent.signal(Signal::SIGCONT));
    thread::sleep(millis(20));
}

#[test]
fn each_incident_raises_its_own_alert_and_no_other() {
    let mut nodes = Vec::new();
    for &(_, fault) in NODES {
        nodes.push(FaultyNode::start(fault));
        // The audit begins only once the zone has answered something.
        nodes[0].send_round(0);
    }
    let targets = Vec::from_iter(NODES.iter().zip(&nodes).map(|(&(instance, fault), node)| {
        let is_in = |incident: &&Incident| {
            incident.bad_nodes.contains(&instance)
                || incident.has_good_nodes && fault == Fault::None
        };
        let jobs = INCIDENTS.iter().filter(is_in).map(|incident| incident.job).collect();
        Target { instance, node: &node.namespace, jobs }
    }));
    let prometheus = Prometheus::start(&targets, &scaled_rules());

    let wanted = BTreeSet::from_iter(INCIDENTS.iter().flat_map(|incident| {
        incident.alerts.iter().map(|alert| format!("{}: {alert}", incident.job))
    }));
    let (started, mut seen) = (Instant::now(), BTreeSet::new());
    for round in 0.. {
        send_round(&nodes, round);
        if round % 5 == 0 {
            seen.extend(firing_rightly(&prometheus));
        }
        if seen.is_superset(&wanted) || started.elapsed() > WAIT_LIMIT {
            break;
        }
    }
    let ever = prometheus.query(r#"count_over_time(ALERTS{alertstate="firing"}[1h])"#);
    let fired = Vec::from_iter(ever.iter().map(|series| describe(&series["metric"])));
    let missing = Vec::from_iter(wanted.difference(&seen));
    let unwanted = Vec::from_iter(fired.iter().filter(|alert| !wanted.contains(*alert)));
    assert!(
        missing.is_empty() && unwanted.is_empty() && fired.len() == wanted.len(),
        "missing: {missing:#?}\nunwanted: {unwanted:#?}\nall that fired: {fired:#?}\nproblems: {}",
        Value::from(prometheus.query("instance:reflex_problem:active")),
    );
    let in_rules = RULES.lines().filter_map(|line| line.trim().strip_prefix("- alert: "));
    for name in in_rules {
        assert!(wanted.iter().any(|alert| alert.contains(name)), "no incident raises {name}");
    }
    let rules = prometheus.get("rules");
    for rule in rules["groups"][0]["rules"].as_array().unwrap() {
        assert_eq!(rule["health"], "ok", "{rule}");
    }
    assert_every_panel_has_data(&prometheus);
    assert_docs_list_every_metric(&prometheus);
}

fn assert_every_panel_has_data(prometheus: &Prometheus) {
    let dashboard: Value =
        serde_json::from_str(include_str!("../../../deploy/chart/dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    for target in panels.filter_map(|panel| panel["targets"].as_array()).flatten() {
        let variables = [("$__rate_interval", "1m"), ("$__range", "1h"), ("$instance", ".*")];
        let expression =
            variables.iter().fold(text(&target["expr"]).to_owned(), |text, (name, value)| {
                text.replace(name, value)
            });
        let series = prometheus.query(&expression);
        assert!(series.iter().any(|series| series["value"][1] != "NaN"), "no data: {expression}");
    }
}

fn assert_docs_list_every_metric(prometheus: &Prometheus) {
    let names = |text: &str| {
        let is_separator = |it: char| !it.is_ascii_alphanumeric() && !"_:".contains(it);
        let words = text.split(is_separator).filter(|word| word.starts_with("reflex_"));
        let family = |word: &str| {
            let parts = ["_bucket", "_count", "_sum"];
            parts.iter().find_map(|part| word.strip_suffix(part)).unwrap_or(word).to_owned()
        };
        BTreeSet::from_iter(words.map(family))
    };
    let served = names(&prometheus.get("label/__name__/values").to_string());
    assert_eq!(names(include_str!("../../../docs/metrics.md")), served);
    assert_eq!(Vec::from_iter(names(RULES).difference(&served)), [""; 0]);
}
