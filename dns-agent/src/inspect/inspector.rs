//! Access to the agent's state, and the stream on which a response is written.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::Serialize;
use tokio::{
    io::{AsyncWriteExt, BufWriter},
    net::unix::OwnedWriteHalf,
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::history::History;
use crate::{
    engine::{Command, EngineView},
    observe::Telemetry,
};

const ENGINE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Inspector {
    pub(super) node: String,
    pub(super) started_at: Instant,
    pub(super) telemetry: Arc<Telemetry>,
    pub(super) history: Arc<History>,
    /// It is weak because the engine stops when its last sender is dropped.
    engine: mpsc::WeakSender<Command>,
}

impl Inspector {
    pub fn new(
        node: &str,
        started_at: Instant,
        engine: &mpsc::Sender<Command>,
        telemetry: Arc<Telemetry>,
    ) -> Self {
        let history = History::new(started_at, telemetry.clone()).into();
        Self { node: node.to_owned(), started_at, telemetry, history, engine: engine.downgrade() }
    }

    /// `read` runs on the engine's thread between two queries, so it must be quick.
    pub(super) async fn read_engine<T: Send + 'static>(
        &self,
        read: impl FnOnce(EngineView) -> T + Send + 'static,
    ) -> Result<T, String> {
        self.ask_engine(|reply| Command::Inspect(Box::new(|view| _ = reply.send(read(view))))).await
    }

    pub(super) async fn ask_engine<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Result<T, String> {
        let (sender, result) = oneshot::channel();
        let command = command(sender);
        let round_trip = async {
            self.engine.upgrade()?.send(command).await.ok()?;
            result.await.ok()
        };
        let result = timeout(ENGINE_TIMEOUT, round_trip).await.ok().flatten();
        result.ok_or_else(|| "the agent is stopping, or has stalled. Read its log".to_owned())
    }
}

/// Each item is one line of JSON.
pub struct Response(BufWriter<OwnedWriteHalf>);

impl Response {
    pub fn new(writer: OwnedWriteHalf) -> Self {
        Self(BufWriter::new(writer))
    }

    pub async fn send<T: Serialize>(&mut self, item: Result<T, String>) -> io::Result<()> {
        self.0.write_all((serde_json::to_string(&item)? + "\n").as_bytes()).await
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        self.0.flush().await
    }
}
