//! The one routing decision: who answers a question, and why.
//!
//! The resolver, the kernel's records and `explain` all ask the same `RouteTable`.

mod decision;
mod inputs;
mod route;
mod rows;
mod table;
mod trust;

pub use self::{
    decision::{Action, Arrival, Decision, Forward, LocalAnswer, Reason},
    inputs::{ClusterDns, Misses, RouteSettings},
    route::{Route, RouteServers},
    table::{Caching, Revision, RouteTable},
    trust::{Freshness, ZoneTrust},
};
