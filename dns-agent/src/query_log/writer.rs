//! The thread that writes the query log. It alone waits for a disk or a collector.

use std::{
    io::{self, Write},
    sync::{
        atomic::Ordering::Relaxed,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use socket2::SockAddr;
use tracing::{info, warn};

use super::{
    dnstap,
    file::LogFile,
    frame_streams::Connection,
    json,
    queue::{Entries, QueryLog, queue},
    settings::{LogTarget, QueryLogSettings},
};

const BATCH_BYTES: usize = 64 << 10;
const IDLE_PAUSE: Duration = Duration::from_millis(20);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const DROP_WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// A stopping agent waits no longer than this for the last entries.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot open the query log {0}: {1}. Give --query-log a file in a folder that the agent may write to"
)]
pub struct OpenError(LogTarget, io::Error);

enum Sink {
    Stdout,
    File(LogFile),
    Dnstap(SockAddr, Option<Connection>),
}

impl Sink {
    fn new(settings: &QueryLogSettings) -> io::Result<Self> {
        Ok(match &settings.target {
            LogTarget::Stdout => Self::Stdout,
            LogTarget::File(path) => {
                Self::File(LogFile::create(path, settings.max_file_bytes, settings.rotated_files)?)
            }
            LogTarget::DnstapUnix(path) => Self::Dnstap(SockAddr::unix(path)?, None),
            LogTarget::DnstapTcp(address) => Self::Dnstap((*address).into(), None),
        })
    }

    fn connect(&mut self) -> io::Result<()> {
        if let Self::Dnstap(address, connection) = self
            && !connection.as_ref().is_some_and(Connection::is_open)
        {
            *connection = None;
            *connection = Some(Connection::open(address, dnstap::CONTENT_TYPE)?);
        }
        Ok(())
    }

    fn write(&mut self, batch: &[u8]) -> io::Result<()> {
        match self {
            Self::Stdout => io::stdout().write_all(batch),
            Self::File(file) => file.append(batch),
            Self::Dnstap(_, slot) => {
                let mut connection = slot.take().ok_or(io::ErrorKind::NotConnected)?;
                connection.write(batch).map(|()| *slot = Some(connection))
            }
        }
    }
}

/// Dropping it has the thread write what is left, and waits a little for that.
pub struct WriterThread {
    stop: mpsc::Sender<()>,
    stopped: mpsc::Receiver<()>,
}

impl Drop for WriterThread {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        if self.stopped.recv_timeout(CLOSE_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            warn!("the query log is not being read, so its last entries are lost");
        }
    }
}

pub fn start(
    settings: &QueryLogSettings,
    node: &str,
) -> Result<(QueryLog, WriterThread), OpenError> {
    let failed = |error| OpenError(settings.target.clone(), error);
    let (log, entries) = queue();
    let writer = Writer {
        sink: Sink::new(settings).map_err(failed)?,
        target: settings.target.clone(),
        node: node.to_owned(),
        entries,
        warned: (0, None),
    };
    let ((stop, stopping), (running, stopped)) = (mpsc::channel(), mpsc::channel());
    let run = move || {
        writer.run(&stopping);
        drop(running);
    };
    thread::Builder::new().name("query-log".to_owned()).spawn(run).map_err(failed)?;
    Ok((log, WriterThread { stop, stopped }))
}

struct Writer {
    sink: Sink,
    target: LogTarget,
    node: String,
    entries: Entries,
    /// The count of dropped entries at the last warning about them, and when that was.
    warned: (u64, Option<Instant>),
}

impl Writer {
    fn run(mut self, stop: &mpsc::Receiver<()>) {
        let mut batch = Vec::new();
        loop {
            let pause = match self.write_batch(&mut batch) {
                Some(true) => Duration::ZERO,
                Some(false) => IDLE_PAUSE,
                None => RETRY_PAUSE,
            };
            self.warn_of_drops(DROP_WARNING_INTERVAL);
            if stop.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                break;
            }
        }
        while self.write_batch(&mut batch) == Some(true) {}
        self.entries.counts.count_dropped(std::iter::from_fn(|| self.entries.pop()).count() as u64);
        self.warn_of_drops(Duration::ZERO);
        if let Sink::Dnstap(_, Some(connection)) = self.sink {
            let _ = connection.close();
        }
    }

    /// Returns whether more may be waiting, or `None` on a failure. While a collector is away, the
    /// entries stay in their queue.
    fn write_batch(&mut self, batch: &mut Vec<u8>) -> Option<bool> {
        let append =
            if matches!(self.sink, Sink::Dnstap(..)) { dnstap::append } else { json::append };
        self.sink.connect().map_err(|error| self.note_failure(&error)).ok()?;
        batch.clear();
        let mut count = 0;
        while batch.len() < BATCH_BYTES
            && let Some(event) = self.entries.pop()
        {
            append(&event, &self.node, batch);
            count += 1;
        }
        // With nothing to write, only a connection shows that a failure is over.
        if count == 0 && !matches!(self.sink, Sink::Dnstap(..)) {
            return Some(false);
        }
        if let Err(error) = self.sink.write(batch) {
            self.entries.counts.count_dropped(count);
            self.note_failure(&error);
            return None;
        }
        self.entries.counts.written.inc_by(count);
        if self.entries.counts.is_failing.swap(false, Relaxed) {
            info!("the query log is being written to {} again", self.target);
        }
        Some(batch.len() >= BATCH_BYTES)
    }

    fn note_failure(&mut self, error: &io::Error) {
        if !self.entries.counts.is_failing.swap(true, Relaxed) {
            warn!(
                "cannot write the query log to {}: {error}. Queries are served as before. Check the \
                 collector or the disk; the agent tries again every second",
                self.target
            );
        }
    }

    fn warn_of_drops(&mut self, interval: Duration) {
        let (dropped, (reported, at)) = (self.entries.counts.dropped(), self.warned);
        if dropped > reported && at.is_none_or(|at| at.elapsed() >= interval) {
            let count = dropped - reported;
            warn!("the query log has dropped {count} entries that could not be written in time");
            self.warned = (dropped, Some(Instant::now()));
        }
    }
}
