//! The manual's commands for looking at a running cluster, as they are written there.

use std::{collections::HashSet, fs};

use crate::{
    cluster::{CLIENT, Cluster},
    load::without_failed_lookup,
};

const PAGES: [&str; 5] = ["alerts", "how-it-works", "kubectl", "trial", "troubleshooting"];
/// The pages' examples, and what this cluster has in their place.
const NAMES: [(&str, &str); 5] = [
    ("worker-1", "guest"),
    ("node-1", "guest"),
    ("node-2", "guest"),
    ("web-0", CLIENT),
    ("pool=blue", "kubernetes.io/os=linux"),
];

/// The lines of a page's shell blocks that use kubectl, less their comments.
fn commands_of(page: &str) -> Vec<String> {
    let path = format!("{}/../docs/{page}.md", env!("CARGO_MANIFEST_DIR"));
    let text = fs::read_to_string(path).unwrap();
    let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let lines = blocks.flat_map(str::lines).filter_map(|line| line.split("  #").next());
    let lines = lines.filter(|line| line.starts_with("kubectl") || line.contains("$(kubectl"));
    let adapt =
        |line: &str| NAMES.iter().fold(line.trim().to_owned(), |it, (a, b)| it.replace(a, b));
    lines.map(adapt).collect()
}

pub fn each_kubectl_command_succeeds(cluster: &Cluster) {
    cluster.install("");
    cluster.await_served(CLIENT);
    let mut known = HashSet::new();
    let commands = PAGES.into_iter().flat_map(commands_of).filter(|it| known.insert(it.clone()));
    // A trace ends only when it is stopped, and a healthy cluster's log has nothing to find.
    let to_script = |line: String| match line {
        _ if line.contains(" trace ") => format!("timeout 10 {line} || test $? = 124\n"),
        _ if line.contains("| grep") => format!("{line} || test \"${{PIPESTATUS[*]}}\" = '0 1'\n"),
        _ => line + "\n",
    };
    let script = String::from_iter(commands.map(to_script));
    without_failed_lookup(cluster, || _ = cluster.api.run_script(&script));
    println!("  {} commands", script.lines().count());

    cluster.api.run("kubectl label node guest reflex.dns/mode-");
    cluster.api.run(&format!("kubectl annotate pod {CLIENT} reflex.dns/intercept-"));
    cluster.await_served(CLIENT);
}
