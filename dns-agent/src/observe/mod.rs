//! What operators and probes can see of the agent.

pub mod http;
mod metrics;
mod scrape;
mod telemetry;
mod tracer;
mod vitals;

pub use self::{
    metrics::{Label, PREFIX, SynResult, labelled_gauges},
    telemetry::Telemetry,
};
