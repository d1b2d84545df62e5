//! Builds the lab's programs as the user, and runs them as root.

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    clients,
    guest::{
        node,
        suites::{self, Binaries},
    },
    image::{self, Arch},
    install::InstallFolder,
    shell::{self, find_executable},
    tools,
};

pub const FEATURE: &str = "reflex-lab/privileged";
const PLUGIN: &str = "kubectl-reflex";
const INSTALL_SCENARIO: &str = "main_job::services_resolve_in_the_kernel";

fn build(arguments: &[&str]) -> Result<Vec<(String, PathBuf)>> {
    shell::build_executables(shell::cargo().args(arguments), &[])
}

fn test_image() -> PathBuf {
    shell::target().join("test.oci.tar")
}

fn run_as_root(built: &[(String, PathBuf)], program: &str, arguments: &[String]) -> Result<()> {
    let agent = format!("LAB_AGENT={}", find_executable(built, "dns-agent")?.display());
    let image = format!("LAB_IMAGE={}", test_image().display());
    let clients = format!("LAB_CLIENTS={}", clients::folder().display());
    // Only the tests have it built.
    let plugin =
        find_executable(built, PLUGIN).map(|path| format!("LAB_PLUGIN={}", path.display()));
    shell::run(
        shell::as_root()?
            .args([agent, image, clients])
            .args(plugin.ok())
            .arg(find_executable(built, program)?)
            .args(arguments),
    )
}

/// The demo puts no load on the agent, and optimising would double the time of a first build.
pub const QUICK_BUILD: &str = "--config=profile.dev.opt-level=0";
pub const TEST_BUILD: &str = "--profile=dev";
pub const RELEASE_BUILD: &str = "--release";

pub fn run(
    program: &str,
    build_flag: &str,
    needs: &[tools::Tool],
    arguments: &[String],
) -> Result<()> {
    tools::install(needs)?;
    let programs = ["--bin", "dns-agent", "--bin", program];
    let built = build(&[&["build", "--workspace", build_flag][..], &programs].concat())?;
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
    /// One scenario, with agents that `cargo install` has built from git and from the packages.
    Install,
    /// The packets and some scenarios on Linux 6.1, which has no tcx, under QEMU.
    OldKernel,
    /// The scenarios that need Linux 6.12, for netkit, ipvlan or Open vSwitch, under QEMU.
    NewKernel,
    /// The image and the chart under a real kubelet, in a QEMU guest. Runs only when it is named.
    Kubelet,
}

fn test_under_kubelet(steps: &[String]) -> Result<()> {
    [tools::KUBELET, tools::HELM].into_iter().try_for_each(tools::install)?;
    image::write(&[Arch::HOST], "dev", &test_image())?;
    let programs = ["--bin", "kubelet_suite", "--bin", PLUGIN];
    let built = build(&[&["build", "--workspace", "--features", FEATURE][..], &programs].concat())?;
    let variables = node::prepare()?;
    let mut command = shell::as_root()?;
    command.args(variables).arg(format!("LAB_IMAGE={}", test_image().display()));
    command.arg(format!("LAB_PLUGIN={}", find_executable(&built, PLUGIN)?.display()));
    shell::run(command.arg(find_executable(&built, "kubelet_suite")?).args(steps))
}

pub fn test(only: Option<Suite>, arguments: &[String]) -> Result<()> {
    if only == Some(Suite::Kubelet) {
        return test_under_kubelet(arguments);
    }
    let is_wanted = |suite| only.is_none_or(|only| only == suite);
    // The suites in a guest and the install suite choose their own tests, so a filter skips them
    // unless they are named.
    let is_wanted_unfiltered =
        |suite| only == Some(suite) || only.is_none() && arguments.is_empty();
    if [Suite::Scenarios, Suite::Install, Suite::OldKernel, Suite::NewKernel]
        .into_iter()
        .any(is_wanted)
    {
        tools::install(tools::LAB)?;
    }
    if is_wanted(Suite::Logic) {
        shell::run(shell::cargo().args(["test", "--locked", "--workspace", "--"]).args(arguments))?;
    }
    if is_wanted(Suite::Scenarios) {
        [tools::HELM, tools::SHIPPING].into_iter().try_for_each(tools::install)?;
        clients::build()?;
        image::write(&[Arch::HOST], "dev", &test_image())?;
    }
    let programs = |suite| {
        let privileged = ["--workspace", "--features", FEATURE];
        let mut built =
            build(&[&["build", "--bin", "dns-agent", "--bin", PLUGIN][..], &privileged].concat())?;
        built.extend(build(&[&["test", "--no-run", "--test", suite][..], &privileged].concat())?);
        anyhow::Ok(built)
    };
    for (suite, name) in [(Suite::Packets, "packets"), (Suite::Scenarios, "scenarios")] {
        if is_wanted(suite) {
            run_as_root(&programs(name)?, name, arguments)?;
        }
    }
    for suite in [Suite::OldKernel, Suite::NewKernel]
        .into_iter()
        .filter(|suite| is_wanted_unfiltered(*suite))
    {
        let built = [programs("packets")?, programs("scenarios")?].concat();
        let [agent, packets, scenarios] =
            ["dns-agent", "packets", "scenarios"].map(|name| find_executable(&built, name));
        let binaries = Binaries { agent: agent?, packets: packets?, scenarios: scenarios? };
        match suite {
            Suite::OldKernel => suites::test_old_kernel(&binaries, arguments)?,
            _ => suites::test_new_kernel(&binaries, arguments)?,
        }
    }
    if is_wanted_unfiltered(Suite::Install) {
        let folder = InstallFolder::new()?;
        let built = programs("scenarios")?;
        for agent in [folder.install_from_git()?, folder.install_from_packages()?] {
            let installed = [&[("dns-agent".to_owned(), agent)], &built[..]].concat();
            run_as_root(&installed, "scenarios", &[INSTALL_SCENARIO.to_owned()])?;
        }
    }
    Ok(())
}
