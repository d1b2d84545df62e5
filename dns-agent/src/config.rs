//! The agent's configuration. The command line builds it, and nothing else knows of flags.

use std::{net::SocketAddr, path::PathBuf};

use ipnet::IpNet;
use reflex_cluster::SourceSettings;
use reflex_core::{
    desired::ClusterSettings, hooks::HookSettings, records::Capacity, routes::RouteSettings,
    upstream::Upstream,
};
use reflex_kernel::hooks::TcMode;

use crate::query_log::QueryLogSettings;

#[derive(Clone, Debug)]
pub struct Config {
    pub source: SourceSettings,
    pub cluster: ClusterSettings,
    pub routes: RouteSettings,
    pub upstreams: UpstreamSettings,
    /// The certificates that `tls://` servers are verified by, in place of the public roots.
    pub upstream_roots: Option<PathBuf>,
    pub hooks: HookSettings,
    pub datapath: DatapathSettings,
    pub sockets: SocketSettings,
    /// Whether pods without the annotation have the search shortcut.
    pub search_shortcut: bool,
    pub query_log: Option<QueryLogSettings>,
    /// The folder of the lock, the snapshot and the control socket.
    pub state_dir: PathBuf,
}

/// The servers for outside names. With none, cluster DNS is asked.
#[derive(Clone, Debug)]
pub enum UpstreamSettings {
    Listed(Vec<Upstream>),
    ResolvConf(PathBuf),
}

impl UpstreamSettings {
    /// Whether outside names leave the node in plain text, and not by way of cluster DNS.
    pub fn are_plain(&self) -> bool {
        match self {
            Self::Listed(servers) => !servers.iter().all(Upstream::is_encrypted),
            Self::ResolvConf(_) => true,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct DatapathSettings {
    pub capacity: Capacity,
    pub tc_mode: TcMode,
    /// The most queries a second that the NIC hook takes from one prefix. Zero is no limit.
    pub nic_rate: u32,
}

#[derive(Clone, Debug)]
pub struct SocketSettings {
    /// Where to serve DNS over UDP and TCP.
    pub listen: Vec<SocketAddr>,
    /// Whom those sockets serve.
    pub allowed_clients: Vec<IpNet>,
    pub http: SocketAddr,
}
