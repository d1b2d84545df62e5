//! Logs an outage of the API server once, however many watches and attempts run into it.

use std::{
    fmt::Display,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use tracing::{debug, info, warn};

use crate::api::Error;

#[derive(Default)]
pub struct OutageLog(Mutex<State>);

#[derive(Default)]
struct State {
    /// When the present outage was first logged.
    since: Option<Instant>,
    /// The fault of credentials that was last logged. It has a fix of its own, and so a line.
    bad_credentials: String,
    services_fail: bool,
}

impl OutageLog {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note_error(&self, error: &Error) {
        if let Error::Failed(..) = error {
            return self.note(error, "Check that it is up, and that this node can reach it");
        }
        let (mut state, text) = (self.state(), error.to_string());
        state.since.get_or_insert_with(Instant::now);
        if state.bad_credentials != text {
            warn!("{text}; will keep trying");
            state.bad_credentials = text;
        }
    }

    pub fn note(&self, cause: impl Display, fix: &str) {
        let mut state = self.state();
        if state.since.is_some() {
            return debug!("{cause}");
        }
        state.since = Some(Instant::now());
        warn!(
            "{cause}. The agent keeps trying, and meanwhile sees no change to the cluster. {fix}"
        );
    }

    /// One failure is too little to log. But while Services fail, so does any other kind.
    pub fn note_services_failure(&self) {
        self.state().services_fail = true;
    }

    /// Whether a failure of one kind is likely to be that of the whole server.
    pub fn is_suspected(&self) -> bool {
        let state = self.state();
        state.services_fail || state.since.is_some()
    }

    pub fn note_connection(&self, server: impl Display) {
        match self.end() {
            Some(length) => info!("watching the API server {server} after an outage of {length:?}"),
            None => info!("watching the API server {server}"),
        }
    }

    /// Services are current again, with no new connection.
    pub fn note_current(&self) {
        if let Some(length) = self.end() {
            info!("the API server is back after an outage of {length:?}");
        }
    }

    fn end(&self) -> Option<Duration> {
        let since = std::mem::take(&mut *self.state()).since?;
        Some(Duration::from_secs(since.elapsed().as_secs()))
    }
}
