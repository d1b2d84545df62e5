//! Draws the key by which a question's servers are ranked.

use std::time::{Duration, Instant};

use dns_common::rank::query_key;
use rand::{Rng, rngs::StdRng};

use super::shares::Origin;
use crate::wire::{Name, Question};

/// The questions of one lookup are opened within this time.
const LOOKUP_TIME: Duration = Duration::from_millis(1);

struct Lookup {
    origin: Origin,
    first: Question,
    began_at: Instant,
    key: u64,
}

/// A lookup asks for A and AAAA, and with the search shortcut for several steps at once. Those share a
/// key, so that they wake one server and not several, and fewer lookups meet one that has failed.
#[derive(Default)]
pub struct QueryKeys {
    last: Option<Lookup>,
}

impl QueryKeys {
    pub fn draw(
        &mut self,
        question: &Question,
        query_id: u16,
        origin: Origin,
        random: &mut StdRng,
        now: Instant,
    ) -> u64 {
        let is_same_lookup = |last: &&Lookup| {
            last.origin == origin
                && now < last.began_at + LOOKUP_TIME
                && last.first != *question
                && front(&last.first.name).eq(front(&question.name))
        };
        if let Some(last) = self.last.as_ref().filter(is_same_lookup) {
            return last.key;
        }
        // A client that repeats its ID after a timeout must not be tied to the same server.
        let key = query_key(query_id, random.next_u64());
        self.last = Some(Lookup { origin, first: question.clone(), began_at: now, key });
        key
    }
}

/// Every step of a search begins with these labels.
fn front(name: &Name) -> impl Iterator<Item = &str> {
    name.labels().take(2)
}
