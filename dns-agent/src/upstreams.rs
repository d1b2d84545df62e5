//! The servers for outside names, which `--resolv-conf` may change while the agent runs.

use std::{
    io,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use nix::net::if_::{if_indextoname, if_nametoindex};
use reflex_cluster::files::{self, Fingerprint};
use reflex_core::{
    resolv_conf::{self, ResolvConf},
    upstream::Upstream,
};
use tokio::sync::mpsc;
use tracing::{info, warn};

use crate::{config::UpstreamSettings, engine::Command, sockets::own_sockets};

const SYSTEMD_SERVERS: &str = "/run/systemd/resolve/resolv.conf";

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {}. Point --resolv-conf at a file such as /etc/resolv.conf", .0.display(), .1)]
pub struct ResolvConfError(PathBuf, io::Error);

pub struct Upstreams {
    servers: Vec<Upstream>,
    /// The `resolv.conf` that they came from, as it was then.
    file: Option<(PathBuf, Fingerprint)>,
    listen: Vec<SocketAddr>,
}

impl Upstreams {
    pub fn open(
        settings: &UpstreamSettings,
        listen: &[SocketAddr],
    ) -> Result<Self, ResolvConfError> {
        let (servers, file) = match settings {
            UpstreamSettings::Listed(servers) => (servers.clone(), None),
            UpstreamSettings::ResolvConf(path) => {
                let seen = fingerprint(path);
                let servers = read_servers(path, listen)
                    .map_err(|error| ResolvConfError(path.clone(), error))?;
                (servers, Some((path.clone(), seen)))
            }
        };
        Ok(Self { servers, file, listen: listen.to_vec() })
    }

    pub fn servers(&self) -> &[Upstream] {
        &self.servers
    }

    /// Tells the engine about each change. It returns at once if there is no file to follow.
    pub async fn follow(mut self, engine: mpsc::Sender<Command>) {
        let Some((path, mut seen)) = self.file else { return };
        loop {
            seen.wait_for_change(|| fingerprint(&path)).await;
            match read_servers(&path, &self.listen) {
                Ok(servers) if servers == self.servers => {}
                Ok(servers) => {
                    self.servers = servers.clone();
                    let _ = engine.send(Command::SetUpstreams(servers)).await;
                }
                Err(error) => {
                    warn!("cannot read {}: {error}; keeping its last servers", path.display())
                }
            }
        }
    }
}

/// The agent's own `resolv.conf`, which is the node's. It is empty if the file cannot be read.
pub fn node_resolv_conf() -> ResolvConf {
    parse(Path::new(resolv_conf::PATH)).unwrap_or_default()
}

fn fingerprint(path: &Path) -> Fingerprint {
    Fingerprint::of([path.to_owned(), SYSTEMD_SERVERS.into()])
}

fn parse(path: &Path) -> io::Result<ResolvConf> {
    let exists = |&index: &u32| if_indextoname(index).is_ok_and(|name| !name.is_empty());
    let index =
        |scope: &str| if_nametoindex(scope).ok().or_else(|| scope.parse().ok().filter(exists));
    Ok(ResolvConf::parse(&files::read_text(path)?, index))
}

fn read_servers(path: &Path, listen: &[SocketAddr]) -> io::Result<Vec<Upstream>> {
    let mut conf = parse(path)?;
    conf.bypass_stub(|| parse(Path::new(SYSTEMD_SERVERS)).ok());
    let path = path.display();
    conf.warnings.iter().for_each(|warning| warn!("{path}: {warning}"));
    let own = own_sockets(listen);
    for server in conf.servers.extract_if(.., |server| own.contains(*server)) {
        warn!(
            "{path}: skipping {server}: it is the agent's own --listen address, so queries would \
             loop"
        );
    }
    if conf.servers.is_empty() {
        warn!("{path} names no usable server: outside names go to cluster DNS until it does");
    } else {
        info!("{path}: outside names go to {:?}", conf.servers);
    }
    Ok(conf.servers.into_iter().map(Upstream::from).collect())
}
