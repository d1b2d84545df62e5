//! Reports the running agent's state over the control socket and in scrapes.
//!
//! All of this runs on the main thread, but for short reads of the engine's state.

mod dump;
mod explain;
mod flush;
mod history;
mod inspector;
mod metrics;
mod pods;
mod problems;
mod search_step;
mod server;
mod status;
mod trace;
mod trial;

pub use self::{inspector::Inspector, metrics::engine_metrics, server::serve};
