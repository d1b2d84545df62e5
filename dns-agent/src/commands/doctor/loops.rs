//! Looks for servers that may send a query back to where it came from. It asks none of them.

use std::net::SocketAddr;

use reflex_core::{desired::DesiredState, resolv_conf};

use super::report::{Level, Report};
use crate::{
    config::{Config, UpstreamSettings},
    control::Status,
    sockets::{own_sockets, set_roots},
    upstreams::{Upstreams, node_resolv_conf},
};

const CHECK: &str = "loops";
const REAL_SERVER: &str = "Name a server that does not forward to the cluster";

pub fn check(
    config: &Config,
    desired: Option<&DesiredState>,
    agent: Option<&Status>,
    report: &mut Report,
) {
    let before = report.findings.len();
    let own = own_sockets(&config.sockets.listen);
    let is_cluster_dns = |server: &SocketAddr| {
        let addresses =
            desired.iter().flat_map(|state| [&state.hooks.served, &state.hooks.backends]);
        addresses.flatten().any(|address| *address == server.ip()) || own.contains(*server)
    };
    let backends = agent.iter().flat_map(|status| &status.backends);
    for backend in backends.filter(|backend| backend.health == "looping") {
        let finding = format!("{} sends the agent's queries back to it", backend.server);
        report.add(CHECK, Level::Problem, finding, REAL_SERVER);
    }

    if let Some(Err(error)) = config.upstream_roots.as_deref().map(set_roots) {
        report.add_error(CHECK, Level::Problem, error, "");
    }
    let upstreams = match Upstreams::open(&config.upstreams, &config.sockets.listen) {
        Ok(upstreams) => upstreams.servers().to_vec(),
        Err(error) => return report.add_error(CHECK, Level::Problem, error, ""),
    };
    if upstreams.is_empty() && matches!(config.upstreams, UpstreamSettings::ResolvConf(_)) {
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
