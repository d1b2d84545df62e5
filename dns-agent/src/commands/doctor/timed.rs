//! Runs a check on a thread of its own, so that even one that is stuck in a system call can be left
//! behind.

use std::{
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use super::report::{Level, Report};
use crate::threads;

pub struct Timed<T> {
    check: &'static str,
    limit: Duration,
    started_at: Instant,
    result: Receiver<(T, Report)>,
}

impl<T: Send + 'static> Timed<T> {
    pub fn start(
        check: &'static str,
        limit: Duration,
        work: impl AsyncFnOnce(&mut Report) -> T + Send + 'static,
    ) -> Self {
        let (done, result) = mpsc::channel();
        // A failure to start drops `done`, which `finish` reports.
        let _ = thread::Builder::new().spawn(move || {
            let mut report = Report::default();
            let value = threads::block_on(work(&mut report));
            value.map(|value| done.send((value, report)))
        });
        Self { check, limit, started_at: Instant::now(), result }
    }

    /// Adds the check's findings to `report`, or else a finding of this `level` that it has timed out.
    pub fn finish(self, level: Level, fix: &str, report: &mut Report) -> Option<T> {
        match self.result.recv_timeout(self.limit.saturating_sub(self.started_at.elapsed())) {
            Ok((value, own)) => {
                report.findings.extend(own.findings);
                return Some(value);
            }
            Err(RecvTimeoutError::Timeout) => {
                report.add(self.check, level, format!("timed out after {:?}", self.limit), fix);
            }
            Err(RecvTimeoutError::Disconnected) => {
                let fix = "Check the limits on threads and open files";
                report.add(self.check, Level::Problem, "the check could not be run", fix);
            }
        }
        None
    }
}
