//! `kubectl reflex flush`

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use crate::{
    cli::FlushFlags,
    fleet::{self, USUAL_TIMEOUT},
    kubectl::{Kubectl, flag},
    text::counted,
};

#[derive(Deserialize)]
struct Flushed {
    agent: u64,
    kernel: u64,
}

pub fn run(kubectl: &Kubectl, flags: &FlushFlags) -> Result<bool> {
    let mut arguments = vec!["flush".to_owned()];
    arguments.extend(flag("zone", flags.zone.as_ref()));
    arguments.extend(flags.name.iter().flat_map(|name| ["--".to_owned(), name.clone()]));
    let replies = fleet::ask::<Flushed>(kubectl, &flags.fleet, USUAL_TIMEOUT, &arguments)?;
    let agent: u64 = replies.answers.values().map(|it| it.agent).sum();
    let kernel: u64 = replies.answers.values().map(|it| it.kernel).sum();
    let text = format!(
        "Replies dropped on {}: {agent} from the agents, {kernel} from the kernels. Cluster DNS \
         keeps its own copies until they expire.",
        counted(replies.answers.len(), "node")
    );
    replies.print(&flags.fleet, &text, json!({"agent": agent, "kernel": kernel}))
}
