//! The rules as they are shipped, in `promtool`: their timing, and clusters of 300 nodes.

use reflex_lab::namespace::Namespace;
use serde_json::{Value, json};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");
const NODES: usize = 300;

/// What one node does in each minute.
#[derive(Clone, Copy)]
struct Node {
    answers: u32,
    errors: u32,
    handed_back: u32,
    answered_domains: u32,
    failed_domains: u32,
    dead_pool: Option<&'static str>,
}

const IDLE: Node = Node {
    answers: 0,
    errors: 0,
    handed_back: 0,
    answered_domains: 0,
    failed_domains: 0,
    dead_pool: None,
};
/// Some domain is always broken.
const HEALTHY: Node =
    Node { answers: 600, errors: 6, answered_domains: 20, failed_domains: 3, ..IDLE };
const OUTAGE: Node = Node { errors: 600, failed_domains: 20, ..IDLE };
const CUT_OFF: Node = Node { handed_back: 600, dead_pool: Some("cluster"), ..IDLE };

fn series(number: usize, node: Node) -> impl Iterator<Item = Value> {
    let counter = |step| format!("0+{step}x20");
    let gauge = |value| format!("{value}x20");
    let Node { answers, errors, handed_back, answered_domains, failed_domains, dead_pool } = node;
    let pool = format!("pool={:?}", dead_pool.unwrap_or("cluster"));
    [
        ("resolver_results_total", r#"result="answered""#, counter(answers)),
        ("resolver_results_total", r#"result="error""#, counter(errors)),
        ("resolver_replies_total", r#"source="handed_back""#, counter(handed_back)),
        ("resolver_attempts_total", r#"kind="first""#, counter(answers + errors)),
        ("queries_total", r#"verdict="answer", reason="hot""#, counter(10 * answers)),
        ("queries_total", r#"verdict="pass", reason="miss""#, counter(0)),
        ("outside_domains", r#"result="answered""#, gauge(answered_domains)),
        ("outside_domains", r#"result="failed""#, gauge(failed_domains)),
        ("pool_down", &pool, gauge(dead_pool.is_some().into())),
    ]
    .map(|(name, labels, values)| {
        json!({"series": format!(r#"reflex_{name}{{job="reflex", instance="n{number}", {labels}}}"#), "values": values})
    })
    .into_iter()
}

/// A test in which `count` nodes are `bad`, the others are like `rest`, and at most one alert fires.
fn case(name: &str, (count, bad): (usize, Node), rest: Node, alert: &[(&str, &str)]) -> Value {
    let nodes = (0..NODES).flat_map(|at| series(at, if at < count { bad } else { rest }));
    let samples = alert.iter().map(|(name, severity)| {
        json!({"labels": format!("{{alertname={name:?}, severity={severity:?}}}"), "value": 1})
    });
    json!({
        "name": name, "interval": "1m", "input_series": Vec::from_iter(nodes),
        "promql_expr_test": [{
            "expr": r#"count by (alertname, severity) (count_over_time(ALERTS{alertstate="firing"}[1h]))"#,
            "eval_time": "12m", "exp_samples": Vec::from_iter(samples),
        }],
    })
}

#[test]
fn the_rules_pass_their_unit_tests() {
    Namespace::default().run(&format!("promtool test rules {DEPLOY}/alerts.test.yaml"));
}

#[test]
fn on_300_nodes_one_cause_is_one_alert_and_one_bad_node_is_a_warning() {
    let outage = [("ReflexOutsideNamesFailing", "critical")];
    let failing = [("ReflexFailingQueries", "warning")];
    let unreachable = |severity| [("ReflexClusterDnsUnreachable", severity)];
    let broken_name = Node { errors: 60_000, failed_domains: 1, ..IDLE };
    let dead_stub = Node { errors: 6000, dead_pool: Some("corp.example."), ..HEALTHY };
    let dead_upstream = Node { errors: 600, dead_pool: Some("upstream"), ..IDLE };
    let tests = [
        case("healthy", (0, HEALTHY), HEALTHY, &[]),
        case("an outage", (NODES, OUTAGE), HEALTHY, &outage),
        case("an outage in one zone of three", (100, OUTAGE), HEALTHY, &outage),
        case("an outage where few nodes ask for outside names", (10, OUTAGE), IDLE, &outage),
        case("an outage on one node", (1, OUTAGE), HEALTHY, &failing),
        case("one pod keeps asking for a broken name", (1, broken_name), IDLE, &failing),
        case("a DaemonSet does", (NODES, broken_name), IDLE, &failing),
        case("a quiet cluster", (1, Node { errors: 3, failed_domains: 3, ..IDLE }), IDLE, &[]),
        case("a dead stub zone", (NODES, dead_stub), IDLE, &[("ReflexNoBackend", "warning")]),
        case("a dead upstream", (NODES, dead_upstream), IDLE, &outage),
        case("dead cluster DNS", (NODES, CUT_OFF), IDLE, &unreachable("critical")),
        case("one node is cut off", (1, CUT_OFF), HEALTHY, &unreachable("warning")),
    ];
    let workstation = Namespace::default();
    let tests = json!({"rule_files": [format!("{DEPLOY}/chart/alerts.yaml")], "tests": tests});
    let file = workstation.write("fleets.yaml", tests.to_string());
    workstation.run(&format!("promtool test rules {}", file.display()));
}
