//! `dns-agent doctor`: what stands between this node and being served, and what to do about it.
//!
//! It loads the programs and reads the cluster as an agent would, and attaches nothing.

mod cluster;
mod loops;
mod node;
mod report;

use self::report::{Level, Report};
use crate::{
    cli::Run,
    control::{Request, Status, socket},
};

fn running_agent(run: &Run, report: &mut Report) -> Option<Status> {
    let status = socket::ask_once::<Status>(&run.state_dir, &Request::Status);
    match &status {
        Ok(status) if status.ready => {
            report.ok("agent", format!("{} is running and ready", status.version))
        }
        Ok(_) => report.warn(
            "agent",
            "it is running, but not ready",
            "Read its log, and the findings below",
        ),
        Err(socket::Error::NoAgent(folder)) => {
            report.ok("agent", format!("none is running with {}", folder.display()))
        }
        Err(error) => report.relay("agent", Level::Warning, error, "Read its log"),
    }
    status.ok()
}

pub async fn examine(run: &Run) -> Report {
    let mut report = Report::default();
    let is_privileged = node::kernel(run, &mut report);
    let agent = running_agent(run, &mut report);
    let survey = cluster::access(run, &mut report).await;
    if let Some(survey) = &survey {
        cluster::backends(run, survey, &mut report).await;
        cluster::rules(survey, agent.as_ref(), &mut report);
        cluster::policies(run, survey, &mut report);
        if is_privileged {
            node::interfaces(run, survey, agent.as_ref(), &mut report).await;
        }
    }
    loops::check(run, survey.as_ref(), agent.as_ref(), &mut report);
    report
}
