//! The cluster's zone: the records that Services and their endpoints give.

mod certainty;
mod contents;
mod endpoints;
mod index;
mod lookup;
mod options;
mod records;
mod settings;
mod targets;

pub use self::{
    certainty::Certainty,
    contents::ScopeCursor,
    index::{Scope, Zone, is_for_all_endpoints},
    lookup::{Found, ZoneLookup},
    options::{Exposure, FlagChanges, Order, OtherTtls, ZoneOptions},
    settings::{MAX_SOA_TTL, PodNames, WatchedEndpoints, ZoneSettings},
    targets::AnswerLimit,
};
