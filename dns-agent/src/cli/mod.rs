//! The command line, and the commands that look at a running agent.

mod dump;
mod explain;
mod output;
mod run;
mod status;
mod top;
mod trace;
mod values;

use std::{ffi::OsString, io, path::PathBuf, process::ExitCode};

use clap::{Args, CommandFactory, FromArgMatches, Parser, error::ErrorKind};

pub use self::run::{LogFormat, Misses, Mode, Run};
use crate::{control::socket, doctor, server};

const STATE_DIR: &str = "/var/lib/reflex";

#[derive(Debug, Parser)]
#[command(name = "dns-agent", version, about)]
pub enum Command {
    /// Answer this node's DNS queries until stopped.
    Run(Run),
    /// Show the hooks, the pods, the zone, the backends and the maps.
    Status(Look),
    /// Show what a name resolves to, who gives that answer, and why.
    Explain(explain::Explain),
    /// Print queries as they come, those that the kernel answers included.
    Trace(trace::Trace),
    /// Watch the busiest pods and names, and the backends.
    Top(Look),
    /// Print the kernel's records as zone text.
    Dump(Look),
    /// Check this node and its cluster, with an agent running or not. Takes the flags of `run`.
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        run: Run,
    },
    /// Print a shell's completions.
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Args)]
pub struct Look {
    /// The running agent's state folder
    #[arg(long, value_name = "DIR", default_value = STATE_DIR)]
    state_dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Server(#[from] server::Error),
    #[error(transparent)]
    Control(#[from] socket::Error),
    #[error("cannot write the output: {0}. Check where it is redirected to")]
    Output(#[from] io::Error),
}

impl Command {
    pub fn from_arguments() -> Self {
        Self::from_words(std::env::args_os()).unwrap_or_else(|error| error.exit())
    }

    /// Every flag of `run` also reads `REFLEX_<FLAG>`. Templates leave unused variables empty,
    /// which is unset.
    pub fn from_words(
        words: impl IntoIterator<Item = impl Into<OsString> + Clone>,
    ) -> Result<Self, clap::Error> {
        let of_run = Run::augment_args(clap::Command::default());
        let with_variable = |flag: clap::Arg| {
            let variable = format!("REFLEX_{}", flag.get_id().as_str().to_uppercase());
            let is_set_empty = std::env::var_os(&variable).is_some_and(|value| value.is_empty());
            let is_of_run = of_run.get_arguments().any(|it| it.get_id() == flag.get_id());
            if is_of_run && !is_set_empty { flag.env(variable) } else { flag }
        };
        let mut command = Self::command().mut_subcommands(|it| it.mut_args(with_variable));
        let parsed = Self::from_arg_matches(&command.try_get_matches_from_mut(words)?)?;
        if let Self::Run(run) | Self::Doctor { run, .. } = &parsed
            && let Some(conflict) = run.conflict()
        {
            return Err(clap::Error::raw(ErrorKind::ArgumentConflict, conflict + "\n"));
        }
        Ok(parsed)
    }

    pub fn execute(self) -> Result<ExitCode, Error> {
        match self {
            Self::Run(run) => server::run(&run)?,
            Self::Status(look) => status::show(&look)?,
            Self::Explain(explain) => explain.show()?,
            Self::Trace(trace) => trace.show()?,
            Self::Top(look) => top::show(&look)?,
            Self::Dump(look) => dump::show(&look)?,
            Self::Doctor { json, run } => {
                let report = server::block_on(doctor::examine(&run))?;
                output::print(json, &report, ToString::to_string)?;
                return Ok(u8::from(report.has_problems()).into());
            }
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "dns-agent", &mut script);
                output::line(String::from_utf8_lossy(&script).trim_end())?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
