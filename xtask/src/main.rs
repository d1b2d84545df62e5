//! `cargo xtask`: builds, tests and demonstrates Reflex.

mod btf;
mod ebpf;
mod lab;
mod old_kernel;
mod shell;
mod tools;

use std::process::ExitCode;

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
    /// Run rustfmt, clippy and shellcheck on all code, with warnings denied.
    Lint,
    /// Measure speed, freshness and behaviour in outages.
    Bench {
        /// The parts to run: speed, freshness, lifecycle, outages. All by default.
        parts: Vec<String>,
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
        Task::Demo { keep } => {
            let arguments = Vec::from_iter(keep.then(|| "--keep".to_owned()));
            lab::run("demo", "dev", tools::DEMO, &arguments)
        }
        Task::Test { suite, arguments } => lab::test(suite, &arguments),
        Task::BuildEbpf { check: true } => ebpf::check(),
        Task::BuildEbpf { check: false } => ebpf::build(),
        Task::Lint => lint(),
        Task::Bench { parts } => lab::run("bench", "release", tools::LAB, &parts),
        Task::Soak { seconds, seed } => {
            let arguments = [format!("--seconds={seconds}"), format!("--seed={seed}")];
            lab::run("soak", "release", tools::LAB, &arguments)
        }
    }
}

fn lint() -> Result<()> {
    tools::install(tools::LINT)?;
    shell::run(std::process::Command::new("shellcheck").arg(shell::workspace().join(".ci/run")))?;
    shell::run(shell::cargo().args(["fmt", "--all", "--check"]))?;
    let all_host_code = ["--locked", "--workspace", "--all-targets", "--features", lab::FEATURE];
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
