//! The two maps of records, used as one.

use crate::kernel::{
    Error, Programs,
    plain::{HashMap, Plain},
    record::{ASKED_WORD, Encoded, Large, Small},
};

pub struct Shelves {
    small: HashMap<u64, Small>,
    large: HashMap<u64, Large>,
}

impl Shelves {
    pub fn new(programs: &mut Programs) -> Result<Self, Error> {
        Ok(Self { small: programs.map("reflex_records")?, large: programs.map("reflex_large")? })
    }

    /// Fails when the map is full or memory is short.
    pub fn put(&mut self, record: &Encoded) -> Result<(), Error> {
        if record.is_large() {
            Ok(self.large.insert(Plain(record.key), Plain(record.padded()), 0)?)
        } else {
            Ok(self.small.insert(Plain(record.key), Plain(record.padded()), 0)?)
        }
    }

    /// Removal fails only for a key that is not there.
    pub fn remove(&mut self, key: u64, is_large: bool) {
        let _ =
            if is_large { self.large.remove(&Plain(key)) } else { self.small.remove(&Plain(key)) };
    }

    /// Whether the kernel has answered from an entry that expires.
    pub fn was_asked(&self, key: u64, is_large: bool) -> bool {
        if is_large {
            self.large.get(&Plain(key), 0).is_ok_and(|words| words.0[ASKED_WORD] != 0)
        } else {
            self.small.get(&Plain(key), 0).is_ok_and(|words| words.0[ASKED_WORD] != 0)
        }
    }
}
