//! Builds the lab's programs as the user, and runs them as root.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{shell, tools};

pub const FEATURE: &str = "reflex-lab/privileged";

/// Runs a cargo command that builds, and returns each executable with its target's name.
fn build(arguments: &[&str]) -> Result<Vec<(String, PathBuf)>> {
    let options = ["--locked", "--message-format=json-render-diagnostics"];
    let messages = shell::output(shell::cargo().args(arguments).args(options))?;
    let executable = |line: &str| {
        let message: Value = serde_json::from_str(line).ok()?;
        let name = message["target"]["name"].as_str()?.to_owned();
        Some((name, message["executable"].as_str()?.into()))
    };
    Ok(messages.lines().filter_map(executable).collect())
}

fn run_as_root(built: &[(String, PathBuf)], program: &str, arguments: &[String]) -> Result<()> {
    let path = |name: &str| {
        let found = built.iter().find(|(target, _)| target == name);
        found.map(|(_, path)| path).with_context(|| format!("cargo built no `{name}`"))
    };
    let agent = format!("LAB_AGENT={}", path("dns-agent")?.display());
    shell::run(shell::as_root()?.arg(agent).arg(path(program)?).args(arguments))
}

pub fn run(
    program: &str,
    profile: &str,
    needs: &[tools::Tool],
    arguments: &[String],
) -> Result<()> {
    tools::install(needs)?;
    let programs = ["--bin", "dns-agent", "--bin", program];
    let built = build(&[&["build", "--workspace", "--profile", profile][..], &programs].concat())?;
    run_as_root(&built, program, arguments)
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Suite {
    /// What plain `cargo test` runs, without root.
    Logic,
    /// Frames through the real programs.
    Packets,
    /// The real agent among real servers.
    Scenarios,
}

pub fn test(only: Option<Suite>, arguments: &[String]) -> Result<()> {
    let is_wanted = |suite| only.is_none_or(|only| only == suite);
    if is_wanted(Suite::Scenarios) {
        tools::install(tools::LAB)?;
    }
    if is_wanted(Suite::Logic) {
        shell::run(shell::cargo().args(["test", "--locked", "--workspace", "--"]).args(arguments))?;
    }
    let privileged = ["--workspace", "--features", FEATURE];
    for (suite, name) in [(Suite::Packets, "packets"), (Suite::Scenarios, "scenarios")] {
        if is_wanted(suite) {
            let mut built = build(&[&["build", "--bin", "dns-agent"][..], &privileged].concat())?;
            built
                .extend(build(&[&["test", "--no-run", "--test", name][..], &privileged].concat())?);
            run_as_root(&built, name, arguments)?;
        }
    }
    Ok(())
}
