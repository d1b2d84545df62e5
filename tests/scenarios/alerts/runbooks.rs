//! Each alert tells whoever gets it what to do.

use std::collections::BTreeSet;

use serde_json::Value;

const RULES: &str = include_str!("../../../deploy/chart/alerts.yaml");

#[test]
fn each_alert_names_a_command_and_a_runbook_that_exists() {
    let sections = include_str!("../../../docs/alerts.md").split("\n### ").skip(1);
    let runbooks = Vec::from_iter(sections.map(|section| section.split_once('\n').unwrap()));
    let rules: Value = serde_saphyr::from_str(RULES).unwrap();
    let mut names = BTreeSet::new();
    for rule in rules["groups"][0]["rules"].as_array().unwrap() {
        let Some(name) = rule["alert"].as_str() else { continue };
        let annotations = &rule["annotations"];
        assert_eq!(annotations["runbook"], format!("docs/alerts.md#{}", name.to_lowercase()));
        let description = annotations["description"].as_str().unwrap();
        assert!(description.contains("`kubectl reflex "), "{name} names no command");
        names.insert(name);
    }
    assert_eq!(BTreeSet::from_iter(runbooks.iter().map(|&(name, _)| name)), names);
    for (name, runbook) in runbooks {
        assert!(runbook.contains("kubectl reflex "), "the runbook of {name} has no command");
    }
}
