//! The `dns-agent` program.

use std::{
    io::{IsTerminal, stderr},
    process::ExitCode,
};

use dns_agent::{cli::Command, server};
use tracing_subscriber::EnvFilter;

fn main() -> ExitCode {
    let Command::Run(run) = Command::from_arguments();
    let filter = EnvFilter::new(&run.log);
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(stderr)
        .with_ansi(stderr().is_terminal())
        .with_target(false)
        .init();
    match server::run(&run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
