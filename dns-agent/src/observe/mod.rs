//! What operators and probes can see of the agent.

pub mod http;
mod metrics;
mod scraped;
mod tracer;
mod vitals;

pub use metrics::{Label, Metrics, PREFIX};
pub use scraped::Scraped;
pub use tracer::Tracer;
pub use vitals::Vitals;
