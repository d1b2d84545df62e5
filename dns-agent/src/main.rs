//! The `dns-agent` program.

use std::{io::ErrorKind, process::ExitCode};

use dns_agent::{
    agent,
    cli::{CommandLine, RunFlags},
    commands::{self, doctor, dump, explain, flush, status, top, trace},
    inert,
    logging::{self, LogFormat},
};

fn main() -> ExitCode {
    let result = match CommandLine::from_arguments() {
        CommandLine::Run(flags) => return run_agent(flags),
        CommandLine::Doctor { json, timeout, flags } => {
            doctor::run(flags.into_config(), timeout, json)
        }
        CommandLine::Status(flags) => status::run(&flags.into()),
        CommandLine::Explain(flags) => explain::run(flags.request(), &flags.session.into()),
        CommandLine::Trace(flags) => {
            flags.until_eof.then(commands::exit_at_end_of_input);
            trace::run(flags.filter(), flags.count, &flags.session.into())
        }
        CommandLine::Top(flags) => {
            flags.until_eof.then(commands::exit_at_end_of_input);
            top::run(flags.filter(), flags.sort, &flags.session.into())
        }
        CommandLine::Dump(flags) => dump::run(&flags.into()),
        CommandLine::Flush(flags) => flush::run(flags.target(), &flags.session.into()),
        CommandLine::Completions { shell } => {
            commands::print_text(&CommandLine::completions(shell))
        }
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // A reader such as `head` has all that it wants.
        Err(commands::Error::Output(error)) if error.kind() == ErrorKind::BrokenPipe => {
            ExitCode::SUCCESS
        }
        // The report has already said what they are.
        Err(commands::Error::ProblemsFound) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run_agent(flags: RunFlags) -> ExitCode {
    let log_format = flags.log_format;
    logging::start(&flags.log, log_format);
    let config = flags.into_config();
    let result = match agent::run(&config) {
        Err(agent::Error::Kernel(cause)) if cause.is_lasting_refusal() => {
            inert::run(&config, &cause)
        }
        result => result,
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    match log_format {
        LogFormat::Json => tracing::error!("{error}"),
        LogFormat::Text => eprintln!("error: {error}"),
    }
    ExitCode::FAILURE
}
