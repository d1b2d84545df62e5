//! Runs `kubectl`.

use std::{
    io::{self, Read},
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;

/// Long enough to list thousands of nodes, or to log in.
const GET_TIMEOUT: Duration = Duration::from_secs(120);
/// A list of 5,000 nodes has room in this.
const MAX_LIST: u64 = 1 << 30;
/// Far more than any agent says.
const MAX_REPLY: u64 = 8 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Kubectl {
    /// As for kubectl
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<String>,
    /// As for kubectl
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// As for kubectl: the user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    user: Option<String>,
    /// Where Reflex is installed
    #[arg(long, global = true, value_name = "NS")]
    #[arg(env = "REFLEX_AGENT_NAMESPACE", default_value = "kube-system")]
    pub agent_namespace: String,
}

pub struct Output {
    pub is_success: bool,
    pub stdout: String,
    pub stderr: String,
}

/// `--name=value`, if there is a value. In one word, a value cannot be taken for another flag.
pub fn flag(name: &str, value: Option<impl AsRef<str>>) -> Option<String> {
    value.map(|value| format!("--{name}={}", value.as_ref()))
}

impl Kubectl {
    fn command(&self, verb: &str) -> Command {
        let flags =
            [("kubeconfig", &self.kubeconfig), ("context", &self.context), ("as", &self.user)];
        let mut command = Command::new("kubectl");
        command.arg(verb).args(flags.iter().filter_map(|(name, value)| flag(name, value.as_ref())));
        command
    }

    /// It leaves kubectl the terminal, on which a credential plugin may ask the caller to log in.
    pub fn get<T: DeserializeOwned>(&self, arguments: &[String]) -> Result<T> {
        let mut command = self.command("get");
        let child = spawn(command.arg("--output=json").args(arguments).stdout(Stdio::piped()))?;
        let output = finish(child, GET_TIMEOUT, MAX_LIST)?;
        let line = format!("`kubectl get {}`", arguments.join(" "));
        ensure!(output.is_success, "{line} failed, as it says above");
        serde_json::from_str(&output.stdout)
            .with_context(|| format!("cannot read what {line} gave"))
    }

    /// A command that runs `dns-agent` in an agent's pod. `flags` are those of `kubectl exec`.
    pub fn exec(&self, pod: &str, flags: &[&str], arguments: &[String]) -> Command {
        let mut command = self.command("exec");
        command.args(flag("namespace", Some(&self.agent_namespace)));
        command.args(flags);
        command.args(["--container=agent", pod, "--", "dns-agent"]).args(arguments);
        command
    }
}

pub fn spawn(command: &mut Command) -> Result<Child> {
    command.spawn().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => anyhow::anyhow!("kubectl is not on PATH. Install it"),
        _ => anyhow::anyhow!("cannot start kubectl: {error}"),
    })
}

pub fn capture(command: &mut Command, timeout: Duration) -> Result<Output> {
    let child = spawn(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()))?;
    finish(child, timeout, MAX_REPLY)
}

fn finish(mut child: Child, timeout: Duration, max_len: u64) -> Result<Output> {
    let deadline = Instant::now() + timeout;
    let pipes = [read(child.stdout.take(), max_len), read(child.stderr.take(), max_len)];
    let texts = pipes.map(|it| it.recv_timeout(deadline.saturating_duration_since(Instant::now())));
    let [Ok(stdout), Ok(stderr)] = texts else {
        child.kill()?;
        child.wait()?;
        bail!("no answer within {} s", timeout.as_secs());
    };
    Ok(Output { is_success: child.wait()?.success(), stdout, stderr })
}

/// The thread is never joined, because a process that kubectl has started may hold the pipe open.
fn read(pipe: Option<impl Read + Send + 'static>, max_len: u64) -> mpsc::Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = pipe.map(|pipe| pipe.take(max_len).read_to_end(&mut bytes));
        sender.send(String::from_utf8_lossy(&bytes).into_owned())
    });
    receiver
}
