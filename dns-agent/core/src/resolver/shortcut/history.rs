//! How the last searches for each name have ended, so that a lookup's two queries take the same way.

use std::time::{Duration, Instant};

use quick_cache::unsync;

use crate::{search_list::SearchList, wire::Name};

/// As many as the kernel holds shortcuts for.
const NAMES: usize = 8192;
/// A name whose search was in doubt takes the long way for this long.
const DOUBT_MEMORY: Duration = Duration::from_secs(5);
/// A resolver sends the query for the other type within this time of a reply.
const TWIN_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub struct Past {
    doubted_until: Option<Instant>,
    /// For each type, until when the agent or the kernel gives its addresses.
    given_until: [Option<Instant>; 2],
    /// The step that had them.
    pub last_step: Option<usize>,
}

impl Past {
    pub fn is_doubted(&self, now: Instant) -> bool {
        self.doubted_until.is_some_and(|until| now < until)
    }

    /// Whether a lookup that asks for this type now may already have the other type's addresses.
    pub fn may_have_twin(&self, qtype: usize, now: Instant) -> bool {
        self.given_until[1 - qtype].is_some_and(|until| now < until + TWIN_DELAY)
    }

    pub fn doubt(&mut self, now: Instant) {
        self.doubted_until = Some(now + DOUBT_MEMORY);
    }

    /// That ends a doubt, or the twin of this reply would be denied.
    pub fn note_given(&mut self, qtype: usize, step: usize, until: Instant) {
        self.doubted_until = None;
        self.given_until[qtype] = self.given_until[qtype].max(Some(until));
        self.last_step = Some(step);
    }
}

/// By the list's ID and the first step.
pub struct History(unsync::Cache<(u64, Name), Past>);

impl Default for History {
    fn default() -> Self {
        Self(unsync::Cache::new(NAMES))
    }
}

impl History {
    pub fn get(&self, list: &SearchList, first: &Name) -> Past {
        self.0.get(&(list.id, first.clone())).copied().unwrap_or_default()
    }

    pub fn edit(&mut self, list: &SearchList, first: &Name, edit: impl FnOnce(&mut Past)) {
        let mut past = self.get(list, first);
        edit(&mut past);
        self.0.insert((list.id, first.clone()), past);
    }
}
