//! The servers and search domains in a `resolv.conf`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

use dns_common::wire::PORT;

use crate::wire::Name;

pub const PATH: &str = "/etc/resolv.conf";
/// The `ndots` that the kubelet gives a pod.
const NDOTS: usize = 5;
/// As in glibc and musl.
const MAX_SERVERS: usize = 3;
const SYSTEMD_STUBS: [Ipv4Addr; 2] = [Ipv4Addr::new(127, 0, 0, 53), Ipv4Addr::new(127, 0, 0, 54)];

#[derive(Debug, Default, PartialEq)]
pub struct ResolvConf {
    pub servers: Vec<SocketAddr>,
    pub search: Vec<Name>,
    /// One for each server that was skipped.
    pub warnings: Vec<String>,
}

impl ResolvConf {
    pub fn parse(text: &str, interface_index: impl Fn(&str) -> Option<u32>) -> Self {
        let mut conf = Self::default();
        for (number, line) in (1..).zip(text.lines()) {
            let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace();
            let keyword = words.next();
            if matches!(keyword, Some("search" | "domain")) {
                let domains = words.by_ref().filter_map(|word| word.parse().ok());
                conf.search = domains.filter(|domain| *domain != Name::default()).collect();
            }
            let (Some("nameserver"), Some(word)) = (keyword, words.next()) else { continue };
            let problem = match parse_server(word, &interface_index) {
                Ok(server) if conf.servers.contains(&server) => continue,
                Ok(server) if conf.servers.len() < MAX_SERVERS => {
                    conf.servers.push(server);
                    continue;
                }
                Ok(_) => "only the first three servers count, as in libc",
                Err(problem) => problem,
            };
            conf.warnings.push(format!("line {number}: skipping {word:?}: {problem}"));
        }
        conf
    }

    /// Puts systemd-resolved's own servers in place of its stub, which may forward to this agent.
    pub fn bypass_stub(&mut self, real: impl FnOnce() -> Option<Self>) {
        let is_stub = |server: &SocketAddr| SYSTEMD_STUBS.iter().any(|&stub| server.ip() == stub);
        let Some(at) = self.servers.iter().position(is_stub) else { return };
        let Some(mut real) = real() else { return };
        real.servers.retain(|server| !is_stub(server) && !self.servers[..at].contains(server));
        if !real.servers.is_empty() {
            self.servers.retain(|server| !is_stub(server) && !real.servers.contains(server));
            self.servers.splice(at..at, real.servers);
        }
    }
}

/// The names that glibc tries in a pod, in order.
pub fn search_order(name: &Name, search: &[Name]) -> Vec<Name> {
    let relative = name.as_str().trim_end_matches('.');
    let mut names = Vec::from_iter(search.iter().filter_map(|domain| domain.under(relative)));
    names.insert(if name.labels().count() > NDOTS { 0 } else { names.len() }, name.clone());
    names
}

fn parse_server(
    word: &str,
    interface_index: impl Fn(&str) -> Option<u32>,
) -> Result<SocketAddr, &'static str> {
    let (address, scope) =
        word.split_once('%').map_or((word, None), |(address, scope)| (address, Some(scope)));
    match (address.parse(), scope) {
        (Ok(IpAddr::V6(address)), Some(scope)) => {
            let index = interface_index(scope).ok_or("this node has no such interface")?;
            Ok(SocketAddrV6::new(address, PORT, 0, index).into())
        }
        (Ok(address), None) => Ok(SocketAddr::new(address, PORT)),
        _ => Err("it is not an IP address"),
    }
}
