//! The three maps of records, used as one. Most records are short, and each entry of a map takes
//! the same room.

use std::{collections::HashSet, io};

use aya::maps::{IterableMap, Map, MapData};
use dns_common::record::{LARGE_WORDS, MEDIUM_WORDS, SMALL_WORDS};

use crate::kernel::{
    Capacity, Error, Programs,
    plain::{HashMap, Plain},
    record::{ASKED_WORD, Encoded, FRONT_WORDS, Shelf},
};

type Records<const WORDS: usize> = HashMap<u64, [u64; WORDS]>;

pub struct Shelves {
    small: Records<{ FRONT_WORDS + SMALL_WORDS }>,
    medium: Records<{ FRONT_WORDS + MEDIUM_WORDS }>,
    large: Records<{ FRONT_WORDS + LARGE_WORDS }>,
    pub capacity: Capacity,
}

/// The maps differ in type, so only a macro can treat them alike.
macro_rules! on {
    ($shelves:expr, $shelf:expr, |$map:ident| $work:expr) => {
        match ($shelf, $shelves) {
            (Shelf::Small, Shelves { small: $map, .. }) => $work,
            (Shelf::Medium, Shelves { medium: $map, .. }) => $work,
            (Shelf::Large, Shelves { large: $map, .. }) => $work,
        }
    };
}

impl Shelves {
    pub fn new(programs: &mut Programs, capacity: Capacity) -> Result<Self, Error> {
        Ok(Self {
            small: programs.map(Shelf::Small.map())?,
            medium: programs.map(Shelf::Medium.map())?,
            large: programs.map(Shelf::Large.map())?,
            capacity,
        })
    }

    /// The same maps, for another thread to read.
    pub fn try_clone(&self) -> io::Result<Self> {
        fn copy<const WORDS: usize>(records: &Records<WORDS>) -> io::Result<Records<WORDS>> {
            let fd = std::os::fd::AsFd::as_fd(records.map().fd()).try_clone_to_owned()?;
            let map = MapData::from_fd(fd).and_then(|data| Map::HashMap(data).try_into());
            map.map_err(io::Error::other)
        }
        let Self { small, medium, large, capacity } = self;
        Ok(Self {
            small: copy(small)?,
            medium: copy(medium)?,
            large: copy(large)?,
            capacity: *capacity,
        })
    }

    /// Fails when the map is full or memory is short.
    pub fn put(&mut self, record: &Encoded) -> Result<(), Error> {
        Ok(on!(self, record.shelf, |map| map.insert(Plain(record.key), Plain(record.padded()), 0))?)
    }

    /// Removal fails only for a key that is not there.
    pub fn remove(&mut self, key: u64, shelf: Shelf) {
        let _ = on!(self, shelf, |map| map.remove(&Plain(key)));
    }

    fn get(&self, key: u64, shelf: Shelf) -> Option<Vec<u64>> {
        on!(self, shelf, |map| map.get(&Plain(key), 0).ok().map(|words| words.0.to_vec()))
    }

    /// Whether the kernel has answered from an entry that expires.
    pub fn was_asked(&self, key: u64, shelf: Shelf) -> bool {
        self.get(key, shelf).is_some_and(|words| words[ASKED_WORD] != 0)
    }

    /// What the kernel holds now. An entry that changes meanwhile may be left out.
    pub fn contents(&self) -> impl Iterator<Item = Encoded> {
        Shelf::ALL.into_iter().flat_map(move |shelf| {
            // The walk starts again whenever the key that it stands on is removed.
            let most = 8 * self.capacity.of(shelf);
            let keys: HashSet<u64> =
                on!(self, shelf, |map| map.keys().take(most).flatten().map(|key| key.0).collect());
            keys.into_iter().filter_map(move |key| Encoded::read(key, shelf, self.get(key, shelf)?))
        })
    }
}
