//! Which lines of a Corefile log the pods' queries.

use reflex_core::{corefile::Mounts, rules::DnsRules};

use crate::builders::data;

#[test]
fn log_and_dnstap_are_found_in_every_block_that_gets_queries_and_through_imports() {
    const ZONE: &str = "kubernetes cluster.local";
    let custom = data(&[("audit.override", "dnstap /run/tap.sock full")]);
    for (corefile, expected) in [
        (format!(". {{\n{ZONE}\nerrors\n# log\n}}"), ""),
        (format!(". {{\n{ZONE}\nlog . {{\nclass denial\n}}\n}}"), "log"),
        (format!(". {{\n{ZONE}\n}}\ncorp.example {{\nlog\n}}"), "log"),
        (format!(".:53 {{\n{ZONE}\n}}\n.:5353 {{\nlog\n}}\ntls://. {{\nlog\n}}"), ""),
        (format!("(s) {{\nlog\n}}\n. {{\n{ZONE}\nimport s\n}}\na.example {{\nimport s\n}}"), "log"),
        (format!("(unused) {{\nlog\n}}\n. {{\n{ZONE}\n}}"), ""),
        (format!(". {{\n{ZONE}\nlog\nimport custom/*.override\n}}"), "log dnstap"),
    ] {
        let main = data(&[("Corefile", &corefile)]);
        let rules = DnsRules::from_corefile(&Mounts::usual(&main, Some(&custom)), None, Some(53));
        let found = Vec::from_iter(rules.query_logs.iter().map(|line| line.name.as_str()));
        assert_eq!(found.join(" "), expected, "{corefile}");
    }
}
