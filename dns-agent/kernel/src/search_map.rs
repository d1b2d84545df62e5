//! The map of the pods that have the search shortcut.

use std::{collections::BTreeMap, sync::Arc};

use dns_common::{
    hash::name_hash,
    limits::NANOS_PER_SECOND,
    shortcut::{SUSPENSIONS, Search},
};
use reflex_core::search_list::SearchList;

use crate::{
    clock::monotonic_ns,
    error::Error,
    plain::{HashMap, Plain},
    programs::Programs,
};

/// The datapath has not seen the first step of a search that is under way, and could take a later
/// step for one. So a pod's shortcut starts only after this long.
const START_DELAY_NS: u64 = NANOS_PER_SECOND / 2;

/// By link.
pub type SearchLists = BTreeMap<u32, Arc<SearchList>>;

pub struct SearchMap {
    map: HashMap<u32, Search>,
    seed: u64,
    lists: SearchLists,
}

impl SearchMap {
    pub(crate) fn new(programs: &mut Programs, seed: u64) -> Result<Self, Error> {
        Ok(Self { map: programs.map("reflex_search")?, seed, lists: SearchLists::new() })
    }

    pub fn get(&self, link: u32) -> Option<&Arc<SearchList>> {
        self.lists.get(&link)
    }

    /// A pod whose entry cannot be written has no shortcut.
    pub fn set(&mut self, mut wanted: SearchLists) -> Result<(), Error> {
        for (link, _) in self.lists.extract_if(.., |link, list| wanted.get(link) != Some(list)) {
            let _ = self.map.remove(&Plain(link));
        }
        wanted.retain(|link, _| !self.lists.contains_key(link));
        for (link, list) in wanted {
            let search = Search {
                suffix_hash: name_hash(self.seed, list.domains[0].as_str().as_bytes()),
                list_id: list.id,
                ndots: list.ndots as u64,
                starts_ns: monotonic_ns() + START_DELAY_NS,
                suspended_until_ns: [0; SUSPENSIONS],
            };
            self.map.insert(Plain(link), Plain(search), 0)?;
            self.lists.insert(link, list);
        }
        Ok(())
    }
}
