//! Five outages, each run without Reflex and with it.
//!
//! Each asserts its outcomes and returns its figures: the tests want the one, the benchmark the other.

mod control_plane;
mod dead_backend;
mod forwarding_loop;
mod no_api_server;
mod overload;

use std::{thread, time::Duration};

pub use self::{
    control_plane::control_plane, dead_backend::dead_backend, forwarding_loop::forwarding_loop,
    no_api_server::no_api_server, overload::overload,
};
use crate::{
    namespace::Namespace,
    stub::{Libc, Stub, Tally},
};

/// Each line is what was measured, and its figure.
#[derive(Default)]
pub struct Report(pub Vec<(String, String)>);

struct Stubs([Stub; 2]);

impl Stubs {
    fn build() -> Self {
        Self([Libc::Glibc, Libc::Musl].map(Stub::build))
    }

    /// This many lookups of new names through each of glibc and musl, side by side.
    fn tally(&self, from: &Namespace, count: usize, gap: Duration) -> [Tally; 2] {
        thread::scope(|scope| {
            self.0
                .each_ref()
                .map(|stub| scope.spawn(move || stub.tally(from, count, gap)))
                .map(|thread| thread.join().unwrap())
        })
    }
}

impl Report {
    fn note(&mut self, what: &str, figure: impl ToString) {
        self.0.push((what.to_owned(), figure.to_string()));
    }

    /// The fault must be real: lookups fail, or sit through a timeout.
    #[track_caller]
    fn without(&mut self, what: &str, [glibc, musl]: [Tally; 2]) {
        self.note(&format!("without Reflex, {what}"), format!("glibc {glibc}; musl {musl}"));
        let suffers = |tally: Tally| tally.failed > 0 || tally.worst >= Duration::from_secs(5);
        assert!(suffers(glibc) && suffers(musl), "{:?}", self.0.last());
    }

    #[track_caller]
    fn with(&mut self, what: &str, [glibc, musl]: [Tally; 2]) {
        self.note(&format!("with Reflex, {what}"), format!("glibc {glibc}; musl {musl}"));
        assert!(glibc.failed + musl.failed == 0, "{:?}", self.0.last());
    }
}
