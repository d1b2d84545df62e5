//! One pod's search for one name, and the queries that wait for it.

use std::{sync::Arc, time::Instant};

use super::{
    step::{A, AAAA, Step, type_of},
    verdict::Waiting,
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
    /// For each type, whether a client's twin of the other type may have had the shortcut.
    pub may_have_twin: [bool; 2],
    /// The step at which the last search for this name has ended.
    pub likely_end: Option<usize>,
    pub is_overdue: bool,
    /// `Resolver::changes` when the zone's steps were read.
    pub changes: u64,
    pub revision: Revision,
}

impl<C> Search<C> {
    fn count(&self, qtype: usize) -> usize {
        self.clients.iter().filter(|client| type_of(&client.query.question) == qtype).count()
    }

    /// Whether a lookup may have one type's addresses and wait here for the other's. It would take a
    /// denial for a name without such addresses, and look no further.
    pub fn is_late(&self) -> bool {
        [A, AAAA]
            .into_iter()
            .any(|it| self.may_have_twin[it] && self.count(it) > self.count(1 - it))
    }

    pub fn waiting(&self) -> Waiting {
        match self.count(AAAA) {
            0 => Waiting::OnlyA,
            _ if !self.is_late() => Waiting::Both,
            _ if self.is_overdue => Waiting::OverdueAaaa,
            _ => Waiting::LateAaaa,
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
