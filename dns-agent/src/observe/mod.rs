//! What operators and probes can see of the agent.

pub mod http;
mod metrics;
mod scrape;
mod telemetry;
mod trace_reader;
mod tracer;
mod trial_metrics;
mod vitals;

pub use self::{
    metrics::{Label, PREFIX, SynResult, labelled_gauges},
    telemetry::{ShortcutStandings, Telemetry},
    trace_reader::{Observed, TRIAL_BACKLOG, TraceReader},
    tracer::{HandedBack, Tracer},
};
