//! `kubectl reflex`: the agent's commands, for a whole cluster.
//!
//! It reaches the cluster only by running `kubectl`, and so has just the caller's rights. It shares
//! no types with the agent, because the agents that it asks may be of any release.
#![forbid(unsafe_code)]

mod agents;
mod cli;
mod doctor;
mod fleet;
mod flush;
mod kubectl;
mod one_node;
mod status;
mod text;
mod trial;

use std::{io, process::ExitCode};

use clap::Parser;

use crate::cli::{Command, CommandLine};

fn main() -> ExitCode {
    let CommandLine { kubectl, command } = CommandLine::parse();
    let result = match command {
        Command::Status(fleet) => status::run(&kubectl, &fleet),
        Command::Doctor(fleet) => doctor::run(&kubectl, &fleet),
        Command::Flush(flags) => flush::run(&kubectl, &flags),
        Command::Explain(flags) => one_node::explain(&kubectl, flags),
        Command::Trace(flags) => one_node::trace(&kubectl, flags),
        Command::Top(flags) => one_node::top(&kubectl, flags),
    };
    let is_closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match result {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        // A reader such as `head` has all that it wants.
        Err(error) if error.downcast_ref().is_some_and(is_closed_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
