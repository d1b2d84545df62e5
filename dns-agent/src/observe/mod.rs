//! What operators and probes can see of the agent.

pub mod http;
mod metrics;
mod status;

pub use metrics::Metrics;
pub use status::Status;
