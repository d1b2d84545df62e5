//! Servers that may send a query back to where it came from. None of them is asked here.

use std::net::SocketAddr;

use super::report::{Level, Report};
use crate::{
    cli::Run,
    control::Status,
    resolver::resolv_conf,
    server::{Follower, Survey, is_own, node_resolv_conf},
};

const CHECK: &str = "loops";
const REAL_SERVER: &str = "Name a server that does not forward to the cluster";

pub fn check(run: &Run, survey: Option<&Survey>, agent: Option<&Status>, report: &mut Report) {
    let before = report.findings.len();
    let is_cluster_dns = |server: &SocketAddr| {
        let wanted = survey.iter().flat_map(|it| [&it.wanted.served, &it.wanted.backends]);
        wanted.flatten().any(|address| *address == server.ip()) || is_own(*server, &run.listen)
    };
    for backend in agent.iter().flat_map(|it| &it.backends).filter(|it| it.health == "looping") {
        let finding = format!("{} sends the agent's queries back to it", backend.server);
        report.note(CHECK, Level::Problem, finding, REAL_SERVER);
    }

    let upstreams = match Follower::of(run) {
        Ok(follower) => follower.map_or(run.upstream.clone(), |it| it.servers),
        Err(error) => return report.relay(CHECK, Level::Problem, error, ""),
    };
    if upstreams.is_empty() && run.resolv_conf.is_some() {
        report.warn(
            CHECK,
            "--resolv-conf names no usable server, or only the agent itself",
            REAL_SERVER,
        );
    }
    for server in upstreams.iter().filter(|server| is_cluster_dns(&server.address)) {
        report.warn(CHECK, format!("the upstream {server} is cluster DNS itself"), REAL_SERVER);
    }

    // CoreDNS forwards to the servers in this file, unless the kubelet gives pods another.
    for server in node_resolv_conf().servers {
        if server.ip().is_loopback() || is_cluster_dns(&server) {
            report.warn(
                CHECK,
                format!(
                    "{} names {}: a CoreDNS pod that is given this file forwards to itself",
                    resolv_conf::PATH,
                    server.ip()
                ),
                "Set the kubelet's resolvConf to a file with real servers, such as \
                 /run/systemd/resolve/resolv.conf",
            );
        }
    }
    if report.findings.len() == before {
        report.ok(CHECK, "no upstream leads back to the cluster, as far as addresses show");
    }
}
