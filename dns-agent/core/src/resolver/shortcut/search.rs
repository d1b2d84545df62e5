//! One pod's search for one name, and the queries that wait for it.

use std::{sync::Arc, time::Instant};

use super::{
    step::{A, AAAA, Step, type_of},
    verdict::{Verdict, Waiting, judge},
};
use crate::{
    resolver::{effect::Client, serving::Resolver},
    routes::Revision,
    search_list::SearchList,
    wire::Name,
};

pub struct Search<C> {
    pub list: Arc<SearchList>,
    pub names: Vec<Name>,
    /// One for each name, up to the first that is known to end the search.
    pub steps: Vec<Step>,
    /// There is at least one. All are of one pod, because a server's rules may tell pods apart.
    pub clients: Vec<Client<C>>,
    /// Whether a client's twin of the other type may have had the shortcut. That lookup would take a
    /// denial for a name without such addresses. Queries do not show which lookup they are of, so then
    /// no client is denied for slowness.
    pub is_late: bool,
    /// The step at which the last search for this name has ended.
    pub likely_end: Option<usize>,
    pub is_overdue: bool,
    /// `Resolver::changes` when the zone's steps were read.
    pub changes: u64,
    pub revision: Revision,
}

impl<C> Search<C> {
    fn has(&self, qtype: usize) -> bool {
        self.clients.iter().any(|client| type_of(&client.query.question) == qtype)
    }

    /// Takes out the queries for A that would otherwise wait for a late AAAA, once they have a verdict.
    pub fn take_ready(&mut self) -> Option<(Vec<Client<C>>, Verdict)> {
        let is_held_up = self.is_late && self.has(A) && self.has(AAAA);
        let verdict = is_held_up.then(|| judge(&self.steps, Waiting::ABesideLateAaaa));
        let verdict = verdict.filter(|&it| it != Verdict::Open)?;
        let ready = self.clients.extract_if(.., |client| type_of(&client.query.question) == A);
        Some((ready.collect(), verdict))
    }

    pub fn waiting(&self) -> Waiting {
        match (self.has(AAAA), self.is_late, self.is_overdue) {
            (false, ..) => Waiting::OnlyA,
            (_, false, _) => Waiting::Both,
            (_, true, false) => Waiting::LateAaaa,
            (_, true, true) => Waiting::OverdueAaaa,
        }
    }

    /// Reads the zone and the cache. What servers have been asked is kept.
    pub fn read_steps<T>(&mut self, resolver: &Resolver<T>, now: Instant) {
        let mut old = std::mem::take(&mut self.steps).into_iter();
        for name in &self.names {
            let forwarded = old.next().filter(|step| step.lookups.iter().any(|it| it.was_sent));
            let read = || Step::new(name.clone(), resolver, self.clients[0].arrival, now);
            self.steps.push(forwarded.unwrap_or_else(read));
            if self.steps.last().is_some_and(Step::is_last) {
                break;
            }
        }
        self.changes = resolver.changes();
    }
}
