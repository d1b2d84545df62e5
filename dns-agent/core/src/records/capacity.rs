//! How many entries the maps that grow with the cluster may hold.

use dns_common::limits::RECORDS;

use super::encoding::SizeClass;

/// The map of the denial index.
pub const PRESENT_MAP: &str = "reflex_present";

/// The number of small records. The other maps are sized in proportion to it.
#[derive(Clone, Copy, Debug)]
pub struct Capacity(pub u32);

impl Default for Capacity {
    fn default() -> Self {
        Self(RECORDS as u32)
    }
}

pub struct MapUsage {
    pub map: &'static str,
    pub entries: usize,
    pub capacity: usize,
}

impl Capacity {
    pub fn records(self, size: SizeClass) -> usize {
        self.0 as usize / [1, 4, 8][size as usize]
    }

    /// A Service has one name in the denial index, and at least two records.
    pub fn names(self) -> usize {
        self.0 as usize / 2
    }

    /// The number of Services up to which the agent's memory grows with the cluster.
    pub fn services(self) -> usize {
        self.0 as usize / 4
    }

    pub fn by_map(self) -> impl Iterator<Item = (&'static str, usize)> {
        let records = SizeClass::ALL.map(|size| (size.map(), self.records(size)));
        records.into_iter().chain([(PRESENT_MAP, self.names())])
    }
}
