//! Runs the checks. Those that can hang have a time limit, and the rest go on without them.

use std::{path::PathBuf, sync::Arc, time::Duration};

use super::{
    access::{self, Cluster},
    cluster, loops, node, pods,
    report::{Level, Report},
    timed::Timed,
};
use crate::{
    commands::session::{Error, Session},
    config::Config,
    control::{Request, Status, socket},
};

/// A running agent replies at once, or says after 5 s that it has stalled.
const AGENT_LIMIT: Duration = Duration::from_secs(8);

/// `limit` is the time that each check may take.
pub fn run(config: Config, limit: Duration, prints_json: bool) -> Result<(), Error> {
    let session = Session { state_dir: config.state_dir.clone(), prints_json };
    let report = examine(&config, limit);
    session.print(&report, ToString::to_string)?;
    if report.has_problems() { Err(Error::ProblemsFound) } else { Ok(()) }
}

fn examine(config: &Config, limit: Duration) -> Report {
    let mut report = Report::default();
    let is_privileged = node::check_kernel(config, &mut report);
    let (datapath, folder, own) = (config.datapath, config.state_dir.clone(), config.clone());
    let programs = is_privileged.then(|| {
        Timed::start("programs", limit, async move |report| node::check_programs(datapath, report))
    });
    let agent =
        Timed::start("agent", limit.min(AGENT_LIMIT), async |report| check_agent(folder, report));
    let cluster = access::Reading::start(own, limit);

    if let Some(programs) = programs {
        programs.finish(Level::Warning, "Check the node's load", &mut report);
    }
    let fix = "Check that it is not frozen, and read its log";
    let agent = agent.finish(Level::Warning, fix, &mut report).flatten();
    let cluster = cluster.finish(&mut report);
    check_cluster(config, cluster.as_ref(), agent.as_ref(), is_privileged, limit, &mut report);
    loops::check(config, cluster.as_ref().map(|it| &*it.desired), agent.as_ref(), &mut report);
    report
}

/// Runs each check whose objects have been read, and names the others.
fn check_cluster(
    config: &Config,
    cluster: Option<&Cluster>,
    agent: Option<&Status>,
    is_privileged: bool,
    limit: Duration,
    report: &mut Report,
) {
    let mut skipped = Vec::new();
    let mut given = |check, is_enough: fn(&Cluster) -> bool| {
        let desired = cluster.filter(|it| is_enough(it)).map(|it| &it.desired);
        skipped.extend(desired.is_none().then_some(check));
        desired
    };
    let backends = given("cluster DNS", |it| it.has_dns_service).map(|desired| {
        let (config, desired) = (config.clone(), Arc::clone(desired));
        Timed::start("cluster DNS", limit, async move |report| {
            cluster::check_backends(&config, &desired, report).await;
        })
    });
    if let Some(backends) = backends {
        backends.finish(Level::Warning, "Check the node's load", report);
    }
    if let Some(desired) = given("Corefile", |it| it.has_dns_config) {
        cluster::check_rules(desired, agent, report);
        cluster::check_query_logs(config, desired, report);
    }
    if let Some(desired) = given("policies", |it| it.is_complete) {
        cluster::check_policies(config, desired, report);
    }
    if is_privileged {
        let plan =
            given("interfaces", |it| it.has_dns_service && it.has_pods).and_then(|desired| {
                let (config, desired, agent) =
                    (config.clone(), Arc::clone(desired), agent.cloned());
                let check = Timed::start("interfaces", limit, async move |report| {
                    node::check_interfaces(&config, &desired, agent.as_ref(), report).await
                });
                check.finish(Level::Warning, "Check that `ip link` works on the node", report)?
            });
        if let Some(desired) = given("pods", |it| it.is_complete) {
            pods::check(config, desired, plan.as_ref(), agent, report);
        }
    }
    if !skipped.is_empty() {
        let finding = format!("these checks need what could not be read: {}", skipped.join(", "));
        report.warn("skipped", finding, "Fix the problem with the API, and run this again");
    }
}

fn check_agent(folder: PathBuf, report: &mut Report) -> Option<Status> {
    const CHECK: &str = "agent";
    let status = socket::request::<Status>(&folder, &Request::Status);
    match &status {
        Ok(status) if status.ready => {
            report.ok(CHECK, format!("{} is running and ready", status.version));
            // Only the agent sees what clients get, so the other checks may all pass meanwhile.
            if let Some(first) = status.problems.first() {
                let what = first.rsplit_once(". ").map_or(&**first, |(what, _fix)| what);
                report.warn(CHECK, what, "Run `status`, which lists all that is wrong now");
            }
        }
        Ok(_) => report.warn(
            CHECK,
            "it is running, but not ready",
            "Read its log, and the findings below",
        ),
        Err(socket::Error::NoAgent(folder)) => {
            report.ok(CHECK, format!("none is running with {}", folder.display()));
        }
        Err(error) => report.add_error(CHECK, Level::Warning, error, "Read its log"),
    }
    status.ok()
}
