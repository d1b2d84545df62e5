//! The BPF maps behind the table of records.

use std::{collections::HashSet, io, os::fd::AsFd, time::Instant};

use aya::maps::{IterableMap, Map, MapData, MapError};
use dns_common::record::{LARGE_WORDS, MEDIUM_WORDS, SMALL_WORDS};
use reflex_core::records::{
    ASKED_WORD, Capacity, FRONT_WORDS, KernelRecord, PRESENT_MAP, RecordMaps, SizeClass,
};

use crate::{
    clock::monotonic_ns,
    error::Error,
    plain::{HashMap, Plain},
    programs::Programs,
    state::SharedState,
};

/// `BPF_NOEXIST`.
const ONLY_IF_NEW: u64 = 1;

type RecordMap<const WORDS: usize> = HashMap<u64, [u64; WORDS]>;

/// The three maps of records, for reading.
pub struct RecordReader {
    small: RecordMap<{ FRONT_WORDS + SMALL_WORDS }>,
    medium: RecordMap<{ FRONT_WORDS + MEDIUM_WORDS }>,
    large: RecordMap<{ FRONT_WORDS + LARGE_WORDS }>,
    capacity: Capacity,
}

/// The maps differ in type, so only a macro can treat them alike.
macro_rules! with_map {
    ($maps:expr, $size:expr, |$map:ident| $work:expr) => {
        match ($size, $maps) {
            (SizeClass::Small, RecordReader { small: $map, .. }) => $work,
            (SizeClass::Medium, RecordReader { medium: $map, .. }) => $work,
            (SizeClass::Large, RecordReader { large: $map, .. }) => $work,
        }
    };
}

impl RecordReader {
    fn get(&self, key: u64, size: SizeClass) -> Option<Vec<u64>> {
        with_map!(self, size, |map| map.get(&Plain(key), 0).ok().map(|words| words.0.to_vec()))
    }

    /// What the kernel holds now. A record that changes meanwhile may be left out.
    pub fn records(&self) -> impl Iterator<Item = KernelRecord> {
        SizeClass::ALL.into_iter().flat_map(move |size| {
            // The kernel restarts the iteration when its current key is removed, so it needs a bound.
            let max_steps = 8 * self.capacity.records(size);
            let keys: HashSet<u64> = with_map!(self, size, |map| {
                map.keys().take(max_steps).flatten().map(|key| key.0).collect()
            });
            let read = move |key| KernelRecord::from_words(key, size, self.get(key, size)?);
            keys.into_iter().filter_map(read)
        })
    }
}

pub struct BpfRecordMaps {
    records: RecordReader,
    names: HashMap<u64, u8>,
    state: SharedState,
}

impl BpfRecordMaps {
    pub(crate) fn new(
        programs: &mut Programs,
        state: SharedState,
        capacity: Capacity,
    ) -> Result<Self, Error> {
        let records = RecordReader {
            small: programs.map(SizeClass::Small.map())?,
            medium: programs.map(SizeClass::Medium.map())?,
            large: programs.map(SizeClass::Large.map())?,
            capacity,
        };
        Ok(Self { records, names: programs.map(PRESENT_MAP)?, state })
    }

    /// Opens the same maps for another thread.
    pub fn reader(&self) -> io::Result<RecordReader> {
        fn reopen<const WORDS: usize>(map: &RecordMap<WORDS>) -> io::Result<RecordMap<WORDS>> {
            let fd = map.map().fd().as_fd().try_clone_to_owned()?;
            let reopened = MapData::from_fd(fd).and_then(|data| Map::HashMap(data).try_into());
            reopened.map_err(io::Error::other)
        }
        let RecordReader { small, medium, large, capacity } = &self.records;
        Ok(RecordReader {
            small: reopen(small)?,
            medium: reopen(medium)?,
            large: reopen(large)?,
            capacity: *capacity,
        })
    }
}

impl RecordMaps for BpfRecordMaps {
    type Error = Error;

    fn insert_record(&mut self, record: &KernelRecord) -> Result<(), Error> {
        Ok(with_map!(&mut self.records, record.size, |map| {
            map.insert(Plain(record.key), Plain(record.padded()), 0)
        })?)
    }

    /// Removal fails only for a key that is not there.
    fn remove_record(&mut self, key: u64, size: SizeClass) {
        let _ = with_map!(&mut self.records, size, |map| map.remove(&Plain(key)));
    }

    fn was_asked(&self, key: u64, size: SizeClass) -> bool {
        self.records.get(key, size).is_some_and(|words| words[ASKED_WORD] != 0)
    }

    fn insert_name(&mut self, hash: u64) -> Result<bool, Error> {
        match self.names.insert(Plain(hash), Plain(1), ONLY_IF_NEW) {
            Ok(()) => Ok(true),
            Err(MapError::SyscallError(error))
                if error.io_error.kind() == io::ErrorKind::AlreadyExists =>
            {
                Ok(false)
            }
            Err(error) => Err(error.into()),
        }
    }

    fn remove_name(&mut self, hash: u64) -> bool {
        self.names.remove(&Plain(hash)).is_ok()
    }

    fn has_name(&self, hash: u64) -> bool {
        self.names.get(&Plain(hash), 0).is_ok()
    }

    fn set_zone(&mut self, labels: u8, is_live: bool) -> Result<(), Error> {
        self.state.edit(|state| {
            state.zone_labels = labels;
            state.zone_live = is_live.into();
        })
    }

    fn clock_ns(&self, at: Instant) -> u64 {
        let left = at.saturating_duration_since(Instant::now());
        monotonic_ns() + left.as_nanos() as u64
    }
}
