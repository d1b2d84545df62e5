//! Opens everything that the agent listens on.

use std::{io, net::SocketAddr, path::Path};

use nix::ifaddrs::getifaddrs;
use reflex_core::desired::OwnSockets;
use tokio::net::{TcpListener, UnixListener};
use tracing::warn;

use super::{connections, listener::Listener, udp::socket_address};
use crate::{config::SocketSettings, control};

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot listen on {address}: {cause}. Give {flag} an address of this node, and a port that is \
     free and allowed"
)]
pub struct BindError {
    flag: &'static str,
    address: SocketAddr,
    cause: io::Error,
}

pub struct Sockets {
    pub http: TcpListener,
    pub dns: Vec<Listener>,
    /// `None` if it cannot be made, as on a full disk. DNS is served all the same.
    pub control: Option<UnixListener>,
}

impl Sockets {
    pub fn open(settings: &SocketSettings, state_dir: &Path) -> Result<Self, BindError> {
        let http = connections::listen(settings.http, false).and_then(TcpListener::from_std);
        let http =
            http.map_err(|cause| BindError { flag: "--http", address: settings.http, cause })?;
        let bind = |&address| {
            Listener::bind(address, &settings.listen, &settings.allowed_clients)
                .map_err(|cause| BindError { flag: "--listen", address, cause })
        };
        let dns = settings.listen.iter().map(bind).collect::<Result<_, _>>()?;
        let control = control::socket::listen(state_dir).and_then(UnixListener::from_std);
        if let Err(error) = &control {
            let folder = state_dir.display();
            warn!("cannot make the control socket in {folder}, so `status` will not work: {error}");
        }
        Ok(Self { http, dns, control: control.ok() })
    }
}

/// The node's addresses are read only if a socket listens on all of them.
pub fn own_sockets(listen: &[SocketAddr]) -> OwnSockets {
    let has_wildcard = listen.iter().any(|socket| socket.ip().is_unspecified());
    let interfaces = has_wildcard.then(getifaddrs).into_iter().flatten().flatten();
    let local_addresses =
        interfaces.filter_map(|interface| Some(socket_address(interface.address?)?.ip()));
    OwnSockets { listen: listen.to_vec(), local_addresses: local_addresses.collect() }
}
