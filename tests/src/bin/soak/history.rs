//! Which answers are right for a Service that keeps changing.

use std::{
    net::Ipv4Addr,
    sync::Mutex,
    time::{Duration, Instant},
};

pub const SERVICES: usize = 20;
/// A watch that has gone silent is trusted for 20 s, and CoreDNS needs a moment after that too.
const LAG: Duration = Duration::from_secs(25);

/// Every answer that a Service has had, and when each was superseded.
type States = Vec<(String, Option<Instant>)>;

#[derive(Default)]
pub struct AnswerHistory(Mutex<[States; SERVICES]>);

pub fn address(service: usize, version: u8) -> String {
    Ipv4Addr::new(10, 96, service as u8 + 1, version % 250 + 1).to_string()
}

impl AnswerHistory {
    /// Runs `change`, and accepts the new answer from before it begins.
    pub fn record(&self, service: usize, summary: &str, change: impl FnOnce()) {
        self.0.lock().unwrap()[service].push((summary.to_owned(), None));
        change();
        let states = &mut self.0.lock().unwrap()[service];
        states.iter_mut().rev().nth(1).into_iter().for_each(|state| state.1 = Some(Instant::now()));
    }

    /// Restarts the allowed lag, because no watcher can learn of a change while the API server is
    /// down.
    pub fn extend_for_outage(&self) {
        let now = Instant::now();
        let states = &mut *self.0.lock().unwrap();
        states
            .iter_mut()
            .flatten()
            .filter_map(|state| state.1.as_mut())
            .filter(|at| now < **at + LAG)
            .for_each(|at| *at = now);
    }

    pub fn allows(&self, service: usize, summary: &str) -> bool {
        self.0.lock().unwrap()[service].iter().any(|(state, ended_at)| {
            state == summary && ended_at.is_none_or(|at| at.elapsed() < LAG)
        })
    }
}
