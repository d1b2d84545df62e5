//! Everything that a release has offered is still offered. `cases/released.txt` is the list.

use std::collections::BTreeSet;

use aya::maps::MapInfo;
use reflex_lab::{
    agent::{self, Agent},
    client::{Client, shop_fqdn},
    cluster::Cluster,
    eventually,
    node::Node,
    objects,
    process::Process,
};
use serde_json::{Value, json};

use crate::checks::parse_json_lines;

/// Pairs of a group, such as `flags run`, and an item, such as `--upstream`.
type Offered = BTreeSet<(String, String)>;

/// The released items of the groups whose first word is among `kinds`.
fn released(kinds: &[&str]) -> Offered {
    let lines = include_str!("../cases/released.txt").lines();
    let mut released = Offered::new();
    for (group, items) in
        lines.filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once(": "))
    {
        if kinds.contains(&group.split(' ').next().unwrap()) {
            released.extend(items.split(' ').map(|item| (group.to_owned(), item.to_owned())));
        }
    }
    released
}

#[track_caller]
fn assert_still_offered(kinds: &[&str], offered: &Offered) {
    let released = released(kinds);
    // With `--nocapture`, this shows what the next release adds to the list.
    for (group, item) in offered.difference(&released) {
        println!("not listed: {group}: {item}");
    }
    for kind in kinds {
        assert!(released.iter().any(|(group, _)| group.starts_with(kind)), "no {kind} is listed");
    }
    let gone = Vec::from_iter(released.difference(offered));
    assert!(gone.is_empty(), "a release offered these, and they are gone: {gone:#?}");
}

fn add(offered: &mut Offered, group: &str, item: &str) {
    offered.insert((group.to_owned(), item.to_owned()));
}

/// Adds the path of every key, such as `zone.state` or `hooks[].pod`.
fn add_keys(offered: &mut Offered, group: &str, path: &str, value: &Value) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        let path = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
        add(offered, group, &path);
        add_keys(offered, group, &path, inner);
    }
    for item in value.as_array().into_iter().flatten() {
        add_keys(offered, group, &format!("{path}[]"), item);
    }
}

#[test]
fn commands_flags_and_variables() {
    let node = Node::default();
    let mut offered = Offered::new();
    for (_, command) in released(&["commands"]) {
        let help = agent::run_command(&node, &format!("{command} -h")).expect_success();
        add(&mut offered, "commands", &command);
        for entry in help.split("\n      --").skip(1) {
            let entry = Vec::from_iter(entry.split_whitespace()).join(" ");
            let flag = format!("--{}", entry.split(' ').next().unwrap());
            let noted = |label| Some(entry.rsplit_once(label)?.1.split_once(']')?.0);
            add(&mut offered, &format!("flags {command}"), &flag);
            if let Some((variable, _)) = noted("[env: ").and_then(|text| text.split_once('=')) {
                add(&mut offered, &format!("variables {command}"), variable);
            }
            for value in noted("[possible values: ").into_iter().flat_map(|text| text.split(", ")) {
                add(&mut offered, &format!("values {command} {flag}"), value);
            }
        }
    }
    assert_still_offered(&["commands", "flags", "variables", "values"], &offered);
}

#[test]
fn chart_values() {
    let mut offered = Offered::new();
    let defaults = serde_saphyr::from_str(include_str!("../../deploy/chart/values.yaml")).unwrap();
    add_keys(&mut offered, "chart defaults", "", &defaults);
    let schema: Value =
        serde_json::from_str(include_str!("../../deploy/chart/values.schema.json")).unwrap();
    for (key, property) in schema["properties"].as_object().unwrap() {
        add(&mut offered, "chart schema", key);
        let fixed = property["properties"].as_object().into_iter().flat_map(|inner| inner.keys());
        let listed = property["propertyNames"]["enum"].as_array().into_iter().flatten();
        for inner in fixed.map(String::as_str).chain(listed.filter_map(Value::as_str)) {
            add(&mut offered, "chart schema", &format!("{key}.{inner}"));
        }
    }
    assert_still_offered(&["chart"], &offered);
}

#[test]
fn routes_metrics_json_and_maps() {
    let cluster = Cluster::start("");
    let opted_out_pod = cluster.node.add_pod();
    let mut opted_out = objects::pod("shy", &opted_out_pod);
    opted_out["metadata"]["annotations"] = json!({"reflex.dns/intercept": "false"});
    cluster.api.apply_all(&[opted_out]);
    let agent = cluster.start_agent("");
    let mut offered = Offered::new();
    add_json_keys(&mut offered, &cluster);
    add_metrics(&mut offered, &agent);
    for (_, route) in released(&["routes"]) {
        if agent.http_status(&route) == Some(200) {
            add(&mut offered, "routes", &route);
        }
    }
    for id in agent.maps().into_keys() {
        add(&mut offered, "maps", MapInfo::from_id(id as u32).unwrap().name_as_str().unwrap());
    }
    assert_still_offered(&["routes", "metrics", "labels", "json", "maps"], &offered);
}

fn add_json_keys(offered: &mut Offered, cluster: &Cluster) {
    let client = Client::new(&cluster.pod);
    let streams = ["trace", "top"].map(|command| {
        (command, Process::start(&mut agent::command(&cluster.node, &format!("{command} --json"))))
    });
    let complete_lines =
        |process: &Process| process.log().rsplit_once('\n').map(|(lines, _)| lines.to_owned());
    eventually("both streams show a query", || {
        client.lookup("www.example");
        client.lookup(&shop_fqdn("web"));
        streams.iter().all(|(_, process)| {
            complete_lines(process).is_some_and(|lines| lines.contains("www.example"))
        })
    });
    let mut outputs =
        Vec::from(streams.map(|(command, process)| (command, complete_lines(&process).unwrap())));
    for (command, arguments) in [
        ("status", String::new()),
        ("explain", "web --pod shop/client".to_owned()),
        ("dump", String::new()),
        ("doctor", cluster.agent_flags("")),
    ] {
        let words = format!("{command} --json {arguments}");
        outputs.push((command, agent::run_command(&cluster.node, &words).expect_success()));
    }
    for (command, output) in outputs {
        for item in parse_json_lines(&output) {
            add_keys(offered, &format!("json {command}"), "", &item);
        }
    }
}

fn add_metrics(offered: &mut Offered, agent: &Agent) {
    for line in agent.metrics().lines().filter(|line| line.starts_with("reflex_")) {
        let (series, _) = line.rsplit_once(' ').unwrap();
        let (name, labels) = series.trim_end_matches('}').split_once('{').unwrap_or((series, ""));
        add(offered, "metrics", name);
        for (label, value) in labels.split(',').filter_map(|pair| pair.split_once('=')) {
            add(offered, &format!("labels {name}"), label);
            add(offered, &format!("labels {name} {label}"), value.trim_matches('"'));
        }
    }
}
