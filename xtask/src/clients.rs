//! Builds and lints the Go and Java programs in `tests/clients`.

use std::{path::PathBuf, process::Command};

use anyhow::{Result, ensure};

use crate::{shell, tools};

const GO_SOURCE: &str = "tests/clients/lookups.go";
const JAVA_SOURCE: &str = "tests/clients/Lookups.java";

/// Where the scenarios find what was built.
pub fn folder() -> PathBuf {
    shell::target().join("clients")
}

/// The program needs only the standard library, so Go has nothing to download.
fn go() -> Command {
    let mut command = shell::tool("go");
    command.envs([("CGO_ENABLED", "0"), ("GOPROXY", "off"), ("GOTOOLCHAIN", "local")]);
    command.env("GOCACHE", shell::target().join("go-cache"));
    command
}

fn compile_java() -> Result<()> {
    let options = ["-Xlint:all", "-Werror", "-d"];
    shell::run(shell::tool("javac").args(options).arg(folder()).arg(JAVA_SOURCE))
}

pub fn build() -> Result<()> {
    [tools::CLIENT_COMPILERS, tools::CLIENTS].into_iter().try_for_each(tools::install)?;
    shell::run(go().args(["build", "-o"]).arg(folder().join("lookups-go")).arg(GO_SOURCE))?;
    compile_java()
}

pub fn lint() -> Result<()> {
    tools::install(tools::CLIENT_COMPILERS)?;
    let unformatted = shell::capture_output(shell::tool("gofmt").args(["-l", GO_SOURCE]))?;
    ensure!(unformatted.is_empty(), "{GO_SOURCE} is not formatted: run `gofmt -w` on it");
    shell::run(go().args(["vet", GO_SOURCE]))?;
    compile_java()
}
