//! The `dns-agent` program.

use std::{
    io::{ErrorKind, IsTerminal, stderr},
    process::ExitCode,
};

use dns_agent::cli::{Command, Error, LogFormat, Run};
use tracing_subscriber::EnvFilter;

fn start_logging(run: &Run) {
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(&run.log))
        .with_writer(stderr)
        .with_target(false);
    match run.log_format {
        LogFormat::Text => log.with_ansi(stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
}

fn main() -> ExitCode {
    let (command, mut logs_json) = (Command::from_arguments(), false);
    if let Command::Run(run) = &command {
        start_logging(run);
        logs_json = run.log_format == LogFormat::Json;
    }
    match command.execute() {
        Ok(code) => return code,
        // `head` has read all that it wants.
        Err(Error::Output(error)) if error.kind() == ErrorKind::BrokenPipe => {
            return ExitCode::SUCCESS;
        }
        Err(error) if logs_json => tracing::error!("{error}"),
        Err(error) => eprintln!("error: {error}"),
    }
    ExitCode::FAILURE
}
