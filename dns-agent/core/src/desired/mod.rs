//! What the agent should serve, and to whom, as a pure function of the store and the settings.
//!
//! The running agent carries the result out. `doctor` only reports it.

mod config_sources;
mod discovery;
mod dns_config;
mod mode;
mod pods;
mod settings;
mod state;

pub use self::{
    config_sources::ConfigSources,
    discovery::Discovered,
    dns_config::DnsConfig,
    mode::ModeSource,
    pods::{BypassReason, PodStanding},
    settings::{ClusterSettings, Mode, OwnSockets},
    state::DesiredState,
};
