//! Follows `--resolv-conf`.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use nix::{
    ifaddrs::getifaddrs,
    net::if_::{if_indextoname, if_nametoindex},
};
use tokio::sync::mpsc;
use tracing::{info, warn};

use super::{Error, engine::Command};
use crate::{
    cli::Run,
    files::{self, Fingerprint},
    resolver::{
        Server,
        resolv_conf::{self, ResolvConf},
    },
};

const SYSTEMD_SERVERS: &str = "/run/systemd/resolve/resolv.conf";

/// Whether a query to `server` would arrive at one of the agent's own sockets.
pub fn is_own(server: SocketAddr, listen: &[SocketAddr]) -> bool {
    let is_local = || {
        let addresses =
            getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
        let mut addresses = addresses.filter_map(|it| {
            it.as_sockaddr_in()
                .map(|v4| IpAddr::from(v4.ip()))
                .or(it.as_sockaddr_in6().map(|v6| v6.ip().into()))
        });
        server.ip().is_loopback() || addresses.any(|address| address == server.ip())
    };
    let covers = |own: &SocketAddr| {
        own.ip().is_unspecified() && (own.is_ipv6() || server.is_ipv4()) && is_local()
    };
    listen.iter().any(|own| own.port() == server.port() && (own.ip() == server.ip() || covers(own)))
}

pub struct Follower {
    path: PathBuf,
    listen: Vec<SocketAddr>,
    seen: Fingerprint,
    pub servers: Vec<Server>,
}

fn fingerprint(path: &Path) -> Fingerprint {
    Fingerprint::of([path.to_owned(), SYSTEMD_SERVERS.into()])
}

fn parse(path: &Path) -> io::Result<ResolvConf> {
    let index = |scope: &str| {
        let by_number = || {
            scope
                .parse()
                .ok()
                .filter(|&index| if_indextoname(index).is_ok_and(|name| !name.is_empty()))
        };
        if_nametoindex(scope).ok().or_else(by_number)
    };
    Ok(ResolvConf::parse(&files::read_text(path)?, index))
}

/// The agent's own, which is the node's. Empty if it cannot be read.
pub fn node_resolv_conf() -> ResolvConf {
    parse(Path::new(resolv_conf::PATH)).unwrap_or_default()
}

impl Follower {
    pub fn of(run: &Run) -> Result<Option<Self>, Error> {
        let open = |path: &PathBuf| {
            Self::open(path, &run.listen).map_err(|error| Error::ResolvConf(path.clone(), error))
        };
        run.resolv_conf.as_ref().map(open).transpose()
    }

    fn open(path: &Path, listen: &[SocketAddr]) -> io::Result<Self> {
        let mut follower = Self {
            path: path.to_owned(),
            listen: listen.to_vec(),
            seen: fingerprint(path),
            servers: Vec::new(),
        };
        follower.servers = follower.read()?;
        Ok(follower)
    }

    fn read(&self) -> io::Result<Vec<Server>> {
        let (mut conf, path) = (parse(&self.path)?, self.path.display());
        conf.bypass_stub(|| parse(Path::new(SYSTEMD_SERVERS)).ok());
        conf.warnings.iter().for_each(|warning| warn!("{path}: {warning}"));
        for own in conf.servers.extract_if(.., |server| is_own(*server, &self.listen)) {
            warn!(
                "{path}: skipping {own}: it is the agent's own --listen address, so queries would \
                 loop"
            );
        }
        if conf.servers.is_empty() {
            warn!("{path} names no usable server: outside names go to cluster DNS until it does");
        } else {
            info!("{path}: outside names go to {:?}", conf.servers);
        }
        Ok(conf.servers.into_iter().map(Server::from).collect())
    }

    pub async fn follow(mut self, engine: mpsc::Sender<Command>) {
        loop {
            self.seen.next(|| fingerprint(&self.path)).await;
            match self.read() {
                Ok(servers) if servers == self.servers => {}
                Ok(servers) => {
                    self.servers = servers.clone();
                    let _ = engine.send(Command::Upstreams(servers)).await;
                }
                Err(error) => {
                    warn!("cannot read {}: {error}; keeping its last servers", self.path.display())
                }
            }
        }
    }
}
