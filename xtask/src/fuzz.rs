//! Builds the fuzz targets with coverage, and runs each under libFuzzer.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{shell, tools};

pub const FEATURE: &str = "reflex-fuzz/libfuzzer";
pub const RUSTC_WRAPPER: &str = "tests/fuzz/instrument";
/// An input that takes longer than this counts as a failure.
const SECONDS_PER_INPUT: u32 = 5;

/// With no `targets`, it runs all of them.
pub fn run(mut targets: Vec<String>, seconds: u32) -> Result<()> {
    let corpus = shell::workspace().join("tests/fuzz/corpus");
    let mut known = Vec::new();
    for entry in fs::read_dir(&corpus)? {
        known.push(entry?.file_name().to_string_lossy().into_owned());
    }
    known.sort();
    for target in &targets {
        ensure!(known.contains(target), "there is no target {target:?}: name one of {known:?}");
    }
    if targets.is_empty() {
        targets = known;
    }

    tools::install(tools::FUZZ)?;
    let mut cargo = shell::cargo();
    cargo.env("RUSTC_WORKSPACE_WRAPPER", shell::workspace().join(RUSTC_WRAPPER));
    cargo.args(["build", "--workspace", "--bin", "fuzz", "--features", FEATURE]);
    let built = shell::build_executables(&mut cargo, &[])?;
    for target in targets {
        // libFuzzer adds what it finds to its first folder, so the committed corpus comes second.
        let found = shell::target().join("fuzz").join(&target);
        fs::create_dir_all(&found)?;
        let mut fuzzer = Command::new(shell::find_executable(&built, "fuzz")?);
        fuzzer.env("FUZZ_TARGET", &target).arg(&found).arg(corpus.join(&target));
        fuzzer.arg(format!("-artifact_prefix={}-", found.display()));
        fuzzer
            .arg(format!("-max_total_time={seconds}"))
            .arg(format!("-timeout={SECONDS_PER_INPUT}"));
        shell::run(&mut fuzzer).with_context(|| {
            format!("{target} has failed. Fix it, and add the input to tests/fuzz/corpus/{target}")
        })?;
    }
    Ok(())
}
