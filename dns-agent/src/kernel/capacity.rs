//! How many entries the maps that grow with the cluster may hold.

use dns_common::limits::RECORDS;

use super::record::Shelf;

pub const PRESENT: &str = "reflex_present";

/// In records of the commonest size. The other maps are sized in proportion.
#[derive(Clone, Copy, Debug)]
pub struct Capacity(pub u32);

impl Default for Capacity {
    fn default() -> Self {
        Self(RECORDS as u32)
    }
}

pub struct Fill {
    pub map: &'static str,
    pub entries: usize,
    pub capacity: usize,
}

impl Capacity {
    pub(super) fn of(self, shelf: Shelf) -> usize {
        self.0 as usize / [1, 4, 8][shelf as usize]
    }

    /// A Service takes one of these, and at least two records.
    fn present_names(self) -> usize {
        self.0 as usize / 2
    }

    pub(super) fn by_map(self) -> impl Iterator<Item = (&'static str, usize)> {
        let shelves = Shelf::ALL.map(|shelf| (shelf.map(), self.of(shelf)));
        shelves.into_iter().chain([(PRESENT, self.present_names())])
    }
}
