//! The cluster's zone: the records that Services and their endpoints give.

mod contents;
mod index;
mod lookup;
mod records;
mod settings;

pub use self::{
    index::{Scope, Zone},
    lookup::{Certainty, Found, ZoneLookup},
    settings::{PodNames, WatchedEndpoints, ZoneSettings},
};
