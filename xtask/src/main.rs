//! `cargo xtask`: builds, tests and demonstrates Reflex.

mod btf;
mod clients;
mod ebpf;
mod fuzz;
mod guest;
mod image;
mod install;
mod lab;
mod manifests;
mod shell;
mod tools;

use std::{fs, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Run a small cluster in network namespaces and show who answers its lookups.
    Demo {
        /// Leave the cluster up, and print commands to try against it.
        #[arg(long)]
        keep: bool,
        /// Use the tests' optimised build, which is quicker if they have been run.
        #[arg(long)]
        optimised: bool,
    },
    /// Install what is missing and run every test.
    Test {
        /// Run only this one.
        #[arg(long)]
        suite: Option<lab::Suite>,
        /// Arguments for the test binaries, such as part of a test's name.
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Install the eBPF toolchain if it is missing and rebuild the committed objects.
    BuildEbpf {
        /// Build nothing; fail if the objects are older than their sources.
        #[arg(long)]
        check: bool,
    },
    /// Write an OCI image archive, with no container engine.
    Image {
        /// May repeat [default: this machine's]
        #[arg(long)]
        arch: Vec<image::Arch>,
        /// [default: target/reflex.oci.tar]
        #[arg(long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Write the plain manifests in deploy/ from the chart.
    Manifests {
        /// Write nothing; fail if they differ from the chart.
        #[arg(long)]
        check: bool,
    },
    /// Run the linters on all code, the chart and the workflows, with warnings denied.
    Lint,
    /// Measure speed, size, freshness and behaviour in outages.
    #[command(disable_help_flag = true)]
    Bench {
        /// The parts to run, and options: `--help` lists them.
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run scenarios without Reflex and with it, and fail if it makes anything worse.
    #[command(disable_help_flag = true)]
    Compare {
        /// The scenarios to run, `--seed N` and `--seconds N`: `--help` explains them.
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run the parsers' fuzz targets under libFuzzer.
    Fuzz {
        /// Folders of tests/fuzz/corpus [default: all]
        targets: Vec<String>,
        /// For each target
        #[arg(long, default_value_t = 180, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
    },
    /// Check lookups while backends, the API server and the agent are killed at random.
    Soak {
        #[arg(long, default_value_t = 600)]
        seconds: u32,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo { keep, optimised } => {
            let arguments = Vec::from_iter(keep.then(|| "--keep".to_owned()));
            let build = if optimised { lab::TEST_BUILD } else { lab::QUICK_BUILD };
            lab::run("demo", build, tools::DEMO, &arguments)
        }
        Task::Test { suite, arguments } => lab::test(suite, &arguments),
        Task::BuildEbpf { check: true } => ebpf::check(),
        Task::BuildEbpf { check: false } => ebpf::build(),
        Task::Image { mut arch, output } => {
            arch.extend(arch.is_empty().then_some(image::Arch::HOST));
            let path = output.unwrap_or_else(|| shell::target().join("reflex.oci.tar"));
            image::write(&arch, "release", &path).map(|()| println!("{}", path.display()))
        }
        Task::Manifests { check: true } => manifests::check(),
        Task::Manifests { check: false } => manifests::write(),
        Task::Lint => lint(),
        Task::Bench { arguments } => {
            tools::install(tools::PEERS)?;
            lab::run("bench", lab::RELEASE_BUILD, tools::LAB, &arguments)
        }
        Task::Compare { arguments } => lab::run("compare", lab::TEST_BUILD, tools::LAB, &arguments),
        Task::Fuzz { targets, seconds } => fuzz::run(targets, seconds),
        Task::Soak { seconds, seed } => {
            let arguments = [format!("--seconds={seconds}"), format!("--seed={seed}")];
            lab::run("soak", lab::RELEASE_BUILD, tools::LAB, &arguments)
        }
    }
}

fn lint() -> Result<()> {
    [tools::LINT, tools::HELM, tools::FUZZ].into_iter().try_for_each(tools::install)?;
    let scripts = [".ci/run", fuzz::RUSTC_WRAPPER, "tests/src/bin/kubelet_suite/node.sh"];
    shell::run(shell::tool("shellcheck").args(scripts))?;
    let workflows = fs::read_dir(shell::workspace().join(".github/workflows"))?;
    shell::run(shell::tool("actionlint").args(workflows.flatten().map(|entry| entry.path())))?;
    shell::run(shell::tool("helm").args(["lint", "--strict", "--quiet", "deploy/chart"]))?;
    clients::lint()?;
    shell::run(shell::cargo().args(["fmt", "--all", "--check"]))?;
    let features = [lab::FEATURE, fuzz::FEATURE].join(",");
    let all_host_code = ["--locked", "--workspace", "--all-targets", "--features", &features];
    shell::run(shell::cargo().arg("clippy").args(all_host_code).args(["--", "-D", "warnings"]))?;
    ebpf::lint()
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
