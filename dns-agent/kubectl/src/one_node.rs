//! `explain`, `trace` and `top`, which run on one node and print what its agent does.

use std::{
    io::{self, IsTerminal, Write},
    process::Stdio,
};

use anyhow::{Context, Result};

use crate::{
    agents,
    cli::{ExplainFlags, Target, TopFlags, TraceFlags},
    kubectl::{self, Kubectl, flag},
};

struct Call {
    node: String,
    agent_pod: String,
    arguments: Vec<String>,
}

impl Call {
    fn new(kubectl: &Kubectl, target: &Target, mut arguments: Vec<String>) -> Result<Self> {
        let (pod, node) = match (&target.node, &target.pod) {
            (Some(node), pod) => (pod.clone(), node.clone()),
            (None, pod) => {
                let pod = pod.as_deref().context("give --pod or --node")?;
                let (pod, node) = agents::find_pod(kubectl, pod, target.namespace.as_deref())?;
                (Some(pod), node)
            }
        };
        arguments.extend(flag("pod", pod));
        arguments.extend(target.json.then(|| "--json".to_owned()));
        arguments.extend_from_slice(&target.further);
        Ok(Self { agent_pod: agents::on_node(kubectl, &node)?, node, arguments })
    }

    /// Through a terminal, `top` can draw and Ctrl-C ends the command on the node too. Without one,
    /// the command ends with its input, which is a pipe that this process holds open.
    fn stream(mut self, kubectl: &Kubectl) -> Result<bool> {
        let has_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
        let (flag, input) = match has_terminal {
            true => ("-it", Stdio::inherit()),
            false => ("-i", Stdio::piped()),
        };
        self.arguments.extend((!has_terminal).then(|| "--until-eof".to_owned()));
        let mut command = kubectl.exec(&self.agent_pod, &[flag], &self.arguments);
        let mut child = kubectl::spawn(command.stdin(input))?;
        let _input = child.stdin.take();
        Ok(child.wait()?.success())
    }
}

pub fn explain(kubectl: &Kubectl, flags: ExplainFlags) -> Result<bool> {
    let arguments = ["explain".to_owned(), flags.name].into_iter().chain(flags.qtype).collect();
    let Call { node, agent_pod, arguments } = Call::new(kubectl, &flags.target, arguments)?;
    let output = kubectl::capture(&mut kubectl.exec(&agent_pod, &[], &arguments), flags.timeout)
        .with_context(|| format!("cannot ask the node {node}"))?;
    eprint!("{}", output.stderr);
    io::stdout().write_all(output.stdout.as_bytes())?;
    Ok(output.is_success)
}

pub fn trace(kubectl: &Kubectl, flags: TraceFlags) -> Result<bool> {
    let TraceFlags { name, rcode, slower_than, count, target } = flags;
    let filters =
        [("name", name), ("rcode", rcode), ("slower-than", slower_than), ("count", count)];
    let filters = filters.into_iter().filter_map(|(name, value)| flag(name, value));
    let arguments = ["trace".to_owned()].into_iter().chain(filters).collect();
    Call::new(kubectl, &target, arguments)?.stream(kubectl)
}

pub fn top(kubectl: &Kubectl, flags: TopFlags) -> Result<bool> {
    let arguments = ["top".to_owned()].into_iter().chain(flag("sort", flags.sort)).collect();
    Call::new(kubectl, &flags.target, arguments)?.stream(kubectl)
}
