//! Builds the lab's programs as the user, and runs them as root.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{old_kernel, shell, tools};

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

fn path<'a>(built: &'a [(String, PathBuf)], name: &str) -> Result<&'a PathBuf> {
    let found = built.iter().find(|(target, _)| target == name);
    found.map(|(_, path)| path).with_context(|| format!("cargo built no `{name}`"))
}

fn run_as_root(built: &[(String, PathBuf)], program: &str, arguments: &[String]) -> Result<()> {
    let agent = format!("LAB_AGENT={}", path(built, "dns-agent")?.display());
    shell::run(shell::as_root()?.arg(agent).arg(path(built, program)?).args(arguments))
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
    /// The packets and some scenarios on Linux 6.1, which has no tcx, under QEMU.
    OldKernel,
}

pub fn test(only: Option<Suite>, arguments: &[String]) -> Result<()> {
    let is_wanted = |suite| only.is_none_or(|only| only == suite);
    if is_wanted(Suite::Scenarios) || is_wanted(Suite::OldKernel) {
        tools::install(tools::LAB)?;
    }
    if is_wanted(Suite::Logic) {
        shell::run(shell::cargo().args(["test", "--locked", "--workspace", "--"]).args(arguments))?;
    }
    let programs = |suite| {
        let privileged = ["--workspace", "--features", FEATURE];
        let mut built = build(&[&["build", "--bin", "dns-agent"][..], &privileged].concat())?;
        built.extend(build(&[&["test", "--no-run", "--test", suite][..], &privileged].concat())?);
        anyhow::Ok(built)
    };
    for (suite, name) in [(Suite::Packets, "packets"), (Suite::Scenarios, "scenarios")] {
        if is_wanted(suite) {
            run_as_root(&programs(name)?, name, arguments)?;
        }
    }
    if only == Some(Suite::OldKernel) || only.is_none() && arguments.is_empty() {
        let built = [programs("packets")?, programs("scenarios")?].concat();
        let [agent, packets, scenarios] =
            ["dns-agent", "packets", "scenarios"].map(|name| path(&built, name));
        old_kernel::test(agent?, packets?, scenarios?, arguments)?;
    }
    Ok(())
}
