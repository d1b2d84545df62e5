//! The agent's own sockets: those that it listens on, and those by which it asks servers.

pub mod channel;
pub mod exchange;
pub mod listener;
mod stream;

use tokio::net::{TcpListener, UnixListener};
use tracing::warn;

use self::listener::Listener;
use super::Error;
use crate::{cli::Run, control};

/// What the agent listens on.
pub struct Sockets {
    pub http: TcpListener,
    pub dns: Vec<Listener>,
    /// DNS goes on without it, on a full disk for one.
    pub control: Option<UnixListener>,
}

impl Sockets {
    pub async fn open(run: &Run) -> Result<Self, Error> {
        let http = TcpListener::bind(run.http).await;
        let bind = |&address| {
            Listener::bind(address, &run.listen, &run.allowed_on_sockets())
                .map_err(|error| Error::Bind("--listen", address, error))
        };
        let control = control::socket::listen(&run.state_dir).and_then(UnixListener::from_std);
        let complain = |error: &_| {
            warn!(
                "cannot make the control socket in {}, so `status` will not work: {error}",
                run.state_dir.display()
            )
        };
        Ok(Self {
            http: http.map_err(|error| Error::Bind("--http", run.http, error))?,
            dns: run.listen.iter().map(bind).collect::<Result<_, _>>()?,
            control: control.inspect_err(complain).ok(),
        })
    }
}
