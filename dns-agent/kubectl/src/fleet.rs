//! Asks many nodes the same thing, a few at a time.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    sync::{Mutex, mpsc},
    thread,
    time::Duration,
};

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    agents,
    cli::FleetFlags,
    kubectl::{self, Kubectl},
    text::{counted, printable},
};

pub const USUAL_TIMEOUT: Duration = Duration::from_secs(15);

/// Each map is by the node's name.
pub struct Replies<T> {
    pub answers: BTreeMap<String, T>,
    /// The same, with the keys that this release does not know.
    whole: BTreeMap<String, Value>,
    /// Why a node has not answered.
    pub failures: BTreeMap<String, String>,
}

/// Runs `dns-agent` with these arguments and `--json` on each node that is chosen.
pub fn ask<T: DeserializeOwned + Send>(
    kubectl: &Kubectl,
    flags: &FleetFlags,
    usual_timeout: Duration,
    arguments: &[String],
) -> Result<Replies<T>> {
    let agents = agents::on_nodes(kubectl, flags.selector.as_deref(), &flags.node)?;
    let timeout = flags.timeout.unwrap_or(usual_timeout);
    let arguments = [&arguments[..1], &["--json".to_owned()], &arguments[1..]].concat();
    let waiting = Mutex::new(agents.into_iter());
    let next = || waiting.lock().ok()?.next();
    let (sender, results) = mpsc::channel();
    thread::scope(|scope| {
        for _ in 0..flags.parallel {
            scope.spawn(|| {
                while let Some((node, agent)) = next() {
                    let result = agent.and_then(|pod| ask_one(kubectl, &pod, &arguments, timeout));
                    let _ = sender.send((node, result));
                }
            });
        }
    });
    let (answers, whole, failures) = Default::default();
    let mut replies = Replies { answers, whole, failures };
    for (node, result) in results.try_iter() {
        match result {
            Ok((answer, whole)) => {
                replies.answers.insert(node.clone(), answer);
                replies.whole.insert(node, whole);
            }
            Err(why) => _ = replies.failures.insert(node, why),
        }
    }
    Ok(replies)
}

/// A failure does not name the pod, so that nodes which fail alike can be listed together.
fn ask_one<T: DeserializeOwned>(
    kubectl: &Kubectl,
    pod: &str,
    arguments: &[String],
    timeout: Duration,
) -> Result<(T, Value), String> {
    let output = kubectl::capture(&mut kubectl.exec(pod, &[], arguments), timeout)
        .map_err(|error| error.to_string())?;
    // `doctor` fails when it finds a problem, and has answered all the same.
    let read = serde_json::from_str(&output.stdout)
        .and_then(|whole: Value| Ok((T::deserialize(&whole)?, whole)));
    let lines = || output.stderr.lines().filter(|line| !line.trim().is_empty());
    let error = lines().find(|line| line.to_lowercase().starts_with("error"));
    read.map_err(|cause| match error.or(lines().next_back()).filter(|_| !output.is_success) {
        None => format!("its answer cannot be read ({cause}). Use the plugin of its release"),
        Some(line) if line.contains("unrecognized subcommand") => {
            format!("its agent is too old for `{}`", arguments[0])
        }
        Some(line) if line.contains("(Forbidden)") && line.contains("pods/exec") => format!(
            "forbidden: you need the right to create pods/exec in {}",
            kubectl.agent_namespace
        ),
        Some(line) => line.trim_start_matches("error: ").replace(pod, "POD"),
    })
}

impl<T> Replies<T> {
    /// Prints the command's own text or totals, and the nodes that have not answered. Returns
    /// whether every node has.
    pub fn print(&self, flags: &FleetFlags, text: &str, totals: Value) -> Result<bool> {
        let mut out = io::stdout().lock();
        if flags.json {
            let all = json!({"nodes": self.whole, "unanswered": self.failures, "totals": totals});
            writeln!(out, "{all}")?;
        } else if !self.answers.is_empty() {
            writeln!(out, "{}", text.trim())?;
        }
        let mut nodes_by_cause = BTreeMap::<&str, Vec<&str>>::new();
        for (node, why) in &self.failures {
            nodes_by_cause.entry(why).or_default().push(node);
        }
        if !self.failures.is_empty() {
            let asked = counted(self.answers.len() + self.failures.len(), "node");
            eprintln!("\n{} of {asked} did not answer.", self.failures.len());
        }
        for (why, nodes) in nodes_by_cause {
            eprintln!("  {}: {}", nodes.join(", "), printable(why));
        }
        Ok(self.failures.is_empty())
    }
}
