//! Serves the control socket and scrapes, from the main thread. The engine only lends a look at its
//! state.

mod dump;
mod explain;
mod status;
mod trace;

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use prometheus_client::registry::Registry;
use serde::Serialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter},
    net::{UnixListener, UnixStream, unix::OwnedWriteHalf},
    sync::{Semaphore, mpsc, oneshot, watch},
    time::{sleep, timeout},
};

pub use self::trace::relay;
use super::{
    engine::{Command, Engine},
    mirror::Standing,
};
use crate::{
    control::Request,
    kernel::{Counters, hooks::Hooked},
    observe::{Tracer, Vitals},
};

const MAX_CLIENTS: usize = 16;
const MAX_REQUEST: u64 = 4096;
const PATIENCE: Duration = Duration::from_secs(5);
/// Well within the ten seconds that Prometheus waits.
const SCRAPE_PATIENCE: Duration = Duration::from_secs(3);

pub struct Inspector {
    pub node: String,
    pub started_at: Instant,
    /// Weak, since the engine stops when nothing can command it.
    pub engine: mpsc::WeakSender<Command>,
    pub standing: watch::Receiver<Standing>,
    pub hooked: watch::Receiver<Hooked>,
    pub vitals: Arc<Vitals>,
    pub tracer: Arc<Tracer>,
    pub counters: Counters,
}

struct Response(BufWriter<OwnedWriteHalf>);

impl Response {
    async fn send<T: Serialize>(&mut self, item: Result<T, String>) -> io::Result<()> {
        self.0.write_all((serde_json::to_string(&item)? + "\n").as_bytes()).await
    }
}

impl Inspector {
    /// A stalled engine must not take the other metrics with it.
    pub async fn figures(self: Arc<Self>) -> Option<Registry> {
        timeout(SCRAPE_PATIENCE, self.look(Engine::figures)).await.ok()?.ok()
    }

    pub async fn serve(self: Arc<Self>, listener: UnixListener) -> io::Result<()> {
        let places = Arc::new(Semaphore::new(MAX_CLIENTS));
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(PATIENCE / 100).await;
                continue;
            };
            let (inspector, place) = (self.clone(), places.clone().try_acquire_owned());
            tokio::spawn(async move {
                let result = inspector.converse(stream, place.is_ok()).await;
                drop(place);
                result
            });
        }
    }

    async fn converse(&self, stream: UnixStream, has_room: bool) -> io::Result<()> {
        // The file's mode says the same, but only from a moment after it is made.
        let is_trusted = [0, nix::unistd::geteuid().as_raw()].contains(&stream.peer_cred()?.uid());
        let (reader, writer) = stream.into_split();
        let (mut reader, mut line) = (BufReader::new(reader.take(MAX_REQUEST)), String::new());
        timeout(PATIENCE, reader.read_line(&mut line)).await??;
        let mut response = Response(BufWriter::new(writer));
        let request = match serde_json::from_str(&line) {
            _ if !is_trusted => Err("only root may talk to the agent. Run this as root".to_owned()),
            _ if !has_room => {
                Err(format!("the agent has {MAX_CLIENTS} clients already. End a `trace` or `top`"))
            }
            read => read.map_err(|error| {
                format!(
                    "the agent cannot read the request: {error}. Use the dns-agent of its own \
                     version"
                )
            }),
        };
        match request {
            Err(why) => response.send::<()>(Err(why)).await?,
            Ok(Request::Status) => response.send(self.status().await).await?,
            Ok(Request::Explain { name, qtype, pod }) => {
                response.send(self.explain(&name, qtype.into(), pod).await).await?
            }
            Ok(Request::Dump) => self.dump(&mut response).await?,
            Ok(Request::Trace(filter)) => tokio::select! {
                result = self.trace(filter, &mut response) => result?,
                _ = reader.read_u8() => {}
            },
        }
        response.0.flush().await
    }

    /// Runs on the engine's thread, between queries, so it must be quick.
    async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Engine) -> T + Send + 'static,
    ) -> Result<T, String> {
        let (done, seen) = oneshot::channel();
        let command = Command::Look(Box::new(|engine| _ = done.send(look(engine))));
        let ask = async {
            self.engine.upgrade()?.send(command).await.ok()?;
            seen.await.ok()
        };
        let seen = timeout(PATIENCE, ask).await.ok().flatten();
        seen.ok_or_else(|| "the agent is stopping, or has stalled. Read its log".to_owned())
    }
}
