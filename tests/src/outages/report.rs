//! Measures lookups during an outage, and collects the figures.

use std::{thread, time::Duration};

use crate::{
    namespace::Namespace,
    stub::{Libc, LookupStats, StubResolver},
};

/// Each line is what was measured, and its figure.
#[derive(Default)]
pub struct Report(pub Vec<(String, String)>);

/// The stub resolvers of glibc and musl.
pub(super) struct StubResolvers([StubResolver; 2]);

impl StubResolvers {
    pub(super) fn build() -> Self {
        Self([Libc::Glibc, Libc::Musl].map(StubResolver::build))
    }

    /// Looks up `count` new names through each resolver, both at once.
    pub(super) fn measure_lookups(
        &self,
        from: &Namespace,
        count: usize,
        gap: Duration,
    ) -> [LookupStats; 2] {
        thread::scope(|scope| {
            self.0
                .each_ref()
                .map(|stub| scope.spawn(move || stub.measure_lookups(from, count, gap)))
                .map(|thread| thread.join().unwrap())
        })
    }
}

impl Report {
    pub(super) fn add_line(&mut self, what: &str, figure: impl ToString) {
        self.0.push((what.to_owned(), figure.to_string()));
    }

    /// Also asserts that the fault had an effect: lookups failed or waited for a timeout.
    #[track_caller]
    pub(super) fn record_without_reflex(&mut self, what: &str, [glibc, musl]: [LookupStats; 2]) {
        self.add_line(&format!("without Reflex, {what}"), format!("glibc {glibc}; musl {musl}"));
        let is_affected =
            |stats: LookupStats| stats.failed > 0 || stats.worst >= Duration::from_secs(5);
        assert!(is_affected(glibc) && is_affected(musl), "{:?}", self.0.last());
    }

    /// Also asserts that no lookup failed.
    #[track_caller]
    pub(super) fn record_with_reflex(&mut self, what: &str, [glibc, musl]: [LookupStats; 2]) {
        self.add_line(&format!("with Reflex, {what}"), format!("glibc {glibc}; musl {musl}"));
        assert!(glibc.failed + musl.failed == 0, "{:?}", self.0.last());
    }
}
