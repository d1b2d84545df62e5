//! The commands, and the arguments of those that talk to a running agent.

use std::{ffi::OsString, net::IpAddr, path::PathBuf, time::Duration};

use clap::{Args, CommandFactory, FromArgMatches, Parser, error::ErrorKind};
use clap_complete::Shell;
use hickory_proto::rr::RecordType;
use reflex_core::{model::Key, wire::Name};

use super::{
    run_flags::{RunFlags, STATE_DIR},
    values,
};
use crate::{
    commands::{Session, top::Order},
    control::{FlushTarget, Request, TraceFilter},
};

#[derive(Debug, Parser)]
#[command(name = "dns-agent", version, about)]
pub enum CommandLine {
    /// Answer this node's DNS queries until stopped.
    Run(RunFlags),
    /// Show what is wrong now, recent rates, and the zone, the pods, the backends and the hooks.
    Status(SessionFlags),
    /// Show what a name resolves to, who gives that answer, and why.
    Explain(ExplainFlags),
    /// Print queries as they come, those that the kernel answers included.
    Trace(TraceFlags),
    /// Watch the rates, failures and latency of pods, domains and names.
    Top(TopFlags),
    /// Print the kernel's records as zone text.
    Dump(SessionFlags),
    /// Drop cached replies from the agent and the kernel.
    Flush(FlushFlags),
    /// Check this node and its cluster, with an agent running or not. Takes the flags of `run`.
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Report a check as timed out after this long, and go on with the rest
        #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = values::duration)]
        timeout: Duration,
        #[command(flatten)]
        flags: RunFlags,
    },
    /// Print a shell's completions.
    Completions { shell: Shell },
}

#[derive(Debug, Args)]
pub struct SessionFlags {
    /// The running agent's state folder
    #[arg(long, value_name = "DIR", default_value = STATE_DIR)]
    state_dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Args)]
pub struct ExplainFlags {
    /// As a program would give it. A final dot skips the search list; an address is looked up in
    /// reverse
    #[arg(value_parser = values::lookup)]
    name: String,
    /// [default: A, or PTR for an address]
    #[arg(value_name = "TYPE", value_parser = values::record_type)]
    qtype: Option<RecordType>,
    /// As this pod of the node would get it [default: a served pod in the namespace `default`]
    #[arg(long, value_name = "NS/NAME", value_parser = values::pod)]
    pod: Option<Key>,
    #[command(flatten)]
    pub session: SessionFlags,
}

#[derive(Debug, Args)]
pub struct TraceFlags {
    /// Only from this pod, this namespace or this address
    #[arg(long, value_name = "NS/NAME|NS|IP", value_parser = values::sender)]
    pod: Option<String>,
    /// Only names that contain this
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Only replies with this code, such as NXDOMAIN or SERVFAIL
    #[arg(long, value_name = "CODE", value_parser = values::rcode)]
    rcode: Option<String>,
    /// Only queries that took longer than this, such as 100ms, or that got no reply
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    slower_than: Option<Duration>,
    /// Stop after this many queries
    #[arg(long, value_name = "QUERIES")]
    pub count: Option<usize>,
    /// Stop when standard input ends, as it does when `kubectl exec -i` is interrupted
    #[arg(long)]
    pub until_eof: bool,
    #[command(flatten)]
    pub session: SessionFlags,
}

#[derive(Debug, Args)]
pub struct TopFlags {
    /// Only from this pod, this namespace or this address
    #[arg(long, value_name = "NS/NAME|NS|IP", value_parser = values::sender)]
    pod: Option<String>,
    /// Which rows come first
    #[arg(long, value_name = "ORDER", default_value = "queries", value_parser = values::one_of::<Order>())]
    pub sort: Order,
    /// Stop when standard input ends, as it does when `kubectl exec -i` is interrupted
    #[arg(long)]
    pub until_eof: bool,
    #[command(flatten)]
    pub session: SessionFlags,
}

#[derive(Debug, Args)]
pub struct FlushFlags {
    /// The full name whose replies are dropped, of every type [default: all names]
    #[arg(value_parser = values::flushed_name)]
    name: Option<Name>,
    /// Drop the replies of this name and of all below it
    #[arg(long, value_parser = values::flushed_name, conflicts_with = "name")]
    zone: Option<Name>,
    #[command(flatten)]
    pub session: SessionFlags,
}

impl CommandLine {
    pub fn from_arguments() -> Self {
        Self::from_words(std::env::args_os()).unwrap_or_else(|error| error.exit())
    }

    pub fn from_words(
        words: impl IntoIterator<Item = impl Into<OsString> + Clone>,
    ) -> Result<Self, clap::Error> {
        let parsed = Self::from_arg_matches(&Self::with_variables().try_get_matches_from(words)?)?;
        if let Self::Run(flags) | Self::Doctor { flags, .. } = &parsed
            && let Some(conflict) = flags.conflict()
        {
            return Err(clap::Error::raw(ErrorKind::ArgumentConflict, conflict + "\n"));
        }
        Ok(parsed)
    }

    /// Every flag of `run` also reads `REFLEX_<FLAG>`, in any command that has that flag. An empty
    /// variable counts as unset, because templates leave unused variables empty.
    pub fn with_variables() -> clap::Command {
        let run = RunFlags::augment_args(clap::Command::default());
        let with_variable = |flag: clap::Arg| {
            let variable = format!("REFLEX_{}", flag.get_id().as_str().to_uppercase());
            let is_set_empty = std::env::var_os(&variable).is_some_and(|value| value.is_empty());
            let is_of_run = run.get_arguments().any(|of_run| of_run.get_id() == flag.get_id());
            if is_of_run && !is_set_empty { flag.env(variable) } else { flag }
        };
        Self::command().mut_subcommands(|command| command.mut_args(with_variable))
    }

    pub fn completions(shell: Shell) -> String {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Self::command(), "dns-agent", &mut script);
        String::from_utf8_lossy(&script).trim_end().to_owned()
    }
}

impl From<SessionFlags> for Session {
    fn from(SessionFlags { state_dir, json }: SessionFlags) -> Self {
        Self { state_dir, prints_json: json }
    }
}

impl ExplainFlags {
    pub fn request(&self) -> Request {
        let (name, usual_type) = match self.name.parse::<IpAddr>() {
            Ok(address) => (Name::reverse_of(address).to_string(), RecordType::PTR),
            Err(_) => (self.name.clone(), RecordType::A),
        };
        let qtype = self.qtype.unwrap_or(usual_type).into();
        Request::Explain { name, qtype, pod: self.pod.clone() }
    }
}

impl TraceFlags {
    pub fn filter(&self) -> TraceFilter {
        let name = self.name.as_deref().map(str::to_lowercase);
        let slower_than = self.slower_than.map(|limit| limit.as_secs_f64());
        let (pod, rcode) = (self.pod.clone(), self.rcode.clone());
        TraceFilter { pod, name, rcode, slower_than, is_for_node: false }
    }
}

impl TopFlags {
    pub fn filter(&self) -> TraceFilter {
        TraceFilter { pod: self.pod.clone(), ..TraceFilter::default() }
    }
}

impl FlushFlags {
    pub fn target(&self) -> FlushTarget {
        let name = self.name.clone().or(self.zone.clone()).unwrap_or_default();
        FlushTarget { name: name.to_string(), is_zone: self.name.is_none() }
    }
}
