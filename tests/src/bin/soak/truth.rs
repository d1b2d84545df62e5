//! Which answers are right for a Service that keeps changing.

use std::{
    net::Ipv4Addr,
    sync::Mutex,
    time::{Duration, Instant},
};

pub const SERVICES: usize = 20;
/// A watch that has gone silent is trusted for 15 s, and CoreDNS needs a moment after that too.
const LAG: Duration = Duration::from_secs(20);

/// Every state that a Service has had, and when that was overtaken.
type History = Vec<(String, Option<Instant>)>;

#[derive(Default)]
pub struct Truth(Mutex<[History; SERVICES]>);

pub fn address(service: usize, version: u8) -> String {
    Ipv4Addr::new(10, 96, service as u8 + 1, version % 250 + 1).to_string()
}

impl Truth {
    /// The new state is right from before `change` begins.
    pub fn record(&self, service: usize, gist: &str, change: impl FnOnce()) {
        self.0.lock().unwrap()[service].push((gist.to_owned(), None));
        change();
        let states = &mut self.0.lock().unwrap()[service];
        states.iter_mut().rev().nth(1).into_iter().for_each(|state| state.1 = Some(Instant::now()));
    }

    /// Nothing can be learnt while the API server is down, so that time is not held against anyone.
    pub fn excuse_an_outage(&self) {
        let now = Instant::now();
        let states = &mut *self.0.lock().unwrap();
        states
            .iter_mut()
            .flatten()
            .filter_map(|state| state.1.as_mut())
            .filter(|at| now < **at + LAG)
            .for_each(|at| *at = now);
    }

    pub fn allows(&self, service: usize, gist: &str) -> bool {
        self.0.lock().unwrap()[service]
            .iter()
            .any(|(state, ended_at)| state == gist && ended_at.is_none_or(|at| at.elapsed() < LAG))
    }
}
