//! The cluster's zone: the records that Services and their endpoints give.

mod contents;
mod endpoints;
mod index;
mod lookup;
mod records;
mod settings;
mod targets;

pub use self::{
    contents::ScopeCursor,
    index::{Scope, Zone},
    lookup::{Certainty, Found, ZoneLookup},
    settings::{PodNames, WatchedEndpoints, ZoneSettings},
    targets::AnswerLimit,
};
