//! Starts and ends a trial as the mode changes, and gives it the queries that have passed.

use std::time::Instant;

use dns_common::maps::PERMIT_DENIED;
use reflex_core::{desired::Mode, forwarder::Pool, permits::PodAddress, traces::Passed};

use super::{event_loop::Engine, trial::RunningTrial};
use crate::observe::Observed;

impl Engine {
    /// Starts or ends the trial, and has the kernel trace while anything needs it.
    pub(super) fn update_tracing(&mut self, now: Instant) -> Result<(), reflex_kernel::Error> {
        if self.controls.is_observing() && self.telemetry.desired.borrow().mode == Mode::Observe {
            self.trial.get_or_insert_with(|| RunningTrial::new(self.telemetry.clone(), now));
        } else {
            self.end_trial();
        }
        self.controls.set_tracing(self.trial.is_some() || self.telemetry.tracer.is_on())
    }

    /// A trial's hot replies are those that clients got, and a pod can forge its own. So they must be
    /// gone before the kernel answers again.
    pub(super) fn end_trial(&mut self) {
        if self.trial.take().is_some() {
            self.records.remove_hot(|_, _| true);
        }
    }

    pub(super) fn handle_observed(
        &mut self,
        Observed { queries, missed, overdue_since }: Observed,
    ) {
        let Some(trial) = &mut self.trial else { return };
        let now = Instant::now();
        trial.add_missed(missed);
        // A firewall may have stopped a query before the check that it set off had shown that.
        let is_denied = |query: &Passed| {
            let permit =
                self.checker.permits().entry(PodAddress::of(query.link, query.event.source));
            permit.is_some_and(|it| it.state == PERMIT_DENIED)
        };
        for query in queries.iter().filter(|query| !is_denied(query)) {
            trial.judge(query, self.resolver.routes(), &mut self.records, now);
        }
        // Nothing shows which backend a query has gone to, so each is probed.
        if let Some(sent_at) = overdue_since {
            let members = self.resolver.backends().map_or(&[][..], Pool::members);
            for backend in Vec::from_iter(members.iter().map(|it| it.server.address)) {
                self.resolver.suspect(backend, sent_at, now);
            }
        }
    }
}
